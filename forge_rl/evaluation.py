"""Scoring the current policy on prompts that it is not trained on."""

from collections.abc import Mapping, Sequence
from statistics import fmean

from forge_rl.components import Generator
from forge_rl.config import EvalConfig
from forge_rl.records import Metrics, Prompt
from forge_rl.rewards.scorer import Scorer, reward_metrics


def evaluate(
    config: EvalConfig, sets: Mapping[str, Sequence[Prompt]], generator: Generator, scorer: Scorer
) -> Metrics:
    """Every evaluation draws with the same seeds, so two of them differ only by the weights."""
    metrics, means = {}, []
    for name, prompts in sets.items():
        generator.submit(f"eval {name}", prompts, config.samples, config.temperature)
        rewards = reward_metrics(scorer.score(generator.collect(f"eval {name}")))
        if "reward/mean" in rewards:
            means.append(rewards.pop("reward/mean"))
        for key, value in rewards.items():
            if value or key not in ("reward/errors", "reward/unscored"):
                metrics[key.replace("reward/", f"eval/{name}/", 1)] = value
    return ({"eval/reward": fmean(means)} if means else {}) | metrics
