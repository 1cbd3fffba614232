"""The parts in which one method differs from another, apart from its loss."""

from collections.abc import Sequence
from typing import NamedTuple

from forge_rl.algorithms.estimator import Estimator
from forge_rl.components import Models, Source, WeightSync
from forge_rl.config import Config
from forge_rl.data.batches import DataBatches, groups_of
from forge_rl.launch.task import Task
from forge_rl.records import InFlight, Metrics, Prompt
from forge_rl.rollout.evaluation import Evaluator, Measure, SampledSets
from forge_rl.rollout.schedule import Rollouts
from forge_rl.system.timers import Timers
from forge_rl.weights.sync import SyncWhenNeeded


class Method(NamedTuple):
    source: Source
    evaluator: Evaluator
    weight_sync: WeightSync


def method_for(
    config: Config, task: Task, models: Models, estimator: Estimator, timers: Timers, in_flight: InFlight
) -> Method:
    measures: list[Measure] = []
    evaluator = Evaluator(config.eval, task.prompts.eval_sets, measures, config.steps)

    def loss(name: str, rows: Sequence[Prompt]) -> Metrics:
        return models.trainer.evaluate(estimator.with_advantages(groups_of(rows)))

    def teacher_kl(name: str, rows: Sequence[Prompt]) -> Metrics:
        """It estimates the divergence only on samples from the distribution that is trained."""
        groups = sampled.groups(name, rows, must_score=False, temperature=config.rollout.temperature)
        metrics = models.trainer.evaluate(estimator.with_advantages(groups))
        return {key: value for key, value in metrics.items() if key == "distill/kl"}

    if models.generator is not None:
        sampled = SampledSets(config.eval, task.sampler(models.generator), task.scorer(models.reward_models))
    if config.rewards:
        measures.append(sampled.rewards)
    elif not config.is_offline:
        measures.append(teacher_kl)
    if config.is_offline:
        measures.append(loss)
        return Method(
            DataBatches(task.prompts), evaluator, SyncWhenNeeded(models.weight_sync, evaluator.is_due)
        )
    rollouts = Rollouts(config, task.prompts, sampled.sampler, sampled.scorer, timers, in_flight)
    return Method(rollouts, evaluator, models.weight_sync)
