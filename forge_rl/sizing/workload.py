"""A recipe with a model's size and a device: what the memory plan is made for."""

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from forge_rl.config import ClusterConfig, Config
from forge_rl.sizing.size import ModelSize
from forge_rl.system.hardware import Hardware

Parts = Counter[str]  # bytes, by these names, which `forge-rl plan` shows in this order
PART_NAMES = (
    *("weights", "master weights", "optimiser", "gradients"),
    *("gathered layers", "transfer buffers", "activations", "routes", "image features", "reference"),
    *("teacher", "generator's weights", "KV cache", "reward models", "runtime"),
)
VLLM_SIZES = ("kv_cache_memory_bytes", "gpu_memory_utilization")  # by which users size its cache


@dataclass
class Workload:
    """A recipe with a model's size, on one kind of device."""

    config: Config
    size: ModelSize
    longest_prompt: int  # for SFT and DPO, a prompt counts with the reply that the data gives it
    engine: str
    hardware: Hardware
    training: bool = True  # or only generating, as for `forge-rl eval`
    earlier: dict[str, int] = field(default_factory=dict)  # `MemoryPlan.choices`, of a run that is resumed

    def __post_init__(self) -> None:
        self.sharded = self.config.cluster is not None
        self.cluster = self.config.cluster or ClusterConfig()  # one process counts as one worker of each kind
        self.layout = self.cluster.trainer
        self.on_gpu = self.hardware.device.type == "cuda"
        is_sized = any(self.config.rollout.vllm.get(name) for name in VLLM_SIZES)
        self.vllm_fills_gpu = self.engine == "vllm" and self.on_gpu and self.config.overlaps and not is_sized
        self.width = self.hardware.compute_dtype(self.config.trainer.precision).itemsize  # bytes of a number
        self.nf4 = self.config.trainer.has_nf4_base
        self.sequence_tokens = self.longest_prompt + self.config.new_tokens
        self.expert_shards = self.layout.weight_shards // self.layout.expert_parallel  # for FSDP

    @property
    def step_tokens(self) -> int:
        """The most tokens in a step's sequences, of which a group's share their prompt."""
        config = self.config
        if config.is_offline:
            return config.batch_size * self.sequence_tokens * (2 if config.algorithm.trains_on_pairs else 1)
        prompts = config.largest_group if config.episodes else 1
        return config.batch_size * (prompts * self.longest_prompt + config.largest_group * config.new_tokens)

    def overridden(self, overrides: dict[str, Any]) -> Self:
        """Return the workload with these dotted keys set in its recipe, which is validated again."""
        values = self.config.model_dump()
        for key, value in overrides.items():
            *parents, name = key.split(".")
            section = values
            for parent in parents:
                section[parent] = section.get(parent) or {}
                section = section[parent]
            section[name] = value
        config = Config.model_validate(values)
        engine = overrides.get("rollout.engine", self.engine)
        if engine == "vllm" and config.rollout.engine == "auto":
            engine = gpu_engine(config)
        return replace(self, config=config, engine=engine)


def gpu_engine(config: Config) -> str:
    """Return what `rollout.engine: auto` means on a GPU where vLLM is installed."""
    return "torch" if config.trainer.has_nf4_base and config.cluster is None else "vllm"


class RowSettings(NamedTuple):
    """How the trainer goes through an update."""

    tokens: int
    head_chunk: int
    checkpointing: bool
    gathered_blocks: int = 0
    offloaded_blocks: int = 0
    tiled: bool = False  # the MLPs take a part of the row at a time
    keeps_logits: bool = False


def dequantised_bytes(work: Workload, compiled: bool) -> int:
    """Return what the use of one NF4 weight takes. Eager, its codes also become 32-bit indices."""
    return work.size.largest_weight * (work.width + (0 if compiled else 2)) if work.nf4 else 0
