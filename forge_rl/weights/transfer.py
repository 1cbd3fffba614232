"""Streaming weights from one process to others, in buckets: by broadcast, or by shared memory."""

import functools
import json
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from forge_rl.models.weights import Tensors, in_buckets
from forge_rl.system.env_vars import env_vars
from forge_rl.weights import rendezvous

BUCKET_BYTES = 2**28
# Receivers are idle when a transfer starts. One that stays silent this long is given up, and the rest go on.
SENDER_PATIENCE = 120.0
_HANDLE_BYTES = 4096

# Name, shape and dtype of each tensor, in the order sent, and the number of equal pieces in which its first
# axis is sent. Primitives, so that it can cross vLLM's RPC.
Manifest = list[tuple[str, list[int], str, int]]


def manifest_of(
    tensors: Mapping[str, Tensor], dtypes: Mapping[str, torch.dtype], pieces: Mapping[str, int] | None = None
) -> Manifest:
    return [
        (name, list(tensor.shape), str(dtypes[name]).removeprefix("torch."), (pieces or {}).get(name, 1))
        for name, tensor in tensors.items()
    ]


def numbered(pieces: Iterable[Tensor]) -> Tensors:
    """Name the pieces of a stream apart, as a bucket holds them by name."""
    return ((str(number), piece) for number, piece in enumerate(pieces))


class Link:
    """The sending end of a process group with one generator replica. If that dies, no other is affected."""

    def __init__(self, host: str, receivers: int, device: torch.device) -> None:
        self._store, self.address = rendezvous.serve(host, SENDER_PATIENCE)
        self._receivers = receivers
        self._device = device
        self.error: str | None = None

    @functools.cached_property
    def _group(self) -> Any:
        # NCCL connects within the first broadcast, with no deadline. The store has one.
        self._store.wait([f"joined {rank}" for rank in range(1, 1 + self._receivers)])
        return _process_group(self._store, 0, 1 + self._receivers, self._device.type, SENDER_PATIENCE)

    def pack(self, tensors: Sequence[Tensor]) -> Tensor:
        """Join the tensors' bytes, in memory from which this kind of link can send."""
        return torch.cat([tensor.reshape(-1).view(torch.uint8) for tensor in tensors])

    def send(self, bucket: Tensor) -> None:
        if self.error is None:
            try:
                self._deliver(bucket)
            except (RuntimeError, OSError) as error:
                self.error = str(error)

    def _deliver(self, bucket: Tensor) -> None:
        _broadcast(self._group, bucket, 0, SENDER_PATIENCE)


class SharedLink(Link):
    """A link to one process on the same device, which NCCL would refuse. Only handles cross it, by gloo."""

    def __init__(self, host: str) -> None:
        super().__init__(host, 1, torch.device("cpu"))

    def pack(self, tensors: Sequence[Tensor]) -> Tensor:
        with _shareable_allocations():
            return super().pack(tensors)

    def _deliver(self, bucket: Tensor) -> None:
        with share(bucket) as handle:
            if len(handle) > _HANDLE_BYTES:
                raise RuntimeError(f"Its handle has {len(handle)} bytes, and at most {_HANDLE_BYTES} fit.")
            message = torch.frombuffer(bytearray(handle.encode().ljust(_HANDLE_BYTES)), dtype=torch.uint8)
            _broadcast(self._group, message, 0, SENDER_PATIENCE)
            _broadcast(self._group, message[:1], 1, SENDER_PATIENCE)  # the receiver has taken it


def send(tensors: Tensors, links: Sequence[Link]) -> None:
    """Send the tensors over each link. All are drawn even with no link, as gathering one needs every rank."""
    for bucket in in_buckets(tensors, BUCKET_BYTES):
        if links:
            flat = links[0].pack(list(_widest_first(bucket).values()))
            if flat.is_cuda:  # or a link's deadline would also run while the gather waits for another rank
                torch.cuda.current_stream().synchronize()
            for link in links:
                link.send(flat)
            del flat
        bucket.clear()  # or it would be held while the next is gathered


@dataclass(frozen=True)
class Incoming:
    """Weights that are about to be sent: by one `Link`, or by a `SharedLink` for each receiver."""

    addresses: list[str]
    shared: bool
    receivers: int
    device: str
    timeout: float
    manifest: Manifest
    receiver: int = 0

    def keys(self) -> list[str]:
        return [name for name, *_ in self.manifest]

    def items(self) -> Iterator[tuple[str, Tensor]]:
        arriving = self._pieces()
        for name, shape, dtype, pieces in self.manifest:
            if pieces == 1:
                yield name, next(arriving)
                continue
            whole = torch.empty(shape, dtype=getattr(torch, dtype), device=self.device)
            for part in whole.chunk(pieces):
                part.copy_(next(arriving))
            yield name, whole

    def _pieces(self) -> Iterator[Tensor]:
        shapes: list[Tensor] = []
        for _, shape, dtype, pieces in self.manifest:
            whole = torch.empty(shape, dtype=getattr(torch, dtype), device="meta")
            shapes += [whole] if pieces == 1 else whole.chunk(pieces)
        for bucket in in_buckets(numbered(shapes), BUCKET_BYTES):
            order = _widest_first(bucket)
            sizes = [tensor.nbytes for tensor in order.values()]
            # A new buffer each time: vLLM holds on to a layer's tensors until it has them all.
            flat = self._take(sum(sizes)) if self.shared else self._receive(sum(sizes))
            received = dict(zip(order, flat.split(sizes), strict=True))
            for name, like in bucket.items():
                yield received[name].view(like.dtype).view(like.shape)

    def _receive(self, size: int) -> Tensor:
        group = _join(self.addresses[0], 1 + self.receiver, 1 + self.receivers, self.device, self.timeout)
        return _broadcast(group, torch.empty(size, dtype=torch.uint8, device=self.device), 0, self.timeout)

    def _take(self, size: int) -> Tensor:
        group = _join(self.addresses[self.receiver], 1, 2, "cpu", self.timeout)
        # vLLM may have made its own device torch's default.
        message = _broadcast(
            group, torch.empty(_HANDLE_BYTES, dtype=torch.uint8, device="cpu"), 0, self.timeout
        )
        flat = take(message.numpy().tobytes().decode(), size, self.device)
        _broadcast(group, message[:1], 1, self.timeout)
        return flat


@contextmanager
def _shareable_allocations() -> Iterator[None]:
    """Switch off the allocator's expandable segments for the body, if the user has switched them on.

    Sharing their memory takes the system call pidfd_getfd, which containers often refuse.
    """
    settings = os.environ.get("PYTORCH_CUDA_ALLOC_CONF", os.environ.get("PYTORCH_ALLOC_CONF", ""))
    without = re.sub(r"expandable_segments\s*:\s*True", "expandable_segments:False", settings)
    if without == settings:
        yield
        return
    torch._C._accelerator_setAllocatorSettings(without)  # whole, as it resets the settings that it lacks
    try:
        yield
    finally:
        torch._C._accelerator_setAllocatorSettings(settings)


@contextmanager
def share(data: Tensor) -> Iterator[str]:
    """Yield a handle with which one other process can `take` a flat tensor of bytes, until the body ends.

    The tensor must have been made within `_shareable_allocations`. It is shared by CUDA IPC, or on a CPU by a
    mapped file. The handle is JSON, so the receiver unpickles nothing.
    """
    if data.is_cuda:
        # The first value is the card's index in this process. The receiver may number its cards otherwise.
        _, *values = data.untyped_storage()._share_cuda_()
        yield json.dumps([each.hex() if isinstance(each, bytes) else each for each in values])
        return
    # Not in /dev/shm, which a container limits to 64 MB.
    with tempfile.NamedTemporaryFile(dir=os.environ.get(rendezvous.FOLDER_VARIABLE)) as file:
        file.write(data.numpy().data)
        file.flush()
        yield json.dumps(file.name)


def take(handle: str, size: int, device: str) -> Tensor:
    """Return the bytes that a handle stands for. They stay valid when the sender has let go."""
    values = json.loads(handle)
    if device != "cuda":
        return torch.from_file(values, shared=True, size=size, dtype=torch.uint8)
    values = [bytes.fromhex(each) if isinstance(each, str) else each for each in values]
    storage = torch.UntypedStorage._new_shared_cuda(torch.cuda.current_device(), *values)
    # torch waits for the sender's work before the copy, and for the copy before it releases the memory.
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage, 0, (size,), (1,)).clone()


def _broadcast(group: Any, tensor: Tensor, sender: int, timeout: float) -> Tensor:
    group.broadcast(tensor, sender).wait(timedelta(seconds=timeout))
    return tensor


def _widest_first(bucket: dict[str, Tensor]) -> dict[str, Tensor]:
    """Order the tensors so that each starts at a multiple of its own element size."""
    return dict(sorted(bucket.items(), key=lambda item: -item[1].itemsize))


@functools.cache
def _join(address: str, rank: int, size: int, device: str, timeout: float) -> Any:
    store = rendezvous.connect(address, timeout)
    store.set(f"joined {rank}", "")
    return _process_group(store, rank, size, device, timeout)


def _process_group(store: Any, rank: int, size: int, device: str, timeout: float) -> Any:
    """Create a group beside the default one, which is the trainer's on one side and vLLM's on the other."""
    if device == "cuda":
        # This way a failure raises in `wait`. Otherwise NCCL's watchdog would end the whole process.
        with env_vars({"TORCH_NCCL_BLOCKING_WAIT": "1"}):
            return dist.ProcessGroupNCCL(store, rank, size, timedelta(seconds=timeout))  # type: ignore[arg-type]
    return dist.ProcessGroupGloo(store, rank, size, timedelta(seconds=timeout))
