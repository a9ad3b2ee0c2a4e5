"""A dispatching rule as a policy."""

from __future__ import annotations

import torch
from tensordict import TensorDictBase

from graphrl.tasks.best_node import each_graph
from graphrl.tasks.flexible_job_shop.view import ON

_WORK_LEFT, _LATER_END = 5, 3


def most_work_ends_first(tensordict: TensorDictBase) -> TensorDictBase:
    """The legal operation whose job has most work left, on the machine that ends it first."""
    edges = "__".join(ON)
    keys = ("op", "x"), ("op", "legal"), (edges, "edge_index"), (edges, "option")
    picks = tensordict["done"].new_zeros(2, tensordict.numel(), dtype=torch.int64)
    for number, (x, legal, (ops, machines), option) in enumerate(each_graph(tensordict, *keys)):
        if len(x):  # a final graph is empty
            picks[0, number] = op = x[:, _WORK_LEFT].where(legal[:, 0], -1).argmax()
            picks[1, number] = machines[option[:, _LATER_END].where(ops == op, torch.inf).argmin()]
    op, machine = picks.view(2, *tensordict.batch_size)
    return tensordict.set(("action", "op"), op).set(("action", "machine"), machine)
