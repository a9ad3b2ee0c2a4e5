"""Find the graph among an env's observations."""

from torchrl.data import Categorical, Composite, TensorSpec, Unbounded

from graphrl.specs.fields import Key, as_key
from graphrl.specs.graph import BaseGraphSpec, GraphSpec, unbatched

_PYG_NODES, _PYG_EDGES = ("x", "pos"), ("edge_attr", "edge_weight")


def find_graph_spec(observed: Composite, key: Key | None = None) -> tuple[Key, BaseGraphSpec]:
    """The key and the unbatched spec of the graph in an env's ``observation_spec``."""
    entries = {as_key(name): spec for name, spec in observed.items(True)}
    if key is not None:
        entries = {key: entries[key]} if key in entries else {}
    found = {name: spec for name, spec in entries.items() if isinstance(spec, BaseGraphSpec)}
    if not found:
        found = {name: spec for name, spec in entries.items() if _has_pyg_fields(spec)}
    if len(found) > 1:
        raise ValueError(f"The env must observe one graph, and has these: {list(found)}.")
    if not found:
        raise ValueError(
            f"The env's observation_spec has no GraphSpec{f' under {key}' if key else ''}. If it "
            "observes a graph, as tensors or as a PyG object, describe that with "
            "env.append_transform(gr.PackGraphs(gr.GraphSpec(...))). For groups of agents without "
            "a graph, append gr.ProximityGraph. Give a Gymnasium env itself to gr.from_gymnasium. "
            "A GraphEnv calls super().__init__(spec, ...)."
        )
    ((key, spec),) = found.items()
    spec = unbatched(spec, observed.ndim).to("cpu")
    return key, spec if isinstance(spec, BaseGraphSpec) else _from_pyg_fields(spec)


def _has_pyg_fields(spec: TensorSpec) -> bool:
    """Whether PyG's conventions give each field of a plain spec its role."""
    if not isinstance(spec, Composite):
        return False
    return {"x", "edge_index"} <= set(spec.keys()) <= {*_PYG_NODES, "edge_index", *_PYG_EDGES}


def _from_pyg_fields(spec: Composite) -> GraphSpec:
    def rows(names: tuple[str, ...]) -> dict[str, TensorSpec]:
        return {name: _row_of(spec[name]) for name in names if name in spec.keys()}

    return GraphSpec(rows(_PYG_NODES), rows(_PYG_EDGES))


def _row_of(rows: TensorSpec) -> TensorSpec:
    if type(rows) is Categorical:
        return Categorical(rows.space.n, rows.shape[1:], dtype=rows.dtype)
    return Unbounded(rows.shape[1:], dtype=rows.dtype)
