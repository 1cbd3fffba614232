"""The door through which the ends of packed sequences reach a model's convolutions and recurrent scans.

transformers' hybrid models call a few functions of one name and signature, and hand them the keywords of the
model's `forward`. Given `sequences=`, the wrappers here keep the sequences of a row apart. Without it, the
functions do what they did.
"""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers.activations import ACT2FN

from forge_rl.models import scans


class Sequences(NamedTuple):
    """The sequences of a row, which lie end to end and share no token."""

    positions: Tensor  # [T] of each token in its sequence
    lengths: Tensor  # [T] of each sequence, and then zeros. It stays on the host


def is_recurrent(block: nn.Module) -> bool:
    """Gated DeltaNet, Mamba and short convolutions all begin with a convolution over the tokens."""
    return any(isinstance(module, nn.Conv1d) for module in block.modules())


def accept_sequences(model: nn.Module) -> None:
    for source in {sys.modules[type(module).__module__] for module in model.modules()}:
        for name, packed in _PACKED.items():
            original, key = getattr(source, name, None), f"{source.__name__}.{name}"
            if original is not None and key not in scans.ORIGINALS:
                scans.ORIGINALS[key] = original
                setattr(source, name, _either(original, packed, key))


def _either(original: Callable[..., Any], packed: Callable[..., Any], key: str) -> Callable[..., Any]:
    def call(*args: Any, sequences: Sequences | None = None, **kwargs: Any) -> Any:
        return original(*args, **kwargs) if sequences is None else packed(key, sequences, *args, **kwargs)

    return call


def _convolution(
    _key: str,
    sequences: Sequences,
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **_: Any,
) -> Tensor:
    """Causal and depthwise, of [1, channels, T]. A tap before the start of a sequence reads zero."""
    inputs, taps = hidden_states.mT, weight.float().flip(1).unbind(1)
    output = inputs * taps[0]
    for number, tap in enumerate(taps[1:], 1):
        distance = number * dilation
        earlier = pad(inputs, (0, 0, distance, 0))[:, :-distance]
        output = output + torch.where(sequences.positions[:, None] >= distance, earlier, 0) * tap
    if bias is not None:
        output = output + bias
    if activation is not None:
        output = ACT2FN[activation](output)
    return output.to(hidden_states.dtype).mT


def _delta_rule(
    key: str,
    sequences: Sequences,
    *query_key_value: Tensor,
    g: Tensor,
    beta: Tensor,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, None]:
    inputs, settings = [*query_key_value, g, beta], [float(use_qk_l2norm_in_kernel)]
    return scans.scan(inputs, sequences.lengths, key, settings), None


def _state_space(
    key: str,
    sequences: Sequences,
    hidden_states: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    chunk_size: int,
    dt_bias: Tensor,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, float("inf")),
    **others: Any,
) -> Tensor:
    # Inductor cannot write an infinity into its code.
    settings = [float(chunk_size), float(dt_softplus), dt_limit[0], min(dt_limit[1], 1e30)]
    output: Tensor = scans.scan(
        [hidden_states, dt, b, c, a, others["D"], dt_bias], sequences.lengths, key, settings
    )
    return output


_PACKED: dict[str, Callable[..., Any]] = {
    "causal_conv1d_fn": _convolution,
    scans.DELTA_RULE: _delta_rule,
    "mamba2_chunk_scan": _state_space,
}
