"""The torch engine's static KV cache, and the attention that fills and reads it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from forge_rl.models.attention import Attend, Scoring, masked_attention
from forge_rl.models.hardware import upload

# Keys and values [key heads, T, D] of one prompt: k, v of the first layer, then of the second, and so on.
PromptKV = list[Tensor]


class KVCache:
    """Slots of one fixed length. Each attention layer of `model` holds its own part.

    A compiled block then finds its tensors as plain attributes. Looking them up by the layer's index, as
    transformers' caches do, would cost a graph for every layer.
    """

    def __init__(self, model: PreTrainedModel, slots: int, length: int) -> None:
        self._offsets = torch.arange(length, device=model.device)
        self._slots = torch.arange(slots, device=model.device)
        seen = _run_prompts(model, [[0]])
        self._windows = list(dict.fromkeys(seen.windows.values()))
        self._tensors = [t.new_zeros(slots, t.shape[1], length, t.shape[3]) for t in seen.tensors]
        for layer, keys, values in zip(seen.windows, self._tensors[::2], self._tensors[1::2], strict=True):
            layer.register_buffer("slot_keys", keys, persistent=False)
            layer.register_buffer("slot_values", values, persistent=False)

    def write(self, slots: Sequence[int], prompt: PromptKV) -> None:
        index = upload(torch.tensor(slots), self._slots.device)
        for cache, tensor in zip(self._tensors, prompt, strict=True):
            cache[index, :, : tensor.shape[1]] = tensor

    def attend_at(self, positions: Tensor) -> Attend:
        """Attention for one new token in each slot. What a slot's last user left lies beyond the mask."""
        masks = {w: _causal(positions, self._offsets, w)[:, None, None] for w in self._windows}
        return _Decode(self._slots, positions, masks)


@dataclass
class _Decode:
    slots: Tensor
    positions: Tensor
    masks: dict[int | None, Tensor]

    def __call__(self, layer: Any, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        layer.slot_keys[self.slots, :, self.positions] = key[:, :, 0]
        layer.slot_values[self.slots, :, self.positions] = value[:, :, 0]
        # Queries that share a key head go in as one short sequence, so keys are read once, not repeated.
        grouped = query.reshape(*key.shape[:2], -1, query.shape[-1])
        fused = torch.compiler.is_compiling() and query.device.type == "cpu"
        attention = _pointwise_attention if fused else masked_attention
        output = attention(grouped, layer.slot_keys, layer.slot_values, self.masks[scoring.window], scoring)
        return output.reshape(*query.shape[:3], -1)


def _pointwise_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scoring: Scoring) -> Tensor:
    """For the compiler to fuse. With so few queries, a CPU's matrix kernels spend their time on set-up."""
    scores = (query.float()[:, :, :, None] * key[:, :, None]).sum(-1) * scoring.scale
    if scoring.softcap is not None:
        scores = torch.tanh(scores / scoring.softcap) * scoring.softcap
    weights = scores.masked_fill(~mask, -torch.inf).softmax(-1)
    return (weights[..., None] * value[:, :, None]).sum(-2).to(value.dtype)


@dataclass
class _Prefill:
    tensors: list[Tensor] = field(default_factory=list)
    windows: dict[nn.Module, int | None] = field(default_factory=dict)

    def __call__(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring
    ) -> Tensor:
        self.tensors += [key, value]
        self.windows[layer] = scoring.window
        mask = None
        if scoring.window is not None and scoring.window < key.shape[2]:
            offsets = torch.arange(key.shape[2], device=key.device)
            mask = _causal(offsets, offsets, scoring.window)
        return masked_attention(query, key, value, mask, scoring)


def prefill(model: PreTrainedModel, prompts: Sequence[Sequence[int]]) -> list[PromptKV]:
    tensors = _run_prompts(model, prompts).tensors
    return [[tensor[i, :, : len(prompt)] for tensor in tensors] for i, prompt in enumerate(prompts)]


@torch.no_grad()
def _run_prompts(model: PreTrainedModel, prompts: Sequence[Sequence[int]]) -> _Prefill:
    """As one batch. Padding comes after each prompt, where causal attention never looks."""
    longest = max(map(len, prompts))
    tokens = upload(torch.tensor([[*p, *[0] * (longest - len(p))] for p in prompts]), model.device)
    attend = _Prefill()
    model.base_model(input_ids=tokens, use_cache=False, attend=attend)
    return attend


def _causal(positions: Tensor, offsets: Tensor, window: int | None) -> Tensor:
    seen = offsets <= positions[:, None]
    return seen if window is None else seen & (offsets > positions[:, None] - window)
