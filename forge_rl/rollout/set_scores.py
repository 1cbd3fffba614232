"""The scores of one evaluation set, in which no failure passes for a result.

A completion that an outage left unscored is left out. Any other failure may be the model's doing, so it never
scores above a completion of the set that did not fail. Where many have failed, there is no score.
"""

from collections.abc import Callable, Sequence
from statistics import fmean
from typing import NamedTuple

from forge_rl.config.sections import RewardConfig
from forge_rl.records import Completion, Metrics, Score, ScoredGroup
from forge_rl.rewards.scorer import reward_metrics

MOST_FAILED = 0.1  # of a set's completions


class _Result(NamedTuple):
    """What one completion adds to a mean."""

    value: float | None
    failed: bool
    is_blamed: bool  # it failed, and no number in `on_error` says what it scores


class SetScores:
    def __init__(self, groups: Sequence[ScoredGroup], rewards: Sequence[RewardConfig]) -> None:
        self.groups = groups
        self._rewards = rewards
        self._totals = self._results(self._total)

    @property
    def why_no_score(self) -> str | None:
        if not _has_many_failures(self._totals):
            return None
        failed = [result.failed for group in self._totals for result in group]
        return f"a reward or the episode failed for {sum(failed):,} of its {len(failed):,} completions"

    def prompt_means(self) -> list[float]:
        """Returns the mean reward of each prompt that has one."""
        return _prompt_means(self._totals, min)

    def reward_means(self) -> Metrics:
        """Returns the mean of each reward before weighting, and of its further results, by name."""
        extras = {name.removeprefix("reward/"): mean for name, mean in reward_metrics(self.groups).items()}
        metrics = {}
        for reward in self._rewards:
            terms = self._terms(reward)
            if means := _prompt_means(terms, max if reward.weight < 0 else min):
                metrics[reward.label] = fmean(means)
            if not _has_many_failures(terms):
                metrics |= {name: extras[name] for name in extras if name.startswith(f"{reward.label}/")}
        return metrics

    def passes(self, reward: RewardConfig, threshold: float) -> list[list[bool]]:
        """Returns, for each prompt that `reward` has scored, whether each scored completion passes."""
        return [
            [not result.is_blamed and value >= threshold for value, result in group]
            for group in _scored(self._terms(reward))
        ]

    def counts(self) -> dict[str, int]:
        """Counts the completions without a reward, and the failed calls and episodes."""
        scores = [score for group in self.groups for score in group.scores]
        crashes = sum(each.failure is not None for group in self.groups for each in group.completions)
        return {
            "unscored": sum(score.total is None for score in scores),
            "errors": sum(len(score.failed) for score in scores) + crashes,
        }

    def _results(self, result: Callable[[Completion, Score], _Result]) -> list[list[_Result]]:
        return [list(map(result, group.completions, group.scores)) for group in self.groups]

    def _total(self, completion: Completion, score: Score) -> _Result:
        counted = [each for each in self._rewards if each.weight or score.total is None]
        return _result(score.total, completion, [each for each in counted if each.label in score.failed])

    def _terms(self, reward: RewardConfig) -> list[list[_Result]]:
        def term(completion: Completion, score: Score) -> _Result:
            is_left_out = score.total is None and completion.failure is not None
            value = None if is_left_out else score.terms.get(reward.label)
            return _result(value, completion, [reward] if reward.label in score.failed else [])

        return self._results(term)


def _result(value: float | None, completion: Completion, failed: Sequence[RewardConfig]) -> _Result:
    crashed = completion.failure is not None
    is_blamed = crashed or any(reward.on_error == "auto" for reward in failed)
    return _Result(value, crashed or bool(failed), is_blamed)


def _has_many_failures(results: list[list[_Result]]) -> bool:
    """Completions that a reward chose not to score say nothing of how often it fails."""
    tried = [each.failed for group in results for each in group if each.failed or each.value is not None]
    return sum(tried) > MOST_FAILED * len(tried)


def _scored(results: list[list[_Result]]) -> list[list[tuple[float, _Result]]]:
    """Returns the results that have a value, by prompt. With many failures there are none."""
    if _has_many_failures(results):
        return []
    groups = [[(result.value, result) for result in group if result.value is not None] for group in results]
    return [group for group in groups if group]


def _prompt_means(results: list[list[_Result]], worst: Callable[[list[float]], float]) -> list[float]:
    groups = _scored(results)
    sound = [value for group in groups for value, result in group if not result.failed]
    if not sound:
        return []
    bound = worst(sound)
    return [
        fmean(worst([value, bound]) if result.is_blamed else value for value, result in group)
        for group in groups
    ]
