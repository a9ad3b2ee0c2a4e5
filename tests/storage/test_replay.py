import copy
import errno
import pickle
import tempfile

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from tensordict import TensorDict, TensorDictBase, lazy_stack
from torch_geometric.data import Data
from torchrl.data import (
    Composite,
    PrioritizedSampler,
    PrioritizedSliceSampler,
    RandomSampler,
    ReplayBuffer,
    SamplerWithoutReplacement,
    SliceSampler,
    SliceSamplerWithoutReplacement,
    TensorDictMaxValueWriter,
    TensorDictReplayBuffer,
)

import graphrl as gr
from graphrl.ragged.tensor import store_and_index
from graphrl.storage import files
from graphrl.storage.pool import Allocator
from graphrl.tasks import JobShop
from tests import puzzles
from tests.support import PLAIN, RICH, Drift, as_lists, plain, randomize, sizes, transitions

pack = gr.GraphBatcher(RICH).pack


def buffer_of(size, **options):
    return ReplayBuffer(storage=gr.GraphStorage(size, **options))


def counts(steps, *path):
    return steps[*path, "graph", "x"].lengths().tolist()


class AgainstAList(RuleBasedStateMachine):
    @initialize(size=st.integers(1, 7), disk=st.booleans(), spec=st.sampled_from([RICH, None]))
    def start(self, size, disk, spec):
        self.spec = spec
        self.folder = tempfile.TemporaryDirectory()
        self.make = lambda: buffer_of(
            size, spec=spec, scratch_dir=self.folder.name if disk else None
        )
        self.size, self.buffer, self.model, self.cursor, self.held = size, self.make(), {}, 0, []

    def teardown(self):
        if hasattr(self, "folder"):
            self.folder.cleanup()

    @rule(nodes=sizes, packed=st.booleans(), repeats=st.integers(1, 2), singly=st.booleans())
    def write(self, nodes, packed, repeats, singly):
        steps = lazy_stack(list(transitions(nodes)) * repeats)
        written = pack(steps) if packed or self.spec is None else steps
        _ = [self.buffer.add(step) for step in written] if singly else self.buffer.extend(written)
        for step in as_lists(steps):
            self.model[self.cursor], self.cursor = step, (self.cursor + 1) % self.size

    @precondition(lambda self: self.model)
    @rule(picks=st.lists(st.integers(0, 6), max_size=5))
    def select(self, picks):
        index = [pick % len(self.model) for pick in picks]
        found = self.buffer.storage[torch.tensor(index, dtype=torch.int64)]
        assert found.batch_size == (len(index),)
        assert not index or as_lists(found) == [self.model[i] for i in index]

    @precondition(lambda self: self.model)
    @rule()
    def hold_a_slice(self):
        self.held = [(self.buffer.storage[:], list(self.model.values()))]

    @precondition(lambda self: self.model)
    @rule(pick=st.integers(0, 6), ragged=st.booleans())
    def edit(self, pick, ragged):
        slot, key = pick % len(self.model), ("next", "graph", "x") if ragged else ("next", "reward")
        step = self.buffer[slot]
        new = torch.randn_like(step[key].concat() if ragged else step[key])
        step[key] = gr.Ragged.from_list([new])[0] if ragged else new
        self.buffer.set_at_(key, step[key], slot)
        self.model[slot] = as_lists(step)

    @rule()
    def reload(self):
        self.buffer.dumps(f"{self.folder.name}/saved")
        self.buffer = self.make()
        self.buffer.loads(f"{self.folder.name}/saved")

    @invariant()
    def agrees(self):
        assert len(self.buffer) == len(self.model)
        assert not self.model or as_lists(self.buffer.storage[:]) == list(self.model.values())
        for steps, expected in self.held:
            assert as_lists(steps) == expected


TestAgainstAList = AgainstAList.TestCase
TestAgainstAList.settings = settings(max_examples=30, stateful_step_count=16)


def test_a_fourth_graph_replaces_the_oldest_exactly():
    buffer, steps = buffer_of(3, spec=RICH), transitions([3, 5, 1, 4])
    for step in steps:
        buffer.add(step)
    assert (counts(buffer[:]), counts(buffer[:], "next")) == ([4, 5, 1], [5, 6, 2])
    assert as_lists(buffer[:]) == as_lists(steps[[3, 1, 2]])


def test_a_saved_buffer_goes_on_where_it_stopped(tmp_path):
    buffer, steps = buffer_of(3), pack(transitions([3, 0, 5, 2]))
    buffer.extend(steps[:3])
    buffer.dumps(tmp_path / "saved")
    (loaded := buffer_of(3)).loads(tmp_path / "saved")
    loaded.add(steps[3])
    assert as_lists(pickle.loads(pickle.dumps(loaded[:]))) == as_lists(steps[[3, 1, 2]])


@pytest.mark.parametrize("index", [slice(None), torch.tensor([0, 1]), 0])
def test_writing_into_a_sample_or_the_input_leaves_the_buffer_alone(index):
    buffer, steps = buffer_of(3, spec=RICH), transitions([3, 5])
    buffer.extend(steps)
    expected, sample = as_lists(buffer[:]), buffer[index]
    sample["next", "reward"].zero_()
    sample["graph", "x"].zero_()
    steps[0]["graph", "x"].zero_()
    assert as_lists(buffer[:]) == expected


@pytest.mark.parametrize(
    "sampler",
    [
        RandomSampler,
        SamplerWithoutReplacement,
        lambda: PrioritizedSampler(40, 0.6, 0.4),
        lambda: SliceSampler(slice_len=2, end_key=("next", "done"), strict_length=True),
        lambda: SliceSamplerWithoutReplacement(slice_len=2, end_key=("next", "done")),
        lambda: PrioritizedSliceSampler(40, 0.6, 0.4, slice_len=2, end_key=("next", "done")),
    ],
)
def test_stock_samplers_return_whole_steps_with_their_text(sampler, tmp_path):
    env = gr.vectorize(Drift, 1)
    env.set_seed(0)
    steps = env.rollout(30, break_when_any_done=False).reshape(-1).set("t", torch.arange(30))
    first, second = (
        TensorDictReplayBuffer(storage=gr.GraphStorage(40), sampler=sampler(), batch_size=8)
        for _ in range(2)
    )
    first.extend(steps)
    first.dumps(tmp_path)
    second.loads(tmp_path)
    sample = second.sample()
    keys = "graph", "note", "action", ("next", "graph"), ("next", "note")
    assert as_lists(sample.select(*keys)) == as_lists(steps[sample["t"]].select(*keys))
    if isinstance(second.sampler, SliceSampler):
        assert sample["t"].view(-1, 2).diff().eq(1).all()


def test_unpacked_typed_graphs_are_stored():
    env = JobShop(3, 3)
    batcher, steps = gr.GraphBatcher(env.observation_spec), env.rollout(3).reshape(-1)
    buffer = buffer_of(5, spec=env.observation_spec)
    buffer.extend(batcher.unpack(steps))
    assert as_lists(buffer[:]) == as_lists(steps)


@pytest.mark.parametrize(("size", "count"), [(1, 80), (7, 150), (300, 600)])
def test_a_topology_and_a_next_graph_are_stored_once(size, count):
    graphs = [plain([t] * 4, [[0, 1, 2], [1, 2, 3]]) for t in range(count + 1)]
    steps = lazy_stack(
        [TensorDict(graph=graphs[t], next={"graph": graphs[t + 1]}) for t in range(count)]
    )
    buffer = buffer_of(count)
    for piece in gr.GraphBatcher(PLAIN).pack(steps).split(size):
        buffer.extend(piece)
    stored = buffer.storage[:]["graph"]
    assert (
        store_and_index(stored["x"])[0].rows,
        store_and_index(stored["edge_index"])[0].rows,
    ) == ((count + 1) * 4, 3)


def test_memory_follows_the_live_graphs_through_many_wraps():
    buffer = buffer_of(200)
    for steps in [pack(transitions([20] * 10)) for _ in range(20)] * 5:
        buffer.extend(steps)
    leaves = steps.values(True, True)
    live = 20 * sum((x.concat() if isinstance(x, gr.Ragged) else x).nbytes for x in leaves)
    assert live < buffer.storage.nbytes < 1.45 * live


def test_bad_writes_and_reads_are_refused_and_change_nothing():
    buffer, steps = buffer_of(4), pack(transitions([3, 5]))
    buffer.extend(steps)
    with pytest.raises(ValueError, match=r"'next\.reward' is missing in these steps"):
        buffer.storage[:2] = steps.exclude(("next", "reward"))
    with pytest.raises(ValueError, match="reshape"):
        buffer.storage[:1] = steps.unsqueeze(0)
    with pytest.raises(IndexError, match="gap"):
        buffer.storage[3] = steps[0]
    with pytest.raises(IndexError, match="outside the 2"):
        buffer.storage[2]
    assert as_lists(buffer[:]) == as_lists(steps)


def test_an_interrupted_save_leaves_the_previous_one(tmp_path, monkeypatch):
    storage = gr.GraphStorage(3)
    storage[0] = pack(transitions([3]))[0]
    storage.dumps(tmp_path)
    storage[1] = pack(transitions([5]))[0]

    def interrupted(tensors, path, metadata):
        path.write_bytes(b"half")
        raise KeyboardInterrupt

    monkeypatch.setattr(files, "save_file", interrupted)
    with pytest.raises(KeyboardInterrupt):
        storage.dumps(tmp_path)
    storage.loads(tmp_path)
    assert counts(storage[:]) == [3]
    with pytest.raises(ValueError, match="max_size 3"):
        gr.GraphStorage(4).loads(tmp_path)


def test_a_state_dict_outlasts_later_writes():
    buffer = buffer_of(10)
    buffer.extend(steps := pack(transitions([9] * 10)))
    state = buffer.storage.state_dict()
    for _ in range(30):
        buffer.extend(pack(transitions([9])))
        later, later_steps = buffer.storage.state_dict(), as_lists(buffer[:])
        buffer.extend(pack(transitions([9])))
        (other := gr.GraphStorage(10)).load_state_dict(later)
        assert as_lists(other[:]) == later_steps
    buffer.storage.load_state_dict(state)
    assert as_lists(buffer[:]) == as_lists(steps)


@pytest.mark.parametrize("forms", [(pack, lambda s: s), (lambda s: s, pack)])
def test_packed_and_unpacked_steps_with_context_mix(forms):
    buffer, steps = buffer_of(4, spec=RICH), transitions([3, 5, 1, 4])
    buffer.extend(forms[0](steps[:2]))
    buffer.extend(forms[1](steps[2:]))
    assert as_lists(buffer[:]) == as_lists(steps)


def test_an_entry_that_has_varied_in_length_stays_ragged_when_its_lengths_agree():
    steps = lazy_stack(
        [s.set("path", torch.rand(len(s["graph", "x"]))) for s in transitions([3, 5])]
    )
    buffer = buffer_of(4, spec=RICH)
    buffer.extend(steps)
    buffer.add(steps[0])
    assert as_lists(buffer[:]) == as_lists(steps[[0, 1, 0]])


def as_objects(steps):
    def one(step):
        out = TensorDict(next=step["next"].exclude("graph"))
        for key in (("graph",), ("next", "graph")):
            out.set_non_tensor(key, Data(**step[key]))
        return out

    return lazy_stack([one(step) for step in steps])


def with_a_ragged_action(steps):
    return lazy_stack([s.set("action", gr.Ragged.from_list([s["graph", "x"]])[0]) for s in steps])


@pytest.mark.parametrize(
    "form", [lambda steps: steps, TensorDictBase.to_tensordict, as_objects, with_a_ragged_action]
)
def test_without_a_spec_unpacked_steps_are_refused(form):
    buffer, steps = buffer_of(4), transitions([3, 3])
    with pytest.raises(ValueError, match=r"not packed.*spec=env\.observation_spec"):
        buffer.extend(form(steps))
    buffer.extend(list(pack(steps)))
    assert as_lists(buffer[:]) == as_lists(steps)


@pytest.mark.parametrize("form", [lambda steps: steps, pack, as_objects])
def test_with_a_spec_every_form_is_stored_alike(form, tmp_path):
    buffer, steps = buffer_of(4, spec=RICH), transitions([3, 0, 1, 4])
    buffer.extend(form(steps[:3]))
    buffer.add(form(steps)[3])
    buffer.dumps(tmp_path)
    buffer.loads(tmp_path)
    assert as_lists(pickle.loads(pickle.dumps(buffer.storage))[:]) == as_lists(steps)
    assert buffer[:]["next", "graph", "clock"].shape == (4, 1)


def test_an_observation_spec_says_where_the_graph_is():
    buffer = buffer_of(4, spec=Composite(seen=Composite(net=RICH)))
    steps = lazy_stack([TensorDict(seen={"net": step["graph"]}) for step in transitions([3, 5])])
    buffer.extend(steps)
    assert as_lists(buffer[:]) == as_lists(steps)
    assert buffer[:]["seen", "net", "clock"].shape == (2, 1)


def test_graphs_that_break_the_spec_are_refused_and_nothing_is_lost():
    buffer, good, bad = buffer_of(4, spec=RICH), transitions([3, 5]), transitions([3, 5])
    bad[1]["next", "graph", "edge_index"][0, 0] = 6
    with pytest.raises(ValueError, match=r"'edge_index'.*6 nodes, .*got 6.*In graph 1"):
        buffer.extend(bad)
    buffer.extend(good)
    assert as_lists(buffer[:]) == as_lists(good)
    other = buffer_of(4, spec=PLAIN)
    with pytest.raises(ValueError, match=r"'x': expected shape \[N, 1\]"):
        other.extend(pack(good))
    with pytest.raises(ValueError, match=r"'x': expected shape \[N, 1\]"):
        other.storage.load_state_dict(buffer.storage.state_dict())
    with pytest.raises(TypeError, match="Expected a GraphSpec"):
        gr.GraphStorage(4, spec={"x": 1})


@pytest.mark.parametrize("key", [("next", "reward"), ("graph", "x"), "note"])
@pytest.mark.parametrize(
    ("edit", "changed"),
    [
        (lambda buffer, key, new: buffer.set_(key, new.get(key)), [0, 1, 2]),
        (lambda buffer, key, new: buffer.update_(new.select(key)), [0, 1, 2]),
        (lambda buffer, key, new: buffer.set_at_(key, new[1:].get(key), slice(1, 3)), [1, 2]),
        (lambda buffer, key, new: buffer.set_at_(key, new[2].get(key), 2), [2]),
        (lambda buffer, key, new: buffer.__setitem__(1, buffer[1].update(new[1].select(key))), [1]),
    ],
)
def test_edits_through_the_buffer_reach_the_stored_steps(edit, changed, key):
    old, new = (
        pack(
            lazy_stack([s.set("note", f"{age} {i}") for i, s in enumerate(transitions([3, 5, 1]))])
        )
        for age in ("old", "new")
    )
    buffer = buffer_of(5)
    buffer.extend(old)
    earlier = buffer[:]
    edit(buffer, key, new)
    edited = as_lists(old.exclude(key).update(new.select(key)))
    expected = [edited[i] if i in changed else step for i, step in enumerate(as_lists(old))]
    assert as_lists(buffer[:]) == expected
    assert as_lists(earlier) == as_lists(old)


def test_edits_of_a_copy_and_refused_edits_are_not_stored():
    buffer, steps = buffer_of(5), pack(transitions([3, 5]))
    buffer.extend(steps)
    buffer[:].set_(("next", "reward"), torch.ones(2, 1))
    with pytest.raises(KeyError):
        buffer.set_("unknown", torch.ones(2))
    buffer.set_(("graph", "clock"), steps["graph", "clock"])
    assert as_lists(buffer[:]) == as_lists(steps)


@pytest.fixture
def disk(monkeypatch):
    """Holds the size of the largest file that there is room for."""
    room, allocate = {"bytes": float("inf")}, Allocator.__call__

    def limited(self, shape, dtype):
        if torch.Size(shape).numel() * dtype.itemsize > room["bytes"]:
            raise OSError(errno.ENOSPC, "No space left on device")
        return allocate(self, shape, dtype)

    monkeypatch.setattr(Allocator, "__call__", limited)
    return room


@pytest.mark.parametrize("stored", [0, 2, 4])
@pytest.mark.parametrize("singly", [False, True])
def test_a_buffer_goes_on_after_a_full_disk(stored, singly, disk, tmp_path):
    buffer, steps = buffer_of(4, scratch_dir=tmp_path), pack(transitions([1, 2, 3, 4, 200, 5]))
    for step in steps[:stored]:
        buffer.add(step)
    disk["bytes"] = 0
    with pytest.raises(OSError, match="No space"):
        buffer.add(steps[4]) if singly else buffer.extend(steps[4:])
    assert len(buffer) == buffer.write_count == stored
    disk["bytes"] = float("inf")
    buffer.extend(steps[4:])
    order = {0: [4, 5], 2: [0, 1, 4, 5], 4: [4, 5, 2, 3]}[stored]
    assert as_lists(buffer[:]) == as_lists(steps[order])


def test_a_long_write_or_a_load_that_fails_halfway_adds_nothing(disk, tmp_path):
    steps = pack(transitions([1, 2, 5000]))
    buffer, long = buffer_of(400), steps[[1] * 299 + [2]]
    buffer.extend(steps[:1])
    (other := buffer_of(400)).extend(long)
    other.storage.dumps(tmp_path)
    disk["bytes"] = 20_000
    for write in (lambda: buffer.extend(long), lambda: buffer.storage.loads(tmp_path)):
        with pytest.raises(OSError, match="No space"):
            write()
        assert as_lists(buffer[:]) == as_lists(steps[:1])
    buffer.extend(steps[1:2])
    assert as_lists(buffer[:]) == as_lists(steps[:2])


def test_a_buffer_goes_on_after_refusing_steps():
    buffer, steps = buffer_of(9), pack(transitions([3, 5, 1]))
    buffer.extend(steps[:1])
    for bad in (
        steps.exclude(("next", "reward")),
        steps.exclude("next").expand(2, 3),
        torch.ones(2),
    ):
        with pytest.raises((ValueError, TypeError)):
            buffer.extend(bad)
    buffer.extend(steps[1:])
    assert as_lists(buffer[:]) == as_lists(steps)


@pytest.mark.parametrize("time_first", [False, True])
def test_rows_of_steps_are_stored_one_after_the_other(time_first):
    buffer, steps = buffer_of(9), pack(transitions([1, 2, 3, 4, 5, 6]))
    rows = steps.reshape(2, 3).refine_names(None, "time")
    starts = buffer.extend(rows.transpose(0, 1) if time_first else rows)
    assert starts.tolist() == ([0, 1, 2] if time_first else [0, 3])
    assert as_lists(buffer[:]) == as_lists(steps)


def test_rows_with_priorities_are_refused():
    buffer = TensorDictReplayBuffer(storage=gr.GraphStorage(9), sampler=PrioritizedSampler(9, 1, 1))
    steps = pack(transitions([1, 2, 3, 4])).set("td_error", torch.ones(4))
    with pytest.raises(ValueError, match="reshape"):
        buffer.extend(steps.reshape(2, 2))
    assert buffer.extend(steps).tolist() == [0, 1, 2, 3]


def test_prioritized_slices_may_be_cut_short_by_an_end():
    steps = pack(transitions([1, 2, 3, 4, 5]))
    steps["next", "done"] = torch.tensor([[False], [True], [False], [False], [True]])
    sampler = PrioritizedSliceSampler(
        9, 1, 1, slice_len=3, end_key=("next", "done"), strict_length=False
    )
    buffer = ReplayBuffer(storage=gr.GraphStorage(9), sampler=sampler, batch_size=3)
    buffer.extend(steps)
    assert {tuple(counts(buffer.sample())) for _ in range(30)} == {(1, 2), (3, 4, 5)}


def test_the_max_value_writer_keeps_the_best_steps():
    writer = TensorDictMaxValueWriter(rank_key="rank")
    buffer = TensorDictReplayBuffer(storage=gr.GraphStorage(2), writer=writer)
    for step in pack(transitions([1, 2, 3, 4])).set("rank", torch.tensor([5.0, 0, 9, 1])).split(2):
        buffer.extend(step)
    assert sorted(counts(buffer[:])) == [1, 3]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("width", [0, 1, 3])
def test_rows_of_each_width_come_back_from_a_saved_buffer(width, dtype, tmp_path):
    x = gr.Ragged.from_list([torch.randn(n, width, dtype=dtype) for n in (2, 5, 9)])
    steps, buffer = TensorDict(x=x, batch_size=[3]), buffer_of(3, scratch_dir=tmp_path)
    buffer.extend(steps)
    buffer.dumps(tmp_path)
    buffer.loads(tmp_path)
    assert as_lists(buffer[[0, 1, 2]]) == as_lists(steps)


def test_a_short_slice_and_a_copied_storage_stand_alone():
    buffer, steps = buffer_of(50), pack(transitions([10] * 50))
    buffer.extend(steps)
    assert store_and_index(buffer[:2]["graph", "x"])[0].rows == 2 * 10 + 2 * 11
    copied = copy.deepcopy(buffer.storage)
    buffer.extend(pack(transitions([3] * 50)))
    assert as_lists(copied[:]) == as_lists(steps)


def test_an_actors_memory_survives_a_saved_buffer_that_has_wrapped(tmp_path):
    env = gr.vectorize(puzzles.Recall, 2)
    env.set_seed(0)
    actor = randomize(gr.GraphActor(env, memory=True, encoder=gr.GraphEncoder(PLAIN, hidden=8)))
    steps = env.rollout(9, actor, break_when_any_done=False).reshape(-1)
    buffer = buffer_of(13)
    for piece in steps.split(6):
        buffer.extend(piece)
    buffer.dumps(tmp_path)
    (buffer := buffer_of(13)).loads(tmp_path)

    def error(stored):
        replayed = actor.get_dist(stored).log_prob(stored["agents", "action"])
        return (
            (replayed - stored["agents", "action_log_prob"])[stored["agents", "mask"]].abs().max()
        )

    assert as_lists(buffer[:]) == as_lists(steps[[*range(13, 18), *range(5, 13)]])
    shuffled = buffer[torch.randperm(13)]
    assert error(buffer[:]) < 1e-5
    assert error(shuffled) < 1e-5
    shuffled["agents", "memory"].zero_()
    assert error(shuffled) > 1e-2


def test_a_write_to_the_copy_of_all_steps_is_refused():
    buffer = TensorDictReplayBuffer(storage=gr.GraphStorage(8))
    buffer.extend(gr.vectorize(Drift, 2).rollout(1).reshape(-1))
    with pytest.raises(TypeError, match=r"buffer\.set_"):
        buffer["next", "reward"] = torch.ones(2, 1)
    twin = buffer[:].clone()
    twin["next", "reward"] = torch.full((2, 1), 7.0)
    assert 7 not in buffer["next", "reward"]


def test_slices_need_trajectory_ids_to_stay_in_one_env():
    played = gr.vectorize(Drift, 4).rollout(6, break_when_any_done=False)
    sampler = SliceSampler(slice_len=2)
    buffer = TensorDictReplayBuffer(storage=gr.GraphStorage(50), sampler=sampler)
    with pytest.raises(ValueError, match="traj_key"):
        buffer.extend(played)
    played["episode"] = torch.arange(4)[:, None].expand(4, 6)
    buffer.extend(played)
    first, second = buffer.sample(200)["episode"].view(-1, 2).T
    assert first.equal(second)
