"""What a ``Ragged`` cannot do, and what to use instead."""

from __future__ import annotations

from typing import NoReturn

# Each kind of operation, by the names under which torch reports it.
_ADVICE = {
    ("copy_", "__setitem__"): (
        "Its elements do not fit into a dense tensor. In place of memmap, dumps and "
        "LazyMemmapStorage, use GraphStorage or save_rollout. To write packed steps into other "
        "steps, pack those too."
    ),
    ("element_size", "data_ptr", "untyped_storage", "stride", "view(dtype)"): (
        "It is not one block of memory, as the result of concat() is. Pass consolidate=False to "
        "ParallelEnv."
    ),
    ("expand_as", "scatter", "scatter_"): (
        "If a value estimator such as GAE asks for it, pass shifted=False."
    ),
    ("pad", "pad_sequence", "_nested_view_from_buffer"): (
        "Packed steps cannot be padded into trajectories. In place of split_trajs, use "
        "SliceSampler."
    ),
    ("numpy", "tolist", "item", "__array__", "__bool__", "__float__", "__int__"): (
        "Its elements differ in length. Convert the result of concat() or to_list()."
    ),
    ("requires_grad_", "backward", "register_hook", "retain_grad"): (
        "It has no gradients. Take them on the result of concat(), or of a GraphBatcher."
    ),
}
_NO_ARITHMETIC = (
    "Compute on the result of concat(), or of a GraphBatcher, and put transforms that change "
    "features before PackGraphs."
)


def refuse(operation: str) -> NoReturn:
    advice = next((text for names, text in _ADVICE.items() if operation in names), _NO_ARITHMETIC)
    raise NotImplementedError(f"A Ragged tensor does not support {operation}. {advice}")
