"""Choosing the length of a row, the savings of memory and the size of the KV cache, so that all fits."""

import json
import sys
import zlib
from bisect import bisect_left
from dataclasses import dataclass, field, replace
from math import ceil

from forge_rl.config import TrainerLayout
from forge_rl.errors import SetupError
from forge_rl.sizing.cache import cache_per_sequence, sequences_wanted, users_cache
from forge_rl.sizing.footprints import engine_bytes, footprints, prefill_tokens
from forge_rl.sizing.main_memory import main_memory
from forge_rl.sizing.row_choices import row_choices, with_savings
from forge_rl.sizing.shares import policy_bytes
from forge_rl.sizing.size import ModelSize
from forge_rl.sizing.workload import Parts, RowSettings, Workload
from forge_rl.system.memory import GIB

USABLE = 0.9  # of a device's memory; the rest is for a GPU's runtime and for fragmentation
_WORTH_OFFLOADING = 1.25  # the gain in sequences at once, for which the optimiser's state moves at each step


@dataclass(frozen=True)
class MemoryPlan:
    """The chosen sizes, and the memory that they need. Bytes are for one device."""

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
    gathered_blocks: int = 0  # that FSDP keeps whole from row to row
    vllm_setting: str | None = None  # the argument by which the user has sized vLLM's cache
    longest_example: int = 0  # for SFT and DPO, a prompt with one reply
    offload: bool = False  # the optimiser's state waits in main memory while a colocated generator works
    offloaded_blocks: int = 0  # the first blocks, whose checkpointed inputs wait in main memory
    tiled: bool = False  # the MLPs take a part of the row at a time
    keeps_logits: bool = False  # of a whole row, for backward
    prefill_tokens: int = 2048  # of prompts, that the torch engine computes at once
    main_memory: Parts = field(default_factory=Parts)  # beside a GPU, for all the trainers of a machine
    main_capacity_bytes: int = sys.maxsize
    choices: dict[str, int] = field(default_factory=dict)  # that can change rounding, which a run stores
    departs: bool = False  # from the choices that a resumed run has stored, for lack of memory

    @property
    def peak_bytes(self) -> int:
        return max(parts.total() for parts in self.footprints.values())

    @property
    def needed_bytes(self) -> int:
        """The bytes that must fit into the usable share of a device, with all neighbours."""
        needs = {name: parts.total() for name, parts in self.footprints.items()}
        if self.vllm_setting == "gpu_memory_utilization":
            # The user has chosen the margin for vLLM's share, so ours is for the rest alone.
            for name in (name for name, parts in self.footprints.items() if parts["KV cache"]):
                needs[name] -= ceil((1 - USABLE) * self.engine_bytes)
        return sum(count * needs[kind] for kind, count in self.neighbours.items()) or max(needs.values())

    @property
    def fits_main_memory(self) -> bool:
        return self.main_memory.total() <= USABLE * self.main_capacity_bytes

    @property
    def fits(self) -> bool:
        fits_device = self.sequences > 0 and self.needed_bytes <= USABLE * self.capacity_bytes
        return fits_device and self.fits_main_memory

    @property
    def hopeless(self) -> bool:
        """Whether the parts whose size is known, and not estimated, already exceed the device."""
        known = {"weights", "master weights", "optimiser", "gradients"}
        known |= {"reference", "teacher", "generator's weights"}
        needs = (sum(parts[name] for name in known) for parts in self.footprints.values())
        return max(needs) > self.capacity_bytes


def plan_memory(work: Workload) -> MemoryPlan:
    """Choose the row length, the savings, what stays gathered, and the size of the KV cache.

    A resumed run keeps the choices that can change rounding, if they can be made to fit.
    """
    for size in (work.size, *work.size.teachers):
        _check_context_parallel(size, work.layout)
    planner = _Planner(work)
    if work.earlier.get("setting") != planner.setting:
        return planner.afresh()
    plan = planner.as_earlier() or planner.afresh()
    return replace(plan, departs=plan.choices != work.earlier)


class _Planner:
    def __init__(self, work: Workload) -> None:
        self._work = work
        self._usable = int(USABLE * work.hardware.capacity_bytes)
        self._per_sequence = cache_per_sequence(work)
        self._wanted = sequences_wanted(work)
        self._vllm_setting, self._given_cache = users_cache(work)
        self._choices = row_choices(work)
        # With another card, layout or engine a run rounds differently anyway, so it may as well choose anew.
        card = round(work.hardware.capacity_bytes / GIB) if work.on_gpu else None
        lengths = sorted({rows.tokens for rows in self._choices})
        facts = card, str(work.layout), work.engine, work.config.compile, work.sequence_tokens, self._wanted
        allowed = lengths, work.config.trainer.activation_checkpointing
        self.setting = zlib.crc32(json.dumps([facts, allowed]).encode())

    def afresh(self) -> MemoryPlan:
        """Return the plan with the fastest settings that leave room for the cache of one group."""
        rows = self._first_that_fits(self._choices, min(self._wanted, self._work.config.largest_group))
        return self._keeping_logits(rows, self._wanted)

    def as_earlier(self) -> MemoryPlan | None:
        """Return a plan with the stored run's rows and slots, and with further savings if those need them."""
        earlier = self._work.earlier
        rows = RowSettings(
            earlier["row_tokens"],
            earlier["head_chunk"],
            bool(earlier["checkpointing"]),
            self._choices[0].gathered_blocks,
            tiled=bool(earlier["tiled"]),
        )
        slots = earlier["slots"]
        least = slots or min(self._wanted, self._work.config.largest_group)
        rows = self._first_that_fits(with_savings(self._work, rows), least)
        plan = self._keeping_logits(rows, slots or self._wanted)
        return plan if plan.fits and plan.choices["slots"] == slots else None

    def _keeping_logits(self, rows: RowSettings, most: int) -> MemoryPlan:
        """Return the plan for these rows, which keeps their logits if nothing else needs the memory."""
        plan = self._plan(rows, most)
        if rows.checkpointing:
            return plan
        keeping = self._plan(rows._replace(keeps_logits=True), most)
        return keeping if keeping.fits and keeping.sequences == plan.sequences else plan

    def _first_that_fits(self, choices: list[RowSettings], sequences: int) -> RowSettings:
        """Return the first settings that fit, or else the last, beside a cache for that many sequences."""
        work = self._work
        choices = [self._with_least_offload(rows, sequences) for rows in choices]
        rows = next((rows for rows in choices if self._to_spare(rows, sequences) >= 0), choices[-1])
        # Workers on CPUs may share one machine's memory, so none of them takes what is to spare.
        if work.sharded and work.on_gpu and work.layout.gathered_blocks == "auto":
            blocks = max(0, self._to_spare(rows, sequences)) // policy_bytes(work).gathered(work)
            rows = rows._replace(gathered_blocks=min(work.size.layers, blocks))
        return rows

    def _with_least_offload(self, rows: RowSettings, sequences: int) -> RowSettings:
        """For `auto`, offload only the blocks that the GPU lacks room for, and that main memory can take."""
        work = self._work
        if work.config.trainer.activation_offload is True:
            return rows
        for blocks in range(rows.offloaded_blocks):
            fewer = rows._replace(offloaded_blocks=blocks)
            with_next = main_memory(work, rows._replace(offloaded_blocks=blocks + 1)).total()
            if self._to_spare(fewer, sequences) >= 0 or with_next > USABLE * work.hardware.main_memory_bytes:
                return fewer
        return rows

    def _footprints(self, rows: RowSettings, sequences: int, offload: bool = False) -> dict[str, Parts]:
        return footprints(self._work, rows, self._cache_bytes(sequences), sequences, offload)

    def _cache_bytes(self, sequences: int) -> int:
        return self._given_cache if self._vllm_setting else sequences * self._per_sequence

    def _to_spare(self, rows: RowSettings, sequences: int) -> int:
        """Return the bytes that are left on the trainer's device."""
        trainer, *_ = self._footprints(rows, sequences).values()
        return self._usable - trainer.total()

    def _room_for(self, rows: RowSettings, most: int, offload: bool) -> int:
        """Return the most sequences whose cache fits, up to `most`."""

        def overflows(sequences: int) -> bool:
            phases = self._footprints(rows, sequences, offload).values()
            return any(phase.total() > self._usable for phase in phases if phase["KV cache"])

        return bisect_left(range(1, most + 1), True, key=overflows)

    def _plan(self, rows: RowSettings, most: int) -> MemoryPlan:
        """Return the plan with these rows, and a cache for as many sequences as fit, up to `most`."""
        work = self._work
        if work.vllm_fills_gpu and self._per_sequence:  # evaluations and episodes can use all that is left
            most = self._usable // self._per_sequence
        offload = work.layout.offload is True
        if work.cluster.colocate and work.on_gpu and work.layout.offload == "auto":
            gained = self._room_for(rows, most, offload=True)
            offload = gained > _WORTH_OFFLOADING * self._room_for(rows, most, offload=False)
        if self._vllm_setting:
            sequences = self._given_cache // self._per_sequence
        else:
            sequences = max(1, self._room_for(rows, most, offload))
        phases = self._footprints(rows, sequences, offload)
        trainer, *_ = phases.values()
        offloaded_state = trainer["optimiser"] if offload else 0
        return MemoryPlan(
            sequence_tokens=work.sequence_tokens,
            row_tokens=rows.tokens,
            head_chunk=rows.head_chunk,
            activation_checkpointing=rows.checkpointing,
            sequences=sequences,
            sequences_wanted=self._wanted,
            kv_cache_bytes=self._cache_bytes(sequences),
            engine_bytes=engine_bytes(work) + self._cache_bytes(sequences),
            footprints=phases,
            capacity_bytes=work.hardware.capacity_bytes,
            neighbours=_neighbours(work),
            gathered_blocks=rows.gathered_blocks,
            vllm_setting=self._vllm_setting,
            longest_example=work.longest_prompt if work.config.is_offline else 0,
            offload=offload,
            offloaded_blocks=rows.offloaded_blocks,
            tiled=rows.tiled,
            keeps_logits=rows.keeps_logits,
            prefill_tokens=prefill_tokens(rows),
            main_memory=main_memory(work, rows, offloaded_state, sequences * work.sequence_tokens),
            main_capacity_bytes=work.hardware.main_memory_bytes,
            choices={
                "setting": self.setting,
                "row_tokens": rows.tokens,
                "head_chunk": rows.head_chunk,
                "checkpointing": rows.checkpointing,
                "tiled": rows.tiled,
                "slots": sequences if work.engine == "torch" else 0,  # vLLM forms its own batches
            },
        )


def _neighbours(work: Workload) -> dict[str, int]:
    """Count, by kind, the workers that share this machine's memory: those of a private cluster of CPUs."""
    if not work.sharded or work.cluster.address or work.on_gpu:
        return {}
    workers = {
        "trainer": work.layout.workers,
        "generator": work.config.generator_replicas * work.cluster.generator.tensor_parallel,
        "reward model": len(work.config.reward_models()),
    }
    return {kind: count for kind, count in workers.items() if count}


def _check_context_parallel(size: ModelSize, layout: TrainerLayout) -> None:
    """Check that ranks can divide the heads that tensor parallelism leaves. Several may share a KV head."""

    def works(ranks: int) -> bool:
        own = [(q // layout.tensor_parallel, k // layout.tensor_parallel) for q, k in size.head_counts]
        return all(q % ranks == 0 and (k % ranks == 0 or ranks % k == 0) for q, k in own)

    key = "cluster.trainer.context_parallel"
    if layout.context_parallel > 1 and (size.is_recurrent or not size.heads):
        raise SetupError("A recurrent layer reads its row in order, so it cannot be split. Set it to 1.", key)
    if not works(layout.context_parallel):
        possible = ", ".join(str(ranks) for ranks in range(1, size.heads + 1) if works(ranks))
        beside = f" beside tensor_parallel={layout.tensor_parallel}" * (layout.tensor_parallel > 1)
        raise SetupError(
            f"{size.heads} attention heads and {size.kv_heads} KV heads cannot be split "
            f"{layout.context_parallel} ways{beside}. Use one of {possible}.",
            key,
        )
