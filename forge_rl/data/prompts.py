"""Which prompts each step trains on, and which are kept for evaluation."""

import hashlib
import itertools
import json
import logging
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from forge_rl.config.schema import Config
from forge_rl.data.table import Table
from forge_rl.data.tokens import Encoder
from forge_rl.errors import RunError, SetupError
from forge_rl.records import Prompt

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

log = logging.getLogger(__name__)

Indices = NDArray[np.int64]

MEASURE_ALL_ROWS = 50_000  # Tokenising more would hold up the start.
CHUNK = 500
MEASURED_CHUNKS = 40
REPLACEMENT_DRAWS = 10_000


def load_prompts(config: Config, tokenizer: "PreTrainedTokenizerBase", needs_answer: bool) -> "Prompts":
    """Reads and checks the training data and every evaluation set."""
    encode = Encoder(tokenizer)
    table = Table(config.data, "data", needs_answer)
    lengths = _measure(table, encode)
    rows = np.flatnonzero(lengths <= config.data.max_prompt_tokens)
    longest = int(lengths[rows].max()) if lengths.all() else config.data.max_prompt_tokens
    eval_sets = {}
    for name, data in config.eval_sets().items():
        other = Table(data, f"eval.sets.{name}", needs_answer)
        # The inherited `shuffle` is about training; only the set's own changes which rows it has.
        order = (
            _permutation(len(other), 0) if config.eval.sets[name].get("shuffle") else np.arange(len(other))
        )
        chosen = _first_that_fit(other, order, config.eval.limit, encode)
        _check_unseen(other.identities[list(chosen)], table.identities[rows], other)
        eval_sets[name] = list(chosen.values())
    if config.eval.holdout:
        held = _first_that_fit(table, rows[_permutation(len(rows), 0)], config.eval.holdout, encode)
        rows = _without(rows, list(held), table)
        eval_sets["holdout"] = list(held.values())[: config.eval.limit]
    sizes = "".join(f"; {name}: {len(prompts):,}" for name, prompts in eval_sets.items())
    log.info("Prompts: %s to train on%s", f"{len(rows):,}", sizes)
    if len(rows) < config.rollout.prompts_per_step:
        log.warning("data: there are fewer rows than rollout.prompts_per_step, so each step repeats some")
    longest = max([longest, *(len(prompt.token_ids) for prompts in eval_sets.values() for prompt in prompts)])
    return Prompts(config, table, encode, rows, eval_sets, longest)


class Prompts:
    """Training prompts by step, and the evaluation sets. No prompt has more than `longest` tokens."""

    def __init__(
        self,
        config: Config,
        table: Table,
        encode: Encoder,
        rows: Indices,
        eval_sets: dict[str, list[Prompt]],
        longest: int,
    ) -> None:
        self.eval_sets, self.longest = eval_sets, longest
        self._table, self._encode, self._rows = table, encode, rows
        self._seed, self._batch_size = config.seed, config.rollout.prompts_per_step
        self._limit = min(longest, config.data.max_prompt_tokens)
        self._epoch, self._order = -1, rows

    def __len__(self) -> int:
        return len(self._rows)

    def batch(self, step: int) -> list[Prompt]:
        """The prompts of a step, counted from 1. They depend on the data, the seed and `step` alone."""
        positions = range((step - 1) * self._batch_size, step * self._batch_size)
        prompts = self._encode(self._table, [self._row_at(position) for position in positions])
        return [
            prompt if len(prompt.token_ids) <= self._limit else self._replacement(position)
            for position, prompt in zip(positions, prompts, strict=True)
        ]

    def digest(self) -> str:
        """Changes with the number of rows and with the first batch, so it tells most edits of the data."""
        first = [(prompt.token_ids, prompt.answer) for prompt in self.batch(1)]
        return hashlib.sha256(json.dumps([len(self), first]).encode()).hexdigest()

    def _row_at(self, position: int) -> int:
        epoch, offset = divmod(position, len(self))
        if self._table.data.shuffle and epoch != self._epoch:
            self._epoch, self._order = epoch, self._rows[_permutation(len(self), self._seed, epoch, 1)]
        return int(self._order[offset])

    def _replacement(self, position: int) -> Prompt:
        """Stands in for an over-long row that was not measured. Skipping it would shift all later steps."""
        log.warning("data: replaced a prompt of over %d tokens with another row", self._limit)
        for draw in np.random.PCG64([self._seed, position, 2]).random_raw(REPLACEMENT_DRAWS).tolist():
            (prompt,) = self._encode(self._table, [int(self._rows[draw % len(self)])])
            if len(prompt.token_ids) <= self._limit:
                return prompt
        raise RunError(f"Nearly every prompt has over {self._limit} tokens. Raise data.max_prompt_tokens.")


def _permutation(size: int, *seed: int) -> Indices:
    # NumPy keeps the raw stream the same between releases, unlike `Generator.permutation`.
    return np.random.PCG64(seed).random_raw(size).argsort(kind="stable")


def _chunks(indices: Indices) -> Iterator[list[int]]:
    return (indices[start : start + CHUNK].tolist() for start in range(0, len(indices), CHUNK))


def _measure(table: Table, encode: Encoder) -> Indices:
    """The tokens of each row. Of a huge table only the extremes are measured; the other rows get 0."""
    limit = table.data.max_prompt_tokens
    lengths = np.zeros(len(table), np.int64)
    huge = len(table) > MEASURE_ALL_ROWS
    by_size = table.sizes.argsort(kind="stable")
    chunks = _chunks(by_size[::-1])
    for chunk in itertools.islice(chunks, MEASURED_CHUNKS if huge else None):
        lengths[chunk] = [len(prompt.token_ids) for prompt in encode(table, chunk)]
        if huge and lengths[chunk].max() <= limit:
            break
    if lengths[lengths > 0].min() > limit:
        chunk = by_size[:CHUNK].tolist()
        lengths[chunk] = [len(prompt.token_ids) for prompt in encode(table, chunk)]
    _report_over_long(table, lengths[lengths > 0].tolist())
    return lengths


def _first_that_fit(table: Table, order: Indices, count: int | None, encode: Encoder) -> dict[int, Prompt]:
    chosen, lengths = {}, []
    prompts = (pair for chunk in _chunks(order) for pair in zip(chunk, encode(table, chunk), strict=True))
    for index, prompt in prompts:
        lengths.append(len(prompt.token_ids))
        if lengths[-1] <= table.data.max_prompt_tokens:
            chosen[index] = prompt
        if len(chosen) == count:
            break
    _report_over_long(table, lengths)
    return chosen


def _report_over_long(table: Table, lengths: list[int]) -> None:
    limit = table.data.max_prompt_tokens
    if min(lengths) > limit:
        raise SetupError(
            f"Every prompt has over {limit} tokens; the shortest has {min(lengths)}. Raise the limit.",
            f"{table.key}.max_prompt_tokens",
        )
    if over := sum(length > limit for length in lengths):
        note = f"{over:,} with over {limit} tokens (max_prompt_tokens; the longest has {max(lengths):,})"
        log.warning("%s: dropped rows: %s", table.key, note)


def _check_unseen(identities: Indices, trained: Indices, table: Table) -> None:
    seen = int(np.isin(identities, trained[np.isin(trained, identities)]).sum())
    if seen == len(identities):
        raise SetupError(
            f"All {seen:,} prompts of this set are training prompts. Give other data, or use `eval.holdout`.",
            table.key,
        )
    if seen:
        log.warning("%s: %d of its %d prompts are also training prompts", table.key, seen, len(identities))


def _without(rows: Indices, held: list[int], table: Table) -> Indices:
    """The rows left to train on. A copy of a held-out prompt would leak it, so copies go too."""
    left = rows[~np.isin(table.identities[rows], table.identities[held])]
    if not len(left):
        raise SetupError(f"This leaves none of the {len(rows):,} rows to train on. Lower it.", "eval.holdout")
    if copies := len(rows) - len(left) - len(held):
        log.warning("data: dropped rows: %s that repeat a held-out prompt", f"{copies:,}")
    return left
