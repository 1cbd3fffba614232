"""One reward of a recipe: what it is called with, and what follows when a call fails."""

import logging
import math
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from forge_rl.config.sections import RewardConfig
from forge_rl.errors import RunError
from forge_rl.plugins.process import CallError, LoadError
from forge_rl.records import ScoringModel
from forge_rl.rewards.callers import Caller, FunctionCaller
from forge_rl.rewards.calling import Item, Outcome, Term
from forge_rl.rewards.judge import Judge

log = logging.getLogger(__name__)

Calls = list[Future[Any]]
Pending = Callable[[], list[Outcome]]  # waits for calls that have been started

FIRST_WAIT, LONGEST_WAIT = 1.0, 60.0  # seconds before a retry; each wait is twice the one before


class Reward:
    def __init__(self, config: RewardConfig) -> None:
        self.config = config
        self.caller: Caller = Judge(config) if config.judge else FunctionCaller(config)
        self._shown: set[str] = set()

    def start(self, items: Sequence[Item]) -> Calls:
        """For one group. A reward model and a TRL function take a whole batch, so they wait for `finish`."""
        if self.config.model or self.config.style == "trl":
            return []
        if self.config.style == "group":
            return [self.caller.submit([item.sample for item in items])]
        return [self.caller.submit(item if self.config.style == "verl" else item.sample) for item in items]

    def finish(
        self, groups: Sequence[Sequence[Item]], calls: Calls, models: Mapping[str, ScoringModel]
    ) -> Pending:
        """Returns what waits for a batch's outcomes. `calls` are those that `start` gave for its groups."""
        if not (items := [item for group in groups for item in group]):
            return list
        if self.config.model:
            return lambda: self._with_model(models[self.config.label], items)
        if self.config.style == "trl":
            whole = self.caller.submit(items)
            return lambda: self._finish_batch(items, self._result(whole))
        return lambda: self._finish_calls(
            groups if self.config.style == "group" else [[i] for i in items], calls
        )

    def refuse_total_failure(self, outcomes: Sequence[Outcome], has_answers: bool) -> None:
        if not outcomes or not all(isinstance(outcome, CallError) for outcome in outcomes):
            return
        if self.config.judge:
            remedy = (
                "Check that the judge's server is up, and check its `url`, which usually ends in /v1, its "
                "`model` and its `api_key`. Raise `timeout` if it is slow."
            )
        elif not has_answers and "None" in str(outcomes[0]):
            remedy = "These rows have no answer. If it needs one, name the column in data.answer_field."
        else:
            remedy = (
                "Correct the function or its data, raise its `timeout` if it is slow, or its `retries` if it "
                "asks a service that can be down."
            )
        raise RunError(
            f"All {len(outcomes)} calls of reward `{self.config.label}` failed, so it teaches nothing. "
            f"{remedy} The first call {outcomes[0]}"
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

    def _with_model(self, model: ScoringModel, items: Sequence[Item]) -> list[Outcome]:
        return self._retried(
            _model_outcomes(model, items), lambda at: _model_outcomes(model, [items[i] for i in at])
        )

    def _finish_calls(self, parts: Sequence[Sequence[Item]], calls: Calls) -> list[Outcome]:
        """`parts` has the items of each call."""

        def again(failed: Sequence[int]) -> list[Any]:
            return [self._result(call) for call in [call for i in failed for call in self.start(parts[i])]]

        results = [self._result(call) for call in calls]
        if not self.config.judge:  # which makes its own retries
            results = self._retried(results, again)
        pairs = zip(parts, results, strict=True)
        return [each for part, result in pairs for each in _for_each(part, result)]

    def _retried(self, results: list[Any], again: Callable[[Sequence[int]], list[Any]]) -> list[Any]:
        """The failed calls wait together, so an outage costs each wait once and not once a completion."""
        for retry in range(self.config.retries):
            failed = [i for i, result in enumerate(results) if isinstance(result, CallError)]
            if not failed:
                break
            self._back_off(retry, results[failed[0]])
            for i, result in zip(failed, again(failed), strict=True):
                results[i] = result
        return results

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
        calls = [self.caller.submit(batch) for batch in batches]
        pairs = zip(batches, calls, strict=True)
        return [each for batch, call in pairs for each in _for_each(batch, self._result(call))]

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
        return self._result(self.caller.submit(message))

    def _result(self, call: Future[Any]) -> Any:
        """The function's result, or else the `CallError`."""
        try:
            return call.result()
        except LoadError as error:
            raise RunError(f"Reward `{self.config.label}` could not be loaded again. {error}") from None


def _for_each(items: Sequence[Item], result: list[Outcome] | Outcome) -> list[Outcome]:
    """A call that fails does so for all of its items."""
    return result if isinstance(result, list) else [result] * len(items)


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
