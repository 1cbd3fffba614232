"""How much better each completion is than expected. `Rewards` holds a list for each group."""

import statistics
from collections.abc import Sequence

import torch
from torch import Tensor

from forge_rl.config import AlgorithmConfig

Rewards = Sequence[Sequence[float]]


def overlong_penalty(config: AlgorithmConfig, tokens: int, limit: int) -> float:
    """Rises from 0 to `overlong_penalty` over the last `overlong_fraction` of the limit (DAPO, eq. 13)."""
    ramp = config.overlong_fraction * limit
    return config.overlong_penalty * max(0.0, tokens - (limit - ramp)) / ramp if ramp else 0.0


def centred(config: AlgorithmConfig, rewards: Sequence[float]) -> list[float]:
    """r_i less the mean of its group (GRPO), less the mean of the others (RLOO), or as it is.

    `statistics` works in exact fractions, so equal rewards give exact zeros, not amplified rounding.
    """
    if config.baseline == "none" or not rewards:
        return list(rewards)
    mean, n = statistics.mean(rewards), len(rewards)
    factor = n / max(n - 1, 1) if config.baseline == "leave_one_out" else 1
    return [factor * (reward - mean) for reward in rewards]


def divisors(config: AlgorithmConfig, rewards: Rewards) -> list[float]:
    """For each group: the sample standard deviation of its rewards or of the batch's, plus epsilon; or 1."""

    def spread(values: Sequence[float]) -> float:
        return statistics.stdev(values) + config.std_epsilon if len(set(values)) > 1 else 1.0

    if config.scale == "group":
        return [spread(group) for group in rewards]
    return [spread([r for group in rewards for r in group]) if config.scale == "batch" else 1.0] * len(
        rewards
    )


def penalties_before(penalties: Tensor, order: Tensor) -> Tensor:
    """What a token's return does not owe: A_t = r - sum over s >= t of the penalties (REINFORCE++).

    `order` has the tokens' indices in the order of time.
    """
    return torch.empty_like(penalties).index_copy(0, order, penalties[order].cumsum(0)) - penalties


def whitened(config: AlgorithmConfig, advantages: Sequence[Tensor]) -> list[Tensor]:
    """(A - mean) / (std + epsilon), over all the tokens of the batch (REINFORCE++)."""
    flat = torch.cat([*advantages, torch.empty(0, dtype=torch.float64)])
    if len(flat) < 2 or flat.min() == flat.max():
        return [torch.zeros_like(each) for each in advantages]
    mean, divisor = flat.mean(), flat.std() + config.std_epsilon
    return [(each - mean) / divisor for each in advantages]
