"""Scoring the policy on prompts that it is not trained on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from forge_rl.config import EvalConfig
from forge_rl.records import Metrics, Prompt, ScoredGroup
from forge_rl.rewards.scorer import Scorer, Scoring, reward_metrics
from forge_rl.rollout.sampler import Batch, Sampler


@dataclass
class Evaluator:
    config: EvalConfig
    sets: Mapping[str, Sequence[Prompt]]
    sampler: Sampler
    scorer: Scorer
    last_step: int

    def evaluate_if_due(self, step: int) -> Metrics:
        """It is due before the first step, after the last, and every `eval.every` steps."""
        every = self.config.every
        if step not in (0, self.last_step) and (every is None or step % every):
            return {}
        metrics, means = {}, []
        for name in self.sets:
            rewards = reward_metrics(self.groups_of(name, must_score=False))
            if "reward/mean" in rewards:
                means.append(rewards.pop("reward/mean"))
            for key, value in rewards.items():
                if value or key not in ("reward/errors", "reward/unscored"):
                    metrics[key.replace("reward/", f"eval/{name}/", 1)] = value
        return ({"eval/reward": fmean(means)} if means else {}) | metrics

    def groups_of(self, name: str, must_score: bool = True) -> list[ScoredGroup]:
        """Every evaluation draws with the same seeds, so two of them differ only by the weights."""
        batch = Batch(
            f"eval {name}", dict(enumerate(self.sets[name])), self.config.samples, self.config.temperature
        )
        scorings: dict[int, Scoring] = {}
        groups = self.sampler.sample(batch, lambda i, group: scorings.update({i: self.scorer.start(group)}))
        if must_score:
            self.sampler.refuse_total_failure([group.completions for group in groups])
        return self.scorer.finish([scorings[place] for place in batch.prompts], must_score)
