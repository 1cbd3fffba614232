"""The evaluations of a run."""

from collections.abc import Mapping, Sequence
from statistics import fmean

from forge_rl.components import Generator
from forge_rl.config import EvalConfig
from forge_rl.records import Group, Metrics, Prompt
from forge_rl.rewards.scorer import Scorer, reward_metrics


def evaluate(
    config: EvalConfig, sets: Mapping[str, Sequence[Prompt]], generator: Generator, scorer: Scorer
) -> Metrics:
    metrics, means = {}, []
    for name, prompts in sets.items():
        rewards = reward_metrics(sample_and_score(config, name, prompts, generator, scorer, must_score=False))
        if "reward/mean" in rewards:
            means.append(rewards.pop("reward/mean"))
        for key, value in rewards.items():
            if value or key not in ("reward/errors", "reward/unscored"):
                metrics[key.replace("reward/", f"eval/{name}/", 1)] = value
    return ({"eval/reward": fmean(means)} if means else {}) | metrics


def sample_and_score(
    config: EvalConfig,
    name: str,
    prompts: Sequence[Prompt],
    generator: Generator,
    scorer: Scorer,
    must_score: bool = True,
) -> list[Group]:
    """Every evaluation draws with the same seeds, so two of them differ only by the weights.

    With `must_score`, a reward whose every call fails is an error. Otherwise its failures are only counted.
    """
    generator.submit(f"eval {name}", prompts, config.samples, config.temperature)
    return scorer.score(generator.collect(f"eval {name}"), training=must_score)
