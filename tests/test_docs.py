import json
import pkgutil
import re
import shlex
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

import graphrl as gr
from docs import write_api
from graphrl.cli.main import _parsers
from graphrl.runs.config import override, read_config, train_arguments

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]}


def blocks(language, text):
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.S | re.M)


def cells(notebook):
    cells = json.loads(notebook.read_text())["cells"]
    return ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]


CODE = {name: code for name, text in PAGES.items() if (code := blocks("python", text))}
CODE |= {path.name: cells(path) for path in ROOT.glob("notebooks/*.ipynb")}
MOST_FRAMES = 1024


@pytest.mark.parametrize("name", sorted(CODE))
def test_the_code_of_a_page_or_a_notebook_runs(name, tmp_path, monkeypatch):
    train = gr.train

    def train_briefly(*arguments, **settings):
        if "seconds" not in settings:
            settings["frames"] = min(settings.get("frames", MOST_FRAMES), MOST_FRAMES)
        return train(*arguments, **settings)

    monkeypatch.setattr(gr, "train", train_briefly)
    monkeypatch.setattr(plt, "show", plt.close)
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(CODE[name]), name, "exec"), {"__name__": "page"})


def test_the_commands_and_configs_in_the_docs_are_valid(tmp_path):
    text = "\n".join(PAGES.values())
    commands = [
        shlex.split(line)
        for line in re.findall(r"^graphrl (.*)", "".join(blocks("bash", text)), re.M)
    ]
    assert len(commands) > 10
    for name, *rest in commands:
        arguments = _parsers()[1][name].parse_intermixed_args(rest)
        if name in ("train", "federate") and "--resume" not in rest:
            train_arguments(override(read_config(arguments.inputs[0]), arguments.inputs[1:]))
    for config in blocks("yaml", text):
        (tmp_path / "config.yaml").write_text(config)
        train_arguments(override(read_config(str(tmp_path / "config.yaml")), []))


def test_the_reference_has_every_public_name():
    assert set(re.findall(r"^::: .*\.(\w+)$", PAGES["api.md"], re.M)) >= set(gr.__all__)


def test_every_name_in_the_reference_has_an_example():
    paths = re.findall(r"^::: (.*)$", PAGES["api.md"], re.M)
    paths.remove(write_api.NEEDS_RLLIB)
    assert [path for path in paths if ">>>" not in pkgutil.resolve_name(path).__doc__] == []


def test_the_reference_has_todays_signatures():
    assert PAGES["api.md"] == write_api.current_page(), "Run python -m docs.write_api."
