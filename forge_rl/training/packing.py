"""Laying groups out in rows of one fixed length, which is what lets the trainer compile once.

    | prompt A | A1 | A2 | A3 | A4 | prompt B | B1 | B2 | padding |

A prompt is stored once for all its completions in a row. Positions restart after it, and each completion's
first token is predicted from its last position. A completion's last token predicts nothing, so it takes
no room.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from forge_rl.records import Completion
from forge_rl.system.hardware import upload

PROMPT = -1  # the branch of a prompt's tokens and of padding


class Tree(NamedTuple):
    """A prompt and the completions that branch from it, by their index in the batch."""

    prompt: tuple[int, ...]
    branches: dict[int, Completion]


class PackedRow(NamedTuple):
    tokens: Tensor  # [T]
    positions: Tensor  # [T]
    tree: Tensor  # [T] the offset at which the token's prompt starts; padding has its own offset
    branch: Tensor  # [T] the index of the token's completion, or PROMPT
    sources: Tensor  # [N] the offset whose hidden state predicts each trained token
    targets: Tensor  # [N] the trained tokens
    samples: Tensor  # [N] the index of each one's completion
    sampler_logprobs: Tensor  # [N]

    def to(self, device: torch.device) -> "PackedRow":
        return PackedRow(*(upload(tensor, device) for tensor in self))


def visibility(
    positions: Tensor, tree: Tensor, branch: Tensor, window: int | None
) -> Callable[[Any, Any, Tensor, Tensor], Tensor]:
    """Who sees whom, as a function of row offsets. Every kernel builds its mask from it."""

    def visible(_batch: Any, _head: Any, query: Tensor, key: Tensor) -> Tensor:
        ancestor = (tree[query] == tree[key]) & ((branch[key] == PROMPT) | (branch[key] == branch[query]))
        seen = ancestor & (key <= query)
        return seen if window is None else seen & (positions[query] < positions[key] + window)

    return visible


@dataclass
class _Bin:
    free: int
    trees: list[Tree] = field(default_factory=list)


def pack(
    trees: Sequence[Tree], row_tokens: int, share_rows: bool = True, rank: int = 0, ranks: int = 1
) -> list[PackedRow | None]:
    """One rank's rows. Every rank gets equally many, as they run in lock-step; None makes up the number."""
    if share_rows:
        rows = _first_fit(trees, row_tokens)
    else:
        rows = [[Tree(tree.prompt, {i: c})] for tree in trees for i, c in tree.branches.items()]
    # Ranks wait for each other at every row, so rows of like cost go side by side.
    rows.sort(key=lambda row: sum(map(_size, row)), reverse=True)
    turns = [rows[start : start + ranks] for start in range(0, len(rows), ranks)]
    return [_lay_out(turn[rank], row_tokens) if rank < len(turn) else None for turn in turns]


def _first_fit(trees: Sequence[Tree], row_tokens: int) -> list[list[Tree]]:
    """Largest first. A group that no row has room for is split, with its prompt repeated."""
    bins: list[_Bin] = []
    for tree in sorted(trees, key=_size, reverse=True):
        left = dict(sorted(tree.branches.items(), key=lambda item: -_room(item[1])))
        for bin_ in bins:
            _fill(bin_, tree.prompt, left)
        while left:
            bins.append(_Bin(row_tokens))
            _fill(bins[-1], tree.prompt, left)
            if not bins[-1].trees:
                raise ValueError(f"A sequence is longer than a row of {row_tokens} tokens")
    return [bin_.trees for bin_ in bins]


def _room(completion: Completion) -> int:
    return len(completion.token_ids) - 1


def _size(tree: Tree) -> int:
    return len(tree.prompt) + sum(map(_room, tree.branches.values()))


def _fill(bin_: _Bin, prompt: tuple[int, ...], left: dict[int, Completion]) -> None:
    """Move the completions that fit from `left` into the bin."""
    free, taken = bin_.free - len(prompt), {}
    for index, completion in left.items():
        if _room(completion) <= free:
            taken[index] = completion
            free -= _room(completion)
    if taken:
        bin_.trees.append(Tree(prompt, taken))
        bin_.free = free
        for index in taken:
            del left[index]


def _lay_out(trees: Sequence[Tree], row_tokens: int) -> PackedRow:
    inputs: list[tuple[int, int, int, int]] = []
    outputs: list[tuple[int, int, int]] = []
    logprobs: list[float] = []
    for prompt, branches in trees:
        start = len(inputs)
        inputs += [(token, position, start, PROMPT) for position, token in enumerate(prompt)]
        for index, completion in branches.items():
            sources = [start + len(prompt) - 1, *range(len(inputs), len(inputs) + _room(completion))]
            inputs += [(t, p, start, index) for p, t in enumerate(completion.token_ids[:-1], len(prompt))]
            for source, token, logprob, trained in zip(
                sources, completion.token_ids, completion.logprobs, completion.loss_mask, strict=True
            ):
                if trained:
                    outputs.append((source, token, index))
                    logprobs.append(logprob)
    inputs += [(0, 0, offset, PROMPT) for offset in range(len(inputs), row_tokens)]
    tokens, positions, tree, branch = (torch.tensor(column) for column in zip(*inputs, strict=True))
    sources_, targets, samples = torch.tensor(outputs, dtype=torch.long).view(-1, 3).T.contiguous()
    return PackedRow(tokens, positions, tree, branch, sources_, targets, samples, torch.tensor(logprobs))
