"""Our encoder against the same formula in PyG's layers, and with static fields."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from tensordict import TensorDict, lazy_stack
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch_geometric import EdgeIndex
from torch_geometric.data import Batch
from torch_geometric.nn import SAGEConv
from torch_geometric.utils import degree, scatter, to_torch_csr_tensor

import graphrl as gr
from benchmarks.graphs import BARE, SPEC, random_steps
from benchmarks.timing import race, seconds, times

PLAIN = gr.GraphSpec(nodes={"x": 8})


class _EdgeSage(SAGEConv):
    """``SAGEConv`` with GINE's message."""

    def forward(self, x: Tensor, edge_index: Tensor, embedded: Tensor) -> Tensor:
        # propagate_type: (x: Tensor, embedded: Tensor)
        return self.lin_l(self.propagate(edge_index, x=x, embedded=embedded)) + self.lin_r(x)

    def message(self, x_j: Tensor, embedded: Tensor) -> Tensor:
        return (x_j + embedded).relu_()


class _InPyG(nn.Module):
    """The weights of one of our encoders, in PyG's layers and plain torch."""

    def __init__(self, ours: gr.GraphEncoder) -> None:
        super().__init__()
        self.ours, self.edge_sages = ours, [_EdgeSage(64, 64) for _ in ours.convs]
        for (layer,), sage in zip(
            (own.values() for own in ours.convs), self.edge_sages, strict=True
        ):
            sage.lin_l, sage.lin_r = layer.conv.lin_l, layer.conv.lin_r

    def forward(self, data: Batch, edges: Any = None) -> Tensor:
        """``edges`` may be a sparse form of the ``edge_index``."""
        ours, (source, target) = self.ours, data.edge_index
        edges = data.edge_index if edges is None else edges
        x = ours.embedding.inputs[0](
            torch.cat([data.x, degree(target, len(data.x)).log1p()[:, None]], 1)
        )
        for layer in ours.embedding.edge_inputs.values():
            inputs = torch.cat([data.edge_attr, x.index_select(0, source)], 1)
            x = x + scatter(nn.functional.gelu(layer(inputs)), target, 0, len(x), "mean")
        for depth, sage in enumerate(self.edge_sages):
            layer, normed = ours.convs[depth][0], ours.norms[depth][0](x)
            if "edge_attr" not in data:
                received = layer.conv(normed, edges)
            elif isinstance(layer.conv, SAGEConv):
                received = sage(normed, edges, layer.embed(data.edge_attr))
            else:
                received = layer.conv(normed, edges, data.edge_attr)
            x = x + ours.updates[depth][0](received.relu_())
        return ours.norms[-1][0](x)


def both_ways(network: nn.Module, *inputs: Any) -> list[Tensor]:
    out = network(*inputs)
    return [out, *torch.autograd.grad(out[:, 0].mean(), list(network.parameters()))]


def _sparse_forms(data: Batch) -> list[Any]:
    """PyG's two ways to ``spmm``. They are built ahead, which favours PyG."""
    size = data.num_nodes
    ordered = EdgeIndex(data.edge_index, sparse_size=(size, size)).sort_by("col").values
    return [ordered.fill_cache_(), to_torch_csr_tensor(data.edge_index.flip(0), size=size)]


def encoder(device: str) -> None:
    for name, spec, conv, degrees in [
        ("edge features", SPEC, "sage", (4, 16)),
        ("attention and edge features", SPEC, "gatv2", (16,)),
        ("attention", PLAIN, "gatv2", (16,)),
        ("no edge features, against spmm", PLAIN, "sage", (4, 16)),
    ]:
        network = gr.GraphEncoder(spec, **BARE | {"conv": conv}).to(device)
        for count in degrees:
            data = gr.GraphBatcher(spec)(random_steps(256, degree=count, device=device)).data
            forms = [None]
            if "spmm" in name:  # a sparse matrix has no parallel edges
                data = data.coalesce()
                forms += _sparse_forms(data)
            ours = partial(both_ways, network, data)
            theirs = [partial(both_ways, _InPyG(network), data, form) for form in forms]
            for own in theirs:
                torch.testing.assert_close(ours(), own(), atol=1e-4, rtol=1e-3)
            fastest = min(theirs, key=lambda own: seconds(times(3, own)))
            race(f"encoder, {name}, {count} edges a node", ours, fastest, repeats=15)


class _Products(TorchDispatchMode):
    """Records the dense matrix products."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: list[partial] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default):
            self.calls.append(partial(torch.mm, *(factor.detach() for factor in args[-2:])))
        return func(*args, **kwargs or {})


def products(device: str) -> None:
    """How many times as long as its matrix products the default encoder takes, both ways."""
    network = gr.GraphEncoder(SPEC, hidden=48)
    # Two batches in turn, so that nothing is reused.
    batches = [gr.GraphBatcher(SPEC)(random_steps(count)).data for count in (256, 255)]

    def encode() -> None:
        for data in batches:
            both_ways(network, data)

    with _Products() as recorded:
        encode()
    race("the products of the default encoder", lambda: [call() for call in recorded.calls], encode)


def _tour_steps(instances: int, steps: int, device: str) -> list[list[TensorDict]]:
    """By step and instance: 50 cities with their 10 nearest, of which some have been visited."""
    graphs = []
    for place in torch.rand(instances, 50, 2):
        length, near = (
            own[:, 1:].flatten() for own in torch.cdist(place, place).topk(11, 1, False)
        )
        edges = torch.stack([near, torch.arange(50).repeat_interleave(10)])
        graphs.append({"place": place, "edge_index": edges, "length": length[:, None]})
    return [
        [TensorDict(graph=own | {"seen": torch.rand(50, 1).round()}).to(device) for own in graphs]
        for _ in range(steps)
    ]


def static(device: str) -> None:
    spec = gr.GraphSpec(nodes={"place": 2, "seen": 1}, edges={"length": 1})
    batcher, by_step = gr.GraphBatcher(spec), _tour_steps(16, 50, device)
    steps = [batcher(lazy_stack(own)).data for own in by_step]
    minibatch = batcher(lazy_stack([step for own in by_step[:16] for step in own])).data

    @torch.no_grad()
    def play(network: nn.Module) -> None:
        network.embedding.inputs[0].bias.add_(
            1e-3
        )  # as after an update, so that the first step is encoded
        for data in steps:
            network(data)

    choices = (["place", "length"], None)
    networks = [gr.GraphEncoder(spec, **BARE, static=names).to(device) for names in choices]
    works: dict[str, Callable[[nn.Module], Any]] = {
        "50 steps of 16 tours": play,
        "a minibatch of 256 from them": lambda network: both_ways(network, minibatch),
    }
    for name, work in works.items():
        ours, theirs = (partial(work, network) for network in networks)
        ours(), theirs()
        race(f"static fields, {name}", ours, theirs)
