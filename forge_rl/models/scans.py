"""A recurrent scan over each sequence of a row, as one operator whose inputs have one shape.

The scan itself is transformers' function, which is flash-linear-attention's or mamba-ssm's kernel where that
is installed. Backward computes it again, so a row keeps only the scan's inputs.
"""

from collections.abc import Callable, Sequence
from importlib.util import find_spec
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from forge_rl.system.hardware import upload

DELTA_RULE = "torch_chunk_gated_delta_rule"
# By module and name. An operator's arguments cannot hold a function.
ORIGINALS: dict[str, Callable[..., Any]] = {}


@torch.library.custom_op("forge_rl::scan", mutates_args=())
def scan(inputs: list[Tensor], lengths: Tensor, function: str, settings: list[float]) -> Tensor:
    """An input is [1, T, ...], or has one axis and serves every token."""
    output = _empty_output(inputs, lengths, function)
    for tokens, packing in _calls(lengths, function, output.device):
        output[:, tokens] = _run(function, _parts(inputs, tokens), settings, packing)
    return output


@torch.library.custom_op("forge_rl::scan_backward", mutates_args=())
def _gradients(
    grad: Tensor, inputs: list[Tensor], lengths: Tensor, function: str, settings: list[float]
) -> list[Tensor]:
    totals = [each.new_zeros(each.shape) for each in inputs]
    for tokens, packing in _calls(lengths, function, grad.device):
        # Inside an operator, torch has autograd switched off.
        autograd = torch._C._SetExcludeDispatchKeyGuard(torch.DispatchKey.AutogradFunctionality, False)
        with autograd, torch.enable_grad():
            parts = [part.detach().requires_grad_() for part in _parts(inputs, tokens)]
            output = _run(function, parts, settings, packing)
            found = torch.autograd.grad(output, parts, grad[:, tokens].to(output.dtype))
        for total, part in zip(_parts(totals, tokens), found, strict=True):
            total += part
    return totals


def takes_whole_rows(function: str, device: torch.device) -> bool:
    return function.endswith(DELTA_RULE) and device.type == "cuda" and find_spec("fla") is not None


def _calls(lengths: Tensor, function: str, device: torch.device) -> list[tuple[slice, dict[str, Tensor]]]:
    """The tokens of each call, and the arguments that tell it where sequences end."""
    bounds = [0, *accumulate(filter(None, lengths.tolist()))]
    if takes_whole_rows(function, device):
        on_host = torch.tensor(bounds)
        return [(slice(None), {"cu_seqlens": upload(on_host, device), "cu_seqlens_cpu": on_host})]
    return [(slice(*pair), {}) for pair in pairwise(bounds)]


def _parts(inputs: Sequence[Tensor], tokens: slice) -> list[Tensor]:
    return [each if each.ndim == 1 else each[:, tokens] for each in inputs]


def _run(function: str, inputs: Sequence[Tensor], settings: list[float], packing: dict[str, Tensor]) -> Any:
    original = ORIGINALS[function]
    if function.endswith(DELTA_RULE):
        query, key, value, g, beta = inputs
        normalise = bool(settings[0])
        return original(query, key, value, g=g, beta=beta, use_qk_l2norm_in_kernel=normalise, **packing)[0]
    (hidden, dt, b, c, a, d, dt_bias), (chunk_size, softplus, *limits) = inputs, settings
    options = {"chunk_size": int(chunk_size), "dt_softplus": bool(softplus), "dt_limit": tuple(limits)}
    return original(hidden, dt, a, b, c, D=d, dt_bias=dt_bias, **options)


def _empty_output(inputs: Sequence[Tensor], _lengths: Tensor, function: str, *_: Any) -> Tensor:
    """As transformers has it: the delta rule's is like its values, and Mamba's is in fp32."""
    if function.endswith(DELTA_RULE):
        return inputs[2].new_empty(inputs[2].shape)
    return inputs[0].new_empty(inputs[0].shape, dtype=torch.float32)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    tensors, lengths, *ctx.settings = inputs
    ctx.save_for_backward(*tensors, lengths)


def _backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    *tensors, lengths = ctx.saved_tensors
    return _gradients(grad, tensors, lengths, *ctx.settings), None, None, None


scan.register_fake(_empty_output)
_gradients.register_fake(lambda _grad, inputs, *_: [each.new_empty(each.shape) for each in inputs])
scan.register_autograd(_backward, setup_context=_save)
