"""Scoring groups with a recipe's rewards."""

import logging
import math
import queue
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from statistics import fmean
from typing import Any, Self

from forge_rl.config.schema import RewardConfig
from forge_rl.errors import RunError
from forge_rl.plugins.pool import Pool
from forge_rl.plugins.process import CallError, LoadError, Worker
from forge_rl.records import Group, Metrics, Sample, Score
from forge_rl.rewards import calling
from forge_rl.rewards.builtin import NEED_ANSWER

log = logging.getLogger(__name__)

Outcome = float | CallError | None
ScoringModel = Callable[[Sequence[Sample]], list[float]]


class Scorer:
    """Runs each function in its own worker processes. Building one loads and checks every function."""

    def __init__(self, configs: Sequence[RewardConfig], steps: int = 0) -> None:
        self.needs_answer = any(config.builtin in NEED_ANSWER for config in configs)
        self.models: Mapping[str, ScoringModel] = {}  # by label. They are built later, beside the policy
        self._rewards, self._steps = [_Reward(config) for config in configs], steps
        try:
            for index, reward in enumerate(self._rewards):
                reward.pool.start(key=f"rewards.{index}.{'args' if reward.config.builtin else 'function'}")
        except BaseException:
            self.close()
            raise

    def score(self, groups: Sequence[Group]) -> list[Group]:
        """Returns the groups with their scores. If it is interrupted, the scorer closes."""
        items = [
            (sample, calling.Extras(group.prompt, completion, self._steps))
            for group in groups
            for sample, completion in zip(group.samples(), group.completions, strict=True)
        ]
        try:
            waits = [reward.submit(items, self.models) for reward in self._rewards]
            outcomes = [wait() for wait in waits]
        except BaseException:
            self.close()
            raise
        for reward, reward_outcomes in zip(self._rewards, outcomes, strict=True):
            reward.report(reward_outcomes)
        scores = map(self._combine, zip(*outcomes, strict=True))
        return [replace(group, scores=tuple(islice(scores, len(group.completions)))) for group in groups]

    def close(self) -> None:
        for reward in self._rewards:
            reward.pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _combine(self, outcomes: Sequence[Outcome]) -> Score:
        terms: dict[str, float | None] = {}
        weighted, failed = [], set()
        for reward, outcome in zip(self._rewards, outcomes, strict=True):
            config = reward.config
            if isinstance(outcome, CallError):
                failed.add(config.label)
                outcome = None if config.on_error == "skip" else config.on_error
            terms[config.label] = outcome
            if outcome is not None:
                weighted.append(config.weight * outcome)
        return Score(math.fsum(weighted) if weighted else None, terms, frozenset(failed))


def reward_metrics(groups: Sequence[Group]) -> Metrics:
    """The `reward/*` metrics of scored groups. A mean of nothing is left out."""
    scores = [score for group in groups for score in group.scores]
    columns: dict[str, list[float]] = {}
    for score in scores:
        for name, value in [("mean", score.total), *score.terms.items()]:
            if value is not None:
                columns.setdefault(name, []).append(value)
    return {f"reward/{name}": fmean(values) for name, values in columns.items()} | {
        "reward/unscored": sum(score.total is None for score in scores),
        "reward/errors": sum(len(score.failed) for score in scores),
    }


class _Reward:
    """One reward, and the workers that call it."""

    def __init__(self, config: RewardConfig) -> None:
        self.config = config
        function = config.function or f"forge_rl.rewards.builtin:{config.builtin}"
        prepare: Any = {"forge_rl": calling.own, "trl": calling.trl, "verl": calling.verl}[config.style]
        count = 0 if config.model else config.concurrency
        self.pool = Pool([Worker(function, prepare, function, config.args) for _ in range(count)])
        self._idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        for worker in self.pool.workers:
            self._idle.put(worker)
        self._shown: set[str] = set()

    def submit(self, items: calling.Items, models: Mapping[str, ScoringModel]) -> Callable[[], list[Outcome]]:
        """Starts the calls, and returns what waits for them."""
        samples, no_number = [sample for sample, _ in items], CallError("gave no finite number")
        if self.config.model:
            return lambda: [s if math.isfinite(s) else no_number for s in models[self.config.label](samples)]
        if self.config.style == "trl":
            whole = self.pool.threads.submit(self._call, items)
            return lambda: self._or_one_by_one(whole.result(), items)
        calls = [self.pool.threads.submit(self._call, sample) for sample in samples]
        return lambda: [call.result() for call in calls]

    def _or_one_by_one(self, result: Any, items: calling.Items) -> list[Outcome]:
        """TRL's functions take the whole batch, and one completion must not cost all the others."""
        if not isinstance(result, CallError):
            return list(result)
        if "batch" not in self._shown:
            self._shown.add("batch")
            note = "A batch of reward `%s` failed, so such a batch is scored one completion at a time. It %s"
            log.warning(note, self.config.label, result.summary)
        singles = self.pool.threads.map(self._call, [[item] for item in items])
        return [each if isinstance(each, CallError) else each[0] for each in singles]

    def report(self, outcomes: Sequence[Outcome]) -> None:
        """Stops the run if every call failed, and otherwise shows the first failure of each kind."""
        label, on_error = self.config.label, self.config.on_error
        errors = [outcome for outcome in outcomes if isinstance(outcome, CallError)]
        if errors and len(errors) == len(outcomes):
            raise RunError(
                f"All {len(errors)} calls of reward `{label}` failed, so it teaches nothing. Correct the "
                f"function or its data, or raise its `timeout` if it is slow. The first call {errors[0]}"
            )
        for error in errors:
            if error.summary not in self._shown:
                self._shown.add(error.summary)
                log.warning(
                    "A call of reward `%s` failed and gets `on_error` (%s). More failures like it are only "
                    "counted, in reward/errors. It %s",
                    label,
                    on_error,
                    error,
                )

    def _call(self, message: object) -> Any:
        worker = self._idle.get()
        try:
            return worker.call(message, self.config.timeout)
        except CallError as error:
            return error
        except LoadError as error:
            raise RunError(f"Reward `{self.config.label}` could not be loaded again. {error}") from None
        finally:
            self._idle.put(worker)
