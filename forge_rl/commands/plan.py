"""`forge-rl plan`: what a recipe would do, and the memory that it needs. It reads no weights."""

import json
import logging
import re
from collections.abc import Iterator
from functools import partial
from itertools import groupby
from math import ceil

import torch

from forge_rl.blueprint import Blueprint
from forge_rl.chat.renderers import Renderers
from forge_rl.commands.explaining import describe_training, explained
from forge_rl.config import Config
from forge_rl.engines.build import engine_for
from forge_rl.errors import SetupError
from forge_rl.models.image_processor import ImageProcessor, has_processor
from forge_rl.recipe import ResolvedRecipe, resolve
from forge_rl.rewards.gold import NEED_ANSWER
from forge_rl.rollout.prompts import load_prompts
from forge_rl.sizing.advice import NodeLayout, advised_layout, node_layouts
from forge_rl.sizing.expert_footprints import planned_load, route_bytes
from forge_rl.sizing.memory import USABLE, MemoryPlan
from forge_rl.sizing.row_length import ADDED_BY_EPISODES, prompt_limit, prompt_room
from forge_rl.sizing.size import MLP_TILES, disk_bytes
from forge_rl.sizing.traffic import EXPERT_PARALLEL, advised_split, wire_bytes_per_token
from forge_rl.sizing.workload import PART_NAMES, Workload, gpu_engine
from forge_rl.system.hardware import Hardware, select_device
from forge_rl.system.memory import GIB

log = logging.getLogger(__name__)

ASSUMED_GPU = 80 * GIB
ASSUMED_TOKENS = {"max_prompt_tokens": 1024, "max_tokens": 2048}  # in a row of data that cannot be read


def plan(
    config: Config, gpu_memory: str | None, main_memory: str | None = None, as_json: bool = False
) -> tuple[str, bool]:
    """Return the plan, in words or as JSON, and whether the recipe fits."""
    with explained(config):
        describe_training(config)
        blueprint = blueprint_for(config, gpu_memory, main_memory)
    config = blueprint.config
    memory = blueprint.plan
    bf16 = blueprint.dtype == torch.bfloat16
    hardware = Hardware(blueprint.device, memory.capacity_bytes, bf16, memory.main_capacity_bytes)
    longest = memory.sequence_tokens - config.new_tokens
    work = Workload(config, blueprint.size, longest, blueprint.engine, hardware)
    layouts = node_layouts(work)
    if as_json:
        return json.dumps(_facts(blueprint, work, layouts), indent=2), memory.fits
    data = (_examples if config.is_offline else _sampling)(config, memory, blueprint.engine)
    sections = {
        "Model": _model(blueprint),
        "Each step": [*data, *_rows(config, memory, blueprint.size.layers)],
        f"compile: {str(config.compile).lower()}": _compiling(blueprint),
        "Processes": _processes(blueprint),
        **({"Experts": _experts(work, memory)} if work.size.experts.layers else {}),
        **({"Layouts for this node": _layouts(layouts, config)} if layouts else {}),
        "Disk": _disk(blueprint),
        "Memory in GiB, for each device": _memory(blueprint, gpu_memory),
    }
    return "\n\n".join("\n  ".join([title, *lines]) for title, lines in sections.items()), memory.fits


def blueprint_for(config: Config, gpu_memory: str | None = None, main_memory: str | None = None) -> Blueprint:
    """Return what a run would decide, if each set with a limit had a row as long as that allows."""
    if gpu_memory is not None and config.device == "cpu":
        raise SetupError("--gpu-memory is for a GPU, and this is cpu. Add device=cuda.", "device")
    engine: str = config.rollout.engine
    if gpu_memory is not None or (config.device == "cuda" and not torch.cuda.is_available()):
        capacity = _bytes(gpu_memory, "--gpu-memory") if gpu_memory else ASSUMED_GPU
        hardware = Hardware(torch.device("cuda"), capacity, True)
        engine = gpu_engine(config) if engine == "auto" else engine
    else:
        hardware = Hardware.of(select_device(config.device))
        engine = engine_for(config, hardware.device) if engine == "auto" else engine
    if main_memory is not None:
        size = _bytes(main_memory, "--main-memory")
        on_gpu = hardware.device.type == "cuda"
        hardware = (
            hardware._replace(main_memory_bytes=size) if on_gpu else hardware._replace(capacity_bytes=size)
        )
    engine = engine if config.generates else "none"
    recipe = resolve(config, merge=False)
    tasks = config.by_task().values()
    measured = [_measure(recipe, task) for task in tasks]
    longest = max(tokens + task.new_tokens for (tokens, _), task in zip(measured, tasks, strict=True))
    in_rows = any(has_images for _, has_images in measured)
    has_images = in_rows or config.asks_for_images or config.trainer.train_vision
    images = ImageProcessor(recipe.model, config.processor_kwargs) if has_images else None
    return Blueprint.of(recipe, longest - config.new_tokens, engine, hardware, images=images)


def _measure(recipe: ResolvedRecipe, config: Config) -> tuple[int, bool]:
    """Return the tokens to plan for, and whether rows have images.

    The data is read only if the recipe leaves one of the two open, and no user's code runs.
    """
    name = config.limit_name
    room = partial(prompt_room, config, recipe.model.config)
    has_limits = all(getattr(data, name) for data in config.data_sets().values())
    names_images = any(data.image_field for data in config.data_sets().values())
    if has_limits and (names_images or config.asks_for_images or not has_processor(recipe.model)):
        return room(0), names_images
    needs_answer = any(reward.builtin in NEED_ANSWER for reward in config.rewards)
    try:
        prompts = load_prompts(config, Renderers(config, recipe.model), needs_answer)
    except SetupError as error:  # a plan may be made far from the data, with nothing but config.json
        if has_limits:
            log.warning(
                f"The data cannot be read, so this plan is for rows without images. The cause: {error}"
            )
            return room(0), False
        assumed = room(ASSUMED_TOKENS[name])
        log.warning(
            f"The data cannot be measured, so this plan is for rows of {assumed:,} tokens. "
            f"Set data.{name} to plan for others. The cause: {error}"
        )
        return assumed, names_images
    added = ADDED_BY_EPISODES if config.episodes else 0
    longest = room(0) if has_limits else max(prompts.longest, room(prompts.longest + added))
    return longest, prompts.has_images


def _bytes(text: str, option: str) -> int:
    """Parse a size such as 80GB. Makers of GPUs count in powers of two, whichever unit they print."""
    match = re.fullmatch(r"(\d+\.?\d*) *([GM])I?B?", text.strip().upper())
    if not (match and float(match[1])):
        raise SetupError(f"{option} {text} is not a size with a unit. Write it as 80GB or 81559MiB.")
    return int(float(match[1]) * {"M": 2**20, "G": GIB}[match[2]])


def _facts(blueprint: Blueprint, work: Workload, layouts: dict[str, NodeLayout]) -> dict[str, object]:
    plan = blueprint.plan
    return {
        "fits": plan.fits,
        "shortfall": blueprint.shortfall,
        "device": blueprint.device.type,
        "dtype": str(blueprint.dtype).removeprefix("torch."),
        "engine": blueprint.engine,
        "parameters": blueprint.size.parameters,
        "tasks": {
            name: {"weight": blueprint.config.task_weights[name]}
            | task.rollout.model_dump(include={"prompts_per_step", "group_size", "max_new_tokens"})
            for name, task in blueprint.config.by_task().items()
            if name
        },
        "row_tokens": plan.row_tokens,
        "activation_checkpointing": plan.activation_checkpointing,
        "offloaded_blocks": plan.offloaded_blocks,
        "gathered_blocks": plan.gathered_blocks,
        "offload": plan.offload,
        "kv_cache_sequences": plan.sequences if blueprint.config.generates else 0,
        "kv_cache_bytes": plan.kv_cache_bytes,
        "capacity_bytes": plan.capacity_bytes,
        "peak_bytes": plan.peak_bytes,
        "memory_bytes": {name: dict(parts) for name, parts in plan.footprints.items()},
        "main_memory_bytes": dict(plan.main_memory),
        "disk_bytes": disk_bytes(blueprint.config, blueprint.size, blueprint.dtype.itemsize),
        "layouts": {
            name: {"overrides": each.overrides, "fits": each.plan.fits, "peak_bytes": each.plan.peak_bytes}
            for name, each in layouts.items()
        },
        "advised_layout": advised_layout(layouts, blueprint.config.rollout.max_staleness)[0],
        "advised_expert_parallel": advised_split(work, plan).degree,
    }


def _layouts(layouts: dict[str, NodeLayout], config: Config) -> Iterator[str]:
    for name, (overrides, training, generating, plan) in layouts.items():
        at_once = (
            f"The KV caches each hold {plan.sequences:,} sequences." if plan.fits else "It does not fit."
        )
        yield f"{name}: {training} GPUs train, and {generating} generate. {at_once}"
        yield f"  {overrides or '(this recipe)'}"
    advised, reason = advised_layout(layouts, config.rollout.max_staleness)
    yield f"Advised: {advised or 'none'}, as {reason}."


def _experts(work: Workload, plan: MemoryPlan) -> Iterator[str]:
    experts = work.size.experts
    degree = work.layout.expert_parallel
    yield f"Each of {experts.layers} layers has {experts.count} experts, and a token passes {experts.k}."
    if route_bytes(work):
        yield f"For router replay, a token's routes take {route_bytes(work):,} bytes."
    if degree > 1:
        room = f"{planned_load(work, work.size)} times the tokens that an even router would send it"
        yield f"A worker runs {experts.count // degree} of them, and has room for {room}."
    if work.layout.weight_shards > 1:
        sent = wire_bytes_per_token(work, plan)
        yield f"A worker sends about {sent / 1e6:,.1f} MB to other shards for each token that it trains on."
        advised = advised_split(work, plan)
        if advised.degree != degree:
            yield f"Advised: {EXPERT_PARALLEL}={advised.degree}, for {advised.wire_bytes / 1e6:,.1f} MB."


def _disk(blueprint: Blueprint) -> Iterator[str]:
    needed = disk_bytes(blueprint.config, blueprint.size, blueprint.dtype.itemsize)
    yield f"Checkpoints, exports and the final model take up to {needed / GIB:,.1f} GiB in the run folder."
    if blueprint.config.data.epochs and blueprint.config.checkpoint.export_every:
        yield f"That counts the exports of {blueprint.config.steps:,} steps, and data.epochs may give more."


def _model(blueprint: Blueprint) -> Iterator[str]:
    config = blueprint.config
    size = blueprint.size
    lora = config.trainer.lora
    dtype = str(blueprint.dtype).removeprefix("torch.")
    if config.trainer.precision == "fp8":
        dtype += ", with FP8 matrix products"
    yield f"{blueprint.model}: {size.parameters:,} parameters in {size.layers} blocks, computed in {dtype}."
    for teacher, its_size in zip(blueprint.teachers.values(), size.teachers, strict=True):
        yield f"Its teacher, {teacher}, has {its_size.parameters:,}."
    if lora:
        frozen = "frozen, and the blocks are held in NF4" if config.trainer.has_nf4_base else "frozen"
        yield f"Those are {frozen}. LoRA of rank {lora.rank} trains {size.trained(lora):,} more."
        in_experts = size.trained_in_experts(lora)
        if in_experts:
            yield f"Of those, {in_experts:,} adapt experts, at an `expert_rank` of {lora.rank_of_experts}."


def _examples(config: Config, plan: MemoryPlan, engine: str) -> Iterator[str]:
    rows = f"{config.batch_size:,} {'pairs' if config.algorithm.trains_on_pairs else 'examples'}"
    yield f"{config.algorithm.name} makes 1 update of {rows}, each of up to {plan.longest_example:,} tokens."
    if config.generates:
        yield f"For evaluations, the {engine} engine's KV cache holds {plan.sequences:,} sequences."
    else:
        yield "Nothing is sampled, so no generator starts."


def _sampling(config: Config, plan: MemoryPlan, engine: str) -> Iterator[str]:
    rollout = config.rollout
    trainer = config.trainer
    limit = config.new_tokens
    tasks = config.by_task()
    lag = rollout.max_staleness
    completions = sum(task.batch_size * task.rollout.group_size for task in tasks.values())
    updates = trainer.minibatches * trainer.epochs
    for name, task in tasks.items():
        group = task.rollout.group_size
        share = config.task_weights[name] / sum(config.task_weights.values())
        if name:
            yield f"The task {name} has {share:.0%} of the loss:"
        indent = "  " if name else ""
        room = plan.sequence_tokens - task.new_tokens
        yield f"{indent}{task.batch_size:,} prompts x {group} = {task.batch_size * group:,} completions."
        yield f"{indent}Each has up to {task.new_tokens:,} tokens, after a prompt of up to {room:,}."
    if any(plan.sequence_tokens - task.new_tokens < prompt_limit(task, unset=0) for task in tasks.values()):
        yield "A longer prompt would be refused: the context or the row has no room for it."
    rounds = config.algorithm.dynamic_rounds
    if rounds > 1:
        yield f"Dynamic sampling may take up to {rounds} such batches to fill the step."
    yield f"The {engine} engine's KV cache holds {plan.sequences:,} sequences of that full length."
    if plan.sequences < plan.sequences_wanted:
        yield f"More memory would let it hold {plan.sequences_wanted:,}, and generate faster."
    each = "about " if rollout.prompts_per_step % trainer.minibatches else ""
    each += f"{completions // trainer.minibatches:,} completions"
    yield f"{config.algorithm.name} makes {updates} update{'s' if updates > 1 else ''} of {each}."
    if lag:
        overlap = ", and overlaps it" if config.overlaps else ""
        yield f"Sampling lags training by {lag} step{'s' if lag > 1 else ''}{overlap}."
    if rollout.partial:
        yield f"A completion is sampled in up to {lag} slices of {ceil(limit / lag):,} tokens."


def _rows(config: Config, plan: MemoryPlan, layers: int) -> Iterator[str]:
    checkpointing = "with" if plan.activation_checkpointing else "without"
    yield f"It trains on rows of {plan.row_tokens:,} tokens, {checkpointing} activation checkpointing."
    if plan.tiled:
        yield f"Each MLP takes a row in {MLP_TILES} tiles."
    if plan.offloaded_blocks:
        yield f"The inputs of {plan.offloaded_blocks} of the {layers} blocks wait in main memory."
    if config.cluster and (parts := config.cluster.trainer.context_parallel) > 1:
        yield f"{parts} workers split each row, and take {plan.row_tokens // parts:,} tokens each."
    if plan.gathered_blocks:
        yield f"{plan.gathered_blocks} of the {layers} blocks stay gathered from row to row."
    if config.data.epochs:
        yield f"With data.epochs={config.data.epochs:g}, the number of steps follows from the data's size."
    else:
        yield f"{config.steps:,} steps train on {config.steps * config.batch_size:,} prompts in all."


def _compiling(blueprint: Blueprint) -> Iterator[str]:
    """Say what the flag will do for each consumer."""
    config = blueprint.config
    gpu = blueprint.device.type == "cuda"
    blocks = "each block is compiled, and the log-prob head"
    compiled = {"trainer": f"{blocks} with its gradient"}
    if config.algorithm.has_reference:
        compiled["reference"] = blocks
    compiled |= dict.fromkeys(blueprint.teachers, blocks)
    if blueprint.engine == "vllm":
        compiled["vllm engine"] = "vLLM compiles its kernels" + (", and captures CUDA graphs" if gpu else "")
    if blueprint.engine == "torch":
        graph = ", and captured as a CUDA graph if the model allows it" if gpu else ""
        compiled["torch engine"] = f"the decode step is compiled{graph}"
    if blueprint.reward_models:
        compiled["reward model"] = "each block is compiled, for up to three shapes"
    for consumer, description in compiled.items():
        uses_flex = gpu and consumer not in ("vllm engine", "reward model")
        eager = "eager, but for the attention kernel" if uses_flex else "eager"
        yield f"{consumer}: {description if config.compile else eager}"


def _processes(blueprint: Blueprint) -> Iterator[str]:
    cluster = blueprint.config.cluster
    unit = "GPU" if blueprint.device.type == "cuda" else "CPU worker"
    if cluster is None:
        yield f"One process does everything, on {'GPU 0' if unit == 'GPU' else 'the CPU'}."
        return
    first = 0
    for name, bundles in groupby(blueprint.config.bundles(), key=lambda bundle: bundle[0]):
        count = sum(size for _, size in bundles)
        if name == "trainer":
            name += f", a process each: {cluster.trainer}"
        numbers = f"{first}-{first + count - 1}" if count > 1 else first
        yield f"{unit} {numbers}: {name}"
        first += count
    if cluster.colocate:
        generator = f"{cluster.generator.replicas} x {cluster.generator.tensor_parallel}"
        yield f"The generator takes turns with the trainer there: {generator} (replicas x tensor parallel)."
    if blueprint.plan.offload:
        yield "Meanwhile the optimiser's state waits in main memory."
    yield f"That is {first} {unit}s, and Ray chooses which is which."
    yield "Data and reward functions stay in the driver."


def _memory(blueprint: Blueprint, gpu_memory: str | None) -> Iterator[str]:
    plan = blueprint.plan
    columns = plan.footprints
    rows = {name: [parts[name] for parts in columns.values()] for name in PART_NAMES}
    rows["total"] = [parts.total() for parts in columns.values()]
    yield f"{'':20}" + "".join(f"{name:>14}" for name in columns)
    for part, values in rows.items():
        if any(values):
            yield f"{part:20}" + "".join(f"{f'{value / GIB:.2f}' if value else '-':>14}" for value in values)
    if blueprint.device.type == "cuda":
        parts = ", ".join(f"{name} {size / GIB:.1f}" for name, size in plan.main_memory.items())
        yield f"Main memory holds {plan.main_memory.total() / GIB:.1f} more on a trainer's machine: {parts}."
        yield "These are estimates: none has been measured on a GPU."
        assumed = gpu_memory is not None or not torch.cuda.is_available()
        if assumed and gpu_memory is None:
            yield f"They assume a GPU of {ASSUMED_GPU // GIB} GB. Give yours with --gpu-memory."
        if assumed:
            yield "The GPU must be of compute capability 7.5 or later. A T4 or an RTX 20 computes in fp16."
    elif plan.neighbours:
        yield f"The {sum(plan.neighbours.values())} workers share this machine's memory, so theirs adds up."
    elif blueprint.config.cluster is not None:
        yield "Workers on one machine share its memory, so add theirs up."
    needed = plan.needed_bytes / USABLE / GIB
    capacity = plan.capacity_bytes / GIB
    if blueprint.shortfall:
        yield from blueprint.shortfall.splitlines()
    elif 0 < plan.gathered_blocks < blueprint.size.layers:
        yield f"It fits in {capacity:.1f} GiB, and gathered blocks take all that is to spare."
    elif 1 < plan.sequences < plan.sequences_wanted and not plan.vllm_setting:
        yield f"It fits in {capacity:.1f} GiB, and the KV cache takes all that is to spare."
    else:
        yield f"It fits: with a margin, it needs a device of {needed:.1f} GiB, and has {capacity:.1f}."
