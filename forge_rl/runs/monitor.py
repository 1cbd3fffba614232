"""Watching a step: its time, its metrics, and the check that the sampler agrees with the trainer."""

import logging
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from statistics import fmean

from forge_rl.components import Models
from forge_rl.config import Config, RolloutConfig
from forge_rl.errors import RunError
from forge_rl.records import Completion, Metrics, TrainingGroup
from forge_rl.rewards.scorer import reward_metrics
from forge_rl.runs import Run
from forge_rl.system.signals import uninterrupted
from forge_rl.system.timers import Timers

log = logging.getLogger(__name__)


class Monitor:
    def __init__(self, config: Config, run: Run, models: Models, timers: Timers) -> None:
        self._config, self._run, self._models, self._timers = config, run, models, timers
        self.step, self.metrics = run.progress.step, run.progress.metrics  # the last that was trained
        self._batch: Sequence[TrainingGroup] = ()
        self._check_sampler()  # a run that this check has stopped stays stopped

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

    def record_rollouts(self, step: int, batch: Sequence[TrainingGroup]) -> None:
        self._batch = batch
        self._run.log_rollouts(step, batch)

    def record_update(self, step: int, training: Metrics) -> None:
        batch = self._batch
        metrics = training | reward_metrics(batch) | _rollout_metrics(batch, step) | self._timers.metrics()
        if self._config.algorithm.dynamic_rounds:
            metrics |= _dynamic_sampling_metrics(batch, self._config.rollout)
        self.step, self.metrics = step, metrics
        try:
            self._check_sampler()
        except RunError:
            self._run.log(step, metrics, batch)
            raise

    def has_logged(self, step: int) -> bool:
        return self._run.last_metrics.get("step") == step

    def log(self, step: int, evaluation: Metrics) -> None:
        if step:
            self._run.log(step, self.metrics | evaluation | self._models.worker_stats(), self._batch)
        elif evaluation:
            self._run.log(0, evaluation)

    def _check_sampler(self) -> None:
        config = self._config.rollout
        if config.max_logprob_gap is None:
            return
        # Top-p raises the log-prob of each token that it keeps, by at most this much.
        limit = config.max_logprob_gap - math.log(config.top_p)
        if (gap := self.metrics.get("rollout/logprob_gap", 0.0)) <= limit:
            return
        lag = ""
        if config.max_staleness:
            lag = "The gap includes the generator's lag: in a new run, lower trainer.lr or max_staleness. "
        raise RunError(
            f"Generator and trainer disagree: rollout/logprob_gap is {gap:.3f} a token, above {limit:.3f}, "
            f"so the samples of step {self.step} did not come from the policy in training. {lag}To go back, "
            f"remove checkpoints/step_{self.step} from the run's folder, and try vLLM's CUDA graphs without "
            "its Inductor kernels (rollout.vllm.compilation_config.mode=0), or rollout.engine=torch. To go "
            "on regardless, raise rollout.max_logprob_gap."
        )


def _rollout_metrics(groups: Sequence[TrainingGroup], step: int) -> Metrics:
    completions = [completion for group in groups for completion in group.completions]
    metrics = {
        "tokens/completion": sum(completion.sampled for completion in completions),
        "rollout/length": fmean(completion.sampled for completion in completions),
        "rollout/truncated": fmean(completion.truncated for completion in completions),
        "rollout/staleness": max(
            (step - 1 - c.version for c in completions if c.version is not None), default=0
        ),
    }
    if any(completion.turns for completion in completions):
        metrics["episodes/turns"] = fmean(map(_turns, completions))
        metrics["episodes/errors"] = sum(completion.errors for completion in completions)
        metrics["episodes/failed"] = sum(completion.failure is not None for completion in completions)
    if any(completion.opening for completion in completions):
        metrics["episodes/branches"] = fmean(1 + len(completion.branches) for completion in completions)
    return metrics


def _turns(episode: Completion) -> int:
    return sum(turn["role"] == "assistant" for each in (episode, *episode.branches) for turn in each.turns)


def _dynamic_sampling_metrics(groups: Sequence[TrainingGroup], config: RolloutConfig) -> Metrics:
    if not (kept := sum(group.kept for group in groups)):
        log.warning(
            f"The rewards are equal within each of {len(groups)} groups, so this step trained on nothing. If "
            "that goes on, the task is too easy or too hard."
        )
    return {"rollout/rounds": math.ceil(len(groups) / config.prompts_per_step), "rollout/kept_groups": kept}
