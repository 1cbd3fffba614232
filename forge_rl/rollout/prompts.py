"""Which prompts each step trains on, and which are kept for evaluation."""

import hashlib
import json
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np

from forge_rl.chat.renderers import Renderers
from forge_rl.chat.thinking import without_markup
from forge_rl.config import Config, DataConfig, EvalConfig
from forge_rl.data import held_out
from forge_rl.data.columns import Columns
from forge_rl.data.overlap import NO_HASHES, Hashes, Seen, canonical, union
from forge_rl.data.reply_columns import ReplyColumns
from forge_rl.data.row_rules import NEW_RUN, RowRules
from forge_rl.data.sources import read_source
from forge_rl.data.table import Indices, Table, permutation
from forge_rl.errors import RunError
from forge_rl.records import Prompt
from forge_rl.rollout.census import Census, Limit, limit_for
from forge_rl.rollout.lengths import first_that_fit, measure
from forge_rl.rollout.prompt_table import DemonstrationTable, PromptTable, length_of

log = logging.getLogger(__name__)

REPLACEMENT_DRAWS = 10_000


@dataclass
class PromptStream:
    """The training rows of one set of data, epoch after epoch."""

    source: PromptTable
    rows: Indices
    longest: int  # the most tokens that the trainer allows for in one of them
    seed: int
    _orders: dict[int, tuple[int, Indices]] = field(default_factory=dict)  # by round: an epoch, and its order

    def take(self, positions: range, round_: int) -> list[Prompt]:
        """Return the prompts at these positions. Each round of dynamic sampling has an order of its own."""
        rows = [self._row_at(position, round_) for position in positions]
        prompts = [
            prompt if length_of(prompt) <= self.longest else self._replacement(position)
            for position, prompt in zip(positions, self.source.prompts(rows), strict=True)
        ]
        self.source.warn_of_special_tokens()
        return prompts

    def first(self, count: int) -> list[Prompt]:
        """Return the first prompts in the data's own order."""
        chosen, _ = first_that_fit(self.source, self.rows, count)
        return list(chosen.values())

    def sample(self, count: int | None) -> list[Prompt]:
        """Return a fixed random sample of the prompts, or all of them, in the data's own order."""
        chosen, _ = first_that_fit(self.source, self.rows[permutation(len(self.rows), 0)], count)
        return [chosen[row] for row in sorted(chosen) if length_of(chosen[row]) <= self.longest]

    def _row_at(self, position: int, round_: int) -> int:
        epoch, offset = divmod(position, len(self.rows))
        if not (self.source.table.data.shuffle or round_):
            return int(self.rows[offset])
        if round_ not in self._orders or self._orders[round_][0] != epoch:
            self._orders[round_] = epoch, self.rows[permutation(len(self.rows), self.seed, epoch, 1 + round_)]
        return int(self._orders[round_][1][offset])

    def _replacement(self, position: int) -> Prompt:
        """Return a stand-in for an over-long row that was not measured. Skipping would shift later steps."""
        key = self.source.table.key
        limit = self.longest
        log.warning("%s: replaced a row of over %d tokens, which was not measured, with another", key, limit)
        for draw in np.random.PCG64([self.seed, position, 2]).random_raw(REPLACEMENT_DRAWS).tolist():
            (prompt,) = self.source.prompts([int(self.rows[draw % len(self.rows)])])
            if length_of(prompt) <= limit:
                return prompt
        raise RunError(f"Nearly every row of {key} has over {limit} tokens. Start a run with a higher limit.")


@dataclass(frozen=True)
class Prompts:
    """The training prompts, by step, and the evaluation sets."""

    streams: list[PromptStream]
    batch_size: int
    eval_sets: dict[str, list[Prompt]]
    longest: int  # the most tokens in any prompt, with its reply if it has one
    inherited: Hashes  # the rows that the model had been trained on before this run
    withheld: Hashes  # the rows of the evaluation sets, which are not trained on
    censuses: dict[str, Census]  # of each set, by its key in the recipe
    held_out: Hashes  # the identities of the holdout's rows

    def __len__(self) -> int:
        return sum(len(stream.rows) for stream in self.streams)

    @property
    def has_images(self) -> bool:
        return any(census.table.has_images for census in self.censuses.values())

    def batch(self, step: int, round_: int = 0) -> list[Prompt]:
        """Return the prompts of a step, counted from 1. Only the data and the seed also matter."""
        prompts = []
        for stream, positions in zip(self.streams, self.positions(step), strict=True):
            prompts += stream.take(positions, round_)
        return prompts

    def positions(self, step: int) -> list[range]:
        """Return the part of each stream that falls to a step."""
        weights = [stream.source.table.data.weight for stream in self.streams]
        starts = counts_per_source(weights, (step - 1) * self.batch_size)
        ends = counts_per_source(weights, step * self.batch_size)
        return list(map(range, starts, ends))

    def steps_for(self, epochs: float) -> int:
        """Return the fewest steps that train on `epochs` times as many prompts as there are rows."""
        return math.ceil(Fraction(str(epochs)) * len(self) / self.batch_size)

    def withhold(self, other: "Prompts") -> None:
        """Stop training on the rows that another task evaluates."""
        for stream in self.streams:
            rows = held_out.without_evaluated(stream.source.table, stream.rows, other.withheld)
            rows = held_out.without_holdout(stream.source.table, rows, other.held_out, own=0)
            _keep(stream, rows, self.censuses, "a prompt that another task evaluates")

    def refuse_dropped_rows(self) -> None:
        """Refuse a set that loses more than its `max_dropped` of its rows."""
        for census in self.censuses.values():
            if census.table.rules.refuses_dropped_rows:
                census.refuse_dropped_rows()

    def trained_hashes(self) -> Hashes:
        """Return the hashes of the rows that this run trains on, and of those that its model had seen."""
        return union([self.inherited, *(each.source.table.hashes[each.rows] for each in self.streams)])

    def rows_digest(self, stored_format: int = 3) -> str:
        """Hash the training data. It changes with any value in any row, and with the order of the rows.

        With `stored_format` 2, it is the digest that a run of that format stored.
        """
        digests = [stream.source.table.digest(stored_format) for stream in self.streams]
        return hashlib.sha256(" ".join(digests).encode()).hexdigest()

    def eval_digest(self) -> str:
        """Hash the evaluated rows of each set, with their tokens and answers, in any order."""
        rows = [
            hashlib.sha256(canonical([name, prompt.token_ids, prompt.answer, prompt.row])).digest()
            for name, prompts in self.eval_sets.items()
            for prompt in prompts
        ]
        return hashlib.sha256(b"".join(sorted(rows))).hexdigest()

    def digest(self) -> str:
        """Hash the number of rows and the first batch's tokens, which also tell another tokenizer."""
        first = [(prompt.token_ids, prompt.answer) for prompt in self.batch(1)]
        return hashlib.sha256(json.dumps([len(self), first]).encode()).hexdigest()


def load_prompts(
    config: Config,
    renderers: Renderers,
    needs_answer: bool,
    tools: Sequence[Any] = (),
    rules: RowRules = NEW_RUN,
    check_gold: Callable[..., None] | None = None,
    seen: Seen | None = None,
    refuses_dropped_rows: bool = True,
) -> Prompts:
    """Read and check the training data and every evaluation set.

    `tools` are the JSON Schemas that every prompt lists. Rows that the model has `seen` are not evaluated.
    """
    reader = _SetReader(config, renderers, needs_answer, tools, rules, check_gold)
    censuses = reader.censuses
    streams = [reader.training_set(key, data) for key, data in config.data.training_sets().items()]
    eval_sets = {}
    withheld = seen.withheld if seen else NO_HASHES
    for name, data in config.eval_sets().items():
        eval_sets[name], hashes = reader.evaluation_set(name, data, streams, seen)
        withheld = union([withheld, hashes])
    held = NO_HASHES
    if config.eval.holdout:
        eval_sets["holdout"], held = _hold_out(streams, censuses, config.eval, seen)
    for stream in streams:
        rows = held_out.without_evaluated(stream.source.table, stream.rows, withheld)
        _keep(stream, rows, censuses, "a prompt that an evaluation set has too")

    evaluated_lengths = (length_of(prompt) for each in eval_sets.values() for prompt in each)
    longest = max([*(stream.longest for stream in streams), *evaluated_lengths])
    inherited = seen.hashes if seen else NO_HASHES
    prompts = Prompts(streams, config.batch_size, eval_sets, longest, inherited, withheld, censuses, held)
    if refuses_dropped_rows:
        prompts.refuse_dropped_rows()
    _log_sizes(config, prompts)
    return prompts


@dataclass(frozen=True)
class _SetReader:
    """Reads a recipe's sets of data one at a time, and keeps a census of each."""

    config: Config
    renderers: Renderers
    needs_answer: bool
    tools: Sequence[Any]
    rules: RowRules
    check_gold: Callable[..., None] | None
    censuses: dict[str, Census] = field(default_factory=dict)

    def training_set(self, key: str, data: DataConfig) -> PromptStream:
        source, limit = self._read(data, key)
        rows, longest, lengths = measure(source)
        source.warn_of_special_tokens()
        self.censuses[key] = Census(source.table, limit, lengths)
        self.censuses[key].warn_of_outliers(f"{key}.{self.config.limit_name}")
        return PromptStream(source, rows, longest, self.config.seed)

    def evaluation_set(
        self, name: str, data: DataConfig, training: Sequence[PromptStream], seen: Seen | None
    ) -> tuple[list[Prompt], Hashes]:
        """Return the set's prompts, and the hashes of the rows that it withholds from training."""
        key = f"eval.sets.{name}"
        source, limit = self._read(data, key)
        order = held_out.sample_order(source.table, bool(self.config.eval.sets[name].get("shuffle")), seen)
        chosen, lengths = first_that_fit(source, order, self.config.eval.limit)
        source.warn_of_special_tokens()
        self.censuses[key] = Census(source.table, limit, lengths)
        indices = sorted(chosen) if self.rules.samples_evaluation_sets else list(chosen)
        # Also the rows beyond the limit are withheld, as a resume may raise it and `forge-rl eval` lifts it.
        evaluated = order if self.rules.drops_evaluated_prompts else np.array(indices)
        held_out.check_set(source.table, evaluated, [(each.source.table, each.rows) for each in training])
        withheld = source.table.hashes[order] if self.rules.drops_evaluated_prompts else NO_HASHES
        return [chosen[index] for index in indices], withheld

    def _read(self, data: DataConfig, key: str) -> tuple[PromptTable, Limit]:
        config = self.config
        # In SFT and DPO, rewards score only what is evaluated.
        is_evaluated = key.startswith("eval") or (key == "data" and bool(config.eval.holdout))
        is_graded = is_evaluated or not config.is_offline
        columns = self._columns(data, key, self.needs_answer and is_graded)
        check = None
        if self.check_gold and is_graded:
            check = partial(self.check_gold, is_evaluation=key.startswith("eval"))
        table = Table(columns, read_source(columns, config.origin.objects.rows), check)
        limit = limit_for(config, data, key, self.renderers.model)
        if table.has_images:
            limit = limit._replace(remedy=f"{limit.remedy}, or give images fewer tokens in processor_kwargs")
        kind = DemonstrationTable if config.is_offline else PromptTable
        return kind(table, self.renderers, self.tools, limit.tokens), limit

    def _columns(self, data: DataConfig, key: str, needs_answer: bool) -> Columns:
        config = self.config
        makes_prompts = config.episodes is not None and config.episodes.makes_prompts
        needs_prompt = not (makes_prompts and self.rules.allows_rows_without_prompts)
        common = data, key, self.rules, needs_answer, needs_prompt
        takes_images = self.renderers.takes_images
        if not config.is_offline:
            return Columns(*common, takes_images=takes_images)
        are_pairs = config.algorithm.trains_on_pairs
        needs_reply = not (config.rewards and key.startswith("eval"))
        return ReplyColumns(*common, are_pairs, needs_reply, without_markup, takes_images=takes_images)


def _log_sizes(config: Config, prompts: Prompts) -> None:
    sizes = "".join(f"; {name}: {len(each):,}" for name, each in prompts.eval_sets.items())
    log.info(f"Prompts: {len(prompts):,} to train on{sizes}")
    if len(prompts) < config.batch_size:
        key = "trainer.batch_size" if config.is_offline else "rollout.prompts_per_step"
        log.warning(f"data: there are fewer rows than {key}, so each step repeats some")


def _keep(stream: PromptStream, rows: Indices, censuses: dict[str, Census], cause: str) -> None:
    """Keep these of a stream's rows, and count the others as set aside."""
    censuses[stream.source.table.key].set_aside[cause] += len(stream.rows) - len(rows)
    stream.rows = rows


def _hold_out(
    streams: list[PromptStream], censuses: dict[str, Census], config: EvalConfig, seen: Seen | None
) -> tuple[list[Prompt], Hashes]:
    """Return the first stream's held-out prompts and their identities, and take them out of each stream."""
    first = streams[0]
    table = first.source.table
    held, _ = first_that_fit(first.source, held_out.holdout_order(table, first.rows, seen), config.holdout)
    held_out.check_holdout(table, first.rows, len(held), config, seen)
    identities = table.identities[list(held)]
    for stream in streams:
        own = len(held) if stream is first else 0
        rows = held_out.without_holdout(stream.source.table, stream.rows, identities, own)
        _keep(stream, rows, censuses, "a prompt that is held out for evaluation")
    return list(held.values())[: config.limit], identities


def counts_per_source(weights: Sequence[float], count: int) -> list[int]:
    """Return how many of the first `count` prompts each source gives. None falls as `count` grows."""
    shares = list(map(Fraction, weights))
    counts = []
    for index, share in enumerate(shares):
        counts.append(math.floor(count * share / sum(shares[index:]) + Fraction(1, 2)))
        count -= counts[-1]
    return counts
