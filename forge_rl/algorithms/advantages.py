"""How much better each completion is than its siblings."""

import statistics
from collections.abc import Sequence
from dataclasses import replace

from forge_rl.records import Group

EPSILON = 1e-6


def group_advantages(rewards: Sequence[float | None]) -> tuple[float | None, ...]:
    """A_i = (r_i - mean(r)) / (std(r) + 1e-6), from GRPO (Shao et al., 2024, section 4.1.2).

    `std` is the sample standard deviation. An unscored completion takes no part and gets no advantage.
    `statistics` works in exact fractions, so equal rewards give exact zeros, not amplified rounding.
    """
    scored = [reward for reward in rewards if reward is not None]
    mean = statistics.mean(scored) if scored else 0.0
    std = statistics.stdev(scored) if len(scored) > 1 else 0.0
    return tuple(None if reward is None else (reward - mean) / (std + EPSILON) for reward in rewards)


def with_advantages(groups: Sequence[Group]) -> list[Group]:
    return [replace(g, advantages=group_advantages([score.total for score in g.scores])) for g in groups]
