"""Building a recipe's components, cheapest checks first, and running the loop on them."""

import logging
import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from forge_rl.algorithms.estimator import Estimator
from forge_rl.algorithms.loss import own_policy_loss
from forge_rl.assembly import Blueprint, build_here
from forge_rl.batches import Batches
from forge_rl.compilation import Compiler
from forge_rl.components import Models
from forge_rl.config import AlgorithmConfig, Config
from forge_rl.data import load_prompts
from forge_rl.episodes import Episodes
from forge_rl.errors import SetupError
from forge_rl.evaluation import evaluate
from forge_rl.extras import require_extra
from forge_rl.loop import run_loop
from forge_rl.models import loading, lora
from forge_rl.models.hardware import Hardware, explain_out_of_memory, select_device
from forge_rl.models.piecewise import WeightFiles
from forge_rl.models.saving import ModelWriter, load_tensors, save_tensors
from forge_rl.models.weights import Tensors
from forge_rl.monitor import Monitor
from forge_rl.records import Metrics
from forge_rl.rewards.scorer import Scorer
from forge_rl.rollout.build import choose_engine
from forge_rl.runs import Run, console_logging
from forge_rl.runs.checkpoints import Checkpoints
from forge_rl.runs.identity import Identity, earlier_run
from forge_rl.runs.journal import last_metrics

log = logging.getLogger(__name__)


class RunResult(NamedTuple):
    folder: Path
    metrics: Metrics  # of the last step


def train(config: Config) -> RunResult:
    try:
        with (
            console_logging(),
            loading.without_progress_bars(),
            explain_out_of_memory(),
            ExitStack() as cleanup,
        ):
            return _train(config, cleanup)
    except SetupError as error:
        if error.key is None:
            raise
        where = ": ".join(filter(None, [config.origin.locate(error.key), error.key]))
        raise SetupError(f"{where}: {error}", error.key) from error


def _train(config: Config, cleanup: ExitStack) -> RunResult:
    for note in config.origin.notes:
        log.info(note)
    _describe_algorithm(config.algorithm)
    _warn_of_idle_keys(config)
    if (earlier := earlier_run(config)) and (earlier.finished or 0) >= config.steps:
        folder = Path(str(config.output_dir)).absolute()
        log.info(f"The run in {folder} has finished, at step {earlier.finished}.")
        return RunResult(folder, last_metrics(folder))
    if config.output_dir is None and "SLURM_JOB_ID" in os.environ:
        log.warning("A requeue of this Slurm job would start again from step 1. Set output_dir to resume.")
    compiler = Compiler(config.compile)
    build = claim_devices(_as_begun(config, earlier), compiler, cleanup)
    run = cleanup.enter_context(Run(config))
    scorer = cleanup.enter_context(Scorer(config.rewards, config.steps))
    estimator = Estimator(config.algorithm, config.rollout)
    own_policy_loss(config.algorithm)  # so that a mistake in it shows before any model loads
    writer = ModelWriter(config.model)
    episodes = cleanup.enter_context(Episodes(config, writer.tokenizer))
    prompts = load_prompts(config, writer.tokenizer, scorer.needs_answer, episodes.tools)
    run.claim_data(prompts.digest())
    models = build(prompts.longest)
    generator, trainer, scorer.models = episodes.around(models.generator), models.trainer, models.reward_models
    if run.checkpoint is not None:
        trainer.restore(run.progress.step, _saved_tensors(run.checkpoint, config))
    checkpoints = _checkpoints(config, run, writer, models)
    evaluation = partial(evaluate, config.eval, prompts.eval_sets, generator, scorer)
    batches = Batches(config, prompts, generator, run.progress.sampled)
    run.start(models.compile_report, "bf16" if models.dtype == torch.bfloat16 else "fp32")
    with (
        compiler.explain_failures(),
        Monitor(config, run, checkpoints, batches, evaluation, models) as monitor,
    ):
        steps = range(run.progress.step + 1, config.steps + 1)
        run_loop(steps, batches, generator, scorer, estimator, trainer, monitor)
    return RunResult(run.folder, run.last_metrics)


def _checkpoints(config: Config, run: Run, writer: ModelWriter, models: Models) -> Checkpoints:
    trainer, adapters = models.trainer, config.trainer.lora

    def save_policy(folder: Path) -> None:
        writer.save_policy(folder, trainer.policy_weights(), models.dtype)

    def save_trained(folder: Path) -> None:
        if adapters is None:
            writer.save(folder, trainer.master_weights(), models.dtype)
        else:
            writer.save_adapter(folder, adapters, trainer.master_weights())

    def save_state(folder: Path) -> None:
        save_trained(folder)
        save_tensors(folder, "optimizer", trainer.optimizer_state())

    save_adapter = None if adapters is None else save_trained
    return Checkpoints(config.checkpoint, run.folder, run.wandb_id, save_policy, save_state, save_adapter)


def _as_begun(config: Config, earlier: Identity | None) -> Config:
    """On other hardware `auto` could choose another precision, and that would be another policy."""
    if earlier is None or config.trainer.precision != "auto":
        return config
    trainer = config.trainer.model_copy(update={"precision": earlier.precision})
    return config.model_copy(update={"trainer": trainer})


def _saved_tensors(checkpoint: Path, config: Config) -> Tensors:
    if config.trainer.lora is None:
        yield from WeightFiles(str(checkpoint), loading.load_model_config(config.model)).tensors()
    else:
        yield from ((name.removeprefix(lora.PREFIX), t) for name, t in load_tensors(checkpoint, lora.STEM))
    yield from load_tensors(checkpoint, "optimizer")


def claim_devices(config: Config, compiler: Compiler, cleanup: ExitStack) -> Callable[[int], Models]:
    """Refuse hardware that cannot run the recipe. The result builds the models, given the longest prompt."""
    if config.trainer.precision == "fp8":
        require_extra("fp8", "torchao", key="trainer.precision", otherwise="bf16")
    if config.trainer.lora is not None:
        require_extra("lora", "peft", key="trainer.lora", otherwise="null")
    if config.cluster is None or config.cluster.address is None:
        device = select_device(config.device)
    if config.cluster is None:
        engine, hardware = choose_engine(config.rollout, device), Hardware.of(device)
        return lambda longest: build_here(Blueprint.of(config, longest, engine, hardware), compiler, cleanup)
    require_extra("ray", "ray", key="cluster", otherwise="null")
    from forge_rl.cluster.launch import Cluster

    return partial(Cluster(config, cleanup).build, compiler)


def _describe_algorithm(config: AlgorithmConfig) -> None:
    departures = ", ".join(f"{key}={value}" for key, value in config.departures().items())
    log.info(f"algorithm: {config.name}" + f", with {departures}" * bool(departures))


def _warn_of_idle_keys(config: Config) -> None:
    """They are valid, as an override or an including file may be what has left them without effect."""
    if not (config.eval.sets or config.eval.holdout) and config.eval.model_dump(exclude_defaults=True):
        log.warning("Nothing will be evaluated, so `eval` has no effect. Add eval.sets or eval.holdout.")
    algorithm, one_update = config.algorithm, config.trainer.minibatches == config.trainer.epochs == 1
    causes = {
        "With one update a step (see trainer.minibatches and epochs)": (
            one_update, ("clip_low", "clip_high", "clip", "ratio")
        ),
        "With algorithm.kl_coef at 0": (not algorithm.kl_coef, ("kl_estimator", "kl_in")),
        "With algorithm.scale at none": (algorithm.scale == "none", ("std_epsilon",)),
        "With algorithm.overlong_fraction at 0": (not algorithm.overlong_fraction, ("overlong_penalty",)),
    }
    for cause, (holds, keys) in causes.items():
        for key in keys:
            if holds and key in algorithm.departures():
                log.warning(f"{cause}, algorithm.{key} has no effect.")
    if one_update and algorithm.name in ("gspo", "cispo"):
        log.warning(f"With one update a step the ratio is 1, so nothing is left of {algorithm.name}'s clipping. Raise trainer.minibatches or epochs.")
