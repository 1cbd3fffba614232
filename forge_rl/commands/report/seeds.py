"""Runs that differ only in their seed, as one setting with a spread."""

from collections.abc import Mapping, Sequence
from statistics import fmean, stdev
from typing import NamedTuple

from forge_rl.commands.report.comparing import differences
from forge_rl.commands.report.reading import RunLog
from forge_rl.commands.report.summary import Summary


class Spread(NamedTuple):
    mean: float
    deviation: float | None
    lowest: float
    highest: float


class Setting(NamedTuple):
    name: str  # the overrides that set it apart
    runs: list[str]
    seeds: list[int]
    unfinished: int
    results: dict[str, Spread | None]  # by heading


def settings_of(runs: Mapping[str, RunLog]) -> list[Setting]:
    """Empty, unless some setting has run with several seeds."""
    table = differences(list(runs.values()))
    table = {key: values for key, values in table.items() if key.partition(".")[0] not in ("seed", "logging")}
    groups: dict[str, list[str]] = {}
    for index, name in enumerate(runs):
        groups.setdefault(" ".join(f"{key}={values[index]}" for key, values in table.items()), []).append(
            name
        )
    seeds = {title: [runs[name].recipe.get("seed", 0) for name in names] for title, names in groups.items()}
    if all(len(set(each)) == 1 for each in seeds.values()):
        return []
    results = {name: _results(Summary.of(run)) for name, run in runs.items()}
    headings = [h for h in next(iter(results.values())) if any(each[h] for each in results.values())]
    return [
        Setting(
            title or "all runs",
            names,
            seeds[title],
            sum(not runs[name].finished for name in names),
            {h: _spread([value for name in names for value in results[name][h]]) for h in headings},
        )
        for title, names in groups.items()
    ]


def _results(summary: Summary) -> dict[str, list[float]]:
    return {
        "Reward, last tenth": summary.reward[-1:],
        "Last evaluation": summary.evaluation[-1:],
        "Last evaluation loss": summary.evaluation_loss[-1:],
    }


def _spread(values: Sequence[float]) -> Spread | None:
    if not values:
        return None
    return Spread(fmean(values), stdev(values) if len(values) > 1 else None, min(values), max(values))
