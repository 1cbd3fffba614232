"""Building a recipe's components, cheapest checks first, and running the loop on them."""

import logging
import os
from contextlib import ExitStack
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import torch

from forge_rl.algorithms.estimator import Estimator, FixedSigns
from forge_rl.algorithms.loss import own_policy_loss
from forge_rl.commands.explaining import describe_training, explained
from forge_rl.commands.report import write_report
from forge_rl.compilation import Compiler
from forge_rl.components import Models
from forge_rl.config import Config
from forge_rl.data.chat_templates import own_template
from forge_rl.errors import WorkerLost
from forge_rl.launch.devices import check_machine, claim_devices
from forge_rl.launch.method import method_for
from forge_rl.launch.task import Task
from forge_rl.loop import run_loop
from forge_rl.models.loading import commit_of, load_model_config
from forge_rl.models.revision import pin_model
from forge_rl.records import Metrics
from forge_rl.runs import Run, fingerprints
from forge_rl.runs.checkpoints import Checkpoints
from forge_rl.runs.identity import Identity, earlier_run
from forge_rl.runs.journal import last_metrics
from forge_rl.runs.monitor import Monitor
from forge_rl.runs.restarts import Restarts
from forge_rl.runs.saver import Saver
from forge_rl.runs.space import check_disk
from forge_rl.sizing.size import ModelSize
from forge_rl.system.hardware import Hardware, select_device
from forge_rl.system.timers import Timers
from forge_rl.weights.starting_point import whole_model, with_whole_teacher
from forge_rl.weights.sync import TimedSync
from forge_rl.weights.trainer_files import TrainerFiles

log = logging.getLogger(__name__)


class RunResult(NamedTuple):
    folder: Path
    metrics: Metrics  # of the last step


def train(config: Config) -> RunResult:
    with explained(config):
        describe_training(config)
        restarts = Restarts(config)
        while True:
            try:
                with ExitStack() as cleanup:
                    return _train(restarts.config, cleanup, restarts)
            except WorkerLost as loss:
                restarts.allow(loss)


def _train(config: Config, cleanup: ExitStack, restarts: Restarts) -> RunResult:
    earlier = earlier_run(config)
    identity = earlier or Identity({})
    began, format_1 = datetime.fromisoformat(identity.began), identity.first_format == 1
    task = None
    if config.data.epochs is not None:  # all else needs the number of steps, so the data comes first
        task = Task(_as_begun(config, identity), cleanup, began, format_1)
        config = config.model_copy(update={"steps": task.steps})
    if earlier and (earlier.finished or 0) >= config.steps:
        folder = Path(str(config.output_dir)).absolute()
        log.info(f"The run in {folder} has finished, at step {earlier.finished}.")
        return RunResult(folder, last_metrics(folder))
    if config.output_dir is None and "SLURM_JOB_ID" in os.environ:
        log.warning("A requeue of this Slurm job would start again from step 1. Set output_dir to resume.")
    compiler = Compiler(config.compile)
    as_written, config = config, _as_begun(config, identity)
    build = claim_devices(config, compiler, cleanup)
    run = cleanup.enter_context(Run(as_written, began))
    restarts.folder = run.folder
    estimator = (FixedSigns if config.is_offline else Estimator)(config.algorithm, config.rollout)
    own_policy_loss(config.algorithm)  # so that a mistake in it shows before any model loads
    task = task or Task(config, cleanup, began, format_1)
    size = ModelSize.of(load_model_config(config.model), config.trainer.lora)
    _claim_inputs(config, run, task, size)
    models = build(task.longest_prompt)
    template, trained = own_template(config.data, "data"), size.trained(config.trainer.lora)
    files = TrainerFiles(config, models, template, task.turn_ends, trained)
    with compiler.explain_failures():
        _wire_and_loop(config, run, task, estimator, models, files)
    run.finish()
    _write_report(run.folder)
    return RunResult(run.folder, run.last_metrics)


def _wire_and_loop(
    config: Config, run: Run, task: Task, estimator: Estimator, models: Models, files: TrainerFiles
) -> None:
    """The one place where the components of a run meet."""
    if run.checkpoint is not None:
        files.restore(run.progress.step, run.checkpoint)
    adapter = files.save_adapter if config.trainer.lora else None
    checkpoints = Checkpoints(
        config.checkpoint, run.folder, run.wandb_id, files.save_policy, files.begin_state, adapter
    )
    timers = Timers()
    source, evaluator, sync = method_for(config, task, models, estimator, timers, run.progress.in_flight)
    weight_sync = TimedSync(sync, timers)
    run.start(models.compile_report, "bf16" if models.dtype == torch.bfloat16 else "fp32")
    monitor = Monitor(config, run, models, source, timers)
    steps = range(run.progress.step + 1, config.steps + 1)
    with Saver(config, run.folder, checkpoints, monitor, source.in_flight) as saver:
        run_loop(steps, source, estimator, models.trainer, weight_sync, evaluator, saver, monitor)


def _write_report(folder: Path) -> None:
    try:
        log.info("report: %s", write_report([folder]))
    except Exception as error:  # the training is done and saved, whatever went wrong here
        log.warning("The run has finished, but `forge-rl report` failed on it: %s", error)


def _as_begun(config: Config, identity: Identity) -> Config:
    """With the run's commit and precision. Chosen afresh, either could give another policy."""
    check_machine(config)  # before the hub is asked for anything
    config = pin_model(config.model_copy(update={"model": whole_model(config.model)}), identity.commit)
    config = with_whole_teacher(config)
    if config.trainer.precision != "auto":
        return config
    trainer = config.trainer.model_copy(update={"precision": identity.precision})
    return config.model_copy(update={"trainer": trainer})


def _claim_inputs(config: Config, run: Run, task: Task, size: ModelSize) -> None:
    """Refuse a disk that is too small, and data or a model that the run did not begin with."""
    run.claim_data(task.prompts.digest(), task.prompts.rows_digest())
    check_disk(config, size, _width(config), run.folder)
    run.claim_model(commit_of(config.model), fingerprints.model_files(config.model))
    run.note_code(fingerprints.code(config))


def _width(config: Config) -> int:
    """The bytes of a number in the policy. A cluster's devices are not known yet, so `auto` is bf16 there."""
    if config.cluster is not None:
        return 4 if config.trainer.precision == "fp32" else 2
    return Hardware.of(select_device(config.device)).compute_dtype(config.trainer.precision).itemsize
