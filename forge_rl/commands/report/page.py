"""What the page shows, and in which order."""

import time
from collections.abc import Mapping, Sequence

from forge_rl.commands.report.chart import Chart
from forge_rl.commands.report.comparing import differences, names, places
from forge_rl.commands.report.curve import Curve
from forge_rl.commands.report.markup import render
from forge_rl.commands.report.reading import RunLog
from forge_rl.commands.report.seeds import settings_of
from forge_rl.commands.report.summary import PHASES, Summary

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
}
_LOSS = {"loss": ("Loss", "of a step's batch")}  # in RL it says little
_OF_RL = ("reward/mean", "eval/reward", "kl", "entropy", "rollout/length", "rollout/logprob_gap")


def render_page(runs: Sequence[RunLog]) -> str:
    named = dict(zip(names(runs), runs, strict=True))
    logged = {metric for run in runs for metric in run.curves}
    main = _MAIN if "reward/mean" in logged or "distill/kl" in logged else _LOSS | _MAIN
    expected = _OF_RL if logged & {"rollout/length", "reward/mean"} or not logged else ()
    settings = settings_of(named)
    # The runs of one line in the charts. The seeds of a lone setting each get a line.
    lines = {each.name: each.runs for each in settings} if len(settings) > 1 else {n: [n] for n in named}
    drawn = {line: [named[name] for name in members] for line, members in lines.items()}
    return render(
        "page.html",
        runs=named,
        settings=settings,
        pens={name: place for place, members in enumerate(lines.values()) for name in members},
        places=dict(zip(named, places(runs), strict=True)),
        summaries={name: Summary.of(run) for name, run in named.items()},
        differences=differences(runs),
        charts=[_chart(drawn, metric, *words) for metric, words in main.items() if metric in logged],
        absent=[metric for metric in expected if metric not in logged],
        further=[_chart(drawn, metric, metric) for metric in sorted(logged - main.keys())],
        phases=PHASES,
        written=time.strftime("%Y-%m-%d %H:%M %Z"),
    )


def _chart(lines: Mapping[str, Sequence[RunLog]], metric: str, title: str, subtitle: str = "") -> Chart:
    curves = {name: [run.curves.get(metric, Curve()) for run in runs] for name, runs in lines.items()}
    return Chart(title, curves, subtitle)
