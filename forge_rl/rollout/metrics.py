"""What a step's sampled groups were like."""

import logging
import math
from collections.abc import Sequence
from statistics import fmean

import numpy as np

from forge_rl.config import RolloutConfig
from forge_rl.records import Completion, Metrics, TrainingGroup

log = logging.getLogger(__name__)


def rollout_metrics(groups: Sequence[TrainingGroup], step: int) -> Metrics:
    completions = [completion for group in groups for completion in group.completions]
    metrics = {
        "tokens/completion": sum(completion.sampled for completion in completions),
        "rollout/length": fmean(completion.sampled for completion in completions),
        "rollout/truncated": fmean(completion.truncated for completion in completions),
        "rollout/staleness": max(
            (step - 1 - c.version for c in completions if c.version is not None), default=0
        ),
    }
    if tokens := metrics["tokens/completion"]:
        # Unlike the trainer's `entropy`, this also covers the groups that are not trained on.
        logprobs = (np.asarray(each.tokens.logprobs) for c in completions for each in (c, *c.branches))
        metrics["rollout/entropy"] = abs(math.fsum(each.sum(dtype=float) for each in logprobs)) / tokens
    if any(completion.turns for completion in completions):
        metrics["episodes/turns"] = fmean(map(_turns, completions))
        metrics["episodes/errors"] = sum(completion.errors for completion in completions)
        metrics["episodes/failed"] = sum(completion.failure is not None for completion in completions)
    if any(completion.opening for completion in completions):
        metrics["episodes/branches"] = fmean(1 + len(completion.branches) for completion in completions)
    return metrics


def _turns(episode: Completion) -> int:
    return sum(turn["role"] == "assistant" for each in (episode, *episode.branches) for turn in each.turns)


def dynamic_sampling_metrics(groups: Sequence[TrainingGroup], config: RolloutConfig) -> Metrics:
    if not (kept := sum(group.kept for group in groups)):
        log.warning(
            f"The rewards are equal within each of {len(groups)} groups, so this step trained on nothing. If "
            "that goes on, the task is too easy or too hard."
        )
    return {"rollout/rounds": math.ceil(len(groups) / config.prompts_per_step), "rollout/kept_groups": kept}
