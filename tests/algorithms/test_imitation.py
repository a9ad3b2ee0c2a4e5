"""Imitation of an expert and of a file. Self-labelling is in test_whole_episodes."""

from functools import partial

import pytest
import torch
from torchrl.envs import ExplorationType, set_exploration_type

import graphrl as gr
from graphrl.cli.main import main
from tests import puzzles
from tests.puzzles import score
from tests.support import starting_workers_by

Imitation = partial(gr.Imitation, frames_per_batch=128, minibatch_size=32, lr=0.01)
TINY = {"encoder": {"hidden": 16, "depth": 1}, "validations": 0}


def best_node(steps):
    return steps.set("action", torch.stack([x.argmax() for x in steps["graph", "x"].to_list()]))


def paint(steps):
    colours = [(x[:, 0] > 0).long() for x in steps["graph", "x"].to_list()]
    return steps.set("action", gr.Ragged.from_list(colours))


def mixed(steps):
    node, count = best_node(steps.copy())["action"], len(steps)
    box, go = torch.full((count, 3, 1), 0.5), torch.ones(count, 1, dtype=torch.bool)
    return steps.set("action", {"node": node, "box": box, "go": go})


def echo(steps):
    node = best_node(steps.copy())["action"]
    return steps.set("action", {"node": node, "mark": torch.ones_like(node)})


def pick_or_pass(steps):
    picks = [int(x.argmax()) if x.max() > 0 else -1 for x in steps["graph", "x"].to_list()]
    return steps.set("action", torch.tensor(picks))


def own_bit(steps):
    nodes = zip(steps["graph", "x"].to_list(), steps["agents", "node"], strict=True)
    return steps.set(("agents", "action"), torch.stack([x[own, 0] > 0 for x, own in nodes]).long())


def record(path, env, policy, steps=8):
    vector = gr.vectorize(env, 32)
    vector.set_seed(0)
    with set_exploration_type(ExplorationType.DETERMINISTIC):
        rollout = vector.rollout(steps, lambda td: policy(td), break_when_any_done=False)
    gr.save_rollout(path, rollout, vector)
    return path


@pytest.mark.parametrize(
    ("source", "env", "expert"),
    [
        ("expert", puzzles.PickOrPass, pick_or_pass),
        ("rollout", puzzles.Paint, paint),
        ("dagger", puzzles.Mixed, mixed),
        ("dagger", puzzles.Echo, echo),
        ("rollout", puzzles.Visitors, own_bit),
        ("dagger", puzzles.Turns, own_bit),
    ],
)
def test_each_kind_of_action_is_imitated(source, env, expert, tmp_path):
    algorithm = Imitation(expert=expert, dagger=source == "dagger")
    if source == "rollout":
        algorithm = Imitation(rollout=record(tmp_path / "steps", env, expert))
    assert score(env, algorithm, 1000) > 0.9


class Remembers(puzzles.Recall):
    """An extra, which policies do not read, tells the expert each agent's bit."""

    def __init__(self):
        agents = gr.Agents(puzzles.Categorical(2), 3)
        gr.GraphEnv.__init__(self, puzzles.PLAIN, agents=agents, extras={"bits": 4})

    def observe(self):
        seen = super().observe()
        seen.extras = {"bits": self.bits}
        return seen


def told(steps):
    bits = steps["bits"].gather(-1, steps["agents", "id"].clamp(min=0))
    return steps.set(("agents", "action"), (bits > 0).long())


@pytest.mark.parametrize("source", ["expert", "dagger", "rollout"])
def test_memory_is_trained_through_whole_episodes(source, tmp_path):
    given = {"expert": told, "dagger": source == "dagger"}
    if source == "rollout":
        given = {"rollout": record(tmp_path / "steps", Remembers, told, 15)}
    assert score(Remembers, Imitation(memory=True, **given), 1500) > 0.95


def test_an_expert_that_saturates_is_imitated():
    class Clipped(puzzles.Aim):
        def score(self, aim):
            return -abs(aim[0] - min(max(2 * self.x.mean(), -1), 1))

    def clipped(steps):
        means = torch.stack([x.mean(0) for x in steps["graph", "x"].to_list()])
        return steps.set("action", (2 * means).clamp(-1, 1))

    assert score(Clipped, Imitation(expert=clipped), 3000) > -0.15


def test_a_value_for_each_edge_is_imitated_at_its_bounds_and_refused_beyond_them():
    def toll(steps, size):
        return steps.set(
            "action", gr.Ragged.from_list([size * w for w in steps["graph", "w"].to_list()])
        )

    run = gr.train(puzzles.Toll, Imitation(expert=partial(toll, size=1)), frames=1500, **TINY)
    env = puzzles.Toll()
    env.set_seed(0)
    graph = env.reset()["graph"].to_dict()
    assert gr.Controller(run.policy)(graph) == pytest.approx(graph["w"].numpy(), abs=0.5)
    with pytest.raises(ValueError, match="illegal 'action' from the expert"):
        gr.train(puzzles.Toll, Imitation(expert=partial(toll, size=2), dagger=True), frames=1)


def test_a_self_labelled_run_opens_and_a_changed_file_does_not_resume(tmp_path):
    gr.train(puzzles.PickNode, Imitation(samples=2), frames=1, out=tmp_path / "self", **TINY)
    assert gr.load_run(tmp_path / "self").config["algorithm"]["expert"] is None
    algorithm = Imitation(rollout=record(tmp_path / "steps", puzzles.PickNode, best_node))
    train = partial(
        gr.train, puzzles.PickNode, algorithm, out=tmp_path / "run", resume=True, **TINY
    )
    train(frames=1)
    record(tmp_path / "steps", puzzles.PickNode, best_node, 2)
    with pytest.raises(ValueError, match=r"another algorithm\.rollout"):
        train(frames=500)


def test_the_expert_plays_unless_dagger_is_on():
    for dagger in (False, True):
        algorithm = Imitation(expert=best_node, dagger=dagger, lr=0)
        run = gr.train(puzzles.PickNode, algorithm, frames=1, **TINY)
        assert (run.metrics["train/return"][0][1] == 1) != dagger


def test_a_run_opens_without_its_source_resumes_and_starts_ppo(tmp_path):
    file = record(tmp_path / "steps", puzzles.PickNode, best_node)
    for name, algorithm in [("a", Imitation(rollout=file)), ("b", Imitation(expert=best_node))]:
        for frames in (256, 512):
            run = gr.train(
                puzzles.PickNode, algorithm, frames=frames, out=tmp_path / name, resume=True, **TINY
            )
        assert [frames for frames, _ in run.metrics["train/loss"]] == [128, 256, 384, 512]
    file.unlink()
    for name in "ab":
        assert gr.evaluate(gr.load_run(tmp_path / name).policy, puzzles.PickNode).mean_return == 1
        run = gr.train(
            puzzles.PickNode,
            gr.PPO(frames_per_batch=64),
            frames=1,
            init=tmp_path / name,
            validations=0,
        )
        assert run.metrics["train/return"][0][1] > 0.6


def test_a_network_is_an_expert_that_is_neither_trained_nor_saved(tmp_path):
    teacher = gr.train(puzzles.PickNode, Imitation(expert=best_node), frames=400, **TINY).policy
    before = {name: own.clone() for name, own in teacher.state_dict().items()}
    with starting_workers_by("fork"):
        run = gr.train(
            puzzles.PickNode, Imitation(expert=teacher), frames=400, workers=1, out=tmp_path, **TINY
        )
    torch.testing.assert_close(teacher.state_dict(), before)
    assert not any("expert" in name for name in run.learner_weights)
    assert gr.evaluate(gr.load_run(tmp_path).policy, puzzles.PickNode).mean_return == 1


def test_the_padding_of_a_rollout_is_not_imitated(tmp_path):
    vector = gr.vectorize(puzzles.PickNode, 64)
    steps = vector.rollout(4, lambda td: best_node(td), break_when_any_done=False)
    steps["action"][:, 1:] = 99
    steps["done"][:, 1] = True
    steps["collector", "mask"] = (torch.arange(4) < 2).expand(64, 4)
    gr.save_rollout(tmp_path / "steps", steps, vector)
    assert score(puzzles.PickNode, Imitation(rollout=tmp_path / "steps"), 500) == 1


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"expert": best_node, "samples": 4}, "got expert and samples"),
        ({"samples": 1}, "samples must be at least 2"),
        ({"samples": 4, "dagger": True}, "dagger needs an expert"),
        ({"expert": "runs/mine"}, "expert must be a policy"),
        ({"rollout": [1]}, "rollout must be steps, or the path"),
        ({"expert": lambda s: s.set("action", torch.zeros(s.shape)), "dagger": True}, "dtype"),
        ({"expert": gr.GraphActor(puzzles.Paint())}, "The expert is for another env"),
        ({"expert": lambda steps: None}, "returned a NoneType. A policy takes a batch"),
        ({"expert": lambda steps: steps}, r"must set steps\['action'\]"),
        (
            {"expert": lambda s: s.set("action", torch.full(s.shape, 99)), "dagger": True},
            "from the expert",
        ),
    ],
)
def test_a_wrong_source_is_named(settings, message):
    with pytest.raises(ValueError, match=message):
        gr.train(puzzles.PickNode, gr.Imitation(frames_per_batch=16, **settings), frames=1, **TINY)


@pytest.mark.parametrize(
    ("env", "expert", "key", "value"),
    [
        (puzzles.PickNode, best_node, "action", 99),
        (puzzles.Visitors, own_bit, ("agents", "action"), 2),
        (puzzles.Aim, lambda s: s.set("action", torch.zeros(*s.shape, 1)), "action", torch.nan),
    ],
)
def test_an_illegal_action_in_a_file_is_found_before_training(env, expert, key, value, tmp_path):
    vector = gr.vectorize(env, 3)
    vector.set_seed(0)
    steps = vector.rollout(4, lambda td: expert(td), break_when_any_done=False)
    steps[key][2, 1] = value
    gr.save_rollout(tmp_path / "faulty", steps, vector)
    with pytest.raises(ValueError, match=r"Step \[2, 1\] of .*faulty .* illegal 'action'"):
        gr.train(env, Imitation(rollout=tmp_path / "faulty"), frames=1, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_source_that_does_not_fit_is_refused_before_anything_is_written(tmp_path):
    file = record(tmp_path / "steps", puzzles.PickNode, best_node)
    recurrent = gr.GraphActor(puzzles.Paint(), memory=True)
    for source, message in [({"rollout": file}, "another env"), ({"expert": recurrent}, "memory")]:
        with pytest.raises(ValueError, match=message):
            gr.train(puzzles.Paint, Imitation(**source), frames=1, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_resuming_imports_a_strangers_expert_only_with_trust(tmp_path, capsys):
    settings = ["algorithm.frames_per_batch=8", "num_envs=2", "validations=0", "frames=8"]
    assert main(["train", "vertex_cover_large", *settings, "--out", str(tmp_path)]) == 0
    assert main(["train", "--resume", str(tmp_path), "frames=16"]) == 0
    config = tmp_path / "config.yaml"
    config.write_text(config.read_text().replace("graphrl.tasks:cover_expert", "absent:expert"))
    assert main(["train", "--resume", str(tmp_path), "frames=24"]) == 1
    assert "the expert 'absent:expert'" in capsys.readouterr().err
