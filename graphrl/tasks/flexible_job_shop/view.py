"""The next operations of some flexible shops, and their machines, as a mega-graph."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from graphrl.tasks.flexible_job_shop.shop import WINDOW, Shops

ON, AFTER = ("op", "on", "machine"), ("op", "after", "op")
RUNS = ("machine", "runs", "op")
OP_WIDTH, MACHINE_WIDTH, OPTION_WIDTH, OUTLOOK_WIDTH = 11, 7, 7, 4
_DELAY = 0.5


class View(NamedTuple):
    graph: dict[Any, Any]
    job_of_row: np.ndarray
    machine_of_row: np.ndarray


def look(shops: Shops) -> View:
    """Times count from the earliest possible start, in mean operation lengths.

    An operation has its least duration, one over its machines, its soonest start and end, whether
    it is next, and of its job: the work left, the slack in two units, the operations left, their
    mean length, and the time that it has waited. An option has its duration, what that adds to the
    least, its start, what it adds to the soonest end, the idle time before it, the machine's slack
    after it, and whether it is the fastest. A machine has its queue, its expected and its forced
    load, its slack in two units, its lead over the mean machine, and its number of options.
    """
    step = shops.next[:, :, None] + np.arange(WINDOW)
    shown, unit = step < shops.length[:, :, None], shops.unit[:, None]
    duration = np.take_along_axis(shops.duration, step[..., None], 2)
    starts, ready = [], shops.ready
    for ahead in range(WINDOW):
        starts.append(np.maximum(ready[:, :, None], shops.free[:, None]))
        ready = np.where(shown[:, :, ahead], (starts[-1] + duration[:, :, ahead]).min(2), ready)
    start = np.where(np.isfinite(duration), np.stack(starts, 2), np.inf)
    soonest, first_end = start.min(3), (start + duration).min(3)
    now = np.where(shops.is_done(), shops.free.max(1), soonest[:, :, 0].min(1))[:, None]
    horizon = now + _DELAY * (first_end[:, :, 0].min(1, keepdims=True) - now)

    free, load = (shops.free - now).clip(min=0) / unit, shops.load.clip(min=0) / unit
    work, left = shops.work.clip(min=0) / unit, shops.length - shops.next
    job_end = np.where(left > 0, (soonest[:, :, 0] - now) / unit + work, 0)
    bounds = job_end.max(1, keepdims=True), (free + load).max(1, keepdims=True)
    bound = np.maximum(*bounds).clip(min=1e-3)
    machine_slack, job_slack = bound - free - load, bound - job_end

    shop, job, place = shown.nonzero()
    op_unit, op_now = shops.unit[shop], now[shop, 0]
    fastest, options = duration.min(3)[shown], np.isfinite(duration)[shown]
    per_op = [
        fastest / op_unit,
        1 / options.sum(1),
        (soonest[shown] - op_now) / op_unit / 2,
        (first_end[shown] - op_now) / op_unit / 3,
        place == 0,
        *(own[shop, job] for own in (work / bound, _soft(job_slack), job_slack / bound)),
        _soft(left[shop, job]),
        work[shop, job] / left[shop, job],
        _soft((shops.ready[shop, job] - op_now).clip(max=0) / -op_unit),
    ]

    op, machine = options.nonzero()
    cell, edge_unit = (shop[op], job[op], place[op], machine), op_unit[op]
    on_machine = shop[op], machine
    extra = (duration[cell] - fastest[op]) / edge_unit
    per_option = [
        duration[cell] / edge_unit,
        extra,
        _soft((start[cell] - op_now[op]) / edge_unit),
        _soft((start[cell] + duration[cell] - first_end[shown][op]) / edge_unit),
        _soft((start[cell] - np.maximum(shops.free[on_machine], op_now[op])) / edge_unit),
        np.tanh((machine_slack[on_machine] - extra) / 4),
        extra == 0,
    ]

    wanted = np.zeros(free.shape, np.int64)
    np.add.at(wanted, on_machine, 1)
    busy, in_use = wanted > 0, (free + load > 1e-6).sum(1, keepdims=True).clip(min=1)
    mean_end = (free + load).sum(1, keepdims=True) / in_use
    per_machine = [
        _soft(free),
        load / bound,
        shops.forced.clip(min=0) / unit / bound,
        _soft(machine_slack),
        machine_slack / bound,
        (free + load - mean_end) / bound,
        _soft(wanted),
    ]
    on = np.stack([op, (busy.cumsum().reshape(busy.shape) - 1)[on_machine]])
    later, features = (place > 0).nonzero()[0], np.stack(per_option, -1)
    graph = {
        "op": {
            "x": np.stack(per_op, -1),
            "legal": (place == 0) & (soonest[shown] <= horizon[shop, 0]),
            "batch": shop,
        },
        "machine": {"x": np.stack(per_machine, -1)[busy], "batch": busy.nonzero()[0]},
        ON: {"edge_index": on, "option": features},
        RUNS: {"edge_index": on[::-1].copy(), "option": features},
        AFTER: {"edge_index": np.stack([later, later - 1])},
        "outlook": np.hstack(
            [bounds[0] / bound, bounds[1] / bound, mean_end / bound, _soft(bound)]
        ),
    }
    return View(graph, job, busy.nonzero()[1])


def _soft(amount: np.ndarray) -> np.ndarray:
    """Keeps shops that are larger than any in training within a familiar range."""
    return np.arcsinh(amount) / 2
