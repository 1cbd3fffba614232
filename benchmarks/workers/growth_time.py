"""Whole steps of two sizes, taking turns, so that drift slows both alike."""

import time
from collections.abc import Callable
from contextlib import ExitStack

import torch

from benchmarks.records import Record
from benchmarks.workers import serve
from benchmarks.workers.recipe import recipe
from forge_rl.algorithms.estimator import Estimator
from forge_rl.compilation import Compiler
from forge_rl.launch.devices import claim_devices
from forge_rl.launch.task import Task
from forge_rl.rollout.schedule import Rollouts
from forge_rl.system.timers import Timers


def _stepper(task: Record, cleanup: ExitStack) -> Callable[[int], float]:
    config = recipe(task)
    inputs = Task(config, cleanup)
    models = claim_devices(config, Compiler(config.compile), cleanup)(inputs.prompts.longest)
    rollouts = Rollouts(
        config, inputs.prompts, inputs.sampler(models.generator), inputs.scorer({}), Timers(), {}
    )
    estimator = Estimator(config.algorithm, config.rollout)

    def seconds(step: int) -> float:
        start = time.perf_counter()
        models.weight_sync.publish(step - 1)
        models.trainer.step(estimator.with_advantages(rollouts.collect(step)), step)
        if task["device"] == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter() - start

    return seconds


def measure(task: Record) -> Record:
    with ExitStack() as cleanup:
        sizes = [
            _stepper(task | {"prompts_per_step": n * task["prompts_per_step"]}, cleanup) for n in (1, 10)
        ]
        pairs = [[seconds(step) for seconds in sizes] for step in range(1, task["steps"] + 1)]
    return {"seconds": pairs[2:]}


if __name__ == "__main__":
    serve(measure)
