"""A run in a few numbers: how far it came, and where its time went."""

from bisect import bisect_left
from dataclasses import dataclass
from statistics import fmean
from typing import Self

from forge_rl.commands.report.curve import Curve
from forge_rl.commands.report.reading import RunLog

PHASES = ("generate", "score", "train", "sync")


@dataclass(frozen=True)
class Summary:
    reward: list[float]  # over the first tenth of the steps, and over the last
    evaluation: list[float]  # the first, and the last
    evaluation_loss: list[float]
    seconds: float
    step_seconds: float | None
    phases: dict[str, float]  # seconds in all
    tokens_per_second: float | None
    peak_gb: float | None
    late_graphs: float | None
    reward_errors: float
    unscored: float

    @classmethod
    def of(cls, run: RunLog) -> Self:
        def values(metric: str) -> list[float]:
            return list(run.curves.get(metric, Curve()).values)

        def comparable(metric: str) -> list[float]:
            curve = run.curves.get(metric, Curve())
            return list(curve.values[bisect_left(curve.steps, run.comparable_from) :])

        times, graphs = values("time/step"), values("compile/new_graphs")
        seconds = sum(times)
        return cls(
            reward=_ends(comparable("reward/mean"), share=0.1),
            evaluation=_ends(comparable("eval/reward"), share=0),
            evaluation_loss=_ends(comparable("eval/loss"), share=0),
            seconds=seconds,
            step_seconds=fmean(times) if times else None,
            phases={phase: sum(values(f"time/{phase}")) for phase in PHASES},
            tokens_per_second=sum(values("tokens/completion")) / seconds if seconds else None,
            peak_gb=max(values("memory/peak_gb"), default=None),
            late_graphs=sum(graphs) if graphs else None,
            reward_errors=sum(values("reward/errors")),
            unscored=sum(values("reward/unscored")),
        )


def _ends(values: list[float], share: float) -> list[float]:
    count = max(1, round(share * len(values)))
    return values if len(values) < 2 else [fmean(values[:count]), fmean(values[-count:])]
