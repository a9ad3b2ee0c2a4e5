import gc
import multiprocessing
import pickle
import re
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import psutil
import pytest
import torch
from hypothesis import given
from tensordict import TensorDict, lazy_stack
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torchrl.data import Categorical, Composite, NonTensor, ReplayBuffer, Unbounded
from torchrl.envs import EnvBase, StepCounter

import graphrl as gr
from graphrl.ragged.tensor import store_and_index
from graphrl.storage import files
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
    assert loaded.spec == make_env().observation_spec["graph"]
    assert collated(gr.RolloutDataset(path)).num_graphs == 18


def test_a_file_is_mapped_and_holds_each_graph_once(tmp_path):
    env, path = Drift(), tmp_path / "steps.safetensors"
    env.set_seed(1)
    steps = env.rollout(6)
    gr.save_rollout(path, steps, env)
    loaded = gr.load_rollout(path).steps
    assert store_and_index(loaded["graph", "x"])[0].count == len(steps) + 1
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


def test_steps_that_are_no_tensordict_are_refused_by_their_type(tmp_path):
    env, steps = recorded(Drift, steps=2)
    with pytest.raises(TypeError, match="got Rollout"):
        gr.save_rollout(tmp_path / "f", gr.Rollout.of(steps, env))
    with pytest.raises(TypeError, match=r"got list.*lazy_stack"):
        gr.RolloutDataset(list(steps), env)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda b: b[:-9], "truncated"),
        (lambda b: b[:-1] + bytes([b[-1] ^ 1]), "corrupt"),
        (lambda b: re.sub(rb'"version":"\d"', b'"version":"9"', b), "version 9"),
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
def test_agent_maps_and_returns_follow_each_trajectory(seed):
    env, steps = recorded(Churn, seed, envs=1, steps=12)
    batch = collated(gr.RolloutDataset(steps, env, gamma=0.5))
    maps = gr.GraphBatcher(env.observation_spec)(steps).agents["agents"]
    assert [t.tolist() for t in maps] == [batch[f"agents_{n}"].tolist() for n in maps._fields]
    expected = []
    for t, slot in steps["agents", "mask"][0].nonzero().tolist():
        rewards, done = (
            steps["next", "agents", n][0, t:, slot, 0].tolist() for n in ("reward", "done")
        )
        own = rewards[: done.index(True) + 1] if any(done) else rewards
        expected.append(
            (pytest.approx(sum(r / 2**k for k, r in enumerate(own)), abs=1e-5), any(done))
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


def three_steps():
    graphs = [gr.Observation({"x": [t], "edge_index": []}) for t in range(4)]
    outcomes = [gr.Outcome(1), gr.Outcome(2), gr.Outcome(4, True)]
    return Scripted(graphs, outcomes, action=gr.SelectNode())


def test_time_is_the_axis_of_that_name(tmp_path):
    env, path = gr.vectorize(three_steps, 2), tmp_path / "f"
    steps = env.rollout(3).transpose(0, 1)
    gr.save_rollout(path, steps[:1], env, append=True)
    gr.save_rollout(path, steps[1:], env, append=True)
    assert gr.load_rollout(path).steps.names == ["time", None]
    lazy = lazy_stack([three_steps().rollout(3) for _ in range(2)], 1)
    for dataset in (gr.RolloutDataset(path), *(gr.RolloutDataset(s, env) for s in (steps, lazy))):
        assert collated(dataset).returns.tolist() == [7, 7, 6, 6, 4, 4]
    with pytest.raises(ValueError, match="Time is axis 0"):
        gr.save_rollout(path, env.rollout(2), env, append=True)


def test_agents_returns_are_the_same_with_time_first():
    env, steps = recorded(Churn)
    last, first = (gr.RolloutDataset(s, env) for s in (steps, steps.transpose(0, 1)))
    assert [first[2 * t + e].agents_returns.tolist() for e in range(2) for t in range(9)] == [
        item.agents_returns.tolist() for item in last
    ]


@pytest.mark.parametrize("make_env", [Drift, Churn, puzzles.Doors, puzzles.Toll])
@pytest.mark.parametrize("nothing", [(slice(None), slice(0)), slice(0), (0, slice(0))])
def test_no_steps_make_an_empty_dataset(make_env, nothing, tmp_path):
    env, steps = recorded(make_env, steps=2)
    gr.save_rollout(tmp_path / "f", steps[nothing], env)
    assert len(gr.RolloutDataset(tmp_path / "f")) == 0
    assert len(gr.RolloutDataset(steps[nothing], env)) == 0


def test_steps_are_appended_to_none_and_none_to_steps(tmp_path):
    env, steps = recorded(Drift)
    for piece in (steps[:, :0], steps, steps[:, :0]):
        gr.save_rollout(tmp_path / "f", piece, env, append=True)
    assert as_lists(gr.load_rollout(tmp_path / "f").steps) == as_lists(steps)


def test_an_empty_slice_of_unpacked_steps_is_an_empty_dataset():
    for env in (Drift(), three_steps()):
        env.set_seed(1)
        assert len(gr.RolloutDataset(env.rollout(6)[:0], env)) == 0


def test_rows_of_width_zero_keep_their_number(tmp_path):
    env, rows = three_steps(), gr.Ragged.from_list([torch.ones(n, 0) for n in (2, 5, 9)])
    gr.save_rollout(tmp_path / "f", env.rollout(3).set("rows", rows), env)
    assert gr.load_rollout(tmp_path / "f").steps["rows"].lengths().tolist() == [2, 5, 9]


def append_ten_times(path, env, steps, start):
    start.wait()
    for _ in range(10):
        gr.save_rollout(path, steps, env, append=True)


def test_two_processes_append_to_one_file(tmp_path):
    (env, steps), path = recorded(Churn, envs=1, steps=5), tmp_path / "f"
    (tmp_path / "link").symlink_to(path)
    context = multiprocessing.get_context("fork")
    start = context.Barrier(2)
    writers = [
        context.Process(target=append_ten_times, args=(own, env, steps, start))
        for own in (path, tmp_path / "link")
    ]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    assert as_lists(gr.load_rollout(path).steps[0]) == as_lists(steps[0]) * 20


def test_a_write_follows_a_link_and_keeps_the_permissions(tmp_path):
    (env, steps), storage = recorded(Drift), gr.GraphStorage(3)
    link, target = tmp_path / "steps.safetensors", tmp_path / "elsewhere" / "target"
    link.symlink_to(target)
    gr.save_rollout(link, steps, env)
    target.chmod(0o600)
    gr.save_rollout(link, steps, env, append=True)
    assert gr.load_rollout(target).steps.batch_size == (2, 18)
    storage[0] = steps[0, 0]
    storage.dumps(tmp_path)
    assert files.read_file(target, "buffer")[0]["columns"]["count"] == 1
    assert link.is_symlink()
    assert target.stat().st_mode & 0o777 == 0o600


@pytest.fixture
def windows(monkeypatch):
    """Refuses to replace a file that is mapped. The garbage collector does not come to help."""
    replace = Path.replace

    def refusing(scratch, target):
        if str(target) in {region.path for region in psutil.Process().memory_maps()}:
            raise PermissionError(f"{target} is mapped.")
        return replace(scratch, target)

    monkeypatch.setattr(Path, "replace", refusing)
    gc.disable()
    yield
    gc.enable()


def test_no_file_is_replaced_while_we_map_it(windows, tmp_path):
    (env, steps), path, storage = recorded(Drift), tmp_path / "f", gr.GraphStorage(18)
    for _ in range(2):
        gr.save_rollout(path, steps, env, append=True)

    storage[torch.arange(18)] = steps.reshape(-1)
    storage.dumps(tmp_path)
    storage.loads(tmp_path)
    storage.dumps(tmp_path)

    files.write_file(tmp_path / "last", "checkpoint", {}, {"weight": torch.ones(3)})
    files.write_file(
        tmp_path / "last", "checkpoint", *files.read_file(tmp_path / "last", "checkpoint")
    )

    held = gr.load_rollout(path)
    with pytest.raises(PermissionError):
        gr.save_rollout(path, steps, env, append=True)
    assert held.steps.batch_size == (2, 18)
    del held
    gr.save_rollout(path, steps, env, append=True)


def test_large_steps_are_packed_in_order_and_a_fault_is_placed_among_all():
    sizes = [150_000, 3, 150_000, 150_000, 200_000, 3]
    graphs = [
        TensorDict(x=torch.full((n, 1), n / 4), edge_index=torch.zeros(2, n, dtype=torch.int64))
        for n in sizes
    ]
    steps = lazy_stack(
        [lazy_stack([TensorDict(graph=g) for g in graphs[t : t + 2]]) for t in (0, 2, 4)], 1
    )
    batcher = gr.GraphBatcher(PLAIN)
    x = batcher.pack(steps)["graph", "x"]
    assert [(len(own), own[0].item()) for own in x.transpose(0, 1).to_list()] == [
        (n, n / 4) for n in sizes
    ]
    assert store_and_index(x)[0].count == 3
    graphs[5]["edge_index"][0, 0] = 3
    with pytest.raises(ValueError, match=r"In graph \[1, 2\]"):
        batcher.pack(steps)


class Dense(EnvBase):
    """Three steps. A lone boss gets the root's reward, t, and worker i its own, 10 * (i + 1)."""

    def __init__(self):
        super().__init__()
        self.observation_spec = Composite(
            boss=Composite(observation=Unbounded((1, 3)), shape=(1,)),
            workers=Composite(observation=Unbounded((2, 1)), shape=(2,)),
        )
        self.action_spec = Composite(
            boss=Composite(action=Categorical(3, (1,)), shape=(1,)),
            workers=Composite(action=Categorical(2, (2,)), shape=(2,)),
        )
        self.full_reward_spec = Composite(
            reward=Unbounded((1,)), workers=Composite(reward=Unbounded((2, 1)), shape=(2,))
        )

    def _reset(self, tensordict):
        self.t = 0
        return self.observation_spec.rand()

    def _step(self, tensordict):
        self.t += 1
        out = self.observation_spec.rand()
        out["reward"] = torch.tensor([float(self.t)])
        out["workers", "reward"] = torch.tensor([[10.0], [20.0]])
        out["done"] = out["terminated"] = torch.tensor([self.t == 3])
        return out

    def _set_seed(self, seed):
        pass


def dense_groups():
    return Dense().append_transform(gr.ProximityGraph(position=None))


def test_dense_groups_get_their_own_reward_or_the_roots(tmp_path):
    env, steps = recorded(dense_groups, steps=4)
    gr.save_rollout(tmp_path / "f", steps, env)
    for dataset in (gr.RolloutDataset(steps, env), gr.RolloutDataset(tmp_path / "f")):
        batch = collated(dataset)
        assert batch.boss_returns.tolist() == [6, 5, 3, 1] * 2
        assert batch.workers_returns.tolist() == [30, 60, 20, 40, 10, 20, 10, 20] * 2
        assert batch.boss_finished.tolist() == [True, True, True, False] * 2


def test_a_return_does_not_pass_to_the_next_agent_in_a_slot():
    env, steps = recorded(dense_groups, envs=1, steps=3)
    steps["workers", "id"][0, 2, 0] = 7
    steps["next", "workers", "id"][0, 1:, 0] = 7
    batch = collated(gr.RolloutDataset(steps, env))
    assert batch.workers_returns.tolist() == [20, 60, 10, 40, 10, 20]
    assert batch.workers_finished.all()


def test_a_step_limit_at_the_root_finishes_the_agents_returns():
    def limited():
        env = cast([seen({"a": 0})] * 4, [gr.Outcome({"a": 1})] * 3)
        return env.append_transform(StepCounter(2))

    env, steps = recorded(limited, envs=1, steps=3)
    batch = collated(gr.RolloutDataset(steps, env))
    assert batch.agents_returns.tolist() == [2, 1, 1]
    assert batch.agents_finished.tolist() == [True, True, False]


def test_reward_and_done_are_all_that_a_dataset_needs_under_next():
    env = cast([seen({"a": 0})] * 4, [gr.Outcome({"a": 1}, t == 2) for t in range(3)])
    steps = env.rollout(3)
    steps["next"] = steps["next"].select("done", ("agents", "reward"), ("agents", "done"))
    assert collated(gr.RolloutDataset(steps, env)).agents_returns.tolist() == [3, 2, 1]


class Growing(EnvBase):
    """Observes a PyG ``Data`` of t + 1 nodes with the value t, for three steps."""

    def __init__(self):
        super().__init__()
        self.observation_spec = Composite(graph=NonTensor(shape=()))
        self.action_spec = Categorical(2)
        self.reward_spec = Unbounded((1,))

    def _observe(self):
        x, edges = torch.full((self.t + 1, 1), float(self.t)), torch.tensor([[0], [self.t]])
        return TensorDict().set_non_tensor("graph", Data(x=x, edge_index=edges))

    def _reset(self, tensordict):
        self.t = 0
        return self._observe()

    def _step(self, tensordict):
        self.t += 1
        return self._observe().update({"reward": [1.0], "done": [self.t == 3]})

    def _set_seed(self, seed):
        pass


def test_pyg_objects_come_back_from_a_file_and_a_saved_buffer(tmp_path):
    env, steps = recorded(lambda: Growing().append_transform(gr.PackGraphs(PLAIN)), 0, 1, 3)
    gr.save_rollout(tmp_path / "f", steps, env)
    buffer = ReplayBuffer(storage=gr.GraphStorage(3))
    buffer.extend(steps[0])
    buffer.dumps(tmp_path)
    buffer.loads(tmp_path)
    for dataset in (gr.RolloutDataset(tmp_path / "f"), gr.RolloutDataset(buffer[:], env)):
        batch = collated(dataset)
        assert batch.x.flatten().tolist() == [0, 1, 1, 2, 2, 2]
        assert batch.edge_index.tolist() == [[0, 1, 3], [0, 2, 5]]
        assert batch.returns.tolist() == [3, 2, 1]
    buffer.empty()
    buffer.extend(steps[0].set("second", Growing().rollout(3).get("graph")))
    with pytest.raises(ValueError, match="PackGraphs"):
        buffer.dumps(tmp_path)


def test_a_bfloat16_field_is_saved_and_collated(tmp_path):
    class Coarse(gr.GraphEnv):
        def __init__(self):
            spec = gr.GraphSpec(nodes={"x": Unbounded((1,), dtype=torch.bfloat16)})
            super().__init__(spec, action=gr.SelectNode())

        def new_episode(self):
            self.x = [[0.5]]

        def observe(self):
            return gr.Observation({"x": self.x, "edge_index": []})

        def act(self, action):
            self.x = [*self.x, [-3.0]]
            return gr.Outcome(1.0)

    env = Coarse()
    gr.save_rollout(tmp_path / "f", env.rollout(2), env)
    x = collated(gr.RolloutDataset(tmp_path / "f")).x
    assert (x.dtype, x.flatten().tolist()) == (torch.bfloat16, [0.5, 0.5, -3])


def test_a_run_resumes_and_loads_without_keeping_its_checkpoint_mapped(windows, tmp_path):
    algorithm = gr.PPO(frames_per_batch=8, epochs=1)
    options = {"out": tmp_path, "num_envs": 1, "validations": 0}
    gr.train(three_steps, algorithm, frames=8, **options)
    held = gr.load_run(tmp_path, checkpoint="last")
    resumed = gr.train(three_steps, algorithm, frames=16, resume=True, **options)
    assert (held.frames, resumed.frames) == (8, 16)


def test_a_tilde_means_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    env, steps = recorded(Drift, steps=2)
    for _ in range(2):
        gr.save_rollout("~/data/steps", steps, env, append=True)
    assert gr.load_rollout("~/data/steps").steps.shape == (2, 4)
    assert len(gr.RolloutDataset("~/data/steps")) == 8
    saved, loaded = gr.GraphStorage(8, scratch_dir="~/scratch"), gr.GraphStorage(8)
    ReplayBuffer(storage=saved).extend(steps.reshape(-1))
    saved.dumps("~/buffer")
    loaded.loads("~/buffer")
    assert len(loaded) == 4
    folders = {path.relative_to(tmp_path).as_posix() for path in tmp_path.glob("*/*")}
    assert folders == {"home/data", "home/scratch", "home/buffer"}


def test_a_write_that_fails_does_not_harm_another_to_the_same_file(tmp_path):
    with files.replacing(tmp_path / "file") as first:
        first.write_text("whole")
        with pytest.raises(ZeroDivisionError), files.replacing(tmp_path / "file") as second:
            second.write_text(f"half {1 / 0}")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["whole"]


def test_an_item_has_the_extras_the_values_and_the_next_graph():
    env = gr.vectorize(Drift, 2)
    env.set_seed(0)
    played = gr.GraphCritic(env)(env.rollout(6, break_when_any_done=False))
    played["x"] = torch.arange(12.0).view(2, 6)  # which the graph has too
    pairs = DataLoader(gr.RolloutDataset(played, env, next_graph=True), batch_size=12)
    batch, following = next(iter(pairs))
    flat, batcher = played.reshape(-1), gr.GraphBatcher(env.observation_spec)
    assert batch.state_value.equal(flat["state_value"][:, 0])
    assert not batch.state_value.requires_grad
    assert batch.step_x.tolist() == list(range(12))
    assert batch.terminated.equal(flat["next", "terminated"][:, 0])
    assert batch.note == [f"{count} nodes" for count in flat["graph", "x"].lengths().tolist()]
    for name in ("x", "edge_index", "parent", "clock", "batch"):
        assert following[name].equal(batcher(flat["next"]).data[name])


def test_a_groups_other_entries_have_a_row_for_each_acting_agent():
    env = gr.vectorize(Churn, 2)
    env.set_seed(0)
    played = env.rollout(6, gr.GraphActor(env), break_when_any_done=False).reshape(-1)
    batch, following = next(iter(DataLoader(gr.RolloutDataset(played, env, next_graph=True), 12)))
    acts, ids = played["agents", "mask"], played["next", "agents", "id"]
    assert batch.agents_action_log_prob.equal(played["agents", "action_log_prob"][acts])
    assert batch.agents_terminated.equal(played["next", "agents", "terminated"][acts][:, 0])
    assert following.agents_id.equal(ids[ids != -1])


def test_a_worker_maps_the_file_and_gets_no_copy_of_its_graphs(tmp_path):
    env, path = gr.vectorize(Drift, 2), tmp_path / "steps"
    gr.save_rollout(path, env.rollout(300, break_when_any_done=False), env)
    dataset = gr.RolloutDataset(path, gamma=0.5)[5:]
    sent = ForkingPickler.dumps(dataset)
    assert len(sent) < path.stat().st_size / 10
    assert pickle.loads(sent)[3].returns == dataset[3].returns
    sent = ForkingPickler.dumps(dataset)
    gr.save_rollout(path, env.rollout(1), env)
    with pytest.raises(RuntimeError, match="has changed"):
        pickle.loads(sent)[3]
