"""Model FLOPs utilisation (MFU): the arithmetic that a step needs, over what the card could have done.

As in PaLM (Chowdhery et al., 2022), padding and recomputation do not count. Unlike there, attention counts
only the keys that a token sees.
"""

import re
from dataclasses import dataclass

import torch
from transformers import PreTrainedModel

from forge_rl.models.architecture import blocks_of
from forge_rl.training.packing import PackedRow

# NVIDIA's stated peaks for dense bf16 products that add up in fp32. The first name that matches counts.
_PEAK_TERAFLOPS = {
    "H100 NVL|H200 NVL": 835,
    "H100 PCIe": 756,
    "H100|H200|GH200": 989,
    "GB200": 2500,
    "B200": 2250,
    "A100": 312,
    "A10": 125,
    "A40": 150,
    "L40S": 362,
    "L40": 181,
    "L4": 121,
    "RTX 4090$": 165,
    "RTX 3090$": 71,
}


def peak_flops(card: str, dtype: torch.dtype) -> float | None:
    """A second's, where it is known. A run in FP8 is held against the peak in bf16, as is usual."""
    if dtype == torch.bfloat16 and "MIG" not in card:
        for pattern, teraflops in _PEAK_TERAFLOPS.items():
            if re.search(rf"\b({pattern})\b", card):
                return teraflops * 1e12
    return None


@dataclass(frozen=True)
class Flops:
    """Of one forward pass. A multiplication and an addition are two."""

    per_token: float  # in the blocks' matrix products
    per_target: int  # in the head
    per_key: int  # in one layer's attention, for each key that a token sees
    windows: tuple[int | None, ...]  # of each attention layer
    frozen: bool  # so that backward needs no gradient for the weights

    @classmethod
    def of(cls, model: PreTrainedModel) -> "Flops":
        config, blocks, head = model.config.get_text_config(), blocks_of(model), model.get_output_embeddings()
        active = float(sum(p.numel() for p in blocks.parameters() if p.ndim == 2))
        if chosen := getattr(config, "num_experts_per_tok", None):
            active += sum(chosen * p.shape[1] * p.shape[2] for p in blocks.parameters() if p.ndim == 3)
        heads = getattr(config, "num_attention_heads", None) or 0
        width = heads * config.head_dim if getattr(config, "head_dim", None) else config.hidden_size
        window = getattr(config, "sliding_window", None)
        kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * len(blocks)
        by_kind = {"full_attention": None, "sliding_attention": window}
        windows = tuple(by_kind[kind] for kind in kinds if heads and kind in by_kind)
        return cls(2 * active, 2 * head.weight.numel(), 4 * width, windows, not head.weight.requires_grad)

    def of_row(self, row: PackedRow, epochs: int, with_reference: bool) -> float:
        """Forward and backward in each epoch, and the reference model's forward. `row` is on the host."""
        seen = row.positions.numpy()[: row.sources.numpy().max() + 1] + 1
        products = self.per_token * len(seen) + self.per_target * len(row.targets)
        keys = {w: int((seen.clip(max=w) if w else seen).sum()) for w in set(self.windows)}
        attention = self.per_key * sum(keys[window] for window in self.windows)
        training = (2 if self.frozen else 3) * products + 3 * attention
        return epochs * training + (products + attention if with_reference else 0)
