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
from forge_rl.config import Config
from forge_rl.data import load_prompts
from forge_rl.episodes import Episodes
from forge_rl.evaluation.periodic import evaluate
from forge_rl.explaining import describe_algorithm, explained, warn_of_idle_keys
from forge_rl.extras import require_extra
from forge_rl.loop import run_loop
from forge_rl.models import loading, lora
from forge_rl.models.hardware import Hardware, select_device
from forge_rl.models.piecewise import WeightFiles
from forge_rl.models.saving import ModelWriter, load_tensors, save_tensors
from forge_rl.models.weights import Tensors
from forge_rl.monitor import Monitor
from forge_rl.records import Metrics
from forge_rl.rewards.scorer import Scorer
from forge_rl.rollout.build import choose_engine
from forge_rl.runs import Run
from forge_rl.runs.checkpoints import Checkpoints
from forge_rl.runs.identity import Identity, earlier_run
from forge_rl.runs.journal import last_metrics

log = logging.getLogger(__name__)


class RunResult(NamedTuple):
    folder: Path
    metrics: Metrics  # of the last step


def train(config: Config) -> RunResult:
    with explained(config), ExitStack() as cleanup:
        return _train(config, cleanup)


def _train(config: Config, cleanup: ExitStack) -> RunResult:
    describe_algorithm(config.algorithm)
    warn_of_idle_keys(config)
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
    generator, trainer, scorer.models = (
        episodes.around(models.generator),
        models.trainer,
        models.reward_models,
    )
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
        yield from lora.load_adapter(checkpoint)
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
