"""What a set's rewards say about the model. Prompts are the independent draws, not completions."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean

import numpy as np

CONFIDENCE, RESAMPLES = 0.95, 5000


def interval(means: Sequence[float]) -> tuple[float, float] | None:
    """For the mean of the prompts' mean rewards: Wilson's if each is 0 or 1, and otherwise a bootstrap's."""
    n, tail = len(means), (1 - CONFIDENCE) / 2
    if set(means) <= {0, 1} and n:
        z, p = NormalDist().inv_cdf(1 - tail), fmean(means)
        centre, half = p + z * z / (2 * n), z * math.sqrt(p * (1 - p) / n + (z / (2 * n)) ** 2)
        return max(0.0, (centre - half) / (1 + z * z / n)), min(1.0, (centre + half) / (1 + z * z / n))
    if n < 2:
        return None
    rng, values = np.random.default_rng(0), np.asarray(means)
    low, high = np.quantile([rng.choice(values, n).mean() for _ in range(RESAMPLES)], [tail, 1 - tail])
    return float(low), float(high)


def pass_at(passes: Sequence[int], samples: int) -> dict[int, float]:
    """The chance that one of k completions passes: 1 - C(n - c, k) / C(n, k) (Chen et al., 2021).

    `passes` holds c for each prompt, and k takes n and the powers of two below it.
    """
    sizes = sorted({*(2**power for power in range(samples.bit_length())), samples})
    return {k: fmean(1 - math.comb(samples - c, k) / math.comb(samples, k) for c in passes) for k in sizes}
