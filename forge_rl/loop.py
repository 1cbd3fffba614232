"""GRPO: sample a group of completions for each prompt, and move the policy towards the better ones."""

from forge_rl.algorithms.estimator import Estimator
from forge_rl.components import Generator, Trainer
from forge_rl.records import Group
from forge_rl.rewards.scorer import Scorer
from forge_rl.rollout.schedule import Batches
from forge_rl.runs.monitor import Monitor
from forge_rl.system.signals import uninterrupted


def run_loop(
    steps: range,
    batches: Batches,
    generator: Generator,
    scorer: Scorer,
    estimator: Estimator,
    trainer: Trainer,
    monitor: Monitor,
) -> None:
    generator.load_weights(trainer.weights(), version=steps.start - 1)
    monitor.before_training()
    for step in steps:
        groups: list[Group] = []
        while estimator.wants_more(groups):  # once, but for dynamic sampling
            with monitor.timing("generate"):
                sampled = batches.sample(step)
            with monitor.timing("score"):
                groups += scorer.score(sampled)
        with uninterrupted():  # half an update could not be saved
            with monitor.timing("train"):
                generator.sleep()
                groups = trainer.with_log_ratios(estimator.select(groups))  # for a KL term in the reward
                groups = estimator.with_advantages(groups)
            with monitor.updating(step, groups):
                metrics = trainer.step(groups, step)
            monitor.after_training(step, groups, metrics)
        with monitor.timing("generate"):
            batches.wait()
        with monitor.timing("sync"):
            generator.load_weights(trainer.weights(), version=step)
        monitor.after_step(groups)
