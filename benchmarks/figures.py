"""The arithmetic behind the tables. A figure whose measurements are missing is None."""

from collections.abc import Mapping
from statistics import median

from benchmarks.contenders import TRL
from benchmarks.records import Record

Jobs = Mapping[str, Record]  # those that succeeded, by name


def timed(run: Record) -> list[Record]:
    """The first step is warm-up."""
    steps: list[Record] = run["steps"][1:]
    return steps


def middle(steps: list[Record], metric: str) -> float:
    return float(median(step[metric] for step in steps))


def tokens_per_second(steps: list[Record]) -> float:
    return float(sum(s["tokens/completion"] for s in steps) / sum(s["time/generate"] for s in steps))


def in_common(ours: Record, theirs: Record) -> tuple[list[Record], list[Record]]:
    """Only steps that both ran have the same prompts."""
    count = min(len(timed(ours)), len(timed(theirs)))
    return timed(ours)[:count], timed(theirs)[:count]


def speed_up(ours: Record | None, theirs: Record | None, metric: str = "time/step") -> float | None:
    if ours is None or theirs is None:
        return None
    mine, other = in_common(ours, theirs)
    return middle(other, metric) / middle(mine, metric)


def flag_speed_up(job: Record | None) -> float | None:
    """The median over pairs of steps that ran one after the other."""
    return (
        None
        if job is None
        else float(median(e / c for c, e in zip(job["compiled"], job["eager"], strict=True)))
    )


def generation_ratio(ours: Record | None, theirs: Record | None) -> float | None:
    if ours is None or theirs is None:
        return None
    mine, other = in_common(ours, theirs)
    return tokens_per_second(mine) / tokens_per_second(other)


def peak_saving(ours: Record | None, theirs: Record | None) -> float | None:
    if ours is None or theirs is None:
        return None
    mine, other = in_common(ours, theirs)
    return saving(mine[-1], other[-1], "memory/peak_gb")


def saving(ours: Record | None, theirs: Record | None, key: str) -> float | None:
    return None if ours is None or theirs is None else 1 - ours[key] / theirs[key]


def fastest_trl(jobs: Jobs, workload: str) -> str | None:
    runs = {name: timed(jobs[key]) for name in TRL if (key := f"steps/{workload}/{name}") in jobs}
    count = min(map(len, runs.values()), default=0)
    return min(runs, key=lambda name: middle(runs[name][:count], "time/step"), default=None)


def padding(run: Record | None) -> float | None:
    """The mean over all steps: warm-up does not change how rows are packed."""
    shares = [s["tokens/padding_share"] for s in run["steps"] if "tokens/padding_share" in s] if run else []
    return sum(shares) / len(shares) if shares else None


def warm_up_seconds(run: Record | None) -> float | None:
    if run is None or "compile" not in run:
        return None
    return float(sum(consumer["warmup_seconds"] for consumer in run["compile"].values()))


def early_and_late(run: Record) -> tuple[list[Record], list[Record]]:
    """The second tenth of the steps and the last. During the first, allocators still fill their pools."""
    tenth = max(len(run["steps"]) // 10, 1)
    return run["steps"][tenth : 2 * tenth], run["steps"][-tenth:]
