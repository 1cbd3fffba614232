"""Attention within a packed row: a token sees its prompt and the earlier tokens of its own completion."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

from forge_rl.compilation import Role
from forge_rl.models.attention import Attend, Scoring, masked_attention
from forge_rl.training.packing import PROMPT, Row


def visibility(
    positions: Tensor, tree: Tensor, branch: Tensor, window: int | None
) -> Callable[[Any, Any, Tensor, Tensor], Tensor]:
    """The rule, as a function of row offsets. Both back ends build their masks from it."""

    def visible(_batch: Any, _head: Any, query: Tensor, key: Tensor) -> Tensor:
        ancestor = (tree[query] == tree[key]) & ((branch[key] == PROMPT) | (branch[key] == branch[query]))
        seen = ancestor & (key <= query)
        return seen if window is None else seen & (positions[query] < positions[key] + window)

    return visible


@dataclass
class _Masked:
    kernel: Callable[[Tensor, Tensor, Tensor, Any, Scoring], Tensor]
    masks: dict[int | None, Any]  # by window; built once a row, outside the blocks

    def __call__(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring
    ) -> Tensor:
        return self.kernel(query, key, value, self.masks[scoring.window], scoring)


class RowAttention:
    """FlexAttention on a GPU, which skips unseen blocks. On a CPU, with no backward, a dense mask."""

    def __init__(self, windows: Collection[int | None], role: Role, flex: bool) -> None:
        self._windows = sorted(windows, key=lambda window: window or 0)
        self._mask: Callable[[Tensor, Tensor, Tensor, int | None], Any] = _dense_mask
        self._kernel: Callable[[Tensor, Tensor, Tensor, Any, Scoring], Tensor] = masked_attention
        if flex:
            # Uncompiled, both of these build a tokens x tokens tensor.
            self._mask = role.kernel(_block_mask, "attention mask")
            self._kernel = role.inner_kernel(_flex, "FlexAttention kernel")

    def for_row(self, row: Row) -> Attend:
        masks = {w: self._mask(row.positions, row.tree, row.branch, w) for w in self._windows}
        return _Masked(self._kernel, masks)


def _dense_mask(positions: Tensor, tree: Tensor, branch: Tensor, window: int | None) -> Tensor:
    offsets = torch.arange(len(tree), device=tree.device)
    return visibility(positions, tree, branch, window)(None, None, offsets[:, None], offsets)


def _block_mask(positions: Tensor, tree: Tensor, branch: Tensor, window: int | None) -> BlockMask:
    visible = visibility(positions, tree, branch, window)
    return create_block_mask(visible, None, None, len(tree), len(tree), device=tree.device)


def _flex(query: Tensor, key: Tensor, value: Tensor, mask: BlockMask, scoring: Scoring) -> Tensor:
    softcap = scoring.softcap

    def capped(score: Tensor, _batch: Tensor, _head: Tensor, _query: Tensor, _key: Tensor) -> Tensor:
        assert softcap is not None
        return torch.tanh(score / softcap) * softcap

    score_mod = None if softcap is None else capped
    return flex_attention(query, key, value, score_mod, mask, scale=scoring.scale, enable_gqa=True)
