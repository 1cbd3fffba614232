"""`forge-rl eval`: a saved model on a recipe's evaluation sets, with no trainer."""

import json
import logging
import shlex
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean
from typing import Any

from forge_rl.commands.evaluate.statistics import CONFIDENCE, interval, pass_at
from forge_rl.commands.evaluate.stored import StoredPolicy
from forge_rl.commands.explaining import explained
from forge_rl.compilation import Compiler
from forge_rl.config import Config, dump_config
from forge_rl.errors import RunError, SetupError
from forge_rl.launch.blueprint import Blueprint
from forge_rl.launch.task import Task
from forge_rl.records import ScoredGroup
from forge_rl.rewards.scorer import reward_metrics
from forge_rl.rollout.build import choose_engine
from forge_rl.rollout.evaluation import SampledSets
from forge_rl.runs import identity, journal
from forge_rl.runs.folder import evaluation_folder
from forge_rl.runs.storage import write_text
from forge_rl.runs.unseen import check_unseen
from forge_rl.system.hardware import Hardware, select_device

log = logging.getLogger(__name__)


def evaluate_model(config: Config, output: str | None, threshold: float) -> str:
    """Writes the completions and a summary, and returns the summary in words."""
    with explained(config), ExitStack() as cleanup:
        if not config.evaluates:
            raise SetupError(
                "There is nothing to evaluate on. Add eval.sets, or an eval.holdout that training had too.",
                "eval",
            )
        if not config.rewards:
            raise SetupError(
                "This scores samples, and the recipe has no reward to score them. Add one.", "rewards"
            )
        folder = cleanup.enter_context(evaluation_folder(output, config.origin.name))
        policy = StoredPolicy(config.model, config.revision)
        if policy.run and policy.recipe:
            check_unseen(config, policy.recipe, policy.run)
        _point_to_run(config, policy)
        sets = _run(_without_trainer(config, policy), policy, cleanup)
        judge = config.rewards[0].label
        summaries = {name: _summary(groups, judge, threshold) for name, groups in sets.items()}
        passing = {"reward": judge, "threshold": threshold}
        summary = {"model": config.model, "confidence": CONFIDENCE, "pass": passing, "sets": summaries}
        lines = [config.model, *(_in_words(name, each) for name, each in summaries.items())]
        lines.append(f"A completion passes if `{judge}` is at least {threshold:g}.")
        try:
            write_text(folder / "summary.json", json.dumps(summary, indent=2) + "\n")
            write_text(folder / "config.yaml", dump_config(config))
            journal.write_evaluation(folder / "completions.jsonl", sets, config.origin.secrets.redact)
        except OSError as error:
            raise RunError("\n".join([*lines, f"Cannot write to {folder}: {error.strerror}."])) from error
    return "\n".join([*lines, f"The completions are in {folder}."])


def _point_to_run(config: Config, policy: StoredPolicy) -> None:
    """A run's own recipe names the model that it began with."""
    beside = {place.file.parent for place in config.origin.places.values() if place.file}
    folders = [*([Path(config.output_dir)] if config.output_dir else []), *sorted(beside)]
    run = next((folder for folder in folders if (folder / identity.FILE).is_file()), None)
    if run and not (policy.run and policy.run.samefile(run)):
        override = shlex.quote(f"model={run / 'model'}")
        log.warning(f"This scores {config.model}, and not the run. For that, add {override}")


def _without_trainer(config: Config, policy: StoredPolicy) -> Config:
    if config.cluster is not None:
        log.info("Evaluation runs in this process, on one device, so `cluster` is not used.")
    precision = policy.precision if config.trainer.precision == "auto" else config.trainer.precision
    trainer = config.trainer.model_copy(update={"precision": precision, "row_tokens": "auto"})
    algorithm = config.algorithm.model_copy(update={"teacher": None})
    return config.model_copy(update={"cluster": None, "trainer": trainer, "algorithm": algorithm})


def _run(config: Config, policy: StoredPolicy, cleanup: ExitStack) -> dict[str, list[ScoredGroup]]:
    device, compiler = select_device(config.device), Compiler(config.compile)
    engine = choose_engine(config.rollout, device)
    policy.pin()
    config = config.model_copy(update={"model": policy.base})
    task = Task(config, cleanup, policy.began, policy.row_rules)
    prompts = task.prompts
    blueprint = Blueprint.of(config, task.longest_prompt, engine, Hardware.of(device), training=False)
    compiler.preflight(device)
    generator = blueprint.generator_alone(compiler, cleanup)
    scorer = task.scorer(blueprint.scoring_models(compiler))
    generator.load_weights(policy.weights(blueprint.dtype), version=0)
    sets = SampledSets(config.eval, task.sampler(generator), scorer)
    with compiler.explain_failures():
        return {name: sets.groups(name, rows) for name, rows in prompts.eval_sets.items()}


def _summary(groups: Sequence[ScoredGroup], judge: str, threshold: float) -> dict[str, Any]:
    """A completion passes if the reward called `judge` gives it at least `threshold`."""
    totals = [[s.total for s in group.scores if s.total is not None] for group in groups]
    means, metrics = [fmean(each) for each in totals if each], reward_metrics(groups)
    passes = [
        sum((term := s.terms[judge]) is not None and term >= threshold for s in g.scores) for g in groups
    ]
    metrics.pop("reward/mean", None)
    return {
        "prompts": len(groups),
        "reward": fmean(means) if means else None,
        "interval": interval(means),
        "pass_at": pass_at(passes, len(groups[0].completions)),
        "truncated": fmean(completion.truncated for group in groups for completion in group.completions),
        "unscored": metrics.pop("reward/unscored"),
        "errors": metrics.pop("reward/errors"),
        "rewards": {key.removeprefix("reward/"): value for key, value in metrics.items()},
    }


def _in_words(name: str, summary: dict[str, Any]) -> str:
    mean = "no score" if summary["reward"] is None else f"mean reward {summary['reward']:.3f}"
    if summary["interval"]:
        mean += " ({:.0%} interval {:.3f} to {:.3f})".format(CONFIDENCE, *summary["interval"])
    facts = [f"pass@{k} {value:.3f}" for k, value in summary["pass_at"].items()]
    facts += [f"{summary['truncated']:.0%} cut off"]
    facts += [f"{summary[key]} {key}" for key in ("unscored", "errors") if summary[key]]
    return f"{name}, {summary['prompts']:,} prompts: {mean}\n  {', '.join(facts)}"
