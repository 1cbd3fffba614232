"""Overrides to suggest: those that would make a recipe fit, and the other way to lay out a node."""

import itertools
import math
import shlex
import sys
from dataclasses import replace
from typing import Any, NamedTuple

from pydantic import ValidationError

from forge_rl.config import LoraConfig
from forge_rl.errors import SetupError
from forge_rl.sizing.main_memory import NODE_GPUS
from forge_rl.sizing.memory import USABLE, MemoryPlan, plan_memory
from forge_rl.sizing.row_length import whole_blocks
from forge_rl.sizing.traffic import EXPERT_PARALLEL, expert_degrees
from forge_rl.sizing.workload import Workload
from forge_rl.system.memory import GIB

Overrides = dict[str, Any]  # by dotted key

MOST_KEYS = 3  # in one remedy
MOST_REMEDIES = 4
_LEAST_PART = 4096  # tokens of a sequence for each rank, below which splitting it saves too little
_LONG_ROW = 4096  # tokens of data, beyond which the longest row may be why a run does not fit
_ADVISED_RANK = 16
_CONTEXT = "cluster.trainer.context_parallel"
_SHARDS = "cluster.trainer.shards"
_RANK = "trainer.lora.rank"
_BASE = "trainer.lora.base"
_EXPERT_RANK = "trainer.lora.expert_rank"
_ADAPT_EXPERTS = "trainer.lora.experts"
_OPTIMIZER = "trainer.optimizer.name"
_NEED_LORA = {_BASE, _EXPERT_RANK, _ADAPT_EXPERTS}
_CHANGE_LEARNING = {_RANK, *_NEED_LORA, _OPTIMIZER, "algorithm.kl_coef", "rollout.max_new_tokens"}


def shortfall(work: Workload, plan: MemoryPlan) -> str:
    """Explain why `plan` does not fit, and what would."""
    if plan.sequences == 0:
        return (
            f"By estimate, rollout.vllm.{plan.vllm_setting} leaves vLLM's KV cache too small for one "
            f"sequence of {plan.sequence_tokens:,} tokens. Raise it, or remove it to have the cache "
            "sized for you."
        )
    lines = [_with_notes(work, remedy) for remedy in _remedies(work)] if work.training else []
    if plan.vllm_setting and _fits(work, {"rollout.vllm": {}}):
        lines.insert(0, shlex.quote(f"~rollout.vllm.{plan.vllm_setting}"))
    advice = "\n  ".join(["Each of these lines of overrides would make it fit:", *lines])
    sized = ""
    if work.longest_prompt > _LONG_ROW:
        name = work.config.limit_name
        sized = (
            f"It is sized for a row of {work.longest_prompt:,} tokens. Set data.{name} to drop long rows. "
        )
    return (
        f"By estimate, {work.config.model} does not fit: {_lack(work, plan)} "
        + sized
        + (advice if lines else "Use a smaller model, or a device with more memory.")
    )


def _lack(work: Workload, plan: MemoryPlan) -> str:
    """Say which memory is short, and whether more main memory would make up for the device's."""
    has_main = f"{plan.main_capacity_bytes / GIB:.1f}"
    if not plan.fits_main_memory:
        needed = plan.main_memory.total() / USABLE / GIB
        return f"it needs {needed:.1f} GiB of main memory, and has {has_main}."
    needed = plan.needed_bytes / USABLE / GIB
    lack = f"it needs a device of {needed:.1f} GiB, and has {plan.capacity_bytes / GIB:.1f}."
    roomy = plan_memory(replace(work, hardware=work.hardware._replace(main_memory_bytes=sys.maxsize)))
    if roomy.fits:
        enough = roomy.main_memory.total() / USABLE / GIB
        lack += f" Activation offload would make it fit with {enough:.1f} GiB of main memory, not {has_main}."
    return lack


def _remedies(work: Workload) -> list[Overrides]:
    """Return minimal sets of overrides that make the run fit, those on the fewest GPUs first."""
    options = _options(work)
    found: list[Overrides] = []
    enough: list[set[str]] = []
    for count in range(1, MOST_KEYS + 1):
        for keys in itertools.combinations(options, count):
            remedy = {key: options[key][-1] for key in keys}
            if any(earlier <= set(keys) for earlier in enough) or not _fits(work, remedy):
                continue
            for key in reversed(keys):  # back to the mildest value that still fits
                remedy[key] = next(value for value in options[key] if _fits(work, remedy | {key: value}))
            found.append(_on_the_same_gpus(work, remedy))
            enough.append(set(keys))
    found.sort(key=lambda remedy: (_gpus(work, remedy), len(_CHANGE_LEARNING & set(remedy))))
    same_learning = [remedy for remedy in found if not _CHANGE_LEARNING & set(remedy)]
    return [each for each in found if each in found[: MOST_REMEDIES - 1] or each in same_learning[:1]]


def _options(work: Workload) -> dict[str, list[Any]]:
    """Return the values to try for each key, from mild to drastic."""
    config = work.config
    layout = work.layout
    gpus = work.on_gpu  # more workers on one CPU would share its memory
    vllm = work.engine == "vllm"
    lora = config.trainer.lora or LoraConfig(rank=_ADVISED_RANK)
    adapts_experts = work.size.trained_in_experts(lora) > 0
    # The adapters of a token's experts then have together the rank of any other layer's.
    shared_rank = math.ceil(lora.rank / max(1, work.size.experts.k))

    def splits(ranks: int) -> bool:
        heads_divide = work.size.heads % (ranks * layout.tensor_parallel) == 0
        return work.sequence_tokens >= ranks * _LEAST_PART and heads_divide and not work.size.is_recurrent

    options: dict[str, list[Any]] = {
        "trainer.activation_checkpointing": [True],
        "trainer.activation_offload": ["auto"] if config.trainer.activation_offload != "auto" else [],
        "trainer.row_tokens": [whole_blocks(work.sequence_tokens)],
        "rollout.engine": ["torch"] if vllm and not work.sharded else [],
        EXPERT_PARALLEL: [n for n in expert_degrees(work) if n > layout.expert_parallel and gpus],
        _SHARDS: [n for n in (2, 4, 8, 16, 32, 64) if n > layout.shards and gpus],
        _CONTEXT: [n for n in (2, 4, 8, 16, 32) if n > layout.context_parallel and gpus and splits(n)],
        "cluster.generator.tensor_parallel": [
            n for n in (2, 4, 8) if n > work.cluster.generator.tensor_parallel and vllm and gpus
        ],
        _OPTIMIZER: ["adamw_8bit"] if config.trainer.optimizer.name == "adamw" else [],
        _RANK: [_ADVISED_RANK] if config.trainer.lora is None else [],
        _EXPERT_RANK: [shared_rank] if adapts_experts and shared_rank < lora.rank_of_experts else [],
        _ADAPT_EXPERTS: [False] if adapts_experts else [],
        _BASE: [] if work.nf4 else ["nf4"],
        "algorithm.kl_coef": [0] if config.algorithm.kl_coef else [],
        "rollout.max_new_tokens": [config.new_tokens // n for n in (2, 4) if config.new_tokens // n >= 64],
    }
    return {key: values for key, values in options.items() if values}


def _fits(work: Workload, overrides: Overrides) -> bool:
    if _NEED_LORA & set(overrides) and _RANK not in overrides and work.config.trainer.lora is None:
        return False  # it would turn LoRA on, which the advice should say
    overrides = _on_the_same_gpus(work, overrides)
    if overrides.get(EXPERT_PARALLEL) == work.layout.expert_parallel:
        return False  # there are no shards to split them further
    try:
        return plan_memory(work.overridden(overrides)).fits
    except (ValidationError, SetupError):
        return False


def _on_the_same_gpus(work: Workload, overrides: Overrides) -> Overrides:
    """Add the overrides that keep the number of GPUs, as far as they can.

    Context parallelism divides the weights too, so it takes the place of shards. Likewise, a colocated
    generator's tensor parallelism takes the place of its replicas. Experts are split over as many of the
    shards as they can be.
    """
    tp_size = overrides.get("cluster.generator.tensor_parallel")
    if tp_size and work.cluster.colocate:
        overrides = overrides | {"cluster.generator.replicas": max(1, work.layout.workers // tp_size)}
    layout = work.layout
    if _CONTEXT in overrides and _SHARDS not in overrides:
        shards = math.ceil(layout.weight_shards / overrides[_CONTEXT])
        overrides = overrides | ({_SHARDS: shards} if shards != layout.shards else {})
    if EXPERT_PARALLEL in overrides:
        ranks = overrides.get(_SHARDS, layout.shards) * overrides.get(_CONTEXT, layout.context_parallel)
        overrides = overrides | {EXPERT_PARALLEL: math.gcd(overrides[EXPERT_PARALLEL], ranks)}
    return overrides


def _gpus(work: Workload, overrides: Overrides) -> int:
    return sum(size for _, size in work.overridden(overrides).config.bundles()) or 1


def _as_typed(overrides: Overrides) -> str:
    return shlex.join(f"{key}={str(value).lower()}" for key, value in overrides.items())


def _with_notes(work: Workload, remedy: Overrides) -> str:
    gpus = _gpus(work, remedy)
    notes = [f"{gpus} GPUs"] if gpus > 1 else []
    if _CHANGE_LEARNING & set(remedy):
        notes.append("changes the learning")
    return _as_typed(remedy) + (f"  # {', '.join(notes)}" if notes else "")


class NodeLayout(NamedTuple):
    overrides: str  # that turn the recipe into this layout, as they are typed
    trainer_gpus: int
    generator_gpus: int
    plan: MemoryPlan


def node_layouts(work: Workload) -> dict[str, NodeLayout]:
    """Plan a recipe that samples on one node's GPUs both `colocated` and `split`, if both are possible."""
    cluster = work.cluster
    trainer = work.layout
    tp_size = cluster.generator.tensor_parallel
    gpus = trainer.workers + (0 if cluster.colocate else cluster.generator.replicas * tp_size)
    each = gpus / 2 if cluster.colocate else gpus  # for the trainer and for the generator, the other way
    shards = each / (trainer.workers / trainer.shards)
    replicas = each / tp_size
    samples_on_node = work.sharded and work.on_gpu and not work.config.is_offline and gpus <= NODE_GPUS
    if not samples_on_node or shards % 1 or replicas % 1:
        return {}
    other: Overrides = {"cluster.colocate": not cluster.colocate, _SHARDS: int(shards)}
    other["cluster.generator.replicas"] = int(replicas)
    if trainer.expert_parallel > 1:  # over all the shards, as far as the experts divide, a teacher's too
        other[EXPERT_PARALLEL] = math.gcd(max(expert_degrees(work)), int(shards) * trainer.context_parallel)
    if trainer.offload is True:
        other["cluster.trainer.offload"] = "auto"
    layouts = {}
    for overrides in ({}, other):
        try:
            changed = work.overridden(overrides)
            plan = plan_memory(changed)
        except (ValidationError, SetupError):
            return {}
        name = "colocated" if changed.cluster.colocate else "split"
        generating = changed.cluster.generator.replicas * tp_size
        layouts[name] = NodeLayout(_as_typed(overrides), changed.layout.workers, generating, plan)
    return layouts


def advised_layout(layouts: dict[str, NodeLayout], max_staleness: int) -> tuple[str | None, str]:
    """Return the name of the better layout, if any fits, and the reason."""
    fitting = [name for name, layout in layouts.items() if layout.plan.fits]
    if len(fitting) < 2:
        return (fitting[0], "only it fits") if fitting else (None, "neither fits")
    if not max_staleness:
        return "colocated", "without a lag, each half of a split node waits for the other"
    recomputing = [name for name, layout in layouts.items() if layout.plan.activation_checkpointing]
    if recomputing == ["split"]:
        return "colocated", "on fewer GPUs, the trainer would have to recompute its activations"
    return "split", "the lag lets training go on while long completions and tools hold the generator up"
