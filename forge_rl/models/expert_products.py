"""The matrix products of stacked experts, with their LoRA adapters if they have any.

T tokens each go to k of E experts. Their S = T k copies are sorted by expert, so that one grouped product
multiplies each run of rows by its expert's matrix.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import PreTrainedModel
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, _grouped_mm

from forge_rl.models.experts import takes_indices

_IMPLEMENTATION = "forge_rl"
_ALIGNMENT = 8  # numbers. The kernels need rows of a multiple of 16 bytes


def use_grouped_products(model: PreTrainedModel) -> None:
    """Have transformers call `run_experts` for each layer of the model's experts."""
    ALL_EXPERTS_FUNCTIONS.register(_IMPLEMENTATION, run_experts)
    layers: list[Any] = [module for module in model.modules() if takes_indices(module)]
    for experts in layers:
        experts.config._experts_implementation = _IMPLEMENTATION


def run_experts(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Return the weighted sum of each token's experts: [T, H]. The arguments have transformers' names."""
    first = "gate_up_proj" if experts.has_gate else "up_proj"
    stacks = {name: getattr(experts, name) for name in (first, "down_proj")}  # once, as NF4 dequantises them
    numbers = torch.arange(len(stacks[first]), device=top_k_index.device)
    chosen, order = top_k_index.flatten().sort(stable=True)
    ends = torch.searchsorted(chosen, numbers, right=True, out_int32=True)
    product = getattr(experts, "product", grouped_product)  # an engine may bring its own

    def project(rows: Tensor, name: str) -> Tensor:
        rows = rows.to(stacks[name].dtype)
        result: Tensor = product(rows, stacks[name] if experts.is_transposed else stacks[name].mT, ends)
        if name in getattr(experts, "lora_A", ()):
            # Rounded to 16 bits again, a sum with a small change would be the very number that it was.
            result = result.float()
            if not experts._disable_adapters:
                a, b = _aligned(experts.lora_A[name].to(rows.dtype), experts.lora_B[name].to(rows.dtype))
                change = product(product(rows, a.mT, ends), b.mT, ends)
                result = result.add(change, alpha=experts.lora_scaling)
        if experts.has_bias:
            result = result + (chosen[:, None] == numbers).to(rows.dtype) @ getattr(experts, f"{name}_bias")
        return result

    # No index is repeated, here or for the biases. Its gradients would be added in an order that varies.
    copies = hidden_states.repeat_interleave(top_k_index.shape[1], 0)
    inner = project(copies[order], first)
    inner = experts._apply_gate(inner) if experts.has_gate else experts.act_fn(inner)
    outputs = project(inner, "down_proj")
    if getattr(experts, "has_post_expert_norm", False):
        outputs = experts._apply_post_expert_norm(outputs, chosen)
    by_token = torch.empty_like(outputs).index_copy_(0, order, outputs).unflatten(0, top_k_index.shape)
    weighted: Tensor = by_token * top_k_weights[..., None]
    return weighted.sum(1).to(hidden_states.dtype)


def _aligned(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Pad the rank of A [E, r, inputs] and B [E, outputs, r] with zeros, to one that the kernels take."""
    padding = -a.shape[1] % _ALIGNMENT
    return (pad(a, (0, 0, 0, padding)), pad(b, (0, padding))) if padding else (a, b)


def grouped_product(rows: Tensor, stack: Tensor, ends: Tensor) -> Tensor:
    """Multiply rows [S, inputs] by stack [E, inputs, outputs]. Expert e has the rows up to `ends[e]`.

    Widths that the kernels do not take are multiplied one expert at a time.
    """
    if any(width * stack.element_size() % 16 for width in stack.shape[1:]):
        by_expert: Tensor = torch.ops.transformers.grouped_mm_fallback(rows, stack, ends)
        return by_expert
    return _grouped_mm(rows, stack, ends)
