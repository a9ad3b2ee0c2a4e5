"""Buffers that a storage without a spec wrote from unpacked steps. Their context is ragged."""

import json
from pathlib import Path

import pytest
import torch
from torchrl.data import Categorical, Unbounded

import graphrl as gr
from tests.support import RICH, as_lists

BUFFERS = Path(__file__).with_name("v4") / "buffers"
EXPECTED = json.loads((BUFFERS / "expected.json").read_text())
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
