"""CUDA tensors without values, whose allocations, operations and reads go into the ledger."""

import warnings

import torch
from torch._library.custom_ops import OPDEFS
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from tests.cuda.simulation.cards import current
from tests.cuda.simulation.ledger import Launch, ledger

aten = torch.ops.aten
_KEYS = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()
# Of other custom operators only the results count. These are run, for their collectives and buffers.
_EXCHANGE = {"forge_rl::plan_exchange", "forge_rl::exchange_rows", "forge_rl::add_rows"}
_library = torch.library.Library("aten", "IMPL")


class CountingMode(FakeTensorMode):
    inside = False  # an operation that others implement counts once

    def dispatch(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if self.inside or func is torch.ops.prim.device.default:
            return super().dispatch(func, types, args, kwargs)
        if (made_up := _read(func, args, kwargs)) is not None:
            return made_up
        if func.name() in _EXCHANGE:
            with torch._C._ForceDispatchKeyGuard(*_KEYS), torch.no_grad():
                return OPDEFS[func.name()]._init_fn(*args, **kwargs)
        if func is aten._scaled_mm.out:  # it has no meta kernel. The default one checks layouts and scales
            self.dispatch(aten._scaled_mm.default, types, args, {k: kwargs[k] for k in kwargs if k != "out"})
            return kwargs["out"]
        self.inside = True
        try:
            result = super().dispatch(func, types, args, kwargs)
        finally:
            self.inside = False
        for tensor in tree_leaves(result):
            if isinstance(tensor, FakeTensor) and tensor.fake_device.type == "cuda":
                ledger.track(tensor.untyped_storage())
        if not func.is_view:
            ledger.launches.append(_launch(func, args, result))
        return result


MODE = CountingMode(allow_non_fake_inputs=True)


def _read(func, args, kwargs):
    """Note each operation for which the host waits. If it returns values to the host, make those up."""
    if func is aten._local_scalar_dense.default:
        ledger.wait("item")
        return True if args[0].dtype == torch.bool else 1.5 if args[0].is_floating_point() else 1
    if func is aten._to_copy.default and kwargs.get("device") == torch.device("cpu"):
        ledger.wait("download")
        with fake_tensor.unset_fake_temporarily():
            return torch.ones(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
    if func is aten.copy_.default and args[1].is_cpu and args[1].untyped_storage() not in ledger.pinned:
        ledger.wait("upload")
    if func is aten.copy_.default and not isinstance(args[0], FakeTensor):
        if args[0].untyped_storage() not in ledger.pinned:
            ledger.wait("download")
        return args[0]
    # Only Hopper and its successor have the kernel. Elsewhere torch reads the offsets, and loops.
    if func is aten._grouped_mm.default and current().major not in (9, 10):
        ledger.wait("offsets")
    return None


def _launch(func, args, result):
    name = func.overloadpacket.__name__
    if name in ("mm", "bmm", "_scaled_mm"):
        return Launch(name, flops=2 * result.numel() * args[0].shape[-1])
    if name in ("addmm", "addmm_"):
        return Launch(name, flops=2 * result.numel() * args[1].shape[-1])
    if name in ("_allgather_base_", "_reduce_scatter_base_"):
        return Launch(name, wire_bytes=abs(args[0].nbytes - args[1].nbytes))
    if name == "all_to_all_single":  # this is rank 0, whose own rows come first
        rows, _, sent, _ = args
        return Launch(name, wire_bytes=rows.nbytes * sum(sent[1:]) // sum(sent))
    if "c10d" in func.namespace and name != "wait_tensor":  # none sends more than an all-reduce
        tensors = [each for each in tree_leaves(args) if isinstance(each, torch.Tensor)]
        size = sum(each.nbytes for each in tensors)
        return Launch(name, wire_bytes=size if name == "broadcast_" else 2 * size)
    return Launch(name)


def empty(size, stride, dtype):
    with _disable_current_modes(), torch._C._ForceDispatchKeyGuard(*_KEYS):
        if stride is None:
            meta = torch.empty(size, dtype=dtype, device="meta")
        else:
            meta = torch.empty_strided(size, stride, dtype=dtype, device="meta")
        tensor = FakeTensor(MODE, meta, torch.device("cuda", 0))
        ledger.track(tensor.untyped_storage())
    return tensor


def install():
    warnings.filterwarnings("ignore", message=".*data pointer of FakeTensor.*")
    fake_tensor.init_gpu_context = lambda _: None
    FakeTensorMode.avoid_device_init = True
    with warnings.catch_warnings(action="ignore"):  # of the kernels that these replace
        _library.impl("empty.memory_format", lambda size, dtype=None, **_: empty(size, None, dtype), "CUDA")
        _library.impl("empty_strided", lambda size, step, dtype=None, **_: empty(size, step, dtype), "CUDA")
    real_tensor, real_tolist, real_resize = torch.tensor, FakeTensor.tolist, torch.UntypedStorage.resize_

    def tolist(tensor):
        return tensor.cpu().tolist() if tensor.fake_mode is MODE else real_tolist(tensor)

    def resize(storage, size):
        """This is how FSDP frees gathered weights."""
        if storage._cdata in ledger.storages:
            ledger.resize(storage._cdata, size)
        return real_resize(storage, size)

    def tensor(data, *, device=None, **options):
        """torch makes this one's upload below the level at which it can be faked."""
        if device is None or torch.device(device).type != "cuda":
            return real_tensor(data, device=device, **options)
        return real_tensor(data, **options).to(device)

    torch.tensor = tensor
    FakeTensor.tolist, torch.UntypedStorage.resize_ = tolist, resize
