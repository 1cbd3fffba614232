"""What the report's page shows: the charts, what tells runs apart, and the spread over seeds."""

import json
import math
import re
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean, stdev
from typing import NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from forge_rl.commands.report.chart import Chart, pen
from forge_rl.commands.report.reading import RunLog, number, passage, transcript
from forge_rl.system.plain_data import common_start
from forge_rl.system.text import literal

NOTHING = "\N{EN DASH}"
_START_TIME = re.compile(r"\d{4}-\d\d-\d\d_\d\d-\d\d-\d\d(_\d+)?")
_LONGEST_NAME = 48
# By heading, a metric and the share of the steps over which it is averaged.
_RESULTS = {
    "Reward, last tenth": ("reward/mean", 0.1),
    "Last evaluation": ("eval/reward", 0),
    "Last evaluation loss": ("eval/loss", 0),
}
# By metric, a title and what is measured.
_MAIN = {
    "reward/mean": ("Reward", "mean of a step's completions"),
    "eval/reward": ("Evaluation", "mean reward over the evaluation sets"),
    "eval/loss": ("Evaluation loss", "mean over the evaluation sets"),
    "dpo/accuracy": ("Preference accuracy", "share of a step's pairs that the policy ranks rightly"),
    "distill/kl": ("KL from the teacher", "nats a token"),
    "kl": ("KL", "from the reference model, nats a token"),
    "entropy": ("Entropy", "nats a token"),
    "rollout/length": ("Length", "sampled tokens a completion"),
    "rollout/logprob_gap": ("Sampler gap", "log-prob against the trainer's, nats a token"),
    "moe/imbalance": ("Experts' imbalance", "the busiest expert's load over the mean"),
}
_LOSS = {"loss": ("Loss", "of a step's batch")}  # in RL it says little
# By the name of a task's metric, a title and what is measured.
_OF_TASKS = {
    "task/{}/reward": ("Reward", "mean of a step's completions"),
    "eval/{}/reward": ("Evaluation", "mean reward over a task's evaluation sets"),
    "task/{}/equal_groups": ("Equal groups", "share of groups that had nothing to teach"),
    "task/{}/length": ("Length", "sampled tokens a completion"),
    "task/{}/truncated": ("Cut off", "share of completions at the token limit"),
}
_ROW_STATES = ("mixed", "unsolved", "solved", "untried")
_OF_RL = ("reward/mean", "eval/reward", "kl", "entropy", "rollout/length", "rollout/logprob_gap")


class SeedGroup(NamedTuple):
    """Runs that differ only in their seed."""

    name: str  # the overrides that set it apart
    runs: list[str]
    seeds: list[int]
    unfinished: int
    results: dict[str, list[float]]  # by heading, of the runs that have one


def render_page(runs: Sequence[RunLog]) -> str:
    named = dict(zip(names(runs), runs, strict=True))
    logged = {metric for run in runs for metric in run.curves}
    main = _MAIN if logged & {"reward/mean", "distill/kl"} else _LOSS | _MAIN
    expected = _OF_RL if logged & {"rollout/length", "reward/mean"} or not logged else ()
    settings = seed_groups(named)
    # The runs of one line in the charts. The seeds of a lone setting each get a line.
    lines = {each.name: each.runs for each in settings} if len(settings) > 1 else {n: [n] for n in named}

    def chart(metric: str, title: str, subtitle: str = "") -> Chart:
        curves = {line: [named[name].curve(metric) for name in members] for line, members in lines.items()}
        return Chart(title, curves, subtitle)

    charts = [chart(metric, *words) for metric, words in main.items() if metric in logged]
    page = _templates().get_template("page.html")
    return page.render(
        runs=named,
        settings=settings,
        pens={name: place for place, members in enumerate(lines.values()) for name in members},
        places=dict(zip(named, places(runs), strict=True)),
        task_charts=_task_charts({line: [named[n] for n in each] for line, each in lines.items()}),
        differences=differences(runs),
        charts=charts + _curriculum_charts({line: [named[n] for n in each] for line, each in lines.items()}),
        absent=[metric for metric in expected if metric not in logged],
        further=[chart(metric, metric) for metric in sorted(logged - main.keys())],
        written=time.strftime("%Y-%m-%d %H:%M %Z"),
    )


def _task_charts(settings: Mapping[str, Sequence[RunLog]]) -> list[Chart]:
    """Return charts with a line for each task or, of several settings, each task's own charts."""
    tasks = dict.fromkeys(task for runs in settings.values() for task in runs[0].tasks)
    charts = []
    for metric, (title, subtitle) in _OF_TASKS.items():
        curves = {
            task: {name: [run.curve(metric.format(task)) for run in runs] for name, runs in settings.items()}
            for task in tasks
        }
        if len(settings) > 1:
            charts += [Chart(f"{title}, {task}", lines, subtitle) for task, lines in curves.items()]
        else:
            charts.append(
                Chart(title, {task: next(iter(each.values())) for task, each in curves.items()}, subtitle)
            )
    return [chart for chart in charts if any(map(any, chart.curves.values()))]


def _curriculum_charts(settings: Mapping[str, Sequence[RunLog]]) -> list[Chart]:
    """Return a chart of how the rows have moved, for each curriculum of each setting's runs."""
    charts = []
    for name, runs in settings.items():
        for solved in (metric for metric in runs[0].curves if metric.endswith("curriculum/solved")):
            section = solved.removesuffix("solved")
            curves = {state: [run.curve(section + state) for run in runs] for state in _ROW_STATES}
            task = section.removesuffix("curriculum/").removeprefix("task/").rstrip("/")
            title = ", ".join(filter(None, ["Curriculum", task, name if len(settings) > 1 else ""]))
            charts.append(Chart(title, curves, "share of the training rows, by each one's latest group"))
    return charts


def differences(runs: Sequence[RunLog]) -> dict[str, list[str]]:
    """Return each recipe key in which the runs differ, with its value in each run."""
    keys = dict.fromkeys(key for run in runs for key in run.recipe if key != "output_dir")
    # A block that is null in one run and filled in another shows through its keys.
    blocks = {key[: dot.start()] for key in keys for dot in re.finditer(r"\.", key)}
    table = {key: [_written(run, key) for run in runs] for key in keys if key not in blocks}
    return {
        key: values
        for key, values in table.items()
        if len({"null" if value == NOTHING else value for value in values}) > 1
    }


def names(runs: Sequence[RunLog]) -> list[str]:
    """Return a distinct name for each run: its folder or, in place of a start time, its overrides."""
    folders = places(runs)
    if all(_START_TIME.fullmatch(folder) for folder in folders):
        table = differences(runs)
        overrides = [_overrides(table, index) for index in range(len(runs))]
        if len(set(overrides)) == len(runs) and max(map(len, overrides)) <= _LONGEST_NAME:
            return overrides
    return folders


def places(runs: Sequence[RunLog]) -> list[str]:
    """Return the runs' paths, without the start and the end that all share."""
    paths = [run.folder.resolve().parts for run in runs]
    if len(paths) == 1:
        return [str(Path(*paths[0][-2 if _START_TIME.fullmatch(paths[0][-1]) else -1 :]))]
    spare = min(map(len, paths)) - 1
    start = min(spare, *(common_start(path, paths[0]) for path in paths))
    end = min(spare - start, *(common_start(path[::-1], paths[0][::-1]) for path in paths))
    return [str(Path(*path[start : len(path) - end])) for path in paths]


def seed_groups(runs: Mapping[str, RunLog]) -> list[SeedGroup]:
    """Group the runs by their settings. Return no group unless some setting has several seeds."""
    table = differences(list(runs.values()))
    table = {key: values for key, values in table.items() if key.partition(".")[0] not in ("seed", "logging")}
    members: dict[str, dict[str, RunLog]] = {}
    for index, (name, run) in enumerate(runs.items()):
        members.setdefault(_overrides(table, index), {})[name] = run
    results = {heading: each for heading, each in _RESULTS.items() if _results(runs, *each)}
    groups = [
        SeedGroup(
            name=overrides or "all runs",
            runs=list(group),
            seeds=[run.recipe.get("seed", 0) for run in group.values()],
            unfinished=sum(not run.finished for run in group.values()),
            results={heading: _results(group, *each) for heading, each in results.items()},
        )
        for overrides, group in members.items()
    ]
    return groups if any(len(set(group.seeds)) > 1 for group in groups) else []


def _results(runs: Mapping[str, RunLog], metric: str, share: float) -> list[float]:
    return [value for run in runs.values() for value in run.ends(metric, share)[-1:]]


def _overrides(table: Mapping[str, Sequence[str]], index: int) -> str:
    return " ".join(f"{key}={values[index]}" for key, values in table.items())


def _written(run: RunLog, key: str) -> str:
    if key not in run.recipe:
        return NOTHING
    value = run.recipe[key]
    return value if isinstance(value, str) and value else json.dumps(value, ensure_ascii=False)


def _templates() -> Environment:
    """Return the templates. Every text that passes through them is escaped and made literal."""
    templates = Environment(
        loader=PackageLoader("forge_rl.commands.report"),
        autoescape=True,
        finalize=lambda value: value if isinstance(value, Markup) else literal(str(value)),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"figure": _figure, "duration": _duration, "number": number, "pen": pen}
    templates.filters |= {"mean": fmean, "stdev": stdev}
    templates.globals |= {"nothing": NOTHING, "passage": passage, "transcript": transcript}
    return templates


def _figure(value: float | None) -> str:
    """Format a number with three significant digits, or as a whole number."""
    if value is None:
        return NOTHING
    return f"{value:,.0f}" if 100 <= abs(value) < 1e12 else f"{value + 0.0:.3g}"


def _duration(seconds: float | None) -> str:
    if seconds is None:
        return NOTHING
    units = ((7200, 3600, "h"), (120, 60, "min"), (1, 1, "s"), (-math.inf, 1e-3, "ms"))
    return next(f"{_figure(seconds / size)} {unit}" for least, size, unit in units if seconds >= least)
