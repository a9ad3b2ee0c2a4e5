"""Buffer files whose context is ragged, and the pickles of storages, rollouts and datasets."""

import json
import pickle
from pathlib import Path

import pytest
import torch
from torchrl.data import Categorical, TensorDictReplayBuffer, Unbounded

import graphrl as gr
from graphrl.agents.as_json import dump_env_schema
from tests.support import RICH, as_lists

BUFFERS = Path(__file__).with_name("v4") / "buffers"
EXPECTED = json.loads((BUFFERS / "expected.json").read_text())
PICKLES = BUFFERS.with_name("pickles")
PICKLED_STEPS = json.loads((PICKLES / "expected.json").read_text())["steps"]
SPECS = {
    "unpacked": RICH,
    "unpacked_typed": gr.HeteroGraphSpec(
        nodes={"a": {"x": 2}, "b": {"x": 1}},
        edges={("a", "to", "b"): {}},
        context={"map": Unbounded((2, 3)), "phase": Categorical(3)},
    ),
}


def plain_values(steps):
    return json.loads(json.dumps(as_lists(steps), default=str))


@pytest.mark.parametrize("name", SPECS)
def test_with_its_spec_a_buffer_opens_as_packed_steps_and_takes_more(name):
    storage, batcher = gr.GraphStorage(4, spec=SPECS[name]), gr.GraphBatcher(SPECS[name])
    storage.loads(BUFFERS / name)
    storage[3] = batcher.unpack(storage[:])[0]
    assert plain_values(storage[:]) == EXPECTED[name] + EXPECTED[name][:1]
    assert batcher(storage[:]).data.num_graphs == 4


@pytest.mark.parametrize("name", SPECS)
def test_without_its_spec_a_buffer_opens_whole_and_batching_asks_for_the_spec(name):
    storage = gr.GraphStorage(4)
    storage.loads(BUFFERS / name)
    assert plain_values(storage[:]) == EXPECTED[name]
    with pytest.raises(ValueError, match=r"is context.*pass spec="):
        gr.GraphBatcher(SPECS[name])(storage[torch.arange(3)])


def unpickle(name):
    if name.endswith(".pt"):
        return torch.load(PICKLES / name, weights_only=False)
    return pickle.loads((PICKLES / name).read_bytes())


def assert_same_items(found, expected):
    assert len(found) == 2
    for old, new in zip(found, expected, strict=True):  # a new item may have further entries
        for store, other in zip(old.stores, new.stores, strict=True):
            torch.testing.assert_close(dict(store), {name: other[name] for name in store})


@pytest.mark.parametrize(
    "name", ["storage_with_spec.pkl", "storage_packed.pt", "storage_unpacked.pkl"]
)
def test_a_pickled_storage_opens_whole_and_takes_more(name):
    storage = unpickle(name)
    assert plain_values(storage[:]) == PICKLED_STEPS
    storage[3] = unpickle("packed_steps.pkl")[0]
    again, with_spec = pickle.loads(pickle.dumps(storage)), gr.GraphStorage(4, spec=RICH)
    with_spec.load_state_dict(again.state_dict())
    assert plain_values(with_spec[:]) == PICKLED_STEPS + PICKLED_STEPS[:1]
    assert gr.GraphBatcher(RICH)(with_spec[:]).data.num_graphs == 4


def test_a_pickled_empty_storage_takes_steps():
    storage = unpickle("storage_empty.pkl")
    assert storage[:].batch_size == (0,)
    storage[torch.arange(3)] = unpickle("packed_steps.pkl")
    assert plain_values(storage[:]) == PICKLED_STEPS


@pytest.mark.parametrize("name", ["buffer_with_spec.pt", "buffer_without_spec.pkl"])
def test_a_pickled_buffer_goes_on_at_its_cursor(name):
    buffer, (spec, batcher) = unpickle(name), unpickle("spec_and_batcher.pkl")
    assert spec == RICH
    assert plain_values(buffer.storage[:].exclude("index")) == PICKLED_STEPS
    steps = unpickle("packed_steps.pkl")[:2]
    buffer.extend(batcher.unpack(steps) if name == "buffer_with_spec.pt" else steps)
    expected = [PICKLED_STEPS[number] for number in (1, 1, 2, 0)]
    assert plain_values(buffer.storage[:].exclude("index")) == expected
    if name == "buffer_without_spec.pkl":  # its context is ragged, and its transform packs
        with pytest.raises(ValueError, match=r"is context.*load_state_dict"):
            buffer.sample()
        state = buffer.state_dict()
        buffer = TensorDictReplayBuffer(storage=gr.GraphStorage(4, spec=spec), batch_size=2)
        buffer.load_state_dict(state)
    assert batcher(buffer.sample()).data.num_graphs == 2


@pytest.mark.parametrize("name", ["parts", "fleet", "duel"])
def test_a_pickled_rollout_equals_its_file(name):
    found, saved = unpickle(f"rollout_{name}.pt"), gr.load_rollout(PICKLES / f"{name}.safetensors")
    assert as_lists(found.steps) == as_lists(saved.steps)
    assert dump_env_schema(found.env_schema) == dump_env_schema(saved.env_schema)
    waits = [[group.may_wait for group in each.env_schema.groups] for each in (found, saved)]
    assert waits[0] == waits[1]
    assert_same_items(gr.RolloutDataset(found), gr.RolloutDataset(saved))


def test_a_pickled_dataset_and_a_rollout_that_a_user_built_open():
    saved, built = gr.load_rollout(PICKLES / "fleet.safetensors"), unpickle("rollout_built.pkl")
    assert (built.spec, as_lists(built.steps)) == (saved.spec, as_lists(saved.steps))
    assert_same_items(unpickle("dataset_fleet.pt"), gr.RolloutDataset(saved))
