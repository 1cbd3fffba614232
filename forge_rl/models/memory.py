"""The one estimate of memory, and the sizes that follow from it. It needs only the model's config."""

from dataclasses import dataclass

import torch
from transformers import PreTrainedConfig

from forge_rl.config import Config
from forge_rl.errors import SetupError
from forge_rl.models.loading import skeleton

GIB = 2**30
ROW_MULTIPLE = 128  # FlexAttention's block
USABLE = 0.9  # of a device's memory; the rest is for the runtime and for fragmentation


@dataclass(frozen=True)
class _Sizes:
    """Large enough to keep the kind of device busy."""

    row_tokens: int
    head_chunk: int
    sequences: int
    vllm_workspace: int  # bytes for its activations and graphs, which sleep does not free


_SIZES = {"cpu": _Sizes(512, 256, 64, GIB // 2), "cuda": _Sizes(4096, 1024, 256, 2 * GIB)}


@dataclass(frozen=True)
class ModelSize:
    parameters: int
    layers: int
    hidden: int
    vocabulary: int
    saved_per_layer: int  # numbers that one token keeps for backward in one block
    kv_per_token: int  # numbers that one token takes in a KV cache

    @classmethod
    def of(cls, model_config: PreTrainedConfig) -> "ModelSize":
        config = model_config.get_text_config()
        hidden, layers = config.hidden_size, config.num_hidden_layers
        heads = getattr(config, "num_attention_heads", None) or 1
        width = getattr(config, "head_dim", None) or hidden // heads
        kv = 2 * (getattr(config, "num_key_value_heads", None) or heads) * width
        inner = getattr(config, "moe_intermediate_size", None) or getattr(config, "intermediate_size", None)
        inner = (inner if isinstance(inner, int) else 4 * hidden) * (
            getattr(config, "num_experts_per_tok", 1) or 1
        )
        return cls(
            parameters=sum(p.numel() for p in skeleton(model_config).parameters()),
            layers=layers,
            hidden=hidden,
            vocabulary=config.vocab_size,
            saved_per_layer=4 * inner + 6 * hidden + 2 * (heads * width + kv),
            kv_per_token=layers * kv,
        )


@dataclass(frozen=True)
class MemoryPlan:
    sequence_tokens: int  # the longest prompt plus the longest completion
    row_tokens: int
    head_chunk: int
    activation_checkpointing: bool
    sequences: int  # of the longest kind, that the KV cache holds
    kv_cache_bytes: int
    engine_bytes: int  # all that vLLM holds while awake
    peak_bytes: int  # of generating and training, whichever needs more
    capacity_bytes: int


def plan_memory(
    config: Config,
    size: ModelSize,
    longest_prompt: int,
    *,
    engine: str,
    device: torch.device,
    dtype: torch.dtype,
    capacity: int,
) -> MemoryPlan:
    """Choose row length, checkpointing and KV cache, given that trainer and generator share the device."""
    sizes, rollout = _SIZES[device.type], config.rollout
    sequence_tokens = longest_prompt + rollout.max_new_tokens
    row_tokens = _row_tokens(config, longest_prompt, sizes.row_tokens)
    weights = size.parameters * dtype.itemsize
    # fp32 master weights and Adam's two moments, then the compute copy and the reference model.
    state = 12 * size.parameters + weights * ((dtype != torch.float32) + (config.algorithm.kl_coef > 0))
    gradients = 4 * size.parameters
    head = size.vocabulary * (12 * sizes.head_chunk + 6 * size.hidden)
    per_sequence = sequence_tokens * size.kv_per_token * dtype.itemsize
    vllm_weights, workspace = (weights, sizes.vllm_workspace) if engine == "vllm" else (0, 0)
    # vLLM gives its weights and cache back while the trainer works, but only on a GPU.
    sleeps = engine == "vllm" and device.type == "cuda"

    def training(checkpointing: bool) -> int:
        saved = size.layers * size.saved_per_layer
        if checkpointing:
            saved = size.layers * size.hidden + size.saved_per_layer
        return state + gradients + head + workspace + row_tokens * saved * dtype.itemsize

    wanted = rollout.prompts_per_step * rollout.group_size
    if engine == "torch":
        wanted = min(wanted, sizes.sequences)
    checkpointing = config.trainer.activation_checkpointing
    if checkpointing == "auto":
        beside = 0 if sleeps else vllm_weights + wanted * per_sequence
        checkpointing = training(False) + beside > USABLE * capacity
    beside_cache = vllm_weights + (state + workspace if sleeps else training(checkpointing))
    sequences = min(wanted, int(USABLE * capacity - beside_cache) // per_sequence)
    if (least := max(training(checkpointing), beside_cache + per_sequence)) > USABLE * capacity:
        raise SetupError(
            f"Training {config.model} needs about {least / USABLE / GIB:.0f} GB, "
            f"and this device has {capacity / GIB:.0f} GB. Use a smaller model, algorithm.kl_coef=0 (no "
            "reference model), or a lower rollout.max_new_tokens or trainer.row_tokens.",
            key="model",
        )
    kv_cache = sequences * per_sequence
    return MemoryPlan(
        sequence_tokens=sequence_tokens,
        row_tokens=row_tokens,
        head_chunk=min(sizes.head_chunk, row_tokens),
        activation_checkpointing=checkpointing,
        sequences=sequences,
        kv_cache_bytes=kv_cache,
        engine_bytes=vllm_weights + workspace + kv_cache,
        peak_bytes=max(training(checkpointing), beside_cache + kv_cache),
        capacity_bytes=capacity,
    )


def whole_blocks(tokens: int) -> int:
    return -(-tokens // ROW_MULTIPLE) * ROW_MULTIPLE


def _row_tokens(config: Config, longest_prompt: int, efficient: int) -> int:
    rollout, requested = config.rollout, config.trainer.row_tokens
    longest = longest_prompt + rollout.max_new_tokens
    if requested == "auto":
        whole_step = rollout.prompts_per_step * (longest_prompt + rollout.group_size * rollout.max_new_tokens)
        return whole_blocks(max(longest, min(efficient, whole_step // config.trainer.minibatches)))
    if requested < longest:
        raise SetupError(
            f"A row of {requested} tokens cannot hold the longest prompt ({longest_prompt}) and "
            f"rollout.max_new_tokens ({rollout.max_new_tokens}). Set it to {whole_blocks(longest)} or auto.",
            key="trainer.row_tokens",
        )
    return requested
