"""The one estimate of memory, and the sizes that follow from it."""

from collections import Counter
from dataclasses import dataclass, field

from forge_rl.compilation import Compiler
from forge_rl.config import ClusterConfig, Config
from forge_rl.config.rules import ROW_MULTIPLE
from forge_rl.errors import SetupError
from forge_rl.models.hardware import Hardware
from forge_rl.models.transfer import BUCKET_BYTES
from forge_rl.sizing.size import ModelSize

GIB = 2**30
USABLE = 0.9  # of a device's memory; the rest is for a GPU's runtime and for fragmentation

Parts = Counter[str]  # bytes


@dataclass(frozen=True)
class _Sizes:
    """Large enough to keep the kind of device busy."""

    row_tokens: int
    head_chunk: int
    sequences: int
    vllm_workspace: int  # bytes for its activations and graphs, which sleep does not free
    runtime: int  # bytes for Python and the libraries, where they share the memory


_SIZES = {
    "cpu": _Sizes(1536, 256, 64, GIB // 2, int(0.6 * GIB)),
    "cuda": _Sizes(4096, 1024, 256, 2 * GIB, 0),
}


@dataclass(frozen=True)
class MemoryPlan:
    """Bytes are for one device."""

    sequence_tokens: int  # the longest prompt plus the longest completion
    row_tokens: int
    head_chunk: int
    activation_checkpointing: bool
    sequences: int  # of the longest kind, that the KV cache holds
    sequences_wanted: int
    kv_cache_bytes: int
    engine_bytes: int  # all that vLLM holds while awake
    footprints: dict[str, Parts]  # by phase on a shared device, and otherwise by kind of worker
    capacity_bytes: int
    neighbours: dict[str, int] = field(default_factory=dict)  # by kind, the workers in one machine's memory

    @property
    def peak_bytes(self) -> int:
        return max(parts.total() for parts in self.footprints.values())

    @property
    def needed_bytes(self) -> int:
        together = sum(count * self.footprints[kind].total() for kind, count in self.neighbours.items())
        return together or self.peak_bytes

    @property
    def fits(self) -> bool:
        return self.needed_bytes <= USABLE * self.capacity_bytes

    @property
    def hopeless(self) -> bool:
        """By the parts whose size is known, not estimated."""
        known = ("weights", "master weights", "optimiser", "gradients", "reference", "generator's weights")
        return any(
            sum(parts[name] for name in known) > self.capacity_bytes for parts in self.footprints.values()
        )


def plan_memory(
    config: Config,
    size: ModelSize,
    longest_prompt: int,
    engine: str,
    hardware: Hardware,
    training: bool = True,
) -> MemoryPlan:
    """Choose the row length, activation checkpointing and the size of the KV cache."""
    sizes, rollout = _SIZES[hardware.device.type], config.rollout
    generators, usable = (config.cluster or ClusterConfig()).generator, int(USABLE * hardware.capacity_bytes)
    width = hardware.compute_dtype(config.trainer.precision).itemsize
    sequence_tokens = longest_prompt + rollout.max_new_tokens
    row_tokens = _row_tokens(config, longest_prompt, sizes.row_tokens)
    head_chunk = min(sizes.head_chunk, row_tokens)
    # vLLM's cache is made of whole blocks, and needs some to spare.
    slot_tokens = whole_blocks(sequence_tokens) + ROW_MULTIPLE if engine == "vllm" else sequence_tokens
    per_sequence = max(1, slot_tokens * width * _kv_per_device(size, generators.tensor_parallel))
    wanted = -(-rollout.prompts_per_step // generators.replicas) * rollout.group_size
    if engine == "torch":
        wanted = min(wanted, sizes.sequences)
    job = _Job(config, size, width, engine, hardware, training)

    def footprints(checkpointing: bool, sequences: int) -> dict[str, Parts]:
        activations = _activations(config, size, row_tokens, head_chunk, width, checkpointing, hardware)
        return job.footprints(activations, sequences * per_sequence)

    checkpointing = config.trainer.activation_checkpointing
    if checkpointing == "auto":
        checkpointing = next(iter(footprints(False, wanted).values())).total() > usable
    with_one = max(parts.total() for parts in footprints(checkpointing, 1).values() if parts["KV cache"])
    sequences = max(1, min(wanted, 1 + (usable - with_one) // per_sequence))
    return MemoryPlan(
        sequence_tokens=sequence_tokens,
        row_tokens=row_tokens,
        head_chunk=head_chunk,
        activation_checkpointing=checkpointing,
        sequences=sequences,
        sequences_wanted=wanted,
        kv_cache_bytes=sequences * per_sequence,
        engine_bytes=(job.weights + job.workspace).total() + sequences * per_sequence,
        footprints=footprints(checkpointing, sequences),
        capacity_bytes=hardware.capacity_bytes,
        neighbours=_neighbours(config, hardware),
    )


def _neighbours(config: Config, hardware: Hardware) -> dict[str, int]:
    """A private cluster is all on this machine, and without GPUs its workers share the memory."""
    cluster = config.cluster
    if cluster is None or cluster.address or hardware.device.type != "cpu":
        return {}
    workers = {
        "trainer": cluster.trainer.workers,
        "generator": cluster.generator.replicas * cluster.generator.tensor_parallel,
        "reward model": sum(1 for reward in config.rewards if reward.model),
    }
    return {kind: count for kind, count in workers.items() if count}


class _Job:
    """The parts that no choice of the plan changes, and which of them are held at the same time."""

    def __init__(
        self, config: Config, size: ModelSize, width: int, engine: str, hardware: Hardware, training: bool
    ) -> None:
        sizes, device = _SIZES[hardware.device.type], hardware.device.type
        self.shared, self.training = config.cluster is None, training
        beside_trainer = self.shared and training
        copy = size.parameters * width // (config.cluster or ClusterConfig()).generator.tensor_parallel
        self.runtime = Parts({"runtime": sizes.runtime})
        self.workspace = Parts({"runtime": sizes.vllm_workspace * (engine == "vllm")})
        self.weights = Parts({"generator's weights": 0 if beside_trainer and engine == "torch" else copy})
        # The torch engine repacks a CPU's bf16 weights while it generates, unless it runs adapters.
        packs = engine == "torch" and device == "cpu" and hardware.bf16 and width == 2
        packs = packs and not (beside_trainer and config.trainer.lora)
        self.packed = Parts({"generator's weights": copy * packs})
        # Beside a trainer, vLLM gives its weights and cache back between batches, but only on a GPU.
        self.sleeps = engine == "vllm" and device == "cuda"
        self.scorers = [Parts({"reward models": count * width}) for count in size.reward_numbers]
        self.state, self.gradients = _trainer_state(config, size, width) if training else (Parts(), Parts())
        self.on_cpu, self.bucket = device == "cpu", min(BUCKET_BYTES, size.parameters * 4)

    def footprints(self, activations: Parts, cache_bytes: int) -> dict[str, Parts]:
        update, awake = self.gradients + activations, self.weights + Parts({"KV cache": cache_bytes})
        if not self.shared:
            # Weights leave a bucket at a time, gathered and then joined. Main memory also holds the copies
            # that Ray sends, but by then the update has freed its own.
            beyond_update = max(0, 5 * self.bucket - update.total())
            update["transfer buffers"] = beyond_update if self.on_cpu else 2 * self.bucket
            workers = {"trainer": self.state + update, "generator": self.workspace + awake + self.packed}
            workers |= {"reward model": max(self.scorers, key=Parts.total)} if self.scorers else {}
            return {name: self.runtime + parts for name, parts in workers.items()}
        always = sum(self.scorers, self.runtime + self.state + self.workspace)
        generating = {"generating": always + awake + self.packed}
        if not self.training:
            return generating
        return {"training": always + update + (Parts() if self.sleeps else awake), **generating}


def _trainer_state(config: Config, size: ModelSize, width: int) -> tuple[Parts, Parts]:
    """What a trainer's device holds all the time, and what more during an update, activations apart."""
    lora, layout = config.trainer.lora, (config.cluster or ClusterConfig()).trainer
    ends, blocks = size.parameters - size.block_parameters, size.block_parameters // layout.tensor_parallel
    own = (ends + blocks) // layout.shards
    trained = lora.rank * size.adapter_width // layout.shards if lora else own
    # FSDP casts the master weights as it gathers them. In one process, fp32 needs no second copy.
    cast = trained * width * (config.cluster is None and width != 4)
    state = Parts(
        {"weights": cast + own * width * bool(lora), "master weights": 4 * trained, "optimiser": 8 * trained}
    )
    state["reference"] = own * width * (config.algorithm.kl_coef > 0 and not lora)
    update = Parts({"gradients": 4 * trained})
    if config.cluster is not None:
        # Embedding and head stay gathered through a row, beside the block at work and the one being fetched.
        # Each needs its weights and, to be trained, their gradient and an fp32 buffer to reduce that in.
        update["gathered layers"] = (ends + 2 * blocks // size.layers) * (width if lora else 2 * width + 4)
    return state, update


def _activations(
    config: Config, size: ModelSize, row: int, chunk: int, width: int, checkpointing: bool, hardware: Hardware
) -> Parts:
    # What compiling saves has been measured on CPUs alone.
    share = Compiler(config.compile).saved_share if hardware.device.type == "cpu" else 1.0
    saved = share * size.layers * size.saved_per_layer
    if checkpointing:
        saved = size.layers * size.hidden + size.saved_per_layer
    # A chunk of logits in several forms, and the head's gradient on its way into the sum.
    head = size.vocabulary * (12 * chunk + 6 * size.hidden * (config.trainer.lora is None))
    return Parts({"activations": int(row * saved * width) + head})


def _kv_per_device(size: ModelSize, ways: int) -> int:
    """vLLM deals out whole heads. Where there are more devices than KV heads, it copies those."""
    if size.heads % ways or (size.kv_heads % ways and ways % size.kv_heads):
        raise SetupError(
            f"The model's {size.heads} attention heads and {size.kv_heads} KV heads cannot be split {ways} "
            "ways. Use a number that divides both.",
            key="cluster.generator.tensor_parallel",
        )
    return size.kv_per_token // min(ways, size.kv_heads)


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
