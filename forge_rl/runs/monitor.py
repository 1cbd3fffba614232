"""Watching a step: its time, its metrics, and the check that the sampler agrees with the trainer."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from forge_rl.components import Models, Source
from forge_rl.config import Config
from forge_rl.errors import RunError
from forge_rl.records import Metrics, TrainingGroup
from forge_rl.runs import Run
from forge_rl.runs.agreement import AgreementCheck
from forge_rl.runs.best import Patience
from forge_rl.runs.journal import all_metrics
from forge_rl.system.signals import uninterrupted
from forge_rl.system.timers import Timers

log = logging.getLogger(__name__)


OnStep = Callable[[Metrics], object]


class Monitor:
    def __init__(
        self, config: Config, run: Run, models: Models, source: Source, timers: Timers, on_step: OnStep | None
    ) -> None:
        self._source, self._on_step, self._asked_to_stop = source, on_step, False
        history = all_metrics(run.folder)
        self._patience = Patience(config, history, run.comparable_from)
        self._config, self._run, self._models, self._timers = config, run, models, timers
        self.step, self.metrics = run.progress.step, run.progress.metrics  # the last that was trained
        self._batch: Sequence[TrainingGroup] = ()
        trained = [row for row in history if row["step"] <= self.step]
        self._agreement = AgreementCheck(config, models.dtype, trained)
        self._agreement.check(self.step, self.metrics)  # a run that this check has stopped stays stopped

    @contextmanager
    def measuring(self, step: int) -> Iterator[None]:
        self._timers.restart()
        # The first step allocates Adam's state, so the second is the first that is like the rest.
        traced = self._config.profile and step == min(self._run.progress.step + 2, self._config.steps)
        stop_tracing = self._models.start_tracing() if traced else None
        try:
            yield
        except BaseException:
            if stop_tracing and self._config.cluster is None:
                stop_tracing()  # this process's profiler would stay on
            raise
        self.metrics |= self._timers.metrics()
        if stop_tracing:
            self._run.save_traces(stop_tracing())

    @contextmanager
    def training(self) -> Iterator[None]:
        """A signal waits until the body has ended, because half an update could not be saved."""
        with uninterrupted(), self._timers.phase("train"):
            yield

    @contextmanager
    def saving(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.metrics = self.metrics | {"time/save": time.perf_counter() - start}

    def record_rollouts(self, step: int, batch: Sequence[TrainingGroup]) -> None:
        self._batch = batch
        every = self._config.logging.rollouts_every
        if every and step % every == 0 and (logged := self._source.worth_logging(batch)):
            self._run.log_rollouts(step, logged)

    def record_update(self, step: int, training: Metrics) -> None:
        metrics = training | self._source.metrics(self._batch, step) | self._timers.metrics()
        self.step, self.metrics = step, metrics
        try:
            self._agreement.check(step, metrics)
        except RunError:
            self._run.log(step, metrics, self._batch)
            raise

    def has_logged(self, step: int) -> bool:
        return self._run.last_metrics.get("step") == step

    def log(self, step: int, evaluation: Metrics) -> None:
        if step:
            metrics = self.metrics | evaluation | self._models.worker_stats()
            self._run.log(step, metrics, self._source.worth_logging(self._batch))
        elif evaluation:
            self._run.log(0, evaluation)
        self._patience.observe({"step": step} | evaluation)
        if step and self._on_step is not None:
            answer = self._on_step(dict(self._run.last_metrics))
            self._asked_to_stop = isinstance(answer, bool | np.bool_) and not answer

    def says_stop(self) -> bool:
        if self._patience.is_exhausted:
            log.info(f"Stopping after step {self.step}: {self._patience}.")
        elif self._asked_to_stop:
            log.info(
                f"Stopping after step {self.step}, as on_step returned False. The same call resumes, with "
                f"output_dir={self._run.folder}"
            )
        return self._patience.is_exhausted or self._asked_to_stop

    @property
    def has_finished(self) -> bool:
        return self.step == self._config.steps or self._patience.is_exhausted
