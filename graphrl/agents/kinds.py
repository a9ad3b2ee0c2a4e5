"""The list of all kinds of action.

To add one, subclass ``ActionPart`` or ``DiscretePart`` in a file beside this one, and list it here.
"""

from __future__ import annotations

from dataclasses import replace

from torchrl.data import OneHot, TensorSpec

from graphrl.agents.categorical import CategoricalPart
from graphrl.agents.continuous import ContinuousPart
from graphrl.agents.core import ActionPart, PartContext, SavedSpec
from graphrl.agents.dependence import Dependence
from graphrl.agents.per_row import PerRowPart
from graphrl.agents.selection import SelectionPart
from graphrl.specs.actions import After
from graphrl.specs.as_json import load_edge_type
from graphrl.specs.fields import Key

# The kinds with a spec of their own come first, as the others load any plain spec.
KINDS: list[type[ActionPart]] = [SelectionPart, PerRowPart, CategoricalPart, ContinuousPart]


def make_part(path: Key, spec: TensorSpec, context: PartContext) -> ActionPart:
    if isinstance(spec, After):
        return _make_later_part(path, spec, context)
    for kind in KINDS:
        if kind.fits(spec):
            return kind(path, spec.to("cpu"), context)
    if isinstance(spec, OneHot):
        raise ValueError(
            f"{context.who}: declare a Categorical in place of {type(spec).__name__}. Many TorchRL "
            "wrappers have an option for that, such as categorical_actions=True."
        )
    if isinstance(spec, type):
        raise ValueError(
            f"{context.who}: pass an instance, as in {spec.__name__}(...), not the class."
        )
    raise ValueError(
        f"{context.who}: an action is TorchRL's Categorical, MultiCategorical or Binary spec, a "
        "Bounded one, an Unbounded one of floats, SelectNode, SelectEdge, PerNode, PerEdge, "
        "After, or a dict, list or tuple of these; got "
        f"{type(getattr(spec, 'row', spec)).__name__}."
    )


def _make_later_part(path: Key, after: After, context: PartContext) -> ActionPart:
    part = make_part(path, after.spec, replace(context, after=after))
    who = f"{context.who}, in {part.label!r}"
    selections = {p.name: p for p in context.earlier if isinstance(p, SelectionPart)}
    # A name is that of a part beside this one, or else a dotted path from the top.
    earlier = selections.get(".".join((*path[:-1], after.earlier)), selections.get(after.earlier))
    if earlier is None:
        raise ValueError(
            f"{who}: After must name a SelectNode or SelectEdge that comes before it in the "
            f"action. Those are {list(selections)}; got {after.earlier!r}."
        )
    try:
        part.dependence = Dependence(after.to("cpu"), earlier, part.points_at, context.graph)
    except ValueError as error:
        raise ValueError(f"{who}: {error}") from None
    earlier.later.append(part)
    return part


def dump_action_spec(part: ActionPart) -> SavedSpec:
    if part.dependence is None:
        return part.dump_spec()
    after = part.dependence.spec
    settings = {"earlier": after.earlier, "among": after.among, "type": after.edge_type}
    return {"kind": "After", "spec": part.dump_spec(), **settings}


def load_action_spec(saved: SavedSpec) -> TensorSpec:
    if saved["kind"] == "After":
        spec, edge_type = load_action_spec(saved["spec"]), load_edge_type(saved["type"])
        return After(saved["earlier"], spec, among=saved["among"], edge_type=edge_type)
    return next(spec for kind in KINDS if (spec := kind.load_spec(saved)) is not None)
