"""GRPO: sample a group of completions for each prompt, and move the policy towards the better ones."""

from forge_rl.algorithms.advantages import with_advantages
from forge_rl.components import Generator, Trainer
from forge_rl.config import Config
from forge_rl.data import Prompts
from forge_rl.monitor import Monitor
from forge_rl.rewards.scorer import Scorer


def run_loop(
    config: Config, prompts: Prompts, generator: Generator, scorer: Scorer, trainer: Trainer, monitor: Monitor
) -> None:
    """Batch k is sampled by the weights of step max(0, k - 1 - max_staleness), wherever the models run."""
    rollout, submitted = config.rollout, 0
    generator.load_weights(trainer.weights(), version=0)
    monitor.before_training()
    for step in range(1, config.steps + 1):
        with monitor.timing("generate"):
            while submitted < min(step + rollout.max_staleness, config.steps):
                submitted += 1
                batch = prompts.batch(submitted)
                generator.submit(f"step {submitted}", batch, rollout.group_size, rollout.temperature)
            groups = generator.collect(f"step {step}")
        with monitor.timing("score"):
            groups = with_advantages(scorer.score(groups))
        with monitor.timing("train"):
            generator.sleep()
            metrics = trainer.step(groups, step)
        with monitor.timing("generate"):
            generator.wait()
        with monitor.timing("sync"):
            generator.load_weights(trainer.weights(), version=step)
        monitor.after_step(step, groups, metrics)
