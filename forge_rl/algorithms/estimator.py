"""From scored groups to advantages: which groups are kept, what shapes their rewards, and in what order."""

import math
from array import array
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from forge_rl.algorithms import advantages as maths
from forge_rl.algorithms.loss import kl_estimate
from forge_rl.config import AlgorithmConfig, RolloutConfig
from forge_rl.errors import RunError
from forge_rl.plugins.functions import brief, by_keywords
from forge_rl.records import LogRatios, ScoredGroup, TrainingGroup


class Estimator:
    def __init__(self, config: AlgorithmConfig, rollout: RolloutConfig) -> None:
        self._config, self._wanted, self._limit = config, rollout.prompts_per_step, rollout.max_new_tokens
        self._own = by_keywords(
            config.advantage_function, ("rewards", "lengths"), "algorithm.advantage_function"
        )

    def groups_lacking(self, groups: Sequence[ScoredGroup]) -> int:
        """How many more to sample. Dynamic sampling (DAPO) fills a step with groups whose rewards differ."""
        allowed = self._config.dynamic_rounds * self._wanted - len(groups)
        return max(0, min(self._wanted - sum(map(has_reward_variance, groups)), allowed))

    def select(self, groups: Sequence[ScoredGroup]) -> list[ScoredGroup]:
        """The groups that are trained on."""
        return [groups[g] for g in self._kept(groups)]

    def with_advantages(
        self, groups: Sequence[ScoredGroup], log_ratios: Sequence[LogRatios] | None = None
    ) -> list[TrainingGroup]:
        """An unscored or empty completion takes no part and gets no advantage, nor does an unselected group.

        `log_ratios` are those of the selected groups, for a KL term in the reward.
        """
        config, kept = self._config, self._kept(groups)
        ratios = {} if log_ratios is None else dict(zip(kept, log_ratios, strict=True))
        scored = {g: _taking_part(groups[g]) for g in kept}
        scored = {g: indices for g, indices in scored.items() if indices}
        penalties = {
            (g, i): self._kl_penalties(groups[g], ratios.get(g), i) for g in scored for i in scored[g]
        }
        rewards = [
            [self._shaped(groups[g], i) - penalties[g, i].sum().item() for i in scored[g]] for g in scored
        ]
        if self._own is None or not rewards:
            values, divisors = [maths.centred(config, r) for r in rewards], maths.divisors(config, rewards)
        else:
            lengths = [[groups[g].completions[i].sampled for i in scored[g]] for g in scored]
            values = _checked(self._own(rewards=rewards, lengths=lengths), rewards)
            divisors = [1.0] * len(values)
        found = {}  # the advantage of each sampled token, by group and completion
        for g, group_values, divisor in zip(scored, values, divisors, strict=True):
            for i, value in zip(scored[g], group_values, strict=True):
                if config.kl_in == "returns":
                    found[g, i] = (value + maths.penalties_before(penalties[g, i])) / divisor
                else:
                    found[g, i] = torch.full_like(penalties[g, i], value) / divisor
        if config.scale == "whiten" and self._own is None:
            found = dict(zip(found, maths.whitened(config, list(found.values())), strict=True))
        batch = []
        for g, group in enumerate(groups):
            by_token = [found.get((g, i)) for i in range(len(group.completions))]
            batch.append(self._training_group(group, by_token, g in kept, ratios.get(g)))
        return batch

    def _kept(self, groups: Sequence[ScoredGroup]) -> list[int]:
        if not self._config.dynamic_rounds:
            return list(range(len(groups)))
        return [g for g, group in enumerate(groups) if has_reward_variance(group)][: self._wanted]

    def _shaped(self, group: ScoredGroup, index: int) -> float:
        total, completion = group.scores[index].total, group.completions[index]
        tokens = self._limit if completion.truncated else min(len(completion.tokens), self._limit)
        assert total is not None
        return total - maths.overlong_penalty(self._config, tokens, self._limit)

    def _kl_penalties(self, group: ScoredGroup, log_ratios: LogRatios | None, index: int) -> Tensor:
        """One for each sampled token."""
        if log_ratios is None:
            return torch.zeros(group.completions[index].sampled, dtype=torch.float64)
        ratios = torch.from_numpy(np.asarray(log_ratios[index], dtype=np.float64))
        return self._config.kl_coef * kl_estimate(ratios, self._config.kl_estimator)

    def _training_group(
        self, group: ScoredGroup, by_token: Sequence[Tensor | None], kept: bool, log_ratios: LogRatios | None
    ) -> TrainingGroup:
        firsts, each = tuple(None if a is None else a[0].item() for a in by_token), None
        if log_ratios is not None and self._config.kl_in == "returns":
            each = tuple(array("f", b"" if a is None else a.float().numpy().tobytes()) for a in by_token)
        if self._config.name == "distill" and kept:  # the teacher has something to say of every completion
            firsts = tuple(first or 0.0 for first in firsts)
        return TrainingGroup(group.prompt, group.completions, group.scores, firsts, kept, log_ratios, each)


class FixedSigns(Estimator):
    """For SFT and DPO. The first reply of a row is to be made more likely, and a second one less."""

    def with_advantages(
        self, groups: Sequence[ScoredGroup], log_ratios: Sequence[LogRatios] | None = None
    ) -> list[TrainingGroup]:
        return [TrainingGroup.unscored(group, (1.0, -1.0)[: len(group.completions)]) for group in groups]


def has_reward_variance(group: ScoredGroup) -> bool:
    """By the rewards as scored. A length penalty would make almost any two differ."""
    return len({group.scores[i].total for i in _taking_part(group)}) > 1


def _taking_part(group: ScoredGroup) -> list[int]:
    """An episode that failed before the model's first turn says nothing about the policy."""
    pairs = enumerate(zip(group.scores, group.completions, strict=True))
    return [i for i, (score, completion) in pairs if score.total is not None and completion.sampled]


def _checked(result: object, rewards: maths.Rewards) -> list[list[float]]:
    try:
        values = [[float(value) for value in group] for group in result]  # type: ignore[attr-defined]
        if list(map(len, values)) == list(map(len, rewards)) and all(
            math.isfinite(v) for g in values for v in g
        ):
            return values
    except (TypeError, ValueError):
        pass
    raise RunError(
        f"algorithm.advantage_function returned {brief(result)}. Return a finite number for each of "
        "`rewards`, in a list for each group."
    )
