import pickle
import subprocess
import sys
import tempfile

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from tensordict import TensorDict, lazy_stack
from torchrl.data import (
    PrioritizedSampler,
    RandomSampler,
    ReplayBuffer,
    SamplerWithoutReplacement,
    SliceSampler,
    TensorDictReplayBuffer,
)

import graphrl as gr
from graphrl.data import files
from graphrl.data.packing import pack_without_spec
from graphrl.data.ragged import parts
from graphrl.tasks import JobShop
from tests.support import PLAIN, RICH, Drift, as_lists, plain, sizes, transitions

pack = gr.GraphBatcher(RICH).pack


def buffer_of(size, **options):
    return ReplayBuffer(storage=gr.GraphStorage(size, **options))


def counts(steps, *path):
    return steps[*path, "graph", "x"].lengths().tolist()


class AgainstAList(RuleBasedStateMachine):
    @initialize(size=st.integers(1, 7), disk=st.booleans())
    def start(self, size, disk):
        self.folder = tempfile.TemporaryDirectory()
        self.make = lambda: buffer_of(size, scratch_dir=self.folder.name if disk else None)
        self.size, self.buffer, self.model, self.cursor, self.held = size, self.make(), {}, 0, []

    def teardown(self):
        if hasattr(self, "folder"):
            self.folder.cleanup()

    @rule(nodes=sizes, packed=st.booleans(), repeats=st.integers(1, 2), singly=st.booleans())
    def write(self, nodes, packed, repeats, singly):
        steps = transitions(nodes)
        steps = lazy_stack(
            [step.exclude(("graph", "clock"), ("next", "graph", "clock")) for step in steps]
            * repeats
        )
        given = pack_without_spec(steps) if packed else steps
        _ = [self.buffer.add(step) for step in given] if singly else self.buffer.extend(given)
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
    buffer, steps = buffer_of(3), transitions([3, 5, 1, 4])
    for step in steps:
        buffer.add(step)
    assert (counts(buffer[:]), counts(buffer[:], "next")) == ([4, 5, 1], [5, 6, 2])
    assert as_lists(pack(buffer[:])) == as_lists(steps[[3, 1, 2]])


def test_a_saved_buffer_goes_on_in_a_new_process(tmp_path):
    buffer, steps = buffer_of(3), pack(transitions([3, 0, 5, 2]))
    buffer.extend(steps[:3])
    buffer.dumps(tmp_path / "saved")
    code = (
        "import pickle, sys, graphrl as gr; from torchrl.data import ReplayBuffer;"
        "b = ReplayBuffer(storage=gr.GraphStorage(3)); b.loads(sys.argv[1]);"
        "b.add(pickle.load(sys.stdin.buffer)); pickle.dump(b[:], sys.stdout.buffer)"
    )
    command = [sys.executable, "-c", code, tmp_path / "saved"]
    out = subprocess.check_output(command, input=pickle.dumps(steps[3]))
    assert as_lists(pickle.loads(out)) == as_lists(steps[[3, 1, 2]])


@pytest.mark.parametrize("index", [slice(None), torch.tensor([0, 1]), 0])
def test_writing_into_a_sample_or_the_input_leaves_the_buffer_alone(index):
    buffer, steps = buffer_of(3), transitions([3, 5])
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
        assert sample["t"].view(4, 2).diff().eq(1).all()


def test_unpacked_typed_graphs_are_stored():
    env = JobShop(3, 3)
    batcher, steps = gr.GraphBatcher(env.observation_spec), env.rollout(3).reshape(-1)
    buffer = buffer_of(5)
    buffer.extend(batcher.unpack(steps))
    assert as_lists(batcher.pack(buffer[:])) == as_lists(steps)


@pytest.mark.parametrize("size", [1, 7, 300])
def test_a_topology_and_a_next_graph_are_stored_once(size):
    graphs = [plain([t] * 4, [[0, 1, 2], [1, 2, 3]]) for t in range(601)]
    steps = lazy_stack(
        [TensorDict(graph=graphs[t], next={"graph": graphs[t + 1]}) for t in range(600)]
    )
    buffer = buffer_of(600)
    for piece in gr.GraphBatcher(PLAIN).pack(steps).split(size):
        buffer.extend(piece)
    stored = buffer.storage[:]["graph"]
    assert (parts(stored["x"])[0].rows, parts(stored["edge_index"])[0].rows) == (601 * 4, 3)


def test_memory_follows_the_live_graphs_through_many_wraps():
    buffer = buffer_of(200)
    for _ in range(100):
        steps = pack(transitions([20] * 10))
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
    buffer, steps = buffer_of(4), transitions([3, 5, 1, 4])
    buffer.extend(forms[0](steps[:2]))
    buffer.extend(forms[1](steps[2:]))
    assert as_lists(pack(buffer[:])) == as_lists(steps)
