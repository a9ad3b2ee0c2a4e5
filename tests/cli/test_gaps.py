"""``graphrl eval --best``."""

import json
from pathlib import Path

import pytest

from graphrl.cli.gaps import read_best
from graphrl.cli.main import main
from tests.inference.test_solving import QUICK


@pytest.mark.parametrize(
    "text",
    [
        "a,20\nb,8.5",
        "\ufeffinstance,best_known\r\na,20\r\n\r\nb,8.5\r\n",
        '# from a paper\nName; Length\n"a"; 20\nb; 85e-1\n;',
        "file\tnodes\tBest Known\na\t4\t20\nb\t3\t8.5",
    ],
)
def test_a_table_of_values_is_read_as_people_save_it(text, tmp_path):
    (tmp_path / "best.csv").write_text(text, newline="")
    assert read_best(tmp_path / "best.csv") == {"a": 20, "b": 8.5}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name,nodes,length\na,4,20", "header must call one"),
        ("a;20\nb;8,5", "line 2: expected a name and a number"),
        ("a,20\na,21", "another value already"),
        ("name,best", "no rows"),
    ],
)
def test_an_ambiguous_table_is_refused(text, message, tmp_path):
    (tmp_path / "best.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        read_best(tmp_path / "best.csv")


def test_gaps_are_averaged_and_objectives_are_not(tmp_path, monkeypatch, capsys):
    def cli(*arguments):
        assert main(["eval", "run", "small.txt", "large.txt", "--best=best.csv", *arguments]) == 0
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")
    Path("small.txt").write_text("1 1\n0 11")
    Path("large.txt").write_text("1 1\n0 1300")
    Path("best.csv").write_text("small,10\nlarge.txt,1000")
    assert main(["train", "job_shop", *QUICK, "env_args.jobs=2", "--out=run"]) == 0
    capsys.readouterr()
    lines = list(map(json.loads, cli("--json", "--samples=2").splitlines()))
    assert [(line["gap"], line["used_baseline"]) for line in lines] == [(10, True), (30, True)]
    assert "policy + baseline" in cli("--samples=2")
    table = cli("--samples=2", "--no-baseline")
    assert "policy + baseline" not in table
    assert table.strip().splitlines()[-1].split()[:7] == ["mean", "0", "±", "0", "20", "±", "10"]
