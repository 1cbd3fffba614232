"""Saving the last whole step: when a checkpoint is due, and whenever the run ends early."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Self

from torch.optim.optimizer import register_optimizer_step_pre_hook

from forge_rl.config import Config
from forge_rl.errors import DivergedError, WorkerLost
from forge_rl.records import InFlight, Metrics, Progress
from forge_rl.runs.best import BestModel
from forge_rl.runs.checkpoints import Checkpoints, newest_first
from forge_rl.runs.monitor import Monitor
from forge_rl.system.signals import interrupted, uninterrupted

log = logging.getLogger(__name__)


class Saver:
    def __init__(
        self,
        config: Config,
        folder: Path,
        checkpoints: Checkpoints,
        best: BestModel,
        monitor: Monitor,
        in_flight: Callable[[int], InFlight],
    ) -> None:
        self._config, self._folder, self._checkpoints = config, folder, checkpoints
        self._monitor, self._in_flight, self._best = monitor, in_flight, best
        self._updating = 0  # the latest step that has begun to change the weights

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            with nullcontext() if error is not None and _is_signal(error) else uninterrupted():
                if error is None:
                    self._checkpoints.wait()
                    return
                self._await_write(error)
                if isinstance(error, Exception | KeyboardInterrupt | SystemExit) or interrupted():
                    self._save_before_ending(error)
        finally:
            self._checkpoints.join()

    def save_if_due(self) -> None:
        if step := self._monitor.step:
            with uninterrupted(), self._monitor.saving():
                self._checkpoints.after_step(self._progress(), step == self._config.steps)

    def keep_if_best(self, evaluation: Metrics) -> None:
        with uninterrupted():
            self._best.consider(self._monitor.step, self._monitor.metrics | evaluation)

    def save_as_last(self) -> None:
        """For a run that ends before its last step, and may be asked to go on."""
        with uninterrupted():
            self._checkpoints.save(self._progress())
            self._checkpoints.save_final()

    @contextmanager
    def updating(self, step: int) -> Iterator[None]:
        """Until an optimiser takes its first step, the weights are still the last step's, and can be saved.

        On a cluster they cannot: after one rank's failure, the others wait for it in a collective.
        """

        def begin(*_: object) -> None:
            self._updating = step

        if self._config.cluster is not None:
            begin()
        with register_optimizer_step_pre_hook(begin):
            yield

    def _await_write(self, error: BaseException) -> None:
        signalled = _is_signal(error)
        if self._checkpoints.is_writing:
            log.info(f"Waiting for the checkpoint that is being written.{_hurry() if signalled else ''}")
        try:
            self._checkpoints.wait()
        except DivergedError as divergence:
            if not signalled:
                raise  # it is the cause of `error`
            log.error(divergence)
        except WorkerLost:
            log.warning("The checkpoint that was being written is lost with its worker.")
        except Exception as failure:  # it must not hide `error`
            log.error(f"The checkpoint that was being written has failed. {failure}")

    def _save_before_ending(self, error: BaseException) -> None:
        step, signalled = self._monitor.step, _is_signal(error)
        if isinstance(error, DivergedError | WorkerLost):
            return
        if step and self._updating <= step:
            log.warning(f"Saving step {step}.{_hurry() if signalled else ' An error has ended the run.'}")
            try:
                # The error may come of these very weights, so they never replace the only checkpoint.
                saved = self._checkpoints.save(self._progress(), keep_previous=not signalled)
            except DivergedError as divergence:
                if not signalled:
                    raise  # it is the cause of `error`
                log.error(divergence)
            except Exception as failure:  # it must not hide `error`
                log.error(f"Step {step} could not be saved. {failure}")
            else:
                log.info(f"saved {saved}. The same command resumes, with output_dir={self._folder}")
                return
        elif step:
            log.warning(f"The run ended inside the update of step {step + 1}, which cannot be saved.")
        if checkpoints := newest_first(self._folder):
            log.info(f"The same command resumes from {checkpoints[0]}, with output_dir={self._folder}")

    def _progress(self) -> Progress:
        return Progress(self._monitor.step, self._monitor.metrics, self._in_flight(self._monitor.step))


def _hurry() -> str:
    """Only the command handles signals itself."""
    return " Another signal ends the run at once." if interrupted() else ""


def _is_signal(error: BaseException) -> bool:
    return isinstance(error, KeyboardInterrupt) or interrupted()
