"""An axis with round ticks."""

import math
from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    ticks: dict[float, str]

    @classmethod
    def of_values(cls, low: float, high: float) -> Self:
        """From a tick to a tick."""
        size = max(abs(low), abs(high))
        if size < 1e-200:
            low, high = 0, 1
        elif high - low < 1e-5 * size:  # a constant, give or take its rounding
            low, high = min(0, 1.1 * low), max(0, 1.1 * high)
        gap = _round_gap((high - low) / 5)
        # 0.3 / 0.1 is a little under 3, which must not cost a further tick.
        first, last = math.floor(low / gap + 1e-6), math.ceil(high / gap - 1e-6)
        return cls(first * gap, last * gap, _labelled(range(first, last + 1), gap))

    @classmethod
    def of_steps(cls, last: float) -> Self:
        """From 0 to the last step."""
        last = max(last, 1)
        gap = max(1, _round_gap(last / 6))
        ticks = _labelled(range(int(last // gap) + 1), gap)
        if gap >= 1000:
            ticks = {tick: f"{tick / 1000:,.0f}k" if tick else "0" for tick in ticks}
        return cls(0, last, ticks)

    def share(self, value: float) -> float:
        return (value - self.low) / (self.high - self.low)


def _round_gap(least: float) -> float:
    power = 10.0 ** math.floor(math.log10(least))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least * (1 - 1e-6))


def _labelled(multiples: range, gap: float) -> dict[float, str]:
    """All in one notation, with the digits that tell neighbours apart."""
    ticks = [multiple * gap for multiple in multiples]
    size = max(map(abs, ticks))
    last_digit = math.floor(math.log10(gap) + 1e-6)
    if 1e-3 <= size < 1e7:
        return {tick: f"{tick:,.{max(0, -last_digit)}f}" for tick in ticks}
    power = math.floor(math.log10(size) + 1e-9)
    digits = max(0, power - last_digit)
    return {tick: f"{tick / 10.0**power:.{digits}f}e{power}" if tick else "0" for tick in ticks}
