"""Making a CPU round a sequence alike, wherever it is in a batch of one size.

Two kinds of kernel do not. A matrix product takes its rows a few at a time, and may sum the leftover ones
in another order. An activation takes its numbers a vector at a time, and those left over at the end of the
tensor, or of a thread's share, get another implementation of exp.
"""

from collections.abc import Callable
from contextlib import ExitStack
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from forge_rl.models.nf4 import plain_shapes
from forge_rl.models.structure import blocks_of

Linear = Callable[[Tensor, Tensor], Tensor]  # of rows [B, in] and a weight [out, in]

_ACTIVATIONS = {torch.sigmoid, Tensor.sigmoid, functional.silu, functional.gelu, functional.softplus}
_VECTORS = 64  # the most numbers that an elementwise kernel takes in one turn of its loop
_ONE_THREAD = 16384  # the most that no elementwise kernel shares among threads
_SPARE_SLOTS = 16  # no kernel takes more rows at a time
_TRIALS = 4


class WholeVectors(TorchFunctionMode):
    """Runs activations so that no number is left over."""

    def __init__(self, on_activation: Callable[[], object] = lambda: None) -> None:
        super().__init__()
        self._on_activation = on_activation

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function not in _ACTIVATIONS:
            return function(*args, **kwargs)
        self._on_activation()
        inputs, *settings = args
        padded = functional.pad(inputs.flatten(), (0, -inputs.numel() % _VECTORS))
        pieces = [function(piece, *settings, **kwargs) for piece in padded.split(_ONE_THREAD)]
        return torch.cat(pieces)[: inputs.numel()].view_as(inputs)


@torch.no_grad()
def use_whole_vectors(model: PreTrainedModel, run_once: Callable[[PreTrainedModel], object]) -> None:
    """Run the modules that call an activation under `WholeVectors`. It would slow all other calls down."""
    running: list[nn.Module] = []
    callers: set[nn.Module] = set()

    def leave(*_: Any) -> None:
        running.pop()

    with ExitStack() as hooks, WholeVectors(lambda: callers.update(running[-1:])):
        for module in blocks_of(model).modules():
            hooks.enter_context(module.register_forward_pre_hook(lambda each, _: running.append(each)))
            hooks.enter_context(module.register_forward_hook(leave))
        run_once(model)
    for module in callers:
        vars(module).update(unpadded_forward=module.forward, forward=MethodType(_forward, module))


def _forward(module: Any, *args: Any, **kwargs: Any) -> Any:
    if torch.compiler.is_compiling():  # Inductor computes the leftover numbers as a vector too
        return module.unpadded_forward(*args, **kwargs)
    with WholeVectors():
        return module.unpadded_forward(*args, **kwargs)


class RoundingProbe:
    """Shows the order in which a product sums its terms, for weights of one shape, layout and dtype.

    The terms cancel in pairs, so a result is nothing but rounding error. With ordinary terms, the last
    rounding to 16 bits would hide nearly every difference.
    """

    def __init__(self, kernel: Linear, like: Tensor) -> None:
        generator = torch.Generator().manual_seed(0)
        outputs, inputs = like.shape
        partners = torch.randperm(inputs, generator=generator)
        first, second = partners[: inputs - inputs % 2].view(2, inputs // 2)
        weight = torch.randn(64, inputs, generator=generator)
        weight[:, second] = weight[:, first]
        terms = torch.randn(_TRIALS, len(first), generator=generator)
        terms *= 2.0 ** torch.randint(-8, 8, terms.shape, generator=generator)  # or short sums would be exact
        rows = torch.zeros(_TRIALS, inputs)
        rows[:, first] = terms
        rows[:, second] = -terms
        self._kernel = kernel
        self._rows = rows.to(like.dtype)
        self._weight = torch.empty_like(like, device="cpu")
        self._weight.copy_(weight.to(like.dtype)[torch.arange(outputs) % len(weight)])

    def errors(self, count: int) -> tuple[float, ...] | None:
        """Return the rounding errors in a product of `count` rows, or None if they vary from row to row."""
        results = torch.cat([self._kernel(row.repeat(count, 1), self._weight) for row in self._rows], 1)
        return tuple(results[0].tolist()) if (results == results[0]).all() else None


def slots_that_round_alike(model: PreTrainedModel, slots: int) -> int:
    """Round a number of slots up, until each matrix of the blocks rounds all of their rows alike.

    A narrow one is the likeliest not to, such as the gate of a shared expert, which has one output.
    """
    shapes = sorted({shape for shape in plain_shapes(blocks_of(model)) if len(shape) == 2})
    weights = [torch.empty(shape, dtype=model.dtype, device="meta") for shape in shapes]
    for count in range(slots, slots + _SPARE_SLOTS):
        if all(RoundingProbe(linear, weight).errors(count) for weight in weights):
            return count
    return slots
