"""The list of all kinds of action."""

from __future__ import annotations

from typing import Any

from torchrl.data import OneHot, TensorSpec

from graphrl.actions.categorical import CategoricalPart
from graphrl.actions.continuous import ContinuousPart
from graphrl.actions.part import ActionPart, Setting
from graphrl.actions.per_row import PerRowPart
from graphrl.actions.selection import SelectionPart
from graphrl.specs.fields import Key

# The kinds with a spec of their own come first, as the others load any plain spec.
KINDS: list[type[ActionPart]] = [SelectionPart, PerRowPart, CategoricalPart, ContinuousPart]


def make_part(path: Key, spec: TensorSpec, setting: Setting) -> ActionPart:
    for kind in KINDS:
        if kind.fits(spec):
            return kind(path, spec.to("cpu"), setting)
    if isinstance(spec, OneHot):
        raise ValueError(
            f"{setting.who}: declare a Categorical in place of {type(spec).__name__}. Many TorchRL "
            "wrappers have an option for that, such as categorical_actions=True."
        )
    if isinstance(spec, type):
        raise ValueError(
            f"{setting.who}: pass an instance, as in {spec.__name__}(...), not the class."
        )
    raise ValueError(
        f"{setting.who}: an action is TorchRL's Categorical, MultiCategorical or Binary spec, a "
        "Bounded one, an Unbounded one of floats, SelectNode, SelectEdge, PerNode, PerEdge, or "
        f"a dict, list or tuple of these; got {type(getattr(spec, 'row', spec)).__name__}."
    )


def load_action_spec(saved: dict[str, Any]) -> TensorSpec:
    return next(spec for kind in KINDS if (spec := kind.load_spec(saved)) is not None)
