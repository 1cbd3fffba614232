"""One metric over the steps, and the few hundred points that stand for it in a chart."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from operator import sub
from statistics import fmean

Point = tuple[float, float]

SLICES = 200  # of a long curve; about one to two pixels each
SHORT = 40  # points, up to which each can be told from the next


@dataclass(frozen=True)
class Curve:
    steps: Sequence[int] = ()
    values: Sequence[float] = ()
    nulls: int = 0  # steps at which the value was not finite

    def __len__(self) -> int:
        return len(self.values)

    def points(self) -> Iterator[tuple[int, float]]:
        return zip(self.steps, self.values, strict=True)

    def thinned(self) -> list[Point]:
        """The ends, and the lowest and highest point of each slice, so that no spike is lost."""
        if len(self) <= 2 * SLICES:
            return list(self.points())
        kept = {0, len(self) - 1}
        for start, end in pairwise(len(self) * i // SLICES for i in range(SLICES + 1)):
            values = self.values[start:end]
            kept |= {start + values.index(min(values)), start + values.index(max(values))}
        return [(self.steps[i], self.values[i]) for i in sorted(kept)]

    def window(self) -> int:
        """The points to average over; 1 for a curve that is short or, like a learning rate, not noisy."""
        if len(self) <= SHORT:
            return 1
        travelled = sum(map(abs, map(sub, self.values[1:], self.values)))
        return max(5, len(self) // 20) | 1 if travelled > 4 * (max(self.values) - min(self.values)) else 1

    def smoothed(self, window: int) -> list[Point]:
        """Centred means, which do not lag. Near an end the window shrinks, and its centre moves with it."""
        count, points = min(len(self), SLICES), []
        for i in range(count):
            centre = (len(self) - 1) * i // max(1, count - 1)
            start, end = max(0, centre - window // 2), min(len(self), centre + window // 2 + 1)
            step = (self.steps[start] + self.steps[end - 1]) / 2
            points.append((step, sum(self.values[start:end]) / (end - start)))
        return points


def mean_and_range(seeds: Sequence[Curve]) -> tuple[Curve, Curve, Curve]:
    """The mean, the lowest and the highest, at each step, of the seeds that have reached it."""
    if len(seeds) == 1:
        return seeds[0], seeds[0], seeds[0]
    by_step: dict[int, list[float]] = {}
    for step, value in sorted(point for curve in seeds for point in curve.points()):
        by_step.setdefault(step, []).append(value)
    mean, lowest, highest = (Curve(list(by_step), list(map(f, by_step.values()))) for f in (fmean, min, max))
    return mean, lowest, highest
