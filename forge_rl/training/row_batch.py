"""From groups to rows and back: which completions are trained on, and what belongs to each token."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from forge_rl.records import Group
from forge_rl.system.hardware import upload
from forge_rl.training.packing import PackedRow, Tree


class Targets:
    """The chosen completions of some groups, numbered in order."""

    def __init__(self, groups: Sequence[Group], chosen: Callable[[Group, int], bool]) -> None:
        self.trees: list[Tree] = []
        self._members: list[tuple[Group, int]] = []
        for group in groups:
            indices = [i for i, c in enumerate(group.completions) if chosen(group, i) and any(c.loss_mask)]
            if branches := {n: group.completions[i] for n, i in enumerate(indices, len(self._members))}:
                self.trees.append(Tree(group.prompt.token_ids, branches))
            self._members += [(group, i) for i in indices]
        self.lengths = [group.completions[i].sampled for group, i in self._members]
        self._starts = torch.tensor([0, *self.lengths]).cumsum(0)

    def advantages(self) -> list[Tensor]:
        """For each completion, those of its sampled tokens."""
        return [
            torch.tensor((group.token_advantages or group.advantages)[i], dtype=torch.float32).expand(length)
            for (group, i), length in zip(self._members, self.lengths, strict=True)
        ]

    def places(self, row: PackedRow) -> Tensor:
        """Where a row's targets lie among the sampled tokens of all the completions, laid end to end."""
        counts = row.samples.unique_consecutive(return_counts=True)[1]
        firsts = (counts.cumsum(0) - counts).repeat_interleave(counts)
        return (self._starts[row.samples] + torch.arange(len(firsts))).sub(firsts)


@dataclass
class RowBatch:
    """A row, with what stays fixed about its N targets during a step."""

    row: PackedRow
    advantages: Tensor
    loss_weights: Tensor  # of each token in the update's loss
    completions: Tensor  # counted from 0 within the row
    reference_logprobs: Tensor | None = None
    old_logprobs: Tensor | None = None
    flops: float = 0.0  # that the step needs for it, padding apart

    @classmethod
    def of(cls, row: PackedRow, advantages: Tensor, loss_weights: Tensor, device: torch.device) -> Self:
        completions = row.samples.unique_consecutive(return_inverse=True)[1]
        return cls(
            row.to(device),
            upload(advantages, device),
            upload(loss_weights, device),
            upload(completions, device),
        )
