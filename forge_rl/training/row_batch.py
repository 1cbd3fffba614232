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
    """The sequences of some groups' chosen completions, numbered in order. Each branch is one."""

    def __init__(self, groups: Sequence[Group], chosen: Callable[[int, int], bool]) -> None:
        """`chosen` gets the index of a group, and that of a completion in it."""
        self._members = [
            (g, i) for g, group in enumerate(groups) for i in range(len(group.completions)) if chosen(g, i)
        ]
        self.lengths = [groups[g].completions[i].sampled for g, i in self._members]  # of each completion
        self._sizes: list[int] = []  # of each sequence
        trees: dict[tuple[int, tuple[int, ...]], Tree] = {}
        owners: list[int] = []
        for member, (g, i) in enumerate(self._members):
            for prompt, tokens in groups[g].completions[i].sequences(groups[g].prompt):
                trees.setdefault((g, prompt), Tree(prompt, {})).branches[len(owners)] = tokens
                owners.append(member)
                self._sizes.append(tokens.sampled)
        self.trees = list(trees.values())
        self.owners = torch.tensor(owners, dtype=torch.long)  # the completion of each sequence
        self._starts = torch.tensor([0, *self._sizes]).cumsum(0)

    def advantages(self, groups: Sequence[TrainingGroup]) -> list[Tensor]:
        """The advantage of each sampled token, as one tensor for each sequence."""
        found = [torch.empty(0)]
        for (g, i), length in zip(self._members, self.lengths, strict=True):
            if (by_token := groups[g].token_advantages) is None:
                found.append(torch.tensor(groups[g].advantages[i], dtype=torch.float32).expand(length))
            else:
                found.append(torch.frombuffer(by_token[i], dtype=torch.float32))
        return list(torch.cat(found).split(self._sizes))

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
    completions: Tensor  # or pairs, counted from 0 within the row
    reference_logprobs: Tensor | None = None
    old_logprobs: Tensor | None = None
    episodes: Tensor | None = None  # each token's completion in the update, where any has several branches
    episode_count: int = 0
    across_rows: Tensor | None = None  # each token's pair's margin, or its episode's mean log-ratio
    flops: float = 0.0  # that the step needs for it, padding apart

    @classmethod
    def of(
        cls,
        row: PackedRow,
        advantages: Tensor,
        loss_weights: Tensor,
        device: torch.device,
        paired: bool = False,
    ) -> Self:
        if paired:
            completions = (row.samples // 2).unique(return_inverse=True)[1]
        else:
            completions = row.samples.unique_consecutive(return_inverse=True)[1]
        return cls(
            row.to(device),
            upload(advantages, device),
            upload(loss_weights, device),
            upload(completions, device),
        )
