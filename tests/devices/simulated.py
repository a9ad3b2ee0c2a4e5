"""A second device, "sim", that keeps its tensors in host memory and follows CUDA's rules.

Only operations with a CUDA kernel exist. Mixing devices, ``.numpy()`` and CPU generators raise.
``install`` changes torch for good, so these tests have a process of their own.
"""

import warnings
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace

import torch
from torch._C import DispatchKey
from torch.utils import backend_registration
from torchrl.collectors import Collector

aten = torch.ops.aten
CPU = torch.device("cpu")
GENERATOR = torch.Generator()
_INDEXING = {"index", "index_put_", "_index_put_impl_"}
# CUDA lets these take a CPU scalar, as it does all pointwise operations but clamp.
_TAKE_SCALARS = {"fill", "masked_fill", "index_fill", "where", "add", "sub", "mul", "div"}
_TAKE_SCALARS |= {"eq", "ne", "lt", "le", "gt", "ge"}
# Their Python scalars arrive unwrapped, so the overload must be chosen again.
_REDISPATCHED = {"remainder", "fmod", "bitwise_and", "bitwise_or", "bitwise_xor", "xlogy"}
# CUDA waits for the device in these, as the host needs a value or the size of the result.
_WAITING = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "_unique2"}
_WAITING |= {"unique_consecutive", "unique_dim"}
_forbidden_dtypes = set()
_sync_logs = []
_second = SimpleNamespace(is_on=False, is_current=False, downloads=0)
_libraries = []  # a library's kernels go when it is collected


class _Backend(backend_registration._DummyBackendModule):
    def manual_seed_all(self, seed):
        GENERATOR.manual_seed(seed)

    def get_rng_state(self, device=None):
        return GENERATOR.get_state()

    def set_rng_state(self, state, device=None):
        GENERATOR.set_state(state)

    def synchronize(self, device=None):
        downloads, _second.downloads = _second.downloads, 0
        if _second.is_on and downloads and device is None and not _second.is_current:
            raise RuntimeError("Waited for the current device, and not for the one that downloads.")

    def get_amp_supported_dtype(self):
        return []


@contextmanager
def without_float64():
    """As on Apple's mps."""
    _forbidden_dtypes.add(torch.float64)
    try:
        yield
    finally:
        _forbidden_dtypes.clear()


@contextmanager
def as_second_gpu():
    """As ``cuda:1``, which is not the current device until it is made so."""
    _second.is_on, _second.downloads = True, 0
    try:
        yield
    finally:
        _second.is_on = False


@contextmanager
def _device_index(index):
    before = _second.is_current
    _second.is_current = before or index is not None
    try:
        yield
    finally:
        _second.is_current = before


@contextmanager
def host_syncs():
    """Yields a list of the operations that would wait for a GPU, which grows as they run.

    A copy to the device counts too, as it does for CUDA unless its source is pinned.
    """
    if torch.cuda.is_available():
        torch.cuda.set_sync_debug_mode("warn")  # which warns that it is a prototype
        try:
            with warnings.catch_warnings(record=True, action="always") as caught:
                yield caught
        finally:
            torch.cuda.set_sync_debug_mode("default")
        return
    _sync_logs.append([])
    try:
        yield _sync_logs[-1]
    finally:
        _sync_logs.pop()


def _note_sync(name):
    for log in _sync_logs:
        log.append(name)


def _waits(name, args, kwargs):
    if name in _INDEXING:
        return any(i is not None and (i.is_cpu or i.dtype == torch.bool) for i in args[1])
    return name in _WAITING or (name == "repeat_interleave" and kwargs.get("output_size") is None)


def _share_memory(tensor, host):
    """Make ``tensor``, which is on the device, a view of the memory of ``host``."""
    memory, device = host.untyped_storage(), torch.device("sim", 0)
    storage = torch._C._construct_storage_from_data_pointer(
        memory.data_ptr(), device, memory.nbytes()
    )
    storage.host = memory
    layout = (host.storage_offset(), host.shape, host.stride())
    aten.set_.source_Storage_storage_offset._op_dk(DispatchKey.CPU, tensor, storage, *layout)
    return tensor


def _on_device(host):
    if host.dtype in _forbidden_dtypes:
        raise TypeError(f"This device has no {host.dtype}.")
    return _share_memory(torch._C._acc.create_empty_tensor((0,), host.dtype), host)


def _on_host(tensor):
    layout = (tensor.storage_offset(), tensor.shape, tensor.stride())
    return torch.empty(0, dtype=tensor.dtype).set_(tensor.untyped_storage().host, *layout)


def _map(function, value):
    if type(value) in (list, tuple):
        return type(value)(_map(function, item) for item in value)
    return function(value)


def _takes_cpu_scalars(op):
    name = op._opname
    pointwise = torch.Tag.pointwise in op.tags and not name.startswith("clamp")
    listed = name in _INDEXING or name.rstrip("_") in _TAKE_SCALARS
    return pointwise or listed or name.startswith(("_foreach", "_fused"))


def _run_on_host(op, /, *args, **kwargs):
    """The kernel of every operation: the CPU's, on the same memory."""
    name, pairs = op._opname, []
    if _waits(name, args, kwargs):
        _note_sync(name)

    def lower(value, may_be_on_cpu=False):
        if isinstance(value, torch.Generator):
            raise RuntimeError(f"Expected a generator of the device, but found the CPU's in {op}.")
        if not isinstance(value, torch.Tensor):
            return CPU if isinstance(value, torch.device) else value
        if not value.is_cpu:
            pairs.append((value, _on_host(value)))
            return pairs[-1][1]
        if not (may_be_on_cpu or (value.ndim == 0 and _takes_cpu_scalars(op))):
            raise RuntimeError(f"Expected all tensors to be on the same device in {op}.")
        return value

    def lift(value):
        if not isinstance(value, torch.Tensor):
            return value
        given = [tensor for tensor, host in pairs if host is value]
        return given[0] if given else _on_device(value)

    if (name in _INDEXING or name.endswith("_")) and getattr(args[0], "is_cpu", False):
        raise RuntimeError(f"Expected all tensors to be on the same device in {op}.")
    lowered = [
        _map(partial(lower, may_be_on_cpu=name in _INDEXING and place == 1), value)
        for place, value in enumerate(args)
    ]
    named = {key: _map(lower, value) for key, value in kwargs.items()}
    if any(argument.name == "generator" for argument in op._schema.arguments[len(args) :]):
        named["generator"] = GENERATOR
    with torch.no_grad():
        result = (op.overloadpacket if name in _REDISPATCHED else op)(*lowered, **named)
    for tensor, host in pairs:
        if tensor.shape != host.shape:  # an out= argument was resized
            _share_memory(tensor, host)
    return _map(lift, result)


def _copy(source, target, non_blocking=False):
    if source.is_cpu != target.is_cpu:
        _note_sync("upload" if source.is_cpu else "download")
    values = source.detach() if source.is_cpu else _on_host(source)
    (target if target.is_cpu else _on_host(target)).copy_(values)
    return target


def _blocking_to_copy(tensor, **options):
    """There is no pinned memory."""
    if options.get("non_blocking") and not tensor.is_cpu and options.get("device") == CPU:
        _second.downloads += 1
    options["non_blocking"] = False
    return aten._to_copy.default._op_dk(DispatchKey.CompositeExplicitAutograd, tensor, **options)


def _gru_cell(x, state, w_ih, w_hh, b_ih=None, b_hh=None):
    """The CPU has no twin of CUDA's fused cell."""
    x_reset, x_keep, x_new = torch.nn.functional.linear(x, w_ih, b_ih).chunk(3, 1)
    h_reset, h_keep, h_new = torch.nn.functional.linear(state, w_hh, b_hh).chunk(3, 1)
    new = (x_new + (x_reset + h_reset).sigmoid() * h_new).tanh()
    return new + (x_keep + h_keep).sigmoid() * (state - new)


def _register_kernels():
    library, has_kernel = (
        torch.library.Library("aten", "IMPL"),
        torch._C._dispatch_has_kernel_for_dispatch_key,
    )
    _libraries.append(library)
    library.impl("_copy_from", _copy, "PrivateUse1")
    library.impl("_to_copy", _blocking_to_copy, "PrivateUse1")
    library.impl("gru_cell", _gru_cell, "AutogradPrivateUse1")
    for full_name in torch._C._dispatch_get_all_op_names():
        if not (full_name.startswith("aten::") and has_kernel(full_name, "CUDA")):
            continue
        name, _, overload = full_name.removeprefix("aten::").partition(".")
        op = getattr(getattr(aten, name), overload or "default")
        if op.is_view or name in ("set_", "is_set_to"):
            library.impl(op, partial(op._op_dk, DispatchKey.CPU), "PrivateUse1")
        elif not has_kernel(full_name, "PrivateUse1"):
            library.impl(op, partial(_run_on_host, op), "PrivateUse1")


def install():
    """Add the device to torch, and return it."""
    backend_registration._setup_privateuseone_for_python_backend("sim", _Backend())
    _register_kernels()
    # As on CUDA, Module.to keeps each Parameter object.
    torch.__future__.set_swap_module_params_on_conversion(True)
    stock_deepcopy = torch.Tensor.__deepcopy__

    def deepcopy(tensor, memo):  # the device's storages have no allocator
        if tensor.device.type != "sim":
            return stock_deepcopy(tensor, memo)
        copy = tensor.detach().clone().requires_grad_(tensor.requires_grad)
        return memo.setdefault(id(tensor), copy)

    torch.Tensor.__deepcopy__ = deepcopy
    torch.accelerator.device_index = _device_index
    Collector._get_sync_fn = lambda self, device: torch.sim.synchronize  # it knows no such device
    return torch.device("sim", 0)
