"""The compiled loops, against PyG's layers and against plain torch in float64."""

import copy
import multiprocessing

import pytest
import torch
from torch.autograd import forward_ad, grad
from torch.nn.utils import prune
from torch_geometric import nn as pyg
from torch_geometric.data import Data
from torchrl.data import Categorical

import graphrl as gr
from graphrl.policy.gnn.convs import make_conv
from graphrl.policy.gnn.messages import Adjacency, EdgeColumns, EdgeTerms, MessageSum
from tests.support import allocations, randomize

CONVS = ["sage", "gin", "gcn", "gatv2"]
EVERY_EDGE_FIELD = gr.GraphSpec(
    {"x": 2}, {"kind": Categorical(100), "w": 2, "colour": Categorical(3), "via": gr.NodeIndex()}
)


def graph(nodes=9, edges=40):
    return Data(
        x=torch.randn(nodes, 2, requires_grad=True),
        edge_index=torch.randint(max(nodes - 1, 1), (2, edges)),
        kind=torch.randint(100, (edges,)),
        w=torch.randn(edges, 2, requires_grad=True),
        colour=torch.randint(3, (edges,)),
        via=torch.randint(-1, nodes, (edges,)),
    )


def encoder_of(conv, hidden=8):
    return gr.GraphEncoder(EVERY_EDGE_FIELD, hidden=hidden, depth=2, conv=conv, reverse=True)


def derivatives(encoder, data, order=1):
    out = encoder(data)
    inputs, found = [data.x, data.w, *encoder.parameters()], [out]
    for left in reversed(range(order)):
        total = sum(own.sin().sum() for own in found)
        found = grad(total, inputs, create_graph=left > 0, materialize_grads=True)
    return [own.float() for own in (out, *found)]


@pytest.fixture(params=[1, 3])
def threads(request, monkeypatch):
    monkeypatch.setattr("graphrl.policy.gnn.messages._WORK_PER_THREAD", 1)
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(1)


@pytest.mark.usefixtures("threads")
@pytest.mark.parametrize("size", [(9, 40), (3, 0), (0, 0)])
@pytest.mark.parametrize("hidden", [5, 40])
@pytest.mark.parametrize("conv", CONVS)
def test_values_and_gradients_are_those_of_plain_torch(conv, hidden, size):
    encoder, data = encoder_of(conv, hidden), graph(*size)
    expected = derivatives(copy.deepcopy(encoder).double(), data)
    torch.testing.assert_close(derivatives(encoder, data), expected, atol=2e-4, rtol=1e-3)


@pytest.mark.parametrize("conv", CONVS)
def test_so_are_the_other_ways_to_differentiate(conv):
    encoder, data = encoder_of(conv), graph()

    def ways(network):
        def score(w):
            return network(data.clone().update({"w": w}))[:, 0].float()

        with forward_ad.dual_level():
            pushed = forward_ad.unpack_dual(score(forward_ad.make_dual(data.w, data.w))).tangent
        batched = torch.autograd.functional.jacobian(score, data.w, vectorize=True)
        return [pushed, batched, torch.func.jacrev(score)(data.w), *derivatives(network, data, 2)]

    expected = ways(copy.deepcopy(encoder).double())
    torch.testing.assert_close(ways(encoder), expected, atol=2e-2, rtol=2e-2)


@pytest.mark.parametrize("edge_width", [0, 3])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_attention_is_pygs(edge_width, dtype):
    layer = randomize(make_conv("gatv2", 8, edge_width, True)).to(dtype)
    source, target, features = (
        torch.randn(shape, dtype=dtype, requires_grad=True) for shape in [(5, 8), (7, 8), (30, 3)]
    )
    edge_index, parts = torch.randint(5, (2, 30)), [features] if edge_width else []
    ours = layer(source, target, Adjacency(edge_index, 5, 7), EdgeColumns(parts, 30, source))
    pygs = layer.conv((source, target), edge_index, *parts)
    inputs = [source, target, *parts, *layer.parameters()]
    results = ([out, *grad(out.sin().sum(), inputs)] for out in (ours, pygs))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


def test_the_compiled_gelu_is_torchs():
    x = torch.cat([torch.linspace(-12, 12, 10_001), torch.tensor([-1e4, 1e4])])[None]
    x.requires_grad_()
    nothing = EdgeColumns([], 1, x).terms(torch.zeros(x.shape[1], 0))
    ours = MessageSum(Adjacency(torch.zeros(2, 1).long(), 1, 1), nothing, None, gelu=True)(x)
    results = ([out, *grad(out.sum(), x)] for out in (ours, torch.nn.functional.gelu(x)))
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-6)


def test_terms_are_the_sums_on_paper():
    table, nodes = torch.tensor([[1.0], [10], [100]]), torch.tensor([[1000.0], [5000]])
    terms = EdgeTerms(torch.tensor([[2.0], [3]]), torch.tensor([[2], [1]]), table)
    assert terms.plus_rows(nodes, torch.tensor([-1, 1])).per_edge().tolist() == [[102], [5013]]


@pytest.mark.parametrize("conv", CONVS)
def test_a_weight_that_is_not_a_number_shows(conv):
    encoder = encoder_of(conv)
    name = "conv.lin_edge.weight" if conv == "gatv2" else "embed.weight"
    encoder.convs[0][0].get_parameter(name).data.fill_(torch.nan)
    assert encoder(graph()).isnan().any()


@pytest.mark.parametrize("conv", CONVS)
@pytest.mark.parametrize(
    "change",
    [
        {"edge_index": torch.tensor([[9], [0]]).expand(2, 40)},
        {"edge_index": torch.tensor([[-1], [0]]).expand(2, 40)},
        {"edge_index": torch.zeros(2, 41, dtype=torch.int64)},
        {"via": torch.full((40,), 9)},
    ],
)
def test_a_graph_that_points_outside_itself_is_refused(conv, change):
    encoder = gr.GraphEncoder(EVERY_EDGE_FIELD, hidden=8, conv=conv)
    with pytest.raises((IndexError, ValueError), match=r"outside|edges|edge fields"):
        encoder(graph().update(change))


@pytest.mark.parametrize("conv", CONVS)
def test_no_tensor_has_a_wide_row_for_each_edge(conv):
    encoder, data = encoder_of(conv, hidden=128), graph(200, 20_000)
    assert max(allocations(lambda: derivatives(encoder, data))) < 20_000 * 16 * 4


@pytest.mark.usefixtures("threads")
@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_the_loops_run_in_a_forked_process():
    encoder, data = encoder_of("sage"), graph()

    def work():
        torch.set_num_threads(1)  # as torch itself needs after a fork
        with torch.no_grad():
            torch.testing.assert_close(encoder(data), expected)

    expected = encoder(data).detach()
    process = multiprocessing.get_context("fork").Process(target=work)
    process.start()
    process.join()
    assert process.exitcode == 0


@pytest.mark.parametrize("conv", CONVS)
def test_edges_that_change_before_the_backward_pass_change_no_gradient(conv):
    encoder, data = encoder_of(conv), graph()
    expected = grad(encoder(data).sin().sum(), data.x)
    total = encoder(data).sin().sum()
    data.edge_index += 10**10
    torch.testing.assert_close(grad(total, data.x), expected)


def linear_layers(encoder):
    return [own for own in encoder.modules() if isinstance(own, torch.nn.Linear | pyg.Linear)]


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize("conv", CONVS)
def test_hooks_keep_their_outputs_and_change_nothing(conv):
    encoder, data, kept = encoder_of(conv), graph(), []
    expected = derivatives(encoder, data)
    for layer in (*linear_layers(encoder), *encoder.convs[0].values()):
        layer.register_forward_hook(lambda *given: kept.append((given[2], given[2].clone())))
    for layer in linear_layers(encoder):
        layer.register_full_backward_hook(lambda *given: None)
    torch.testing.assert_close(derivatives(encoder, data), expected, atol=1e-4, rtol=1e-4)
    assert kept
    assert all(torch.equal(*pair) for pair in kept)


@pytest.mark.parametrize("conv", CONVS)
def test_pruned_layers_go_on_learning(conv):
    encoder, data = encoder_of(conv), graph()
    for layer in linear_layers(encoder):
        prune.l1_unstructured(layer, "weight", 0.25)
    for _ in range(2):
        encoder.zero_grad()
        encoder(data).sin().sum().backward()
    assert all(layer.weight_orig.grad is not None for layer in linear_layers(encoder))
