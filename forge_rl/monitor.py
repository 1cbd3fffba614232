"""All that surrounds a step: timing, metrics, the check on the sampler, evaluation and checkpoints."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from statistics import fmean

import torch

from forge_rl.components import Models
from forge_rl.config import Config, RolloutConfig
from forge_rl.errors import RunError
from forge_rl.records import Group, Metrics
from forge_rl.rewards.scorer import reward_metrics
from forge_rl.runs import Run
from forge_rl.runs.checkpoints import Checkpoints


class Monitor:
    def __init__(
        self,
        config: Config,
        run: Run,
        checkpoints: Checkpoints,
        evaluate: Callable[[], Metrics],
        models: Models,
    ) -> None:
        self._config, self._run, self._checkpoints = config, run, checkpoints
        self._evaluate, self._models = evaluate, models
        self._stop_tracing: Callable[[], dict[str, bytes]] | None = None
        self._times: Metrics = defaultdict(float)

    @contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        self._times[f"time/{phase}"] += time.perf_counter() - start

    def before_training(self) -> None:
        if metrics := self._evaluate():
            self._run.log(0, metrics)
        self._before_step(1)

    def after_step(self, step: int, groups: Sequence[Group], training: Metrics) -> None:
        metrics = training | reward_metrics(groups) | _rollout_metrics(groups, step)
        metrics |= {"time/step": sum(self._times.values())} | self._times
        self._times.clear()
        every, last = self._config.eval.every, step == self._config.steps
        try:
            if self._stop_tracing:
                stop, self._stop_tracing = self._stop_tracing, None
                self._run.save_traces(stop())
            _check_sampler(metrics, self._config.rollout)
            # Saving comes first, so that an evaluation that fails costs no training.
            self._checkpoints.after_step(step, last)
            if last or (every is not None and step % every == 0):
                metrics |= self._evaluate()
            metrics |= self._models.vitals()
        finally:
            self._run.log(step, metrics, groups)
        self._before_step(step + 1)

    def close(self) -> None:
        """A run that fails must not leave this process's profiler on."""
        if self._stop_tracing and self._config.cluster is None:
            self._stop_tracing()

    def _before_step(self, step: int) -> None:
        # The first step allocates Adam's state, so the second is the first that is like the rest.
        if self._config.profile and step == min(2, self._config.steps):
            self._stop_tracing = self._models.start_tracing()


def _rollout_metrics(groups: Sequence[Group], step: int) -> Metrics:
    completions = [completion for group in groups for completion in group.completions]
    return {
        "tokens/completion": sum(len(completion.token_ids) for completion in completions),
        "rollout/truncated": fmean(completion.truncated for completion in completions),
        "rollout/staleness": max(step - 1 - completion.version for completion in completions),
    }


def _check_sampler(metrics: Metrics, config: RolloutConfig) -> None:
    if config.max_logprob_gap is None:
        return
    # Top-p raises the log-prob of each token that it keeps, by at most this much.
    gap, limit = metrics.get("rollout/logprob_gap", 0.0), config.max_logprob_gap - math.log(config.top_p)
    if not gap <= limit:
        lag = "The gap includes the generator's lag: lower trainer.lr or rollout.max_staleness. "
        raise RunError(
            f"Generator and trainer disagree: rollout/logprob_gap is {gap:.3f} a token, above {limit:.3f}, "
            f"so the samples did not come from the policy in training. {lag * bool(config.max_staleness)}"
            "With vLLM, try its CUDA graphs without its Inductor kernels "
            "(rollout.vllm.compilation_config.mode=0), or rollout.engine=torch. To go on regardless, raise "
            "rollout.max_logprob_gap."
        )
