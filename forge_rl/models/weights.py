"""The one way out for weights, and second module trees on the same model."""

import copy
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers import PreTrainedModel

Tensors = Iterable[tuple[str, Tensor]]


class Weights(Protocol):
    """A dict of tensors, or a stream of them whose names are known ahead."""

    def keys(self) -> Collection[str]: ...

    def items(self) -> Tensors: ...


def plain_name(name: str) -> str:
    """Without what peft adds to a layer that it wraps, as in its own files."""
    return re.sub(r"(?<=\.lora_[AB])\.default|\.base_layer", "", name)


def is_adapter(name: str) -> bool:
    return ".lora_A." in name or ".lora_B." in name


def export_weights(model: nn.Module) -> dict[str, Tensor]:
    """Every saved tensor under the plain model's name, tied ones once. For syncing and for saving."""
    first_names: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        first_names.setdefault(id(tensor), (plain_name(name), tensor.detach()))
    return dict(first_names.values())


def full_tensor(tensor: Tensor) -> Tensor:
    """Gathers a sharded tensor, for which every worker must call it."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def local_tensor(tensor: Tensor) -> Tensor:
    """This worker's part."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def buffer_names(model: nn.Module) -> set[str]:
    return {name for name, _ in model.named_buffers()}


def shard_like(own: Tensor, tensor: Tensor) -> Tensor:
    """On the device of `own`. If that is sharded, this worker's part alone."""
    tensor = tensor.to(own.device)
    if isinstance(own, DTensor):
        return distribute_tensor(tensor.to(own.dtype), own.device_mesh, own.placements, src_data_rank=None)
    return tensor


def in_buckets(tensors: Tensors, limit: int) -> Iterator[dict[str, Tensor]]:
    """Runs of tensors of at most `limit` bytes. A larger tensor goes alone."""
    bucket: dict[str, Tensor] = {}
    size = 0
    for name, tensor in tensors:
        if bucket and size + tensor.nbytes > limit:
            yield bucket
            bucket, size = {}, 0
        bucket[name] = tensor
        size += tensor.nbytes
    if bucket:
        yield bucket


def sharing_weights(model: PreTrainedModel) -> PreTrainedModel:
    """New modules, free to be compiled their own way, on the very same parameters and saved buffers."""
    return copy.deepcopy(model, {id(tensor): tensor for tensor in model.state_dict(keep_vars=True).values()})


def frozen_copy(model: PreTrainedModel, dtype: torch.dtype) -> PreTrainedModel:
    """A copy with its parameters in `dtype`. Buffers keep theirs: a rounded RoPE table fails far out."""
    copies = {id(p): nn.Parameter(p.detach().to(dtype, copy=True), False) for p in model.parameters()}
    return copy.deepcopy(model, copies)
