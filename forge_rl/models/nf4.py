"""Frozen weights in 4-bit NormalFloat (Dettmers et al., 2023, "QLoRA"), dequantised at each use.

Each block of 64 numbers in a row is stored as its largest magnitude, the scale, and for each number the code
of the nearest of 16 levels between -1 and 1. torchao chooses the codes. They are held in plain tensors, not
in its subclass, which takes only multiples of 16,384 numbers, and whose 8-bit scales overflow in fp16. So a
block is rounded alike on any device, in any precision and under any sharding.
"""

import functools
import math
from collections.abc import Iterable, Mapping
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding, linear
from torch.utils.checkpoint import checkpoint

from forge_rl.models.weights import full_tensor, local_tensor

BLOCK = 64
_PIECE = 2**23  # numbers that are quantised at a time, in fp32


class Quantised(NamedTuple):
    """A weight [..., N] in NF4."""

    codes: Tensor  # [..., N / 2] bytes, each with two codes
    scales: Tensor  # [..., blocks in a row]
    levels: Tensor  # [256, 2], the two levels for which each byte stands

    def dequantise(self) -> Tensor:
        if self.codes.is_cpu:
            pairs = _look_up_on_cpu(self.codes, self.levels)
        else:  # compiled, this and the scaling are one kernel
            pairs = embedding(self.codes.int(), self.levels)
        # Dynamo cannot trace the method of this name inside a router that `routing` watches.
        values = torch.unflatten(pairs.flatten(-2), -1, (self.scales.shape[-1], -1))
        return values.mul_(self.scales[..., None]).flatten(-2)


@torch.library.custom_op("forge_rl::look_up_pairs", mutates_args=())
def _look_up_on_cpu(codes: Tensor, levels: Tensor) -> Tensor:
    """Return `levels[codes]`. Each pair is copied as one integer, far faster than by Inductor's loop."""
    pairs = levels.view(torch.int32 if levels.itemsize == 2 else torch.int64).flatten()
    return pairs.gather(0, codes.flatten().long()).view(levels.dtype).view(*codes.shape, 2)


_look_up_on_cpu.register_fake(lambda codes, levels: levels.new_empty(*codes.shape, 2))


# After a weight's name, those of the tensors that stand for it.
_SUFFIXES = tuple(f"_nf4_{field}" for field in Quantised._fields)


def stored_names(name: str) -> list[str]:
    """Return the names of the tensors that stand for a weight, in the order of `Quantised`."""
    return [name + suffix for suffix in _SUFFIXES]


def plain_names(names: Iterable[str]) -> list[str]:
    """Return the names, with each weight's own in place of those that stand for it."""
    return [name.removesuffix(_SUFFIXES[0]) for name in names if not name.endswith(_SUFFIXES[1:])]


def whole_weight(tensors: Mapping[str, Tensor], name: str) -> Tensor:
    """Return the tensor that has this name in the plain model, gathered and dequantised."""
    if name in tensors:
        return full_tensor(tensors[name].detach())
    return Quantised(*(full_tensor(tensors[each]) for each in stored_names(name))).dequantise()


def local_weight(tensors: Mapping[str, Tensor], name: str) -> Tensor:
    """Like `whole_weight`, for this rank's rows alone."""
    if name in tensors:
        return local_tensor(tensors[name].detach())
    return Quantised(*(local_tensor(tensors[each].detach()) for each in stored_names(name))).dequantise()


def plain_shapes(module: nn.Module) -> list[torch.Size]:
    """Return the shapes that a module's parameters would have without NF4."""
    return [
        torch.Size([*each.shape[:-1], 2 * each.shape[-1]]) if name.endswith(_SUFFIXES) else each.shape
        for name, each in module.named_parameters()
        if not name.endswith(_SUFFIXES[1:])
    ]


def is_rounded(model: nn.Module) -> bool:
    return any(name.endswith(_SUFFIXES) for name, _ in model.named_parameters())


def stored_bytes(shape: torch.Size, width: int) -> int:
    """Return the memory that a weight takes, with scales of `width` bytes."""
    return shape.numel() // 2 + width * shape.numel() // _block_size(shape)


def _block_size(shape: torch.Size) -> int:
    """Return the size of a weight's blocks. None may span two rows, as those may be on different ranks."""
    return math.gcd(shape[-1], BLOCK)


def quantise(weight: Tensor, device: torch.device | str) -> Quantised:
    """Round a weight on `device`, a piece at a time. The scales and the levels are in fp32."""
    from torchao.quantization import to_nf4

    block = _block_size(weight.shape)
    codes = []
    scales = []
    for piece in weight.reshape(-1, block).split(_PIECE // block):
        blocks = piece.to(device).float()
        rounded = to_nf4(blocks, block, scaler_block_size=1)
        codes.append(rounded.quantized_data)
        scales.append(blocks.abs().amax(1))
    levels = rounded.nf4.bfloat16().float()  # which every precision holds exactly
    rows = weight.shape[:-1]
    return Quantised(
        torch.cat(codes).view(*rows, -1),
        torch.cat(scales).view(*rows, -1),
        torch.cartesian_prod(levels, levels),
    )


def hold_in_nf4(module: Any, names: tuple[str, ...]) -> None:
    """Replace these parameters of a module on the meta device. Reading one of them then dequantises it."""
    for name in names:
        weight = getattr(module, name)
        *rows, columns = weight.shape
        codes = weight.new_empty(*rows, columns // 2, dtype=torch.uint8)
        scales = weight.new_empty(*rows, columns // _block_size(weight.shape))
        codes_name, scales_name, levels_name = stored_names(name)
        delattr(module, name)
        module.register_parameter(codes_name, nn.Parameter(codes, requires_grad=False))
        module.register_parameter(scales_name, nn.Parameter(scales, requires_grad=False))
        module.register_buffer(levels_name, weight.new_empty(256, 2))
    if type(module) is nn.Linear:
        module.__class__ = NF4Linear
        return
    module.__class__ = _dequantising(module.__class__, names)
    module.plain_forward = module.forward
    module.forward = MethodType(_recomputed_forward, module)


def _quantised(module: nn.Module, name: str) -> Quantised:
    return Quantised(*[getattr(module, each) for each in stored_names(name)])


class NF4Linear(nn.Linear):
    """A linear layer that dequantises its weight in forward, and again in backward."""

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        return _quantised(self, "weight").dequantise()

    def forward(self, inputs: Tensor) -> Tensor:
        return self.product(inputs, self.bias)

    def product(self, inputs: Tensor, addend: Tensor | None) -> Tensor:
        """Return inputs @ weight.T + addend, rounded once. That is a frozen bias, or has a row for each."""
        weight = _quantised(self, "weight")
        output: Tensor = _Product.apply(inputs, addend, *weight)  # type: ignore[no-untyped-call]
        return output


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, addend: Tensor | None, *weight: Tensor) -> Tensor:
        ctx.save_for_backward(*weight)
        ctx.has_rows = addend is not None and addend.ndim > 1
        if addend is not None and ctx.has_rows:
            return torch.addmm(addend, inputs, Quantised(*weight).dequantise().T)
        return linear(inputs, Quantised(*weight).dequantise(), addend)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        codes, scales, levels = ctx.saved_tensors
        # The compiler would see that forward has this very weight, and keep every one of them until now.
        codes = codes + _zero_after(gradient)
        of_inputs = gradient @ Quantised(codes, scales, levels).dequantise()
        return of_inputs, gradient if ctx.has_rows else None, None, None, None


@torch.library.custom_op("forge_rl::zero_after", mutates_args=())
def _zero_after(tensor: Tensor) -> Tensor:
    """Return a zero which, for all that the compiler knows, depends on `tensor`."""
    return tensor.new_zeros(1, dtype=torch.int32)


_zero_after.register_fake(lambda tensor: tensor.new_empty(1, dtype=torch.int32))


@functools.cache  # blocks share a compiled graph only if their modules have the same classes
def _dequantising(plain: type, names: tuple[str, ...]) -> type:
    """Return a subclass in which these attributes are dequantised as they are read."""

    def attribute(name: str) -> property:
        return property(lambda module: _quantised(module, name).dequantise())

    return type(plain.__name__, (plain,), {name: attribute(name) for name in names})


def _recomputed_forward(module: Any, *args: Any, **kwargs: Any) -> Any:
    """Run a module with a product of its own, such as experts, and keep none of its weights for backward."""
    if not torch.is_grad_enabled():
        return module.plain_forward(*args, **kwargs)
    return checkpoint(lambda *inputs: module.plain_forward(*inputs, **kwargs), *args, use_reentrant=False)
