import pickle

import pytest
import torch
from hypothesis import given
from tensordict import TensorDict, lazy_stack
from torch_geometric.data import Batch, Data, HeteroData
from torch_geometric.nn import SimpleConv, global_add_pool, global_mean_pool

import graphrl as gr
from graphrl.ragged.tensor import store_and_index
from tests.support import PLAIN, RICH, Foreign, as_lists, plain, rich, sizes, steps, transitions

BATCHER = gr.GraphBatcher(RICH)


@given(sizes)
def test_unpack_undoes_pack(counts):
    rollout = lazy_stack([transitions(counts), transitions(counts[::-1])])
    packed = BATCHER.pack(rollout)
    assert type(packed) is TensorDict
    assert as_lists(BATCHER.unpack(packed)) == as_lists(packed) == as_lists(rollout)


@given(sizes)
def test_every_form_equals_pygs_collation(counts):
    graphs = [rich(n) for n in counts] + [rich(3), rich(3)] * len(counts)
    size = len(counts)
    lazy = steps(graphs[:size])
    dense = torch.stack([TensorDict(graph=graph) for graph in graphs[size : 2 * size]])
    mixed = lazy_stack([lazy, dense, BATCHER.pack(steps(graphs[2 * size :]))])
    expected = Batch.from_data_list([Data(**graph.exclude("parent", "clock")) for graph in graphs])
    for form in (mixed, BATCHER.pack(mixed)):
        batch = BATCHER(form)
        assert batch.batch_size == (3, size)
        assert isinstance(batch.data, Batch)
        for key in ("x", "kind", "edge_index", "edge_attr", "batch", "ptr"):
            assert torch.equal(batch.data[key], expected[key])
        items = pickle.loads(pickle.dumps(batch.data)).to_data_list()
        for item, graph in zip(items, graphs, strict=True):
            assert all(torch.equal(item[key], graph[key]) for key in ("x", "edge_index", "parent"))


def test_graphs_are_row_major_whatever_the_stack_axis():
    columns = [steps([plain([1]), plain([3, 3])]), steps([plain([2, 2]), plain([4])])]
    data = gr.GraphBatcher(PLAIN)(lazy_stack(columns, 1)).data
    assert data.x.flatten().tolist() == [1, 2, 2, 3, 3, 4]


def test_rollouts_concatenate_whether_or_not_their_sizes_agree():
    uneven = BATCHER.pack(steps([rich(n) for n in (3, 5, 2)]))
    even = BATCHER.pack(torch.stack([TensorDict(graph=rich(3)) for _ in range(3)]))
    assert torch.cat([uneven, even])["graph", "x"].lengths().tolist() == [3, 5, 2, 3, 3, 3]


def test_messages_stay_in_their_graph():
    chain = [[0, 1], [1, 2]]
    data = gr.GraphBatcher(PLAIN)(steps([plain([1, 2, 3], chain), plain([10, 20, 30], chain)])).data
    assert data.edge_index.tolist() == [[0, 1, 3, 4], [1, 2, 4, 5]]
    assert SimpleConv()(data.x, data.edge_index).flatten().tolist() == [0, 1, 2, 0, 10, 20]


def test_empty_graphs_count():
    data = gr.GraphBatcher(PLAIN)(steps([plain([]), plain([1, 1]), plain([])])).data
    assert global_add_pool(data.x, data.batch, data.num_graphs).flatten().tolist() == [0, 2, 0]
    assert global_mean_pool(data.x, data.batch, data.num_graphs).flatten().tolist() == [0, 1, 0]


def test_the_spec_says_what_is_offset():
    spec = gr.GraphSpec(nodes={"price_index": 1, "boss": gr.NodeIndex()})
    graph = TensorDict(
        price_index=torch.ones(2, 1),
        boss=torch.tensor([-1, 0]),
        edge_index=torch.zeros(2, 0).long(),
    )
    data = gr.GraphBatcher(spec)(steps([graph, graph])).data
    again = Batch.from_data_list(data.to_data_list())
    for batch in (data, again):
        assert batch.price_index.flatten().tolist() == [1, 1, 1, 1]
        assert batch.boss.tolist() == [-1, 0, -1, 2]


def test_typed_graphs_equal_pygs_collation():
    does = ("robot", "does", "task")
    spec = gr.HeteroGraphSpec(nodes={"robot": {"x": 1}, "task": {"x": 2}}, edges={does: {}})
    ours, theirs = [], []
    for robots, tasks, edges in [(2, 5, [[1], [4]]), (3, 1, [[2], [0]]), (1, 0, [[], []])]:
        robot, task = {"x": torch.randn(robots, 1)}, {"x": torch.randn(tasks, 2)}
        edge = {"edge_index": torch.tensor(edges).long()}
        ours.append(TensorDict(robot=robot, task=task, robot__does__task=edge))
        theirs.append(HeteroData({"robot": robot, "task": task, does: edge}))
    data, expected = gr.GraphBatcher(spec)(steps(ours)).data, Batch.from_data_list(theirs)
    assert isinstance(data, Batch)
    assert isinstance(data, HeteroData)
    assert data[does].edge_index.tolist() == [[1, 4], [4, 5]]
    torch.testing.assert_close(data.to_dict(), expected.to_dict())
    torch.testing.assert_close(data[1].to_dict(), theirs[1].to_dict())


def test_memory_follows_the_real_sizes_and_a_fixed_topology_is_stored_once():
    graphs = [plain(torch.randn(n).tolist(), [[0, 1], [1, 2]]) for n in [10] * 99 + [1000]]
    packed = gr.GraphBatcher(PLAIN).pack(steps(graphs))
    assert store_and_index(packed["graph", "x"])[0].values.numel() == 1990
    assert store_and_index(packed["graph", "edge_index"])[0].values.numel() == 4


@pytest.mark.parametrize("counts", [[3], [3, 3], [2, 4]])
def test_changing_a_batch_changes_no_rollout(counts):
    rollout = transitions(counts)
    packed, before = BATCHER.pack(rollout), as_lists(rollout)
    for source in (rollout, packed, rollout[0], packed[0]):
        for _, value in BATCHER(source).data:
            value.add_(1)
    BATCHER.unpack(packed)[0]["graph", "x"].add_(1)
    assert as_lists(rollout) == as_lists(packed) == before


def test_a_foreign_env_gets_batches_and_agent_maps():
    rollout = Foreign().rollout(3, return_contiguous=False)
    batcher = gr.GraphBatcher(PLAIN)
    for form in (rollout, batcher.pack(rollout)):
        batch = batcher(form)
        assert batch.data.ptr.tolist() == [0, 3, 8, 10]
        assert batch.node_of(10).tolist() == [2, 7, 9]
        assert batch.node_of(12, group="cars").tolist() == [0, 5, -1]
        assert batch.agents["cars"].graph.tolist() == [0] * 3 + [1] * 5 + [2] * 2
        assert batcher(form["next"]).data.ptr.tolist() == [0, 5, 7, 11]


@pytest.mark.parametrize(
    ("ids", "nodes", "message"),
    [([7, 7], [0, 1], "Agent 7 .* twice in graph 1"), ([7, 8], [0, 2], "Agent 8 .* node 2")],
)
def test_bad_agent_vectors_name_the_agent(ids, nodes, message):
    good, bad = (
        TensorDict(graph=plain([1, 1]), cars={"id": torch.tensor(i), "node": torch.tensor(n)})
        for i, n in (([7], [1]), (ids, nodes))
    )
    with pytest.raises(ValueError, match=message):
        gr.GraphBatcher(PLAIN)(lazy_stack([good, bad, good]))
