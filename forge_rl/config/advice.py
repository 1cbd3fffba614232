"""Settings that are valid, as an override or an including file may be their cause, but hardly meant."""

from collections.abc import Iterator

from forge_rl.config.schema import Config


def warnings_for(config: Config) -> Iterator[str]:
    if not config.evaluates and config.eval.model_dump(exclude_defaults=True):
        yield "Nothing will be evaluated, so `eval` has no effect. Add eval.sets or eval.holdout."
    if any(reward.builtin == "reasoning_gym" for reward in config.rewards):
        yield (
            "Some of reasoning-gym's scorers evaluate the model's answer as Python code. They run in a "
            "worker that is killed at its timeout, but with your rights: it is no sandbox."
        )
    if (cluster := config.cluster) and cluster.colocate:
        used, devices = (
            cluster.generator.replicas * cluster.generator.tensor_parallel,
            cluster.trainer.workers,
        )
        if used < devices:
            yield f"The generator uses {used} of the {devices} devices. Raise cluster.generator.replicas."
        if config.rollout.max_staleness and not config.rollout.partial:
            yield (
                "With cluster.colocate, sampling cannot overlap training, so rollout.max_staleness gains "
                "nothing. Set it to 0, or use rollout.partial."
            )
    algorithm, one_update = config.algorithm, config.trainer.minibatches == config.trainer.epochs == 1
    idle = [
        (
            one_update,
            "one update a step (see trainer.minibatches)",
            ["clip_low", "clip_high", "clip", "ratio"],
        ),
        (not algorithm.kl_coef, "algorithm.kl_coef at 0", ["kl_estimator", "kl_in"]),
        (algorithm.scale == "none", "algorithm.scale at none", ["std_epsilon"]),
        (not algorithm.overlong_fraction, "algorithm.overlong_fraction at 0", ["overlong_penalty"]),
    ]
    for holds, cause, keys in idle:
        for key in keys:
            if holds and key in algorithm.departures():
                yield f"With {cause}, algorithm.{key} has no effect."
    if one_update and algorithm.name in ("dapo", "gspo", "cispo"):
        yield (
            f"With one update a step the ratio is 1, so nothing is left of {algorithm.name}'s clipping. "
            "Raise trainer.minibatches or epochs."
        )
    if algorithm.kl_in_reward and algorithm.scale == "group" and not algorithm.advantage_function:
        yield (
            "In a group of equal rewards, algorithm.scale=group blows the KL term up to advantages near 1, "
            "whatever kl_coef is. Use another scale, or kl_in=loss."
        )
