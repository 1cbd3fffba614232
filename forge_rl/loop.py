"""GRPO: sample a group of completions for each prompt, and move the policy towards the better ones."""

from forge_rl.algorithms.advantages import with_advantages
from forge_rl.batches import Batches
from forge_rl.components import Generator, Trainer
from forge_rl.monitor import Monitor
from forge_rl.rewards.scorer import Scorer
from forge_rl.signals import uninterrupted


def run_loop(
    steps: range, batches: Batches, generator: Generator, scorer: Scorer, trainer: Trainer, monitor: Monitor
) -> None:
    generator.load_weights(trainer.weights(), version=steps.start - 1)
    monitor.before_training()
    for step in steps:
        with monitor.timing("generate"):
            groups = batches.sample(step)
        with monitor.timing("score"):
            groups = with_advantages(scorer.score(groups))
        with uninterrupted():  # half an update could not be saved
            with monitor.timing("train"):
                generator.sleep()
                metrics = trainer.step(groups, step)
            monitor.after_training(step, groups, metrics)
        with monitor.timing("generate"):
            batches.wait()
        with monitor.timing("sync"):
            generator.load_weights(trainer.weights(), version=step)
        monitor.after_step(groups)
