"""From groups to rows and back: which completions are trained on, and what belongs to each token."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from forge_rl.records import Group, TrainingGroup
from forge_rl.system.hardware import upload
from forge_rl.training.packing import PackedRow, Tree


class Targets:
    """The chosen completions of some groups, numbered in order."""

    def __init__(self, groups: Sequence[Group], chosen: Callable[[int, int], bool]) -> None:
        """`chosen` gets the index of a group, and that of a completion in it."""
        self.trees: list[Tree] = []
        self._members: list[tuple[int, int]] = []
        for g, group in enumerate(groups):
            indices = [i for i, c in enumerate(group.completions) if chosen(g, i) and c.sampled]
            if branches := {
                n: group.completions[i].tokens for n, i in enumerate(indices, len(self._members))
            }:
                self.trees.append(Tree(group.prompt.token_ids, branches))
            self._members += [(g, i) for i in indices]
        self.lengths = [groups[g].completions[i].sampled for g, i in self._members]
        self._starts = torch.tensor([0, *self.lengths]).cumsum(0)

    def advantages(self, groups: Sequence[TrainingGroup]) -> list[Tensor]:
        """The advantage of each sampled token, as one tensor for each completion."""
        found = []
        for (g, i), length in zip(self._members, self.lengths, strict=True):
            if (by_token := groups[g].token_advantages) is None:
                found.append(torch.tensor(groups[g].advantages[i], dtype=torch.float32).expand(length))
            else:
                found.append(torch.frombuffer(by_token[i], dtype=torch.float32))
        return found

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
