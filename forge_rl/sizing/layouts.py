"""The two ways to use a node's GPUs: in turns, or split between trainer and generator."""

import shlex
from typing import Any, NamedTuple

from pydantic import ValidationError

from forge_rl.config import Config
from forge_rl.errors import SetupError
from forge_rl.sizing.memory import MemoryPlan, plan_memory
from forge_rl.sizing.remedies import overridden
from forge_rl.sizing.size import ModelSize
from forge_rl.system.hardware import Hardware

NODE_GPUS = 8


class Candidate(NamedTuple):
    overrides: str  # that turn the recipe into it, as they are typed
    trainer_gpus: int
    generator_gpus: int
    plan: MemoryPlan


class Comparison(NamedTuple):
    candidates: dict[str, Candidate]  # `colocated` and `split`
    advised: str | None
    reason: str


def compare_layouts(
    config: Config, size: ModelSize, longest_prompt: int, engine: str, hardware: Hardware
) -> Comparison | None:
    """For a recipe that samples on one node's GPUs, where those can be laid out both ways."""
    if (cluster := config.cluster) is None or config.is_offline or hardware.device.type != "cuda":
        return None
    trainer, generator = cluster.trainer, cluster.generator
    gpus = trainer.workers + (0 if cluster.colocate else generator.replicas * generator.tensor_parallel)
    each = gpus / 2 if cluster.colocate else gpus  # for the trainer and for the generator, the other way
    shards, replicas = each / (trainer.workers / trainer.shards), each / generator.tensor_parallel
    if gpus > NODE_GPUS or shards % 1 or replicas % 1:
        return None
    other: dict[str, Any] = {
        "cluster.colocate": not cluster.colocate,
        "cluster.trainer.shards": int(shards),
        "cluster.generator.replicas": int(replicas),
    }
    if trainer.offload is True:
        other["cluster.trainer.offload"] = "auto"
    candidates = {}
    for overrides in ({}, other):
        try:
            changed = overridden(config, overrides)
            plan = plan_memory(changed, size, longest_prompt, engine, hardware)
        except (ValidationError, SetupError):
            return None
        layout = changed.cluster or cluster
        typed = shlex.join(f"{key}={str(value).lower()}" for key, value in overrides.items())
        generating = layout.generator.replicas * layout.generator.tensor_parallel
        name = "colocated" if layout.colocate else "split"
        candidates[name] = Candidate(typed, layout.trainer.workers, generating, plan)
    return Comparison(candidates, *_advice(config, {name: each.plan for name, each in candidates.items()}))


def _advice(config: Config, plans: dict[str, MemoryPlan]) -> tuple[str | None, str]:
    fitting = [name for name, plan in plans.items() if plan.fits]
    if len(fitting) < 2:
        return (fitting[0], "only it fits") if fitting else (None, "neither fits")
    if not config.rollout.max_staleness:
        return "colocated", "without a lag, each half of a split node waits for the other"
    if plans["split"].activation_checkpointing and not plans["colocated"].activation_checkpointing:
        return "colocated", "on fewer GPUs, the trainer would have to recompute its activations"
    return "split", "the lag lets training go on while long completions and tools hold the generator up"
