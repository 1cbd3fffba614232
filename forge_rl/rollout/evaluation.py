"""Measuring the policy on rows that it is not trained on."""

import logging
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from forge_rl.config import EvalConfig
from forge_rl.records import Metrics, Prompt, ScoredGroup
from forge_rl.rewards.scorer import Scorer, Scoring
from forge_rl.rollout.sampler import Batch, Sampler
from forge_rl.rollout.set_scores import SetScores

log = logging.getLogger(__name__)

# Takes a set's name and its rows. None stands for a score that failures have made unknown.
Measure = Callable[[str, Sequence[Prompt]], Mapping[str, float | None]]
_AVERAGED = ("reward", "loss", "dpo/accuracy", "dpo/margin", "distill/kl")  # over the sets


@dataclass
class Evaluator:
    config: EvalConfig
    sets: Mapping[str, Sequence[Prompt]]
    measures: Sequence[Measure]
    last_step: int

    def is_due(self, step: int) -> bool:
        """Before the first step, after the last, and every `eval.every` steps."""
        every = self.config.every
        return step in (0, self.last_step) or (every is not None and step % every == 0)

    def evaluate_if_due(self, step: int) -> Metrics:
        """Returns the metrics. A mean over the sets is left out if failures have left one without a score."""
        metrics = {}
        means = defaultdict(list)
        unknown = set()
        for name, rows in self.sets.items() if self.is_due(step) else ():
            for measure in self.measures:
                for key, value in measure(name, rows).items():
                    if value is None:
                        unknown.add(f"eval/{key}")
                    elif key.startswith("reward/"):
                        metrics[key.replace("reward/", f"eval/{name}/", 1)] = value
                    elif key in _AVERAGED:
                        means[f"eval/{key}"].append(value)
                        metrics |= {} if key == "reward" else {f"eval/{name}/{key}": value}
        return {key: fmean(values) for key, values in means.items() if key not in unknown} | metrics


@dataclass
class SampledSets:
    config: EvalConfig
    sampler: Sampler
    scorer: Scorer

    def rewards(self, name: str, prompts: Sequence[Prompt]) -> dict[str, float | None]:
        scores = SetScores(self.groups(name, prompts, must_score=False), self.scorer.configs)
        counts = {key: count for key, count in scores.counts().items() if count}
        metrics: dict[str, float | None] = {
            f"reward/{key}": value for key, value in (scores.reward_means() | counts).items()
        }
        if scores.why_no_score:
            log.warning(f"The evaluation of {name} has no score, as {scores.why_no_score}.")
            metrics["reward"] = None
        elif means := scores.prompt_means():
            metrics["reward"] = fmean(means)
        return metrics

    def groups(
        self, name: str, prompts: Sequence[Prompt], must_score: bool = True, temperature: float | None = None
    ) -> list[ScoredGroup]:
        """Every evaluation draws with the same seeds, so two of them differ only by the weights."""
        temperature = temperature or self.config.temperature
        batch = Batch(f"eval {name}", dict(enumerate(prompts)), self.config.samples, temperature)
        scorings: dict[int, Scoring] = {}
        groups = self.sampler.sample(batch, lambda i, group: scorings.update({i: self.scorer.start(group)}))
        if must_score:
            self.sampler.refuse_total_failure([group.completions for group in groups])
        return self.scorer.finish([scorings[place] for place in batch.prompts], must_score)
