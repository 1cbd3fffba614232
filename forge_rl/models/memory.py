"""The one estimate of memory, and the sizes that follow from it. It needs only the model's config."""

from dataclasses import dataclass

from transformers import PreTrainedConfig

from forge_rl.config import ClusterConfig, Config, LoraConfig
from forge_rl.errors import SetupError
from forge_rl.models.architecture import blocks_of
from forge_rl.models.hardware import Hardware
from forge_rl.models.loading import skeleton
from forge_rl.models.lora import target_layers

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


_SIZES = {"cpu": _Sizes(1536, 256, 64, GIB // 2), "cuda": _Sizes(4096, 1024, 256, 2 * GIB)}


@dataclass(frozen=True)
class ModelSize:
    parameters: int
    block_parameters: int  # those in the repeated layers
    layers: int
    hidden: int
    vocabulary: int
    saved_per_layer: int  # numbers that one token keeps for backward in one block
    kv_per_token: int  # numbers that one token takes in a KV cache
    adapter_parameters: int = 0
    reward_parameters: int = 0  # of the reward models

    @classmethod
    def of(cls, model_config: PreTrainedConfig, lora: LoraConfig | None = None, rewards: int = 0) -> "ModelSize":
        config = model_config.get_text_config()
        hidden, layers = config.hidden_size, config.num_hidden_layers
        heads = getattr(config, "num_attention_heads", None) or 1
        width = getattr(config, "head_dim", None) or hidden // heads
        kv = 2 * (getattr(config, "num_key_value_heads", None) or heads) * width
        inner = getattr(config, "moe_intermediate_size", None) or getattr(config, "intermediate_size", None)
        inner = inner if isinstance(inner, int) else 4 * hidden
        inner *= getattr(config, "num_experts_per_tok", None) or 1
        model = skeleton(model_config)
        return cls(
            parameters=sum(p.numel() for p in model.parameters()),
            block_parameters=sum(p.numel() for p in blocks_of(model).parameters()),
            layers=layers,
            hidden=hidden,
            vocabulary=config.vocab_size,
            saved_per_layer=4 * inner + 6 * hidden + 2 * (heads * width + kv),
            kv_per_token=layers * kv,
            adapter_parameters=lora.rank * sum(sum(m.weight.shape) for m in target_layers(model, lora).values()) if lora else 0,
            reward_parameters=rewards,
        )


@dataclass(frozen=True)
class MemoryPlan:
    """Bytes are for one device."""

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
    config: Config, size: ModelSize, longest_prompt: int, engine: str, hardware: Hardware
) -> MemoryPlan:
    """Choose the row length, activation checkpointing and the size of the KV cache."""
    sizes, rollout, shared = _SIZES[hardware.device.type], config.rollout, config.cluster is None
    generators = (config.cluster or ClusterConfig()).generator
    width, usable = (
        hardware.compute_dtype(config.trainer.precision).itemsize,
        int(USABLE * hardware.capacity_bytes),
    )
    sequence_tokens = longest_prompt + rollout.max_new_tokens
    row_tokens = _row_tokens(config, longest_prompt, sizes.row_tokens)
    # vLLM's cache is made of whole blocks, and needs some to spare.
    slot_tokens = whole_blocks(sequence_tokens) + ROW_MULTIPLE if engine == "vllm" else sequence_tokens
    per_sequence = slot_tokens * size.kv_per_token * width // generators.tensor_parallel
    wanted = -(-rollout.prompts_per_step // generators.replicas) * rollout.group_size
    if engine == "torch":
        wanted = min(wanted, sizes.sequences)

    state, working = _trainer_bytes(config, size, width)
    working += size.vocabulary * (12 * sizes.head_chunk + 6 * size.hidden * (config.trainer.lora is None))
    state += shared * size.reward_parameters * width
    workspace = sizes.vllm_workspace * (engine == "vllm")
    own_weights = 0 if shared and engine == "torch" else size.parameters * width // generators.tensor_parallel
    # Beside a trainer, vLLM gives its weights and cache back between batches, but only on a GPU.
    always_beside = shared and not (engine == "vllm" and hardware.device.type == "cuda")

    def training(checkpointing: bool) -> int:
        saved = size.layers * size.saved_per_layer
        if checkpointing:
            saved = size.layers * size.hidden + size.saved_per_layer
        return state + working + workspace * shared + row_tokens * saved * width

    checkpointing = config.trainer.activation_checkpointing
    if checkpointing == "auto":
        checkpointing = training(False) + always_beside * (own_weights + wanted * per_sequence) > usable
    beside_cache = own_weights + (training(checkpointing) if always_beside else workspace + state * shared)
    if training(checkpointing) > usable or beside_cache + per_sequence > usable:
        part = "trainer" if training(checkpointing) > usable else "generator"
        raise _too_large(config, max(training(checkpointing), beside_cache + per_sequence), hardware, part)
    sequences = min(wanted, (usable - beside_cache) // max(per_sequence, 1))
    return MemoryPlan(
        sequence_tokens=sequence_tokens,
        row_tokens=row_tokens,
        head_chunk=min(sizes.head_chunk, row_tokens),
        activation_checkpointing=checkpointing,
        sequences=sequences,
        kv_cache_bytes=sequences * per_sequence,
        engine_bytes=own_weights + workspace + sequences * per_sequence,
        peak_bytes=max(training(checkpointing), beside_cache + sequences * per_sequence),
        capacity_bytes=hardware.capacity_bytes,
    )


def _trainer_bytes(config: Config, size: ModelSize, width: int) -> tuple[int, int]:
    """What a trainer's device holds all the time, and what more during an update, activations apart."""
    reference = config.algorithm.kl_coef > 0
    if config.cluster is None and size.adapter_parameters:
        return size.parameters * width + size.adapter_parameters * (12 + width), 4 * size.adapter_parameters
    if config.cluster is None:
        # fp32 master weights and Adam's two moments, then the compute copy and the reference model.
        return size.parameters * (12 + width * ((width != 4) + reference)), 4 * size.parameters
    layout = config.cluster.trainer
    ends, blocks = size.parameters - size.block_parameters, size.block_parameters // layout.tensor_parallel
    own = (ends + blocks) // layout.shards
    # Embedding and head stay gathered through a row, beside the block at work and the one being fetched.
    # Each needs its weights, their gradient, and an fp32 buffer to reduce that in.
    gathered = (ends + 2 * blocks // size.layers) * (2 * width + 4)
    return own * (12 + width * reference), 4 * own + gathered


def _too_large(config: Config, needed: int, hardware: Hardware, part: str) -> SetupError:
    need = (
        f"needs about {needed / USABLE / GIB:.0f} GB a device, and has {hardware.capacity_bytes / GIB:.0f} GB"
    )
    if config.cluster is None:
        return SetupError(
            f"Training {config.model} {need}. Use a cluster, a smaller model, algorithm.kl_coef=0 (no "
            "reference model), or a lower rollout.max_new_tokens or trainer.row_tokens.",
            key="model",
        )
    key = "cluster.trainer.shards" if part == "trainer" else "cluster.generator.tensor_parallel"
    return SetupError(
        f"The {part} of {config.model} {need}. Raise this, or lower rollout.max_new_tokens.", key=key
    )


def whole_blocks(tokens: int) -> int:
    return -(-tokens // ROW_MULTIPLE) * ROW_MULTIPLE


def _row_tokens(config: Config, longest_prompt: int, efficient: int) -> int:
    rollout, requested = config.rollout, config.trainer.row_tokens
    longest = longest_prompt + rollout.max_new_tokens
    if requested == "auto":
        whole_step = rollout.prompts_per_step * (longest_prompt + rollout.group_size * rollout.max_new_tokens)
        layout = (config.cluster or ClusterConfig()).trainer
        share = max(1, whole_step // (config.trainer.minibatches * layout.replicas * layout.shards))
        # Rows of equal size, so that a full update leaves no last row that is mostly padding.
        return whole_blocks(max(longest, share // -(-share // efficient)))
    if requested < longest:
        raise SetupError(
            f"A row of {requested} tokens cannot hold the longest prompt ({longest_prompt}) and "
            f"rollout.max_new_tokens ({rollout.max_new_tokens}). Set it to {whole_blocks(longest)} or auto.",
            key="trainer.row_tokens",
        )
    return requested
