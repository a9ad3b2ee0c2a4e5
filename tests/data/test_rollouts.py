from pathlib import Path

import pytest
import torch
from hypothesis import given
from torch_geometric.loader import DataLoader

import graphrl as gr
from graphrl.data import files
from graphrl.data.ragged import parts
from tests import puzzles
from tests.support import PLAIN, Churn, Drift, Foreign, Scripted, as_lists, cast, seeds, seen


def recorded(make_env, seed=0, envs=2, steps=9):
    env = gr.vectorize(make_env, envs)
    env.set_seed(seed)
    return env, env.rollout(steps, break_when_any_done=False)


def collated(dataset):
    return next(iter(DataLoader(dataset, batch_size=len(dataset))))


@pytest.mark.parametrize("make_env", [Drift, Churn, puzzles.Doors, puzzles.Toll, puzzles.Mixed])
def test_a_file_gives_back_what_was_saved_and_appended(make_env, tmp_path):
    env, steps = recorded(make_env)
    path = tmp_path / "steps.safetensors"
    gr.save_rollout(path, steps[:, :4], env, append=True)
    gr.save_rollout(path, steps[:, 4:], env, append=True)
    loaded = gr.load_rollout(path)
    assert as_lists(loaded.steps) == as_lists(steps)
    assert loaded.spec == env._declared.layout.spec
    assert collated(gr.RolloutDataset(path)).num_graphs == 18


def test_a_file_is_mapped_and_holds_each_graph_once(tmp_path):
    env, path = Drift(), tmp_path / "steps.safetensors"
    env.set_seed(1)
    steps = env.rollout(6)
    gr.save_rollout(path, steps, env)
    loaded = gr.load_rollout(path).steps
    assert parts(loaded["graph", "x"])[0].count == len(steps) + 1
    assert not Path("/proc").exists() or str(path) in Path("/proc/self/maps").read_text()
    loaded["next", "reward"].zero_()
    assert as_lists(gr.load_rollout(path).steps) == as_lists(steps)


def test_steps_that_do_not_fit_leave_the_file_alone(tmp_path):
    (env, steps), path = recorded(Drift), tmp_path / "steps.safetensors"
    gr.save_rollout(path, steps, env)
    content = path.read_bytes()
    for other_env, other, message in [
        (*recorded(Churn), "other fields"),
        (env, steps[0], "Only the last axis"),
        (env, steps.exclude("note"), "'note' is missing"),
    ]:
        with pytest.raises(ValueError, match=message):
            gr.save_rollout(path, other, other_env, append=True)
    with pytest.raises(ValueError, match="no pickles"):
        gr.save_rollout(path, steps.set_non_tensor("code", print), env)
    assert path.read_bytes() == content


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda b: b[:-9], "truncated"),
        (lambda b: b[:-1] + bytes([b[-1] ^ 1]), "corrupt"),
        (lambda b: b.replace(b'"version":"1"', b'"version":"9"'), "version 9"),
        (lambda b: b"", "truncated"),
    ],
)
def test_a_damaged_file_is_refused_with_its_cause(damage, message, tmp_path):
    (env, steps), path, storage = (
        recorded(Drift),
        tmp_path / "steps.safetensors",
        gr.GraphStorage(3),
    )
    storage[0] = steps[0, 0]
    for save, load in [
        (lambda: gr.save_rollout(path, steps, env), lambda: gr.load_rollout(path)),
        (lambda: storage.dumps(tmp_path), lambda: storage.loads(tmp_path)),
    ]:
        save()
        path.write_bytes(damage(path.read_bytes()))
        with pytest.raises(ValueError, match=message):
            load()
    assert len(storage) == 1


def test_a_forged_header_is_refused(tmp_path):
    (env, steps), path = recorded(Drift), tmp_path / "steps.safetensors"
    gr.save_rollout(path, steps, env)
    header, tensors = files.read_file(path, "rollout")
    files.write_file(path, "rollout", header | {"batch_size": [10**12]}, tensors)
    with pytest.raises(ValueError, match="malformed"):
        gr.load_rollout(path)


@given(seeds)
def test_pyg_collates_items_as_the_batcher_does(seed):
    env, steps = recorded(Drift, seed)
    batch, expected = (
        collated(gr.RolloutDataset(steps, env)),
        gr.GraphBatcher(env.observation_spec)(steps).data,
    )
    for name in ("x", "edge_index", "parent", "clock", "batch"):
        assert torch.equal(batch[name], expected[name])
    assert torch.equal(batch.x[batch.action, :1], steps["next", "reward"].reshape(-1, 1))


@given(seeds)
def test_agent_maps_and_returns_follow_each_life(seed):
    env, steps = recorded(Churn, seed, envs=1, steps=12)
    batch = collated(gr.RolloutDataset(steps, env, gamma=0.5))
    maps = gr.GraphBatcher(env.observation_spec)(steps).agents["agents"]
    assert [t.tolist() for t in maps] == [batch[f"agents_{n}"].tolist() for n in maps._fields]
    expected = []
    for t, slot in steps["agents", "mask"][0].nonzero().tolist():
        rewards, done = (
            steps["next", "agents", n][0, t:, slot, 0].tolist() for n in ("reward", "done")
        )
        life = rewards[: done.index(True) + 1] if any(done) else rewards
        expected.append(
            (pytest.approx(sum(r / 2**k for k, r in enumerate(life)), abs=1e-5), any(done))
        )
    assert (
        list(zip(batch.agents_returns.tolist(), batch.agents_finished.tolist(), strict=True))
        == expected
    )


def test_a_return_stops_at_the_seam_between_two_recordings(tmp_path):
    graphs = [gr.Observation({"x": [t], "edge_index": []}) for t in range(4)]
    env = Scripted(
        graphs, [gr.Outcome(1), gr.Outcome(2), gr.Outcome(4, True)], action=gr.SelectNode()
    )
    for length in (2, 3):
        gr.save_rollout(tmp_path / "f", env.rollout(length), env, append=True)
    batch = collated(gr.RolloutDataset(tmp_path / "f"))
    assert batch.returns.tolist() == [3, 2, 7, 6, 4]
    assert batch.finished.tolist() == [False, False, True, True, True]


def test_edge_selections_in_a_typed_batch_leave_their_agents():
    env, steps = recorded(puzzles.Doors)
    batch = collated(gr.RolloutDataset(steps, env))
    sources = batch["scout", "sees", "room"].edge_index[0, batch.scouts_action]
    assert sources.tolist() == batch.scouts_node.tolist()
    assert torch.equal(batch["room"].batch[batch.pilots_node], batch.pilots_graph)


def test_a_users_own_agent_vectors_become_maps():
    env = Foreign().append_transform(gr.PackGraphs(PLAIN))
    batch = collated(gr.RolloutDataset(env.rollout(2), env))
    assert batch.cars_node.tolist() == [2, 1, 0, 7, 6, 5, 4, 3]
    assert batch.cars_graph.tolist() == [0] * 3 + [1] * 5


def test_a_step_without_agents_is_an_item():
    env = cast([seen({}), seen({"a": 1}), seen({})])
    assert collated(gr.RolloutDataset(env.rollout(2), env)).agents_graph.tolist() == [1]


def test_a_return_stops_at_a_seam_where_the_graph_stays_the_same(tmp_path):
    env = cast([seen({"a": 0})] * 4, [gr.Outcome({"a": 1}, t == 2) for t in range(3)])
    for length in (2, 3):
        gr.save_rollout(tmp_path / "f", env.rollout(length), env, append=True)
    assert collated(gr.RolloutDataset(tmp_path / "f")).agents_returns.tolist() == [2, 1, 3, 2, 1]
