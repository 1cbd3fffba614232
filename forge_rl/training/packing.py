"""Lays sequences out in rows of a few fixed lengths, so that the trainer compiles before its first step.

    | system prompt | question A | A1 | A2 | A3 | question B | B1 | B2 | other prompt | C1 | padding |

A row is a prefix tree, depth first: what several sequences begin with is stored once. All that continues a
token follows it directly, so a query sees a key if key <= query < ends[key]. Positions count along each
sequence. A completion's first token is predicted from the last position of its prompt, and its last token
predicts nothing, so that takes no room.
"""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from functools import partial
from itertools import combinations_with_replacement, pairwise
from math import ceil
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from forge_rl.models.routing import Routing
from forge_rl.models.tower import Appearance
from forge_rl.records import TokenArrays
from forge_rl.system.hardware import upload
from forge_rl.training.masks import mask_table
from forge_rl.training.row_routes import RowRoutes

Integers = NDArray[np.int64]
Sharing = Literal["prompts", "nothing"]  # the most that sequences may share

_REPACKED_TURNS = 2  # of each rank's last rows, which are packed again into shorter ones
_ROW_COST = 64  # what a row costs whatever its length, in tokens


class Tree(NamedTuple):
    """A prompt and the completions that branch from it, by the index of their datum."""

    prompt: tuple[int, ...]
    branches: dict[int, TokenArrays]
    prompt_routes: bytes = b""


class PackedRow(NamedTuple):
    tokens: Tensor  # [T]
    positions: Tensor  # [T]
    ends: Tensor  # [T] the offset after the last token that continues this one
    counts: Tensor  # [T] the number of sequences that hold this token, which is 0 for padding
    sources: Tensor  # [N] the offset whose hidden state predicts each trained token
    targets: Tensor  # [N] the trained tokens
    samples: Tensor  # [N] the index of each one's datum
    sampler_logprobs: Tensor  # [N]
    parents: Integers  # before the padding, as in `RowTree`. FSDP would move a tensor to the GPU
    masks: Tensor | None = None  # [M, W] if any target was sampled under a grammar
    mask_indices: Tensor | None = None  # [N]
    own: Tensor | None = None  # with context parallelism, the indices of this rank's targets
    images: tuple[Appearance, ...] = ()
    starts: Tensor | None = None  # [T] as `run_starts` gives them, in a run with images
    routes: Tensor | None = None  # [T, expert layers, k] in a run that replays them. -1 where none is known

    @property
    def used_tokens(self) -> int:
        """The row's length without its padding. Ask a row on the host: on a GPU this would stall."""
        return int(self.sources.max()) + 1

    def to(self, device: torch.device) -> "PackedRow":
        return PackedRow._make(upload(each, device) if isinstance(each, Tensor) else each for each in self)


def visibility(
    positions: Tensor, ends: Tensor, window: int | None, starts: Tensor | None = None
) -> Callable[[Any, Any, Tensor, Tensor], Tensor]:
    """Return the function that says whether a query sees a key. Every kernel builds its mask from it.

    With `starts`, the tokens of an image also see its later ones.
    """

    def visible(_batch: Any, _head: Any, query: Tensor, key: Tensor) -> Tensor:
        seen = ((key if starts is None else starts[key]) <= query) & (query < ends[key])
        return seen if window is None else seen & (positions[query] < positions[key] + window)

    return visible


class _SortedPrompts:
    """A batch's prompts in sorted order, in which those with a common start are neighbours."""

    def __init__(self, prompts: Sequence[tuple[int, ...]], shared: bool) -> None:
        self.ids = [np.array(prompt, dtype=np.int64) for prompt in prompts]
        self._shared = shared
        self._with_next = np.array([self.common_start(*pair) for pair in pairwise(self.ids)], dtype=np.int64)

    def common_start(self, first: Integers, second: Integers) -> int:
        """Return the number of tokens that are stored once for both prompts."""
        shorter = min(len(first), len(second)) if self._shared else 0
        differing = np.flatnonzero(first[:shorter] != second[:shorter])
        return int(differing[0]) if len(differing) else shorter

    def shared_with(self, index: int) -> Integers:
        """Return, for each prompt, the number of first tokens that it has in common with this one."""
        earlier = np.minimum.accumulate(self._with_next[:index][::-1])[::-1]
        return np.concatenate(
            [earlier, [len(self.ids[index])], np.minimum.accumulate(self._with_next[index:])]
        )


_Contents = dict[int, dict[int, TokenArrays]]  # branches, by the index of their prompt


class _Filled(NamedTuple):
    used: int
    contents: _Contents


def pack(
    trees: Sequence[Tree],
    row_tokens: int,
    sharing: Sharing = "prompts",
    rank: int = 0,
    ranks: int = 1,
    whole: bool = False,
    shorter: Sequence[int] = (),
    routing: Routing | None = None,
) -> list[PackedRow | None]:
    """Pack the trees, and return one rank's rows, each as long as `row_tokens` or one of `shorter`.

    Every rank gets equally many, as they run in lock-step; None makes up the number. With `whole`, a tree
    that fits a row is never split. With `routing`, rows have routes.
    """
    lengths = sorted({row_tokens, *shorter}, reverse=True)
    trees = sorted(trees, key=lambda tree: tree.prompt)
    if sharing != "prompts":
        trees = [tree._replace(branches={n: each}) for tree in trees for n, each in tree.branches.items()]
    prompts = _SortedPrompts([tree.prompt for tree in trees], shared=sharing == "prompts")
    contents = {index: tree.branches for index, tree in enumerate(trees)}
    if sharing == "nothing":
        rows = _longest_first(
            _Filled(tree_size(trees[index]), {index: contents[index]}) for index in contents
        )
    else:
        unsplit = {index for index, tree in enumerate(trees) if whole and tree_size(tree) <= row_tokens}
        fill = partial(_first_fit, prompts=prompts, unsplit=unsplit)
        filled = fill(contents, [row_tokens] * sum(map(len, contents.values())))
        if filled is None:
            raise ValueError(f"A sequence is longer than a row of {row_tokens} tokens")
        tail = max(0, ceil(len(filled) / ranks) - _REPACKED_TURNS) * ranks
        rows = filled[:tail] + _in_shorter_rows(filled[tail:], fill, lengths, ranks)
    firsts = [(len(tree.prompt), tree.prompt_routes, next(iter(tree.branches.values()))) for tree in trees]
    routes = RowRoutes(routing, firsts) if routing else None
    own = [_lay_out(row.contents, prompts, routes, _length_for(row, lengths)) for row in rows[rank::ranks]]
    return [*own, *[None] * (ceil(len(rows) / ranks) - len(own))]


def _longest_first(rows: Iterable[_Filled]) -> list[_Filled]:
    """Sort rows. Ranks wait for each other at every row, so those of like cost go side by side."""
    return sorted(rows, key=lambda row: row.used, reverse=True)


def _length_for(row: _Filled, lengths: Sequence[int]) -> int:
    return min(length for length in lengths if length >= row.used)


def _in_shorter_rows(
    rows: list[_Filled],
    fill: Callable[[_Contents, list[int]], list[_Filled] | None],
    lengths: Sequence[int],
    ranks: int,
) -> list[_Filled]:
    """Pack the last rows again, into the cheapest mix of lengths that holds them."""

    def cost(turns: Sequence[int]) -> int:
        return sum(turns) + _ROW_COST * len(turns)

    contents: _Contents = defaultdict(dict)
    for row in rows:
        for index, branches in row.contents.items():
            contents[index] |= branches
    least = sum(_room(tokens) for branches in contents.values() for tokens in branches.values())
    present = cost([_length_for(row, lengths) for row in rows[::ranks]])
    counts = range(1, _REPACKED_TURNS + 2) if len(lengths) > 1 else ()
    mixes = [mix for count in counts for mix in combinations_with_replacement(lengths, count)]
    for mix in sorted(mixes, key=cost):
        if least <= ranks * sum(mix) and cost(mix) < present:
            filled = fill(contents, [length for length in mix for _ in range(ranks)])
            if filled is not None:
                return filled
    return rows


def _first_fit(
    contents: _Contents, lengths: list[int], prompts: _SortedPrompts, unsplit: Container[int]
) -> list[_Filled] | None:
    """Assign the branches to rows of these lengths, or return None if they do not fit.

    The largest group goes first, and rows that hold the start of its prompt are tried first. A group that no
    row has room for is split, with its prompt repeated, unless it is among `unsplit`.
    """
    rows: list[_Contents] = []
    free = np.array(lengths)
    most = sum(map(len, contents.values()))
    placed_rows, placed_prompts = np.empty((2, most), np.int64)  # which row holds which prompt, pair by pair
    placed = 0
    sizes = {
        index: len(prompts.ids[index]) + sum(map(_room, each.values())) for index, each in contents.items()
    }
    for index in sorted(sizes, key=sizes.__getitem__, reverse=True):
        left = dict(sorted(contents[index].items(), key=lambda item: -_room(item[1])))
        held = np.zeros(min(len(rows) + len(left), len(lengths)), np.int64)  # of the prompt, by each row
        np.maximum.at(held, placed_rows[:placed], prompts.shared_with(index)[placed_prompts[:placed]])
        room = free[: len(held)] - len(prompts.ids[index]) + held
        rooms = list(map(_room, left.values()))
        usable = np.flatnonzero(room >= (sum(rooms) if index in unsplit else min(rooms, default=0)))
        for row in usable[np.argsort(-held[usable], kind="stable")]:
            taken = _take(left, int(room[row]))
            if taken:
                if row == len(rows):
                    rows.append({})
                rows[row][index] = taken
                free[row] = room[row] - sum(map(_room, taken.values()))
                placed_rows[placed] = row
                placed_prompts[placed] = index
                placed += 1
            if not left:
                break
        if left:
            return None
    return _longest_first(_Filled(lengths[n] - int(free[n]), each) for n, each in enumerate(rows))


def _take(left: dict[int, TokenArrays], space: int) -> dict[int, TokenArrays]:
    """Remove from `left` the completions that fit, and return them."""
    taken = {}
    for n, tokens in list(left.items()):
        if _room(tokens) <= space:
            taken[n] = left.pop(n)
            space -= _room(tokens)
    return taken


def _room(completion: TokenArrays) -> int:
    return len(completion.ids) - 1


def tree_size(tree: Tree) -> int:
    return len(tree.prompt) + sum(map(_room, tree.branches.values()))


def _lay_out(
    contents: _Contents, prompts: _SortedPrompts, known: RowRoutes | None, row_tokens: int
) -> PackedRow:
    offsets = np.arange(row_tokens + 1)
    tokens = np.zeros(row_tokens, np.int64)
    positions = np.zeros(row_tokens, np.int64)
    ends = offsets[1:].astype(np.int32)  # padding sees only itself
    counts = np.zeros(row_tokens, np.float32)
    parents = offsets[:-1] - 1
    routes = known.unknown(row_tokens) if known else None
    used = 0
    sources = []
    laid = []  # each branch, with its index
    previous = path = offsets[:0]  # the last prompt, and the offset of each of its tokens

    def append(ids: NDArray[Any], before: Integers) -> Integers:
        nonlocal used
        if len(ids):
            parents[used] = before[-1] if len(before) else used
        new = slice(used, used + len(ids))
        used = new.stop
        tokens[new] = ids
        positions[new] = offsets[len(before) : len(before) + len(ids)]
        ends[new] = used
        return offsets[new]

    for index in sorted(contents):
        prompt = prompts.ids[index]
        shared = prompts.common_start(previous, prompt)
        previous = prompt
        path = np.concatenate([path[:shared], append(prompt[shared:], path[:shared])])
        if known and routes is not None:
            routes[path] = known.of_prompt(prompts.shared_with(index)[: index + 1])
        for n, completion in contents[index].items():
            branch = append(np.asarray(completion.ids)[:-1], path)
            sources += [path[-1:], branch]
            counts[path] += 1
            counts[branch] = 1
            if known and routes is not None:
                routes[branch] = known.of_completion(completion)
            laid.append((n, completion))
        ends[path] = used
    spans = [span for _, completion in laid for span in completion.spans]
    trained = np.repeat([span.version is not None for span in spans], [span.length for span in spans])
    by_token = (
        np.concatenate(sources),
        np.concatenate([completion.ids for _, completion in laid], dtype=np.int64),
        np.repeat([n for n, _ in laid], [len(completion) for _, completion in laid]),
        np.concatenate([completion.logprobs for _, completion in laid]),
    )
    if not trained.all():
        by_token = tuple(column[trained] for column in by_token)
    tensors = map(torch.from_numpy, (tokens, positions, ends, counts, *by_token))
    row = PackedRow._make([*tensors, parents[:used], *mask_table(spans), None, (), None, None])
    return row if routes is None else row._replace(routes=torch.from_numpy(routes))
