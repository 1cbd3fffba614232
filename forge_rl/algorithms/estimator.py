"""From scored groups to advantages: which groups are kept, what shapes their rewards, and in what order."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from forge_rl.algorithms import advantages as maths
from forge_rl.algorithms.loss import kl_estimate
from forge_rl.config import AlgorithmConfig, RolloutConfig
from forge_rl.errors import RunError
from forge_rl.plugins.functions import by_keywords
from forge_rl.records import Group


class Estimator:
    def __init__(self, config: AlgorithmConfig, rollout: RolloutConfig) -> None:
        self._config, self._wanted, self._limit = config, rollout.prompts_per_step, rollout.max_new_tokens
        self._own = by_keywords(
            config.advantage_function, ("rewards", "lengths"), "algorithm.advantage_function"
        )

    def wants_more(self, groups: Sequence[Group]) -> bool:
        """One batch is enough, unless dynamic sampling (DAPO) has to fill it with groups that teach."""
        rounds = len(groups) // self._wanted
        short = rounds < self._config.dynamic_rounds and sum(map(has_reward_variance, groups)) < self._wanted
        return not rounds or short

    def select(self, groups: Sequence[Group]) -> list[Group]:
        if not self._config.dynamic_rounds:
            return list(groups)
        kept = [i for i, group in enumerate(groups) if has_reward_variance(group)][: self._wanted]
        return [replace(group, kept=i in kept) for i, group in enumerate(groups)]

    def with_advantages(self, groups: Sequence[Group]) -> list[Group]:
        """An unscored completion takes no part and gets no advantage, nor does a group that is not kept."""
        config = self._config
        scored = {
            g: [i for i, score in enumerate(group.scores) if score.total is not None]
            for g, group in enumerate(groups)
            if group.kept and any(score.total is not None for score in group.scores)
        }
        penalties = {(g, i): self._kl_penalties(groups[g], i) for g in scored for i in scored[g]}
        rewards = [
            [self._shaped(groups[g], i) - penalties[g, i].sum().item() for i in scored[g]] for g in scored
        ]
        if self._own is None or not rewards:
            values, divisors = [maths.centred(config, r) for r in rewards], maths.divisors(config, rewards)
        else:
            lengths = [[groups[g].completions[i].sampled for i in scored[g]] for g in scored]
            values = _checked(self._own(rewards=rewards, lengths=lengths), rewards)
            divisors = [1.0] * len(values)
        found = {
            (g, i): (value + (config.kl_in == "returns") * maths.penalties_before(penalties[g, i])) / divisor
            for g, group_values, divisor in zip(scored, values, divisors, strict=True)
            for i, value in zip(scored[g], group_values, strict=True)
        }
        if config.scale == "whiten" and self._own is None:
            found = dict(zip(found, maths.whitened(config, list(found.values())), strict=True))
        return [
            self._filled(group, [found.get((g, i)) for i in range(len(group.completions))])
            for g, group in enumerate(groups)
        ]

    def _shaped(self, group: Group, index: int) -> float:
        total, completion = group.scores[index].total, group.completions[index]
        tokens = self._limit if completion.truncated else len(completion.token_ids)
        assert total is not None
        return total - maths.overlong_penalty(self._config, tokens, self._limit)

    def _kl_penalties(self, group: Group, index: int) -> Tensor:
        """One for each sampled token."""
        if not group.log_ratios:
            return torch.zeros(group.completions[index].sampled, dtype=torch.float64)
        log_ratios = torch.tensor(group.log_ratios[index], dtype=torch.float64)
        return self._config.kl_coef * kl_estimate(log_ratios, self._config.kl_estimator)

    def _filled(self, group: Group, advantages: Sequence[Tensor | None]) -> Group:
        group = replace(group, advantages=tuple(None if a is None else a[0].item() for a in advantages))
        if not (group.log_ratios and self._config.kl_in == "returns"):
            return group
        return replace(
            group, token_advantages=tuple(() if a is None else tuple(a.tolist()) for a in advantages)
        )


def has_reward_variance(group: Group) -> bool:
    """By the rewards as scored. A length penalty would make almost any two differ."""
    return len({score.total for score in group.scores} - {None}) > 1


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
        f"algorithm.advantage_function returned {result!r:.200}. Return a finite number for each of "
        "`rewards`, in a list for each group."
    )
