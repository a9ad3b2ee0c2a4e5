import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
from PIL import Image

import graphrl as gr
from graphrl.cli.main import main
from graphrl.runs.config import env_maker, override, read_config, shipped, train_arguments
from graphrl.runs.folder import CONFIG_VERSION, MARK

QUICK = ["frames=32", "num_envs=2", "algorithm.frames_per_batch=32", "validations=0"]


def test_help_does_not_import_torch():
    code = "import sys, graphrl.cli.main as m; m._parsers(); sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("name", shipped())
def test_each_shipped_config_is_listed_and_trains(cli, name):
    assert name in cli("list")
    cli("train", name, *QUICK, *["algorithm.warmup_frames=0"] * (name == "max_cut"))
    assert gr.load_run(f"runs/{name}").frames == 32


def test_files_are_solved_in_their_own_labels(cli, tmp_path):
    cli("train", "vertex_cover", *QUICK, "--out", "run")
    (tmp_path / "[red]pair.csv").write_text("from,to\nZoé,Zoé\nZoé,b\n")
    (line,) = cli("eval", "run", "[red]pair.csv", "--json").splitlines()
    found = json.loads(line)
    assert (found["instance"], found["objective"], found["solution"]) == ("[red]pair", 1, ["Zoé"])
    assert "[red]pair" in cli("eval", "run", "[red]pair.csv", "--samples", 2)
    (tmp_path / "trips.csv").write_text("year,left,right\n2020,7,7\n2020,7,8\n")
    assert "--columns" in cli("eval", "run", "trips.csv", code=1)
    for columns in ("left,right", "2,3"):
        found = json.loads(cli("eval", "run", "trips.csv", "--columns", columns, "--json"))
        assert found["solution"] == [7]
    assert "is for episodes" in cli("eval", "run", "trips.csv", "--max-steps=1", code=1)
    assert "random" in cli("eval", "run", "env_args.nodes=9", "--episodes", 2)


def test_a_users_env_is_imported_from_a_run_only_with_consent(cli, tmp_path):
    (tmp_path / "mine.yaml").write_text("env: tests.puzzles:PickNode\n")
    cli("train", "mine.yaml", *QUICK)
    assert "--trust" in cli("eval", "runs/mine", code=1)
    assert json.loads(cli("eval", "runs/mine", "--trust", "--json"))["policy"]["length"] == 1


def test_a_runs_config_trains_the_same_run_again(cli):
    cli("train", "job_shop", *QUICK, "--out", "a")
    cli("train", "a/config.yaml", "--out", "b")
    first, second = map(gr.load_run, "ab")
    assert first.config == second.config
    assert first.metrics["train/loss_critic"] == second.metrics["train/loss_critic"]


def test_a_config_is_read_as_people_save_it(tmp_path):
    text = "env: graphrl.tasks:Swarm\r\n\r\n# é\r\nframes: 100_000\r\nalgorithm:\r\n\tlr: 1e-3\r\n"
    (tmp_path / "a.yaml").write_bytes(text.encode("utf-8-sig"))
    arguments = train_arguments(read_config(str(tmp_path / "a.yaml")))
    assert (arguments["frames"], arguments["algorithm"].lr) == (100_000, 0.001)


def test_what_yaml_reads_beyond_doubt_is_kept():
    text = "env_args={a: 07, b: '010', c: 0x10, d: 0.010, e: off, f: [yes, no], no: '# 1:30'}"
    expected = {"a": 7, "b": "010", "c": 16, "d": 0.01, "e": False, "f": [True, False]}
    assert override({}, [text])["env_args"] == expected | {"no": "# 1:30"}


def test_off_does_not_reach_an_env_as_false_where_it_takes_text(cli, tmp_path):
    (tmp_path / "lamp.py").write_text("def Lamp(mode='on'):\n    return mode\n")
    config = {"env": "lamp:Lamp"}
    assert env_maker(override(config, ["env_args.mode='off'"]), "env_args")() == "off"
    with pytest.raises(ValueError, match="mode must be str, got False"):
        env_maker(override(config, ["env_args.mode=off"]), "env_args")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "vertex_cove"], "Did you mean 'vertex_cover'"),
        (["train", "swarm", "frmes=3"], "Did you mean 'frames'"),
        (["train", "swarm", "lr=3"], "Did you mean 'algorithm.lr'"),
        (["train", "swarm", "algorithm.gama=1"], "Did you mean 'gamma'"),
        (["train", "swarm", "algorithm.gamma=2"], "gamma must be from 0 to 1"),
        (["train", "swarm", "env_args.robots=many"], "env_args.robots must be"),
        (["train", "swarm", "frames=1.5"], "frames must be int"),
        (["train", "swarm", "seed=010"], "YAML would read 010 in base 8"),
        (["train", "swarm", "frames=1:30"], "YAML would read 1:30 in base 60"),
        (["train", "swarm", "algorithm.lr=1:30.5"], "in base 60"),
        (["train", "octal.yaml"], "octal.yaml, line 2: YAML would read 0_100 in base 8"),
        (["train", "swarm", "env_args.lands=[se, no]"], "quote no if it is text"),
        (["train", "swarm", "env_args.name=Gate #1"], "# would start a comment"),
        (["train", "swarm", "env=nowhere:Env"], "Cannot import the env"),
        (["train", "swarm", "device=abacus"], "device='abacus' cannot be used"),
        (["train", "twice.yaml"], "twice.yaml, line 2: the key 'frames' appears twice"),
        (["train", "absent.yaml"], "absent.yaml"),
        (["eval", "nowhere"], "not a run folder"),
    ],
)
def test_a_mistake_gives_one_line_and_writes_nothing(cli, tmp_path, arguments, message):
    (tmp_path / "twice.yaml").write_text("frames: 1\nframes: 2\n")
    (tmp_path / "octal.yaml").write_text("seed: 1\nframes: 0_100\n")
    (line,) = cli(*arguments, code=1).splitlines()
    assert message in line
    assert not (tmp_path / "runs").exists()


def test_only_a_fault_in_code_points_to_the_traceback(cli, tmp_path):
    (tmp_path / "broken.py").write_text("def Env():\n    return int('x')\n")
    (tmp_path / "a.yaml").write_text("env: broken:Env\nframes: 1")
    line = cli("train", "a.yaml", code=1)
    assert line.startswith("graphrl: error: ValueError: invalid literal")
    assert line.endswith("(--traceback shows more.)\n")
    assert cli("eval", "run", "--samples=2", code=1) == (
        "graphrl: error: --samples is for files. Use --episodes to play more episodes.\n"
    )


def test_a_run_is_resumed_plotted_filmed_and_collected(cli, tmp_path):
    cli("train", "routing", *QUICK, "env_args.ticks=2", "env_args.routers=6")
    cli("train", "--resume", "runs/routing", "frames=96")
    assert [at for at, _ in gr.load_run("runs/routing").metrics["seconds"]] == [32, 64, 96]
    cli("plot", "runs/routing", "--metric", "seconds")
    assert Image.open("curves.png").width == 600
    assert cli("plot", "runs/routing", "--metric=seconds", "--out=bare") == "Wrote bare.png.\n"
    assert Image.open("bare.png").width == 600
    assert "picture format" in cli("plot", "runs/routing", "--out=lr0.1", code=1)
    assert "is a folder" in cli("plot", "runs/routing", "--out=runs", code=1)
    assert "Did you mean 'seconds'" in cli("plot", "runs/routing", "--metric", "second", code=1)
    cli("eval", "runs/routing", "--episodes=1", "--render=a.gif")
    assert Image.open("a.gif").n_frames > 1
    collect = "collect", "runs/routing", "--frames=16", "--out=steps.safetensors"
    cli(*collect)
    assert "--append" in cli(*collect, code=1)
    cli(*collect, "--append")
    assert len(gr.RolloutDataset("steps.safetensors")) == 32


@pytest.mark.parametrize("env", ["Plain", "counted"])
def test_a_plain_or_transformed_env_is_evaluated_filmed_and_collected(cli, env):
    Path("mine.yaml").write_text(f"env: tests.cli.envs:{env}")
    cli("train", "mine.yaml", *QUICK, "--out=run")
    means = json.loads(cli("eval", "run", "--trust", "--episodes=2", "--json", "--render=a.gif"))
    assert means["policy"]["length"] == Image.open("a.gif").n_frames == 3
    with pytest.warns(UserWarning, match="not ended after 2 steps"):
        means = json.loads(cli("eval", "run", "--trust", "--episodes=2", "--json", "--max-steps=2"))
    assert means["policy"]["length"] == means["random"]["length"] == 2
    cli("collect", "run", "--trust", "--frames=16", "--out=steps")
    assert gr.load_rollout("steps").steps.numel() == 16


def test_a_schedule_is_drawn(cli, tmp_path):
    (tmp_path / "shop.txt").write_text("2 2\n0 3 1 2\n1 4 0 1\n")
    cli("train", "job_shop", *QUICK)
    cli("eval", "runs/job_shop", "shop.txt", "--render=shop.png")
    assert Image.open("shop.png").width == 1440
    assert "picture format" in cli("eval", "runs/job_shop", "shop.txt", "--render=a.b", code=1)
    (tmp_path / "two.txt").write_text("1 1\n0 3\n1 1\n0 4\n")
    lines = cli("eval", "runs/job_shop", "two.txt", "shop.txt", "--json").splitlines()
    assert [json.loads(line)["instance"] for line in lines] == ["two:1", "two:2", "shop"]
    assert "--name" in cli("eval", "runs/job_shop", "two.txt", "--render=a.png", code=1)
    found = json.loads(cli("eval", "runs/job_shop", "two.txt", "--name=2", "--json"))
    assert (found["instance"], found["objective"]) == ("two:2", 4)
    assert "no --columns" in cli("eval", "runs/job_shop", "shop.txt", "--columns=1,2", code=1)


@pytest.mark.parametrize(
    ("old", "new", "limits"),
    [
        (["frames=32"], "seconds=0.5", [None, 0.5, None]),
        (["frames=null", "seconds=0.01", "patience=2"], "frames=96", [96, None, None]),
        (["frames=32", "seconds=99", "patience=2"], "checks=false", [32, 99, 2]),
    ],
)
def test_a_new_limit_replaces_those_of_a_resumed_run(cli, old, new, limits):
    cli("train", "vertex_cover", *QUICK, *old)
    cli("train", "--resume", "runs/vertex_cover", new)
    config = gr.load_run("runs/vertex_cover").config
    assert [config[name] for name in ("frames", "seconds", "patience")] == limits


def test_resuming_imports_nothing_without_consent(cli, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "config.yaml").write_text("env: absent:Env\nframes: 1")
    assert "--trust" in cli("train", "--resume", "run", code=1)
    (tmp_path / "run" / "config.yaml").write_text(
        "env: graphrl.integrations.traffic:Traffic\nenv_args: {net: a}"
    )
    assert "--trust" in cli("train", "--resume", "run", code=1)


@pytest.mark.parametrize("file", ["run/config.yaml", "copy.yaml", "~/copy.yaml"])
def test_a_runs_config_imports_nothing_without_consent(cli, tmp_path, monkeypatch, file):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    (tmp_path / "run").mkdir()
    (tmp_path / "run" / "last.safetensors").touch()
    (tmp_path / "run" / "config.yaml").write_text("env: absent:Env\nframes: 1")
    (tmp_path / "copy.yaml").write_text(f"{MARK}{CONFIG_VERSION}.\nenv: absent:Env\nframes: 1")
    assert "--trust" in cli("train", file, code=1)
    assert "Cannot import" in cli("train", file, "--trust", code=1)


def test_an_error_spells_out_the_control_characters_of_a_name(cli):
    assert r"no file \x1b[31m" in cli("eval", "run", "\x1b[31m", code=1)


def test_a_default_run_prints_only_its_own_lines(tmp_path):
    command = [sys.executable, "-m", "graphrl", "train", "vertex_cover", *QUICK, "workers=1"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert (done.stderr.strip(), done.stdout.split()[:2]) == ("", ["frames", "seconds"])


def test_a_tuple_reaches_the_env_as_a_tuple_or_the_run_does_not_name_it(cli, tmp_path):
    (tmp_path / "goal.py").write_text(
        "from tests.puzzles import PickNode\n"
        "class Goal(PickNode):\n"
        "    def __init__(self, goal=(0, (1, 2)), other=None):\n"
        "        super().__init__()\n"
        "        self.score = lambda node: goal == (0, (1, 2))\n"
    )
    cli("train", "swarm", *QUICK, "env=goal:Goal", "env_args={}", "validation_args={}")
    assert json.loads(cli("eval", "runs/swarm", "--trust", "--json"))["policy"]["return"] == 1
    goal = sys.modules["goal"].Goal
    for env, name in ((partial(goal, (3, 4)), "goal:Goal"), (partial(goal, other=(3, 4)), None)):
        assert (
            gr.train(env, gr.PPO(frames_per_batch=16), frames=16, validations=0).config["env"]
            == name
        )


def test_several_seeds_train_into_one_folder_and_are_drawn_as_a_band(tmp_path, monkeypatch):
    quick = ["frames=16", "num_envs=2", "algorithm.frames_per_batch=16", "validations=1"]
    line = ["train", "vertex_cover", *quick, "validation_episodes=2", f"--out={tmp_path}"]
    assert main([*line, "--seeds=3,5"]) == 0
    assert [gr.load_run(tmp_path / f"seed_{n}").config["seed"] for n in (3, 5)] == [3, 5]
    assert main([*line, "--seeds=4,5"]) == 1
    assert not (tmp_path / "seed_4").exists()
    bands = []
    monkeypatch.setattr(
        "graphrl.plots.charts._draw_band", lambda axes, runs, *_: bands.append(len(runs))
    )
    assert (
        main(["plot", str(tmp_path), "--metric=validation/return", f"--out={tmp_path / 'a.png'}"])
        == 0
    )
    assert bands == [2]
