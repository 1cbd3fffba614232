"""All that surrounds a step: timing, metrics, the check on the sampler, evaluation and checkpoints."""

import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from statistics import fmean
from typing import Self

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from forge_rl.components import Models
from forge_rl.config import Config, RolloutConfig
from forge_rl.errors import DivergedError, RunError
from forge_rl.records import Group, Metrics, Progress
from forge_rl.rewards.scorer import reward_metrics
from forge_rl.rollout.schedule import Batches
from forge_rl.runs import Run
from forge_rl.runs.checkpoints import Checkpoints, newest_first
from forge_rl.system.signals import interrupted, uninterrupted

log = logging.getLogger(__name__)


class Monitor:
    def __init__(
        self,
        config: Config,
        run: Run,
        checkpoints: Checkpoints,
        batches: Batches,
        evaluate: Callable[[], Metrics],
        models: Models,
    ) -> None:
        self._config, self._run, self._checkpoints, self._batches = config, run, checkpoints, batches
        self._evaluate, self._models = evaluate, models
        self._step, self._metrics = run.progress.step, run.progress.metrics  # the last that was trained
        self._mid_update = False  # the weights are those of no whole step
        self._times: Metrics = defaultdict(float)
        self._stop_tracing: Callable[[], dict[str, bytes]] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if self._stop_tracing and self._config.cluster is None:
            self._stop_tracing()  # or this process's profiler would stay on
        if error is None:
            self._run.finish()
        elif isinstance(error, Exception | KeyboardInterrupt | SystemExit) or interrupted():
            self._save_before_ending(error)

    def _save_before_ending(self, error: BaseException) -> None:
        signalled = isinstance(error, KeyboardInterrupt) or interrupted()
        if isinstance(error, DivergedError):
            return
        if self._step and not self._mid_update:
            hurry = "Another signal ends the run at once." if signalled else "An error has ended the run."
            log.warning(f"Saving step {self._step}. {hurry}")
            try:
                with nullcontext() if signalled else uninterrupted():
                    # The error may come of these very weights, so they never replace the only checkpoint.
                    saved = self._checkpoints.save(self._progress(), keep_previous=not signalled)
            except DivergedError as divergence:
                if not signalled:
                    raise  # it is the cause of `error`
                log.error(divergence)
            except Exception as failure:  # it must not hide `error`
                log.error(f"Step {self._step} could not be saved. {failure}")
            else:
                log.info(f"saved {saved}. The same command resumes, with output_dir={self._run.folder}")
                return
        elif self._step:
            log.warning(f"The run ended inside the update of step {self._step + 1}, which cannot be saved.")
        if checkpoints := newest_first(self._run.folder):
            log.info(f"The same command resumes from {checkpoints[0]}, with output_dir={self._run.folder}")

    @contextmanager
    def updating(self, step: int, groups: Sequence[Group]) -> Iterator[None]:
        """Until an optimiser takes its first step, the weights are still the last step's, and can be saved.

        On a cluster they cannot: after one rank's failure, the others wait for it in a collective.
        """
        self._run.log_rollouts(step, groups)
        self._mid_update = self._config.cluster is not None

        def on_optimizer_step(*_: object) -> None:
            self._mid_update = True

        with register_optimizer_step_pre_hook(on_optimizer_step), self.timing("train"):
            yield

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self._times[f"time/{phase}"] += time.perf_counter() - start

    def before_training(self) -> None:
        if self._step:
            self._check_sampler()  # a run that it has stopped stays stopped
            self._conclude()  # the run may have ended between the checkpoint and the rest
        elif metrics := self._evaluate():
            self._run.log(0, metrics)
        self._trace_if_due()

    def after_training(self, step: int, groups: Sequence[Group], training: Metrics) -> None:
        metrics = training | reward_metrics(groups) | _rollout_metrics(groups, step) | self._timings()
        if self._config.algorithm.dynamic_rounds:
            metrics |= _dynamic_sampling_metrics(groups, self._config.rollout)
        self._step, self._metrics, self._mid_update = step, metrics, False
        try:
            self._check_sampler()
        except RunError:
            self._run.log(step, metrics, groups)
            raise

    def after_step(self, groups: Sequence[Group]) -> None:
        self._metrics |= self._timings()
        self._times.clear()
        if self._stop_tracing:
            stop, self._stop_tracing = self._stop_tracing, None
            self._run.save_traces(stop())
        self._conclude(groups)
        self._trace_if_due()

    def _conclude(self, groups: Sequence[Group] = ()) -> None:
        step, every = self._step, self._config.eval.every
        last = step == self._config.steps
        # Saving comes first, so that an evaluation that fails costs no training.
        with uninterrupted():
            self._checkpoints.after_step(self._progress(), last)
        if self._run.last_metrics.get("step") != step:
            evaluation = self._evaluate() if last or (every is not None and step % every == 0) else {}
            self._run.log(step, self._metrics | evaluation | self._models.worker_stats(), groups)

    def _check_sampler(self) -> None:
        config = self._config.rollout
        if config.max_logprob_gap is None:
            return
        # Top-p raises the log-prob of each token that it keeps, by at most this much.
        limit = config.max_logprob_gap - math.log(config.top_p)
        if (gap := self._metrics.get("rollout/logprob_gap", 0.0)) <= limit:
            return
        lag = ""
        if config.max_staleness:
            lag = "The gap includes the generator's lag: in a new run, lower trainer.lr or max_staleness. "
        raise RunError(
            f"Generator and trainer disagree: rollout/logprob_gap is {gap:.3f} a token, above {limit:.3f}, "
            f"so the samples of step {self._step} did not come from the policy in training. {lag}To go back, "
            f"remove checkpoints/step_{self._step} from the run's folder, and try vLLM's CUDA graphs without "
            "its Inductor kernels (rollout.vllm.compilation_config.mode=0), or rollout.engine=torch. To go "
            "on regardless, raise rollout.max_logprob_gap."
        )

    def _progress(self) -> Progress:
        return Progress(self._step, self._metrics, self._batches.after(self._step))

    def _timings(self) -> Metrics:
        return {"time/step": sum(self._times.values()), "time/sync": 0.0, **self._times}

    def _trace_if_due(self) -> None:
        # The first step allocates Adam's state, so the second is the first that is like the rest.
        if self._config.profile and self._step + 1 == min(self._run.progress.step + 2, self._config.steps):
            self._stop_tracing = self._models.start_tracing()


def _rollout_metrics(groups: Sequence[Group], step: int) -> Metrics:
    completions = [completion for group in groups for completion in group.completions]
    metrics = {
        "tokens/completion": sum(completion.sampled for completion in completions),
        "rollout/length": fmean(completion.sampled for completion in completions),
        "rollout/truncated": fmean(completion.truncated for completion in completions),
        "rollout/staleness": max(step - 1 - completion.version for completion in completions),
    }
    if turns := [sum(turn["role"] == "assistant" for turn in c.turns) for c in completions if c.turns]:
        metrics |= {"episodes/turns": fmean(turns), "episodes/errors": sum(c.errors for c in completions)}
    return metrics


def _dynamic_sampling_metrics(groups: Sequence[Group], config: RolloutConfig) -> Metrics:
    if not (kept := sum(group.kept for group in groups)):
        log.warning(
            f"The rewards are equal within each of {len(groups)} groups, so this step trained on nothing. If "
            "that goes on, the task is too easy or too hard."
        )
    return {"rollout/rounds": len(groups) // config.prompts_per_step, "rollout/kept_groups": kept}
