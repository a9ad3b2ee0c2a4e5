"""The next operations of some shops, and their machines, as a mega-graph."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphrl.tasks.job_shop.bounds import slacks
from graphrl.tasks.job_shop.shop import Shops

ON, RUNS, AFTER = ("op", "on", "machine"), ("machine", "runs", "op"), ("op", "after", "op")
_WINDOW = 3


class View(NamedTuple):
    graph: dict[Any, Any]
    shop_of_row: Tensor
    job_of_row: Tensor


def mean_end(shops: Shops) -> Tensor:
    """When the machines would end on average if they never idled again; at last, the end."""
    ends = shops.free + shops.load
    mean = ends.sum(1) / (ends > 0).sum(1).clamp(min=1)
    return mean.where(shops.waiting.any(1), ends.amax(1))


def look(shops: Shops, unit: Tensor, with_slack: bool) -> View:
    """``unit`` is each shop's mean operation length. docs/tasks/job_shop.md lists the columns."""
    legal, now = shops.conflict()
    places = torch.arange(_WINDOW, device=now.device)
    step = shops.next.unsqueeze(-1) + places
    shown = step < shops.length.unsqueeze(-1)
    step = step.clamp(max=shops.machine.shape[2] - 1)
    machine = shops.machine.gather(2, step)
    duration = shops.duration.gather(2, step) / unit[:, None]

    # Times count from now, in mean operation lengths.
    free, ready = ((t - now).clamp(min=0) / unit for t in (shops.free, shops.ready))
    starts = []
    for ahead in range(_WINDOW):
        starts.append(ready.maximum(free.gather(1, machine[..., ahead])))
        ready = starts[-1] + duration[..., ahead]
    start = torch.stack(starts, -1)
    work, load = shops.work / unit, shops.load / unit
    job_end, machine_end = (starts[0] + work) * shown[..., 0], free + load
    bounds = job_end.amax(1, keepdim=True), machine_end.amax(1, keepdim=True)
    bound = bounds[0].maximum(bounds[1]).clamp(min=1e-3)
    left = shops.length - shops.next

    shop, job, place = shown.nonzero(as_tuple=True)
    per_op = [duration, start / 2, (start + duration) / 3, (places == 0).expand_as(start)]
    per_job = [work / bound, (bound - job_end) / 4, left / 10, work / left.clamp(min=1)]
    per_op += [feature.unsqueeze(-1).expand_as(start) for feature in per_job]
    load_and_slack = [load / bound, (bound - machine_end) / 4]
    per_op += [own.gather(1, machine.flatten(1)).view_as(start) for own in load_and_slack]
    per_machine = [free, *load_and_slack, shops.waiting / 10]

    busy = shops.waiting > 0
    op = torch.arange(len(shop), device=now.device)
    on = torch.stack([op, (busy.view(-1).cumsum(0) - 1).view_as(busy)[shop, machine[shown]]])
    later = op[place > 0]
    idle = bound - (mean_end(shops).unsqueeze(1) - now) / unit
    graph: Any = {
        "op": {
            "x": torch.stack(per_op, -1)[shown],
            "legal": legal[shop, job] & (place == 0),
            "batch": shop,
        },
        "machine": {"x": torch.stack(per_machine, -1)[busy], "batch": busy.nonzero()[:, 0]},
        ON: {"edge_index": on},
        RUNS: {"edge_index": on.flip(0)},
        AFTER: {"edge_index": torch.stack([later, later - 1])},
        "outlook": torch.cat([bounds[0] / bound, bounds[1] / bound, bound / 15, idle / 4], 1),
    }
    if with_slack:
        of_ops, of_machines = slacks(shops, now, unit, step)
        graph["op"]["slack"], graph["machine"]["slack"] = of_ops[shown], of_machines[busy]
    return View(graph, shop, job)
