"""One reward of a recipe: its workers, and what follows when a call fails."""

import logging
import math
import queue
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from forge_rl.config.schema import RewardConfig
from forge_rl.errors import RunError
from forge_rl.plugins.pool import Pool
from forge_rl.plugins.process import CallError, LoadError, Worker
from forge_rl.records import ScoringModel
from forge_rl.rewards import calling, peers
from forge_rl.rewards.calling import Item, Outcome, Term

log = logging.getLogger(__name__)

Calls = list[Future[Outcome]]
Pending = Callable[[], list[Outcome]]  # waits for calls that have been started

FIRST_WAIT, LONGEST_WAIT = 1.0, 60.0  # seconds before a retry; each wait is twice the one before


class Reward:
    def __init__(self, config: RewardConfig) -> None:
        self.config = config
        function = config.function or f"forge_rl.rewards.builtin:{config.builtin}"
        prepare: Any = {"forge_rl": calling.own, "trl": peers.Trl, "verl": peers.verl}[config.style]
        count = 0 if config.model else config.concurrency
        self.pool = Pool([Worker(function, prepare, function, config.args) for _ in range(count)])
        self._idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()
        for worker in self.pool.workers:
            self._idle.put(worker)
        self._shown: set[str] = set()

    def start(self, items: Sequence[Item]) -> Calls:
        """A reward model and a TRL function take a whole batch, so they wait for `finish`."""
        if self.config.model or self.config.style == "trl":
            return []
        messages = items if self.config.style == "verl" else [item.sample for item in items]
        return [self.pool.threads.submit(self._call, message) for message in messages]

    def finish(self, items: Sequence[Item], calls: Calls, models: Mapping[str, ScoringModel]) -> Pending:
        """Returns what waits for a batch's outcomes. `calls` are those that `start` gave for its items."""
        if not items:
            return list
        if self.config.style == "trl":
            whole = self.pool.threads.submit(self._call, items)
            return lambda: self._finish_batch(items, whole.result())
        return lambda: self._retry_each(items, self._outcomes(items, calls, models), models)

    def refuse_total_failure(self, outcomes: Sequence[Outcome]) -> None:
        if outcomes and all(isinstance(outcome, CallError) for outcome in outcomes):
            remedy = "Correct the function or its data, raise its `timeout` if it is slow, or its `retries` "
            raise RunError(
                f"All {len(outcomes)} calls of reward `{self.config.label}` failed, so it teaches nothing. "
                f"{remedy}if it asks a service that can be down. The first call {outcomes[0]}"
            )

    def show_failures(self, outcomes: Sequence[Outcome]) -> None:
        for error in outcomes:
            if isinstance(error, CallError):
                self._warn_once(
                    error.summary,
                    f"A call of reward `{self.config.label}` failed and gets `on_error` "
                    f"({self.config.on_error}). More failures like it are only counted, in reward/errors. "
                    f"It {error}",
                )

    def _outcomes(
        self, items: Sequence[Item], calls: Calls, models: Mapping[str, ScoringModel]
    ) -> list[Outcome]:
        if self.config.model:
            return _model_outcomes(models[self.config.label], items)
        return [call.result() for call in calls]

    def _retry_each(
        self, items: Sequence[Item], outcomes: list[Outcome], models: Mapping[str, ScoringModel]
    ) -> list[Outcome]:
        """The failed calls wait together, so an outage costs each wait once and not once a completion."""
        for retry in range(self.config.retries):
            failed = {i: outcome for i, outcome in enumerate(outcomes) if isinstance(outcome, CallError)}
            if not failed:
                break
            self._back_off(retry, next(iter(failed.values())))
            again = [items[i] for i in failed]
            for i, outcome in zip(failed, self._outcomes(again, self.start(again), models), strict=True):
                outcomes[i] = outcome
        return outcomes

    def _finish_batch(self, items: Sequence[Item], result: list[Outcome] | CallError) -> list[Outcome]:
        """A TRL function scores the whole batch in one call."""
        for retry in range(self.config.retries):
            if not isinstance(result, CallError):
                break
            self._back_off(retry, result)
            result = self._call(items)
        if not isinstance(result, CallError):
            return result
        self._warn_once(
            "batch",
            f"A batch of reward `{self.config.label}` failed. Such a batch is tried one completion at a "
            f"time, and those that pass are then scored together. It {result}",
        )
        return self._salvage(items, result)

    def _salvage(self, items: Sequence[Item], failure: CallError) -> list[Outcome]:
        """One completion must not cost all the others their scores.

        But a function may compare completions, and a ranking puts each of them first when it is alone. So
        calls with one completion find those that fail, and the scores come from one call with all the rest.
        """
        alone = self._in_batches(items, size=1)
        passed = [i for i, outcome in enumerate(alone) if not isinstance(outcome, CallError)]
        if not passed:
            return alone
        rest = [items[i] for i in passed]
        together = self._call(rest)
        if isinstance(together, CallError):
            # The batch may be too large for the timeout. The lone scores will do if company changes none.
            if _values(self._in_batches(rest, size=2)) == _values([alone[i] for i in passed]):
                return alone
            return [failure] * len(items)
        rescored = dict(zip(passed, together, strict=True))
        return [rescored.get(i, outcome) for i, outcome in enumerate(alone)]

    def _in_batches(self, items: Sequence[Item], size: int) -> list[Outcome]:
        batches = [items[start : start + size] for start in range(0, len(items), size)]
        outcomes: list[Outcome] = []
        for batch, result in zip(batches, self.pool.threads.map(self._call, batches), strict=True):
            outcomes += [result] * len(batch) if isinstance(result, CallError) else result
        return outcomes

    def _back_off(self, retry: int, error: CallError) -> None:
        seconds = min(FIRST_WAIT * 2 ** min(retry, 30), LONGEST_WAIT)
        self._warn_once(
            f"retry {retry} {error.summary}",
            f"Reward `{self.config.label}` {error.summary}. Retry {retry + 1} of {self.config.retries} "
            f"follows in {seconds:g} s.",
        )
        time.sleep(seconds)

    def _warn_once(self, kind: str, message: str) -> None:
        if kind not in self._shown:
            self._shown.add(kind)
            log.warning(message)

    def _call(self, message: object) -> Any:
        """The worker's result, or else the `CallError`."""
        worker = self._idle.get()
        try:
            return worker.call(message, self.config.timeout)
        except CallError as error:
            return error
        except LoadError as error:
            raise RunError(f"Reward `{self.config.label}` could not be loaded again. {error}") from None
        finally:
            self._idle.put(worker)


def _values(outcomes: Sequence[Outcome]) -> list[float | CallError | None]:
    return [outcome.value if isinstance(outcome, Term) else outcome for outcome in outcomes]


def _model_outcomes(model: ScoringModel, items: Sequence[Item]) -> list[Outcome]:
    samples = []
    for sample, prompt, _, _ in items:
        # A turn's content holds its tool calls as they were written, and a template would repeat them.
        turns = sample.messages[len(prompt.messages) :]
        turns = [{key: value for key, value in turn.items() if key != "tool_calls"} for turn in turns]
        samples.append(replace(sample, messages=[*prompt.messages, *turns]))
    return [Term(s, {}) if math.isfinite(s) else CallError("gave no finite number") for s in model(samples)]
