"""Decoding on a CPU in which no bit of a slot's result depends on the other slots.

Attention over all slots at once sums over the length of the longest, and the order of a sum changes its
rounding. Here each slot has a call of its own, over exactly the keys that it sees.
"""

import torch
from torch import Tensor

from forge_rl.models.attention import Scoring, masked_attention

_SEES_ALL = torch.ones(
    1, 1, dtype=torch.bool
)  # without a mask, a slot's queries would be taken for a sequence


@torch.library.custom_op("forge_rl::attend_each_slot", mutates_args=(), device_types="cpu")
def attend_each_slot(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    positions: Tensor,
    scale: float,
    softcap: float | None,
    window: int | None,
) -> Tensor:
    """The query is [slots, key heads, queries for each, D]. All of a slot's queries are at its position."""
    outputs, scoring = [], Scoring(scale, softcap, window)
    for own_query, own_keys, own_values, position in zip(
        query.split(1), keys.split(1), values.split(1), positions.tolist(), strict=True
    ):
        seen = slice(0 if window is None else max(0, position - window + 1), position + 1)
        outputs.append(
            masked_attention(own_query, own_keys[:, :, seen], own_values[:, :, seen], _SEES_ALL, scoring)
        )
    return torch.cat(outputs).contiguous()


attend_each_slot.register_fake(
    lambda query, _keys, values, *_: query.new_empty(*query.shape[:3], values.shape[3])
)
