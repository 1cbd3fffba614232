"""Adding a low-rank change to a weight, and rounding the sum to the weight's precision without losing it."""

import torch
from torch import Tensor

from forge_rl.system.seeds import seed_of

MERGED_AT_ONCE = 2**22  # numbers


def merge_matrix(weight: Tensor, left: Tensor, right: Tensor, scaling: float, name: str) -> Tensor:
    """Return weight + scaling left @ right. The rounding follows from `name`."""
    merged = torch.empty_like(weight)
    _merge_into(merged, weight, left, right, scaling, seed_of(name))
    return merged


def merge_stack(stack: Tensor, left: Tensor, right: Tensor, scaling: float, name: str, first: int) -> Tensor:
    """Like `merge_matrix`, for the experts from number `first` on. Each is rounded alike in any slice."""
    merged = torch.empty_like(stack)
    for index, weight in enumerate(stack):
        _merge_into(merged[index], weight, left[index], right[index], scaling, seed_of(name, first + index))
    return merged


def _merge_into(
    merged: Tensor, weight: Tensor, left: Tensor, right: Tensor, scaling: float, seed: int
) -> None:
    """A few rows at a time are in fp32, to spare memory."""
    generator = torch.Generator(weight.device).manual_seed(seed)
    rows = max(1, MERGED_AT_ONCE // weight.shape[1])
    for result, part, factor in zip(merged.split(rows), weight.split(rows), left.split(rows), strict=True):
        exact = torch.addmm(part.float(), factor, right, alpha=scaling)
        result.copy_(_stochastic_round(exact, weight.dtype, generator) if weight.itemsize == 2 else exact)


def _stochastic_round(tensor: Tensor, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    """Round fp32 to bf16 or fp16, up or down at random, so that it is right on average.

    W lies on that grid and most of B A is below half its spacing, so the nearest value would be W again.
    """
    bits = tensor.contiguous().view(torch.int32)
    spacing = int(torch.finfo(dtype).eps / torch.finfo(torch.float32).eps)
    noise = torch.empty_like(bits).random_(spacing, generator=generator)
    return noise.add_(bits).bitwise_and_(-spacing).view(torch.float32).to(dtype)
