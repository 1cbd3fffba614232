"""`forge-rl eval`: a saved model on a recipe's evaluation sets, with no trainer."""

import json
import logging
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean
from typing import Any

from forge_rl.assembly import Blueprint
from forge_rl.compilation import Compiler
from forge_rl.config import Config
from forge_rl.data import load_prompts
from forge_rl.episodes import Episodes
from forge_rl.errors import SetupError
from forge_rl.evaluation.periodic import sample_and_score
from forge_rl.evaluation.statistics import CONFIDENCE, interval, pass_at
from forge_rl.explaining import explained
from forge_rl.models import loading
from forge_rl.models.hardware import Hardware, select_device
from forge_rl.models.stored import StoredPolicy
from forge_rl.records import Group
from forge_rl.rewards.scorer import Scorer, reward_metrics
from forge_rl.rollout.build import choose_engine
from forge_rl.runs import journal
from forge_rl.runs.storage import publish

log = logging.getLogger(__name__)


def evaluate_model(config: Config, output: str | None, threshold: float) -> str:
    """Writes the completions and a summary, and returns the summary in words."""
    with explained(config):
        return _evaluate(config, output, threshold)


def _evaluate(config: Config, output: str | None, threshold: float) -> str:
    folder = Path(output or Path("evals", config.origin.name, time.strftime("%Y-%m-%d_%H-%M-%S"))).absolute()
    if not (config.eval.sets or config.eval.holdout):
        raise SetupError("There is nothing to evaluate on. Add eval.sets or eval.holdout.", "eval")
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise SetupError(f"{folder} is not an empty folder. Give --output a new or empty one.")
    if config.cluster is not None:
        log.info("Evaluation runs in this process, on one device, so `cluster` is not used.")
    policy = StoredPolicy(config.model)
    with ExitStack() as cleanup:
        sets = _run(config.model_copy(update={"model": policy.base, "cluster": None}), policy, cleanup)
    summaries = {name: _summary(groups, config.rewards[0].label, threshold) for name, groups in sets.items()}
    settings = {"model": config.model, "samples": config.eval.samples, "temperature": config.eval.temperature}

    def write(partial: Path) -> None:
        summary = settings | {"threshold": threshold, "sets": summaries}
        (partial / "summary.json").write_text(json.dumps(summary, indent=2) + "\n")
        journal.write_evaluation(partial / "completions.jsonl", sets)

    publish(folder, write, replace=False)
    return "\n".join([*(_in_words(name, each) for name, each in summaries.items()), f"Completions: {folder}"])


def _run(config: Config, policy: StoredPolicy, cleanup: ExitStack) -> dict[str, list[Group]]:
    device, compiler = select_device(config.device), Compiler(config.compile)
    engine, tokenizer = choose_engine(config.rollout, device), loading.load_tokenizer(config.model)
    scorer = cleanup.enter_context(Scorer(config.rewards, config.steps))
    episodes = cleanup.enter_context(Episodes(config, tokenizer))
    prompts = load_prompts(config, tokenizer, scorer.needs_answer, episodes.tools)
    blueprint = Blueprint.of(config, prompts.longest, engine, Hardware.of(device), training=False)
    compiler.preflight(device)
    generator = episodes.around(blueprint.generator_alone(compiler, cleanup))
    scorer.models = blueprint.scoring_models(compiler)
    generator.load_weights(policy.weights(blueprint.dtype), version=0)
    with compiler.explain_failures():
        sets = prompts.eval_sets.items()
        return {name: sample_and_score(config.eval, name, each, generator, scorer) for name, each in sets}


def _summary(groups: Sequence[Group], judge: str, threshold: float) -> dict[str, Any]:
    """A completion passes if the reward called `judge` gives it at least `threshold`."""
    totals = [[s.total for s in group.scores if s.total is not None] for group in groups]
    means, metrics = [fmean(each) for each in totals if each], reward_metrics(groups)
    passes = [
        sum((term := s.terms[judge]) is not None and term >= threshold for s in g.scores) for g in groups
    ]
    metrics.pop("reward/mean", None)
    return {
        "prompts": len(groups),
        "mean": fmean(means) if means else None,
        "interval": interval(means),
        "pass_at": pass_at(passes, len(groups[0].completions)),
        "truncated": fmean(completion.truncated for group in groups for completion in group.completions),
        "unscored": metrics.pop("reward/unscored"),
        "errors": metrics.pop("reward/errors"),
        "rewards": {key.removeprefix("reward/"): value for key, value in metrics.items()},
    }


def _in_words(name: str, summary: dict[str, Any]) -> str:
    mean = "no score" if summary["mean"] is None else f"mean reward {summary['mean']:.3f}"
    if summary["interval"]:
        mean += " ({:.0%} interval {:.3f} to {:.3f})".format(CONFIDENCE, *summary["interval"])
    facts = [f"pass@{k} {value:.3f}" for k, value in summary["pass_at"].items()]
    facts += [f"{summary['truncated']:.0%} cut off"]
    facts += [f"{summary[key]} {key}" for key in ("unscored", "errors") if summary[key]]
    return f"{name}, {summary['prompts']:,} prompts: {mean}\n  {', '.join(facts)}"
