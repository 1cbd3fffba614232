"""Context parallelism: the ranks of a group each take one part of the same row.

Outside attention a token needs no other, so a rank works on its own part. For attention the ranks trade
tokens for heads, so that each has the whole row for some heads, and the mask and the kernels stay as they
are. Jacobs et al., 2023, "DeepSpeed Ulysses".

    [all heads, T / n tokens]  --all-to-all-->  [H / n heads, all tokens]  --attend-->  and back
"""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import pad

from forge_rl.models.attention import Attend, AttentionParams
from forge_rl.training.packing import PackedRow

_collectives = torch.ops._c10d_functional  # these can be part of a compiled graph


class ContextGroup:
    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = group
        self.rank = group.rank()
        self.size = group.size()

    def part(self, tokens: int) -> slice:
        """Return this rank's offsets in a row."""
        return slice(self.rank * tokens // self.size, (self.rank + 1) * tokens // self.size)

    def with_own_targets(self, row: PackedRow) -> PackedRow:
        """Note the targets that this rank's part predicts. On a GPU, finding them would stall the host."""
        part = self.part(len(row.tokens))
        own = ((row.sources >= part.start) & (row.sources < part.stop)).nonzero()[:, 0]
        # Every rank must take part in backward, so one without a target gets a spare, after the last.
        return row._replace(own=own if len(own) else torch.tensor([len(row.targets)]))

    def own_targets(self, row: PackedRow) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return the sources of this rank's targets as offsets in its part, their tokens, and their masks."""
        sources = row.sources - self.part(len(row.tokens)).start
        mask_indices = None if row.mask_indices is None else pad(row.mask_indices, (0, 1))[row.own]
        return pad(sources, (0, 1))[row.own], pad(row.targets, (0, 1))[row.own], mask_indices

    def of_all_targets(self, row: PackedRow, own: Tensor) -> Tensor:
        """Gather every target's value on each rank, since a loss may read a whole sequence.

        All then compute the same loss, and each passes back the gradient of its own targets.
        """
        assert row.own is not None
        spread = own.new_zeros(len(row.targets) + 1).index_copy(0, row.own, own)[:-1]
        return self.sum(spread.detach().clone()) + (spread - spread.detach())

    def sum(self, tensor: Tensor) -> Tensor:
        """Add up a tensor over the row's parts, in place."""
        dist.all_reduce(tensor, group=self._group)
        return tensor

    def around(self, attend: Attend) -> Attend:
        return _ByHeads(attend, self._group.group_name, self.rank, self.size)


@dataclass
class _ByHeads:
    attend: Attend
    group: str
    rank: int
    size: int

    def __call__(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams
    ) -> Tensor:
        if params.sinks is not None:
            params = params._replace(sinks=params.sinks.view(self.size, -1)[self.rank])
        output = self.attend(
            layer, self._whole_row(query), self._whole_row(key), self._whole_row(value), params
        )
        by_part = output[0].transpose(0, 1).unflatten(0, (self.size, -1))  # [n, T / n, H / n, D]
        received: Tensor = _AllToAll.apply(by_part, self.group)  # type: ignore[no-untyped-call]
        return received.transpose(0, 1).flatten(1, 2).transpose(0, 1)[None]

    def _whole_row(self, tensor: Tensor) -> Tensor:
        """[1, H, T / n, D] -> [1, H / n, T, D]. With fewer key heads than ranks, several ranks get each."""
        if tensor.shape[1] < self.size:
            tensor = tensor.repeat_interleave(self.size // tensor.shape[1], 1)
        by_heads = tensor[0].unflatten(0, (self.size, -1)).transpose(1, 2)  # [n, T / n, H / n, D]
        received: Tensor = _AllToAll.apply(by_heads, self.group)  # type: ignore[no-untyped-call]
        return received.flatten(0, 1).transpose(0, 1)[None]


class _AllToAll(torch.autograd.Function):
    """Rank i sends its `tensor[j]` to rank j. The gradient goes back in the same way.

    It is written out so as not to depend on which versions of torch give this collective a gradient.
    """

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: str) -> Tensor:
        ctx.group = group
        return _exchange(tensor, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _exchange(gradient, ctx.group), None


def _exchange(tensor: Tensor, group: str) -> Tensor:
    sizes = [1] * len(tensor)
    received: Tensor = _collectives.wait_tensor(
        _collectives.all_to_all_single(tensor.contiguous(), sizes, sizes, group)
    )
    return received
