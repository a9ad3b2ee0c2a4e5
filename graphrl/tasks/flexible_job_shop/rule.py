"""A dispatching rule as a policy."""

from __future__ import annotations

import torch
from tensordict import TensorDictBase

from graphrl.ragged.stacks import FlatStack
from graphrl.tasks.flexible_job_shop.view import ON

_WORK_LEFT, _LATER_END = 5, 3


def most_work_ends_first(tensordict: TensorDictBase) -> TensorDictBase:
    """The legal operation whose job has most work left, on the machine that ends it first."""
    graphs, edges = FlatStack.of(tensordict).child(["graph"]), "__".join(ON)
    keys = ("op", "x"), ("op", "legal"), (edges, "edge_index"), (edges, "option")
    columns = [graphs.read(key, int(key[-1] == "edge_index")).to_list() for key in keys]
    picks = tensordict["done"].new_zeros(2, tensordict.numel(), dtype=torch.int64)
    for number, (x, legal, (ops, machines), option) in enumerate(zip(*columns, strict=True)):
        if len(x):  # a final graph is empty
            picks[0, number] = op = x[:, _WORK_LEFT].where(legal[:, 0], -1).argmax()
            picks[1, number] = machines[option[:, _LATER_END].where(ops == op, torch.inf).argmin()]
    op, machine = picks.view(2, *tensordict.batch_size)
    return tensordict.set(("action", "op"), op).set(("action", "machine"), machine)
