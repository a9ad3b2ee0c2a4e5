"""The commands on a user's folders of instances, and what they say of several runs."""

import json
from functools import partial

import networkx as nx
import numpy as np
import pytest
import torch
from scipy import stats

import graphrl as gr
from graphrl.cli.evaluate import plain
from graphrl.plots.charts import curves
from graphrl.tasks import VertexCover
from tests.cli.test_cli import QUICK

SMALL = [*QUICK, "encoder={hidden: 8, depth: 1}"]


def stars(folder, sizes):
    folder.mkdir()
    for size in sizes:
        nx.write_edgelist(nx.star_graph(size), folder / f"star{size}.txt", data=False)


def some_star(rng):
    return nx.star_graph(int(rng.integers(2, 6)))


def test_train_fine_tune_and_evaluate_on_folders(cli, tmp_path):
    stars(tmp_path / "small", [3, 4])
    stars(tmp_path / "large", [21, 12, 30])
    train = partial(cli, "train", "vertex_cover", *SMALL, "validation_args=null", "validations=1")
    train("instances=small", "--out=first")
    train("instances=large/*.txt", "init=first", "algorithm.lr=0", "best=-cover", "--out=second")
    first, second = map(gr.load_run, ("first", "second"))
    torch.testing.assert_close(second.policy.state_dict(), first.policy.state_dict())
    (_, cover), (_, freed) = (second.metrics[f"validation/{n}"][-1] for n in ("cover", "return"))
    assert cover + freed in (22, 13, 31)  # the nodes of the one star that is held out
    lines = list(map(json.loads, cli("eval", "second", "large", "--json").splitlines()))
    assert [own["instance"] for own in lines] == ["star12", "star21", "star30"]
    assert [own["baseline"] for own in lines] == [1, 1, 1]
    assert "gap to baseline" in cli("eval", "second", "large")
    cli("train", "--resume=second", "frames=64")
    assert "no file gone" in train("instances=gone", "--out=third", code=1)
    assert "encoder.hidden is 8" in train("init=first", "encoder.hidden=9", "--out=third", code=1)
    assert not (tmp_path / "third").exists()


def test_a_function_for_instances_is_imported_from_a_run_only_with_consent(cli):
    cli("train", "vertex_cover", *SMALL, f"instances={__name__}:some_star", "--out=run")
    assert "--trust" in cli("train", "--resume=run", "frames=64", code=1)
    cli("train", "--resume=run", "frames=64", "--trust")


def test_a_users_problem_without_solutions_reads_files(cli, tmp_path):
    (tmp_path / "mine.yaml").write_text("env: tests.training.test_instances:EchoFiles\n")
    (tmp_path / "days").mkdir()
    for name, text in {"b": "2", "a": "7"}.items():
        (tmp_path / "days" / f"{name}.txt").write_text(text)
    cli("train", "mine.yaml", *SMALL, "instances=days", "frames=null", "seconds=1e-9")
    lines = map(json.loads, cli("eval", "runs/mine", "days", "--trust", "--json").splitlines())
    assert [(own["instance"], own["returns"]["policy"]) for own in lines] == [("a", 7), ("b", 2)]
    assert "4.5 ± 2.5" in cli("eval", "runs/mine", "days", "--trust")
    assert "no --samples" in cli("eval", "runs/mine", "days", "--trust", "--samples=2", code=1)


@pytest.mark.parametrize("bounds", ["false", "true"])
def test_eval_solves_a_file_in_the_form_that_the_run_was_trained_on(cli, tmp_path, bounds):
    cli("train", "job_shop", *SMALL, f"env_args.bounds={bounds}", "--out=run")
    (tmp_path / "shop.txt").write_text("2 2\n0 3 1 2\n1 4 0 1\n")
    found = json.loads(cli("eval", "run", "shop.txt", "--samples=16", "--json"))
    assert list(found) == [
        "instance",
        "objective",
        "solution",
        "seconds",
        "baseline",
        "used_baseline",
    ]
    assert found["objective"] == found["baseline"] == 6


def test_eval_is_told_a_format_that_the_suffix_does_not_name(cli, tmp_path):
    cli("train", "vertex_cover", *SMALL, "--out=run")
    (tmp_path / "pair.dat").write_text("p edge 2 1\ne 1 2\n")
    assert "--format" in cli("eval", "run", "pair.dat", code=1)
    assert json.loads(cli("eval", "run", "pair.dat", "--format=dimacs", "--json"))["objective"] == 1
    assert "--format is for files" in cli("eval", "run", "--format=dimacs", code=1)


def test_eval_gives_paired_errors_beside_the_baseline(cli):
    cli("train", "vertex_cover", *SMALL, "env_args.nodes=12", "--out=run")
    found = json.loads(cli("eval", "run", "--episodes=6", "--seed=3", "--json"))
    ours, rule = (
        gr.evaluate(own, partial(VertexCover, 12), episodes=6, seed=3).extras["cover"]
        for own in (gr.load_run("run").policy, VertexCover.baseline)
    )
    assert found["policy/error"]["cover"] == pytest.approx(stats.sem(ours))
    differences = [a - b for a, b in zip(ours, rule, strict=True)]
    assert found["baseline/paired_error"]["cover"] == pytest.approx(stats.sem(differences))
    assert "policy - baseline" in cli("eval", "run", "--episodes=2")
    assert "NaN" not in cli("eval", "run", "--episodes=1", "--json")


def test_plot_joins_the_runs_that_differ_only_in_seed(cli, monkeypatch):
    drawn = []
    monkeypatch.setattr(
        "graphrl.plots.charts.curves", lambda runs, names: drawn.append(runs) or curves(runs, names)
    )
    changes = {"a": "seed=0", "b": "seed=1", "c": "algorithm.lr=0.5", "d": "seed=1"}
    for name, change in changes.items():
        cli("train", "vertex_cover", *SMALL, change, f"--out={name}")
    for seed, name in enumerate("ef"):
        algorithm, quiet = gr.PPO(frames_per_batch=16), {"validations": 0, "progress": False}
        gr.train(
            lambda num_envs: VertexCover(5, num_envs=num_envs),
            algorithm,
            frames=16,
            num_envs=1,
            seed=seed,
            out=name,
            **quiet,
        )
    for names in ("abc", "abd", "ef"):
        cli("plot", *names, "--metric=seconds")
    sizes = [{label: len(runs) for label, runs in groups.items()} for groups in drawn]
    assert sizes == [{"a (2 seeds)": 2, "c": 1}, {"a": 1, "b": 1, "d": 1}, {"e": 1, "f": 1}]


def test_a_solution_with_numpy_keys_and_values_is_written_as_json():
    solution = [{np.int64(3): np.arange(2)}, (np.float32(0.5), "a")]
    assert json.dumps(plain({"solution": solution})) == '{"solution": [{"3": [0, 1]}, [0.5, "a"]]}'
