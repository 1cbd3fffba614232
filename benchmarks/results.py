"""Trains the laptop recipes on the real model, and prints the table of docs/results.md.

It exits with 1 if a run fails, learns too little or notices a problem. Each run takes minutes.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from benchmarks.markdown import table

VLLM_PYTHON = Path(__file__).parents[1] / ".venv-vllm/bin/python"


class Experiment(NamedTuple):
    command: str  # a recipe and its overrides
    metric: str = "eval/reward"
    least_gain: float = 0.15  # for a loss, the least fall
    least_end: float = 0.0
    largest_gap: float = 0.05  # of the sampler's log-probs from the trainer's
    findings: tuple[str, ...] = ()  # that it may notice
    output_dir: str | None = None  # for a run that a later one starts from


METHODS = [
    "algorithm.name=dr_grpo",
    "algorithm.name=dapo trainer.minibatches=2",
    "algorithm.name=gspo trainer.minibatches=2",
    "algorithm.name=cispo trainer.minibatches=2",
    "algorithm.name=rloo",
    "algorithm.name=reinforce_pp",
    "trainer.lora.rank=16 trainer.lr=2e-4",
]
EXPERIMENTS = [
    Experiment("smollm2_135m", least_gain=0.25, output_dir="runs/sums"),
    Experiment("smollm2_135m compile=false", least_gain=0.25),
    Experiment("smollm2_135m rollout.engine=vllm", least_gain=0.25),
    Experiment(
        "smollm2_135m rollout.partial=true rollout.max_staleness=4",
        least_gain=0.25,
        largest_gap=0.4,
        findings=("sampler_gap",),
    ),
    Experiment("smollm2_135m trainer.precision=fp8", least_gain=0.25, largest_gap=0.3),
    Experiment(
        "smollm2_135m cluster.trainer.shards=1 rollout.max_staleness=1", least_gain=0.25, largest_gap=0.3
    ),
    *(Experiment(f"smollm2_135m steps=10 {overrides}") for overrides in METHODS),
    Experiment("agent", least_gain=0.25),
    Experiment("two_sums"),
    Experiment("sentiment", largest_gap=0.1, findings=("cut_off",)),  # it grades fragments
    Experiment("brief_answers"),
    Experiment("own_algorithm"),
    Experiment("functions", least_gain=0.2, findings=("cut_off",)),  # the model goes on to explain its code
    Experiment("three_tasks compile=false", least_gain=0.4),
    Experiment("circles compile=false"),
    Experiment("experts", least_gain=0.5, findings=("kl_growing",)),  # it must leave its usual wording
    Experiment("tagged steps=3", "eval/test/format", least_gain=0, findings=("no_signal", "constant_reward")),
    Experiment("sft", "eval/loss", least_gain=2, output_dir="runs/sft"),
    Experiment("tagged model=runs/sft", "eval/test/format", -0.1, 0.9, findings=("constant_reward",)),
    Experiment("dpo", "eval/dpo/accuracy", least_end=0.8),
    Experiment("distill algorithm.teacher=runs/sums", "eval/test/math", least_gain=0.3),
]


def train(experiment: Experiment, workspace: Path) -> Path:
    """Runs the experiment through the command line, and returns its run folder."""
    folder = experiment.output_dir or f"runs/{EXPERIMENTS.index(experiment)}"
    python = VLLM_PYTHON if "vllm" in experiment.command and VLLM_PYTHON.exists() else sys.executable
    arguments = [*experiment.command.split(), f"output_dir={folder}"]
    subprocess.run(
        [python, "-m", "forge_rl.main", "--config", *arguments], cwd=workspace, stdout=sys.stderr, check=True
    )
    return workspace / folder


def check(experiment: Experiment, folder: Path) -> tuple[float, float, list[str]]:
    """Returns the metric before and after training, and what is wrong with the run."""
    steps = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    before, *_, after = (step[experiment.metric] for step in steps if experiment.metric in step)
    gain = before - after if experiment.metric.endswith("loss") else after - before
    gap = max(step.get("rollout/logprob_gap", 0) for step in steps)
    findings = {finding["id"] for finding in json.loads((folder / "findings.json").read_text())}
    compiled = {part["compiled"] for part in json.loads((folder / "compile.json").read_text()).values()}

    problems = [f"noticed {finding}" for finding in sorted(findings - set(experiment.findings))]
    if gain < experiment.least_gain or after < experiment.least_end:
        problems.append("learnt too little")
    if gap > experiment.largest_gap:
        problems.append(f"had a rollout/logprob_gap of {gap:.3f}")
    if any(step.get("compile/new_graphs") for step in steps):
        problems.append("compiled a graph after warm-up")
    if compiled != {"compile=false" not in experiment.command}:
        problems.append("did not follow the compile flag")
    return before, after, problems


def main() -> int:
    parser = argparse.ArgumentParser(prog="make results", description=__doc__)
    parser.add_argument("recipes", nargs="*", help="run only the rows that start with one of these")
    parser.add_argument("--output", type=Path, help="where the runs go. Finished runs there are not repeated")
    options = parser.parse_args()
    chosen = [each for each in EXPERIMENTS if each.command.startswith(tuple(options.recipes) or "")]
    if not chosen:
        parser.error(f"No row starts with {' or '.join(options.recipes)}. docs/results.md lists the rows.")
    needed = [
        earlier
        for earlier in EXPERIMENTS
        if earlier in chosen or any(each.command.endswith(f"={earlier.output_dir}") for each in chosen)
    ]
    workspace = options.output or Path(tempfile.mkdtemp(prefix="forge-rl-results-"))
    workspace.mkdir(parents=True, exist_ok=True)

    rows = []
    failures = []
    for experiment in needed:
        try:
            before, after, problems = check(experiment, train(experiment, workspace))
        except subprocess.CalledProcessError as error:
            failures.append(f"`{experiment.command}` exited with {error.returncode}.")
            continue
        rows.append([f"`{experiment.command}`", f"`{experiment.metric}`", f"{before:.2f}", f"{after:.2f}"])
        failures += [f"`{experiment.command}` {problem}." for problem in problems]
    print(table(["Recipe and overrides", "Metric", "Before", "After"], rows))
    print(*failures, f"The runs are in {workspace}.", sep="\n", file=sys.stderr)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
