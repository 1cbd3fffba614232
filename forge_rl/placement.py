"""Where the models run: `InProcess` here, or `Cluster` in cluster/, on Ray."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, Protocol

import torch

from forge_rl.blueprint import Blueprint
from forge_rl.compilation import Compiler
from forge_rl.config import Config
from forge_rl.engines.build import engine_for
from forge_rl.engines.engine import Sampling
from forge_rl.engines.generator import Generator, LocalGenerator
from forge_rl.models.lora import changed_by_training, part_of
from forge_rl.models.weights import sharing_weights
from forge_rl.records import Metrics, ScoringModel
from forge_rl.system.cpu import spin_only_while_quiet, tuned_allocator
from forge_rl.system.hardware import Hardware, select_device
from forge_rl.system.memory import GIB, peak_bytes
from forge_rl.system.profiling import Profiler
from forge_rl.training.layout import Layout
from forge_rl.training.trainer import Trainer
from forge_rl.training.worker import TrainerWorker

log = logging.getLogger(__name__)

Report = dict[str, dict[str, Any]]  # what each consumer of the `compile` flag has compiled


class Placement(Protocol):
    """The devices of a session, and after `build` the models on them."""

    engine: str
    version: int = 0  # of the trainer's weights: the number of steps that they have been trained for
    trainer: Trainer
    replays_routes: bool  # the trainer's probe has the last word on that
    generator: Generator | None = None  # it stays None if the recipe samples nothing
    reward_models: dict[str, ScoringModel]  # by label
    compile_report: Report

    def hardware(self) -> Hardware:
        """Return the weakest of the trainer's devices."""

    def build(self, blueprint: Blueprint, sampling: Sampling | None) -> None:
        """Load the models and warm them up. The generator has no weights until `send_weights`."""

    def send_weights(self) -> None:
        """Give the generator what it lacks of the trainer's weights. It must have no request in flight."""

    def worker_stats(self) -> Metrics:
        """Return the number of graphs compiled since the last call, and the peak memory."""

    def tracing(self) -> AbstractContextManager[dict[str, bytes]]:
        """Profile the body. The dict that it yields has the traces by name, once the body has succeeded."""


class InProcess(Placement):
    """A trainer and a generator in this process, which take turns on one device."""

    trainer: TrainerWorker
    generator: LocalGenerator | None

    def __init__(self, config: Config, compiler: Compiler, cleanup: ExitStack) -> None:
        device = select_device(config.device)
        self.engine = engine_for(config, device)
        self._hardware = Hardware.of(device)
        self._compiler = compiler
        self._cleanup = cleanup

    def hardware(self) -> Hardware:
        return self._hardware

    def build(self, blueprint: Blueprint, sampling: Sampling | None) -> None:
        compiler = self._compiler
        device = blueprint.device
        compiler.preflight(device)
        log.info("loading and warming up")
        if sampling is not None and self.engine == "vllm":
            # First, while the GPU is empty. It is asleep before the trainer takes any memory.
            self.generator = blueprint.generator(sampling, compiler, self._cleanup)
        model, architecture, _ = blueprint.policy()
        unwrapped = sharing_weights(model)
        self.trainer = blueprint.trainer(model, architecture, Layout(device, blueprint.dtype), compiler)
        self.replays_routes = self.trainer.replays_routes()
        if sampling is not None and self.engine == "torch":
            self.generator = blueprint.generator(sampling, compiler, self._cleanup, (unwrapped, architecture))
        self.reward_models = blueprint.scoring_models(compiler)
        self.compile_report = dict(sorted(compiler.report().items(), key=lambda item: item[0] != "generator"))
        self._cleanup.enter_context(tuned_allocator(device))
        self._cleanup.enter_context(spin_only_while_quiet(device))

    def send_weights(self) -> None:
        assert self.generator is not None
        weights = self.trainer.weights()
        names = self.generator.lacking(changed_by_training(weights))
        self.generator.load_weights(part_of(weights, names), self.version)

    def worker_stats(self) -> Metrics:
        return process_stats(self._compiler, self._hardware.device)

    @contextmanager
    def tracing(self) -> Iterator[dict[str, bytes]]:
        traces: dict[str, bytes] = {}
        profiler = Profiler()
        profiler.start()
        try:
            yield traces
        finally:
            traces["trace"] = profiler.stop()


def process_stats(compiler: Compiler, device: torch.device) -> Metrics:
    """Return the graphs that this process has compiled since the last call, and its peak memory."""
    return {"compile/new_graphs": compiler.new_graphs(), "memory/peak_gb": peak_bytes(device) / GIB}
