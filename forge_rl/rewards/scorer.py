"""Scoring groups with a recipe's rewards."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import islice
from statistics import fmean
from typing import Self

from forge_rl.components import ScoringModel
from forge_rl.config.schema import RewardConfig
from forge_rl.plugins.process import CallError
from forge_rl.records import Group, Metrics, Score
from forge_rl.rewards.answers import looks_like_proof
from forge_rl.rewards.builtin import NEED_ANSWER
from forge_rl.rewards.calling import Item, Outcome, Term
from forge_rl.rewards.gold import alternatives
from forge_rl.rewards.reward import Reward

log = logging.getLogger(__name__)


class Scorer:
    """Runs each function in its own worker processes. Building one loads and checks every function."""

    def __init__(self, configs: Sequence[RewardConfig], steps: int = 0) -> None:
        self.needs_answer = any(config.builtin in NEED_ANSWER for config in configs)
        self.models: Mapping[str, ScoringModel] = {}  # by label. They are built later, beside the policy
        self._rewards, self._steps = [Reward(config) for config in configs], steps
        self._looks_for_proofs = any(config.builtin == "math" for config in configs)
        try:
            for index, reward in enumerate(self._rewards):
                reward.pool.start(key=f"rewards.{index}.{'args' if reward.config.builtin else 'function'}")
        except BaseException:
            self.close()
            raise

    def score(self, groups: Sequence[Group], training: bool = True) -> list[Group]:
        """Returns the groups with their scores. If it is interrupted, the scorer closes.

        A reward whose every call fails ends the run if the groups are for `training`. Any other failure
        gets `on_error`, and is counted.
        """
        self._warn_of_proofs(groups)
        items = [
            Item(sample, group.prompt, completion, self._steps)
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
            if training:
                reward.refuse_total_failure(reward_outcomes)
            reward.show_failures(reward_outcomes)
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
        extras: dict[str, float | str] = {}
        weighted, failed = [], set()
        for reward, outcome in zip(self._rewards, outcomes, strict=True):
            config = reward.config
            if isinstance(outcome, CallError):
                failed.add(config.label)
                outcome = Term(None if config.on_error == "skip" else config.on_error, {})
            terms[config.label] = outcome.value
            extras |= {f"{config.label}/{key}": value for key, value in outcome.extras.items()}
            if outcome.value is not None:
                weighted.append(config.weight * outcome.value)
        return Score(math.fsum(weighted) if weighted else None, terms, frozenset(failed), extras)

    def _warn_of_proofs(self, groups: Sequence[Group]) -> None:
        if not self._looks_for_proofs:
            return
        golds = [alternatives(group.prompt.answer) for group in groups]
        if proofs := [each[0] for each in golds if each and all(map(looks_like_proof, each))]:
            self._looks_for_proofs = False
            log.warning(
                f"{len(proofs)} of this batch's {len(groups)} gold answers look like proofs with no final "
                f"answer, such as {proofs[0][:80]!r}. `math` cannot grade a proof, so their rewards are "
                "chance. Remove such rows, or set data.answer_field to a column of final answers."
            )


def reward_metrics(groups: Sequence[Group]) -> Metrics:
    """The `reward/*` metrics of scored groups. A mean of nothing is left out."""
    scores = [score for group in groups for score in group.scores]
    columns: dict[str, list[float]] = {}
    for score in scores:
        for name, value in [("mean", score.total), *score.terms.items(), *score.extras.items()]:
            if value is not None and not isinstance(value, str):
                columns.setdefault(name, []).append(value)
    return {f"reward/{name}": fmean(values) for name, values in columns.items()} | {
        "reward/unscored": sum(score.total is None for score in scores),
        "reward/errors": sum(len(score.failed) for score in scores),
    }
