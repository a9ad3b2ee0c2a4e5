import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch_geometric.utils import to_dense_batch

import graphrl as gr
from tests.formats.envs import CARRIES, EveryPart, Fleet
from tests.support import PLAIN, RICH, Churn, Foreign, as_lists, randomize, sizes, transitions

BATCHER = gr.GraphBatcher(RICH)


@given(sizes, st.integers(0, 3))
def test_padding_round_trips_and_equals_pygs(counts, spare):
    steps, most = transitions(counts), max(counts) + 1 + spare
    padded = BATCHER.to_padded(steps, max_nodes=most, max_edges=2 * most)
    assert not any(isinstance(leaf, gr.Ragged) for leaf in padded.values(True, True))
    assert padded["next", "graph", "edge_index"].shape == (len(counts), 2, 2 * most)
    data = BATCHER(steps["next"]).data
    x, mask = to_dense_batch(data.x, data.batch, max_num_nodes=most)
    assert torch.equal(padded["next", "graph", "x"], x)
    assert torch.equal(padded["next", "masks", "graph", "node"], mask)
    assert as_lists(BATCHER.from_padded(padded)) == as_lists(steps)


@given(sizes, st.sampled_from([torch.nan, -7.0, 1e9]))
def test_what_the_padding_holds_is_never_read(counts, junk):
    steps = transitions(counts)
    padded = BATCHER.to_padded(steps, 8, 16)
    graph, masks = padded["graph"], padded["masks", "graph"]
    graph["x"][~masks["node"]] = graph["edge_attr"][~masks["edge"]] = junk
    graph["kind"][~masks["node"]] = graph["parent"][~masks["node"]] = 99
    graph["edge_index"].transpose(1, 2)[~masks["edge"]] = -5
    assert as_lists(BATCHER.from_padded(padded)) == as_lists(steps)


@pytest.mark.parametrize("make_env", [EveryPart, Fleet, Churn])
def test_a_rollout_round_trips_and_a_policy_gives_the_same(make_env):
    env = gr.vectorize(make_env, 2)
    steps, batcher = (
        env.rollout(4, break_when_any_done=False),
        gr.GraphBatcher(env.observation_spec),
    )
    padded = batcher.to_padded(steps, 9, 30)
    before, back = as_lists(padded), batcher.from_padded(padded)
    assert as_lists(back) == as_lists(steps)
    assert as_lists(padded) == before
    assert as_lists(batcher.from_padded(padded[1, 2])) == as_lists(steps[1, 2])
    actor = randomize(gr.GraphActor(env))
    assert torch.equal(actor.get_dist(back).entropy(), actor.get_dist(steps).entropy())


def test_an_action_for_each_row_is_as_long_as_the_largest_limit():
    env = EveryPart()
    padded = gr.GraphBatcher(env.observation_spec).to_padded(env.rollout(3), 9, 30)
    assert padded["action", "paint"].shape == (3, 30)
    assert padded["action", "toll"].shape == (3, 30, 1)
    assert torch.equal(padded["masks", "action", "toll"], padded["masks", "graph", "edge"])


def test_agents_without_slots_round_trip():
    steps, batcher = Foreign().rollout(3, return_contiguous=False), gr.GraphBatcher(PLAIN)
    padded = batcher.to_padded(steps, 5, 4)
    assert padded["masks", "cars", "id"].sum(1).tolist() == [3, 5, 2]
    assert as_lists(batcher.from_padded(padded)) == as_lists(steps)


def test_each_type_may_have_its_own_limit():
    env = Fleet()
    batcher, step = gr.GraphBatcher(env.observation_spec), env.reset()
    masks = batcher.to_padded(step, {"truck": 3, "crate": 9}, {CARRIES: 40})["masks", "graph"]
    shapes = {name: mask.shape for name, mask in masks.items()}
    assert shapes == {"truck": (3,), "crate": (9,), "truck__carries__crate": (40,)}
    with pytest.raises(ValueError, match=r"max_nodes needs the keys \['truck', 'crate'\]"):
        batcher.to_padded(step, {"truck": 3}, 40)


@pytest.mark.parametrize(
    ("limits", "message"),
    [
        ((5, 99), "Graph 1 has 6 nodes, and max_nodes is 5"),
        ((9, 11), "Graph 1 has 12 edges, and max_edges is 11"),
        ((9.5, 99), "max_nodes must be a positive int"),
    ],
)
def test_a_graph_above_the_limit_is_refused_with_its_size(limits, message):
    with pytest.raises(ValueError, match=message):
        BATCHER.to_padded(transitions([3, 6]), *limits)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        (("masks", "graph", "node"), False, "mask with gaps"),
        (("graph", "edge_index"), 5, "edge_index"),
        (("graph", "x"), torch.nan, "finite"),
    ],
)
def test_a_faulty_padded_graph_is_refused(key, value, message):
    padded = BATCHER.to_padded(transitions([3, 6]), 8, 16)
    padded[key][0, 0] = value
    with pytest.raises(ValueError, match=message):
        BATCHER.from_padded(padded)


def test_steps_without_masks_are_refused():
    with pytest.raises(ValueError, match="as to_padded writes it"):
        BATCHER.from_padded(BATCHER.pack(transitions([3])))


@given(sizes, st.integers(0, 1))
def test_nested_tensors_round_trip(counts, dim):
    elements = [torch.randn(count, 2).movedim(0, dim) for count in counts]
    nested = gr.Ragged.from_list(elements, dim).flip(0).to_nested()
    assert nested.layout is torch.jagged
    torch.testing.assert_close(list(nested.unbind()), elements[::-1])
    torch.testing.assert_close(gr.Ragged.from_nested(nested).to_list(), elements[::-1])


def test_a_nested_tensor_with_gaps_is_copied_without_them():
    table = torch.arange(8.0).view(2, 4)
    starts, lengths = torch.tensor([1, 0]), torch.tensor([2, 3])
    ragged = gr.Ragged.from_nested(torch.nested.narrow(table, 1, starts, lengths, torch.jagged))
    table.zero_()
    assert [own.tolist() for own in ragged.to_list()] == [[1, 2], [4, 5, 6]]
    with pytest.raises(TypeError, match="jagged"):
        gr.Ragged.from_nested(table)
