"""What a device holds at its fullest, part by part, for a workload and given sizes."""

from forge_rl.models.merging import MERGED_AT_ONCE
from forge_rl.sizing import expert_footprints
from forge_rl.sizing.row_footprints import (
    TOWER_BLOCK_WIDTHS,
    forward_bytes,
    kept_feature_bytes,
    row_on_cpu,
    row_on_gpu,
    tower_bytes,
)
from forge_rl.sizing.shares import base_bytes, parameters_of, trained_parameters
from forge_rl.sizing.size import KEPT_PROMPTS
from forge_rl.sizing.workload import Parts, RowSettings, Workload, dequantised_bytes
from forge_rl.system.memory import GIB
from forge_rl.weights.transfer import BUCKET_BYTES

_VLLM_WORKSPACE = {"cpu": GIB // 2, "cuda": 2 * GIB}  # its activations and graphs, which sleep does not free
_VLLM_STEP_TOKENS = 16384  # the most that it takes by default
_PREFILL_TOKENS = 2048  # which keep a GPU busy
_RUNTIME = {"cpu": int(0.6 * GIB), "cuda": 0}  # Python and the libraries, where they share the memory


def footprints(
    work: Workload, rows: RowSettings, cache_bytes: int, sequences: int, offload: bool = False
) -> dict[str, Parts]:
    """Return the parts by phase on a shared device, or else by kind of worker. The trainer's come first."""
    config = work.config
    runtime = Parts({"runtime": _RUNTIME[work.hardware.device.type]})
    state = _trainer_state(work) if work.training else Parts()
    own_rows = rows._replace(tokens=rows.tokens // work.layout.context_parallel)
    update = _update(work, own_rows)
    awake, sampling = _generator(work, rows, cache_bytes, sequences)
    generating = awake + sampling
    scorers = [Parts({"reward models": count * work.width}) for count in work.size.reward_numbers]
    apart = {}
    if work.sharded:
        # Weights leave a bucket at a time, gathered and then joined. Main memory also holds the copies
        # that Ray sends, but by then the update has freed its own.
        bucket = min(BUCKET_BYTES, work.size.parameters * 4)
        update["transfer buffers"] = max(0, 5 * bucket - update.total())
        layer = max(work.size.largest_weight, work.size.vocabulary * work.size.hidden) * work.width
        if scorers:
            apart["reward model"] = runtime + max(scorers, key=Parts.total)
        if not (work.cluster.colocate and work.on_gpu):  # taking turns frees no main memory
            workers = {"trainer": runtime + state + update}
            if config.generates:
                workers["generator"] = runtime + _workspace(work) + generating
            if config.generates and work.vllm_fills_gpu:
                # vLLM gets a layer, copies it and converts the copy, while the next bucket arrives.
                workers["generator"]["transfer buffers"] = 3 * max(bucket, layer) + bucket
            return workers | apart
        # The largest layer is a bucket of its own: gathered, joined, and the generator's copy. An ordinary
        # bucket may be on its way beside it.
        generating["transfer buffers"] = 3 * max(bucket, layer) + 2 * bucket
    always = sum([] if work.sharded else scorers, runtime + state + _workspace(work))
    if not config.generates:
        return {"training": always + update}
    generating += always
    if not work.training:
        return {"generating": generating}
    if offload:
        del generating["optimiser"]
    if config.is_offline or not config.has_rewards:  # an evaluation's loss runs beside the generator
        generating["activations"] += forward_bytes(work, work.size, own_rows)
        generating["gathered layers"] += update["gathered layers"]
    # Between batches the torch engine keeps only its own weights. vLLM keeps nothing, but only on a GPU.
    asleep = Parts({"generator's weights": awake["generator's weights"]})
    if work.engine == "vllm":
        asleep = Parts() if work.on_gpu else awake
    return {"training": always + update + asleep, "generating": +generating} | apart


def prefill_tokens(rows: RowSettings) -> int:
    """Return the most tokens of prompts that the torch engine computes at once."""
    return min(rows.tokens, _PREFILL_TOKENS)


def engine_bytes(work: Workload) -> int:
    """Return what the engine holds while it is awake, apart from its KV cache."""
    return _engine_weights(work) + _workspace(work).total()


def _merging_bytes(work: Workload) -> int:
    """Return what it takes to merge an adapter into its weight, beside the weight that was merged before."""
    if work.config.trainer.lora is None:
        return 0
    weights = 3 if work.nf4 else 2
    return weights * work.size.largest_weight * work.width + 16 * MERGED_AT_ONCE


def _workspace(work: Workload) -> Parts:
    return Parts({"runtime": _VLLM_WORKSPACE[work.hardware.device.type] if work.engine == "vllm" else 0})


def _engine_weights(work: Workload) -> int:
    """Return the bytes of the engine's own weights. The torch engine can use the trainer's."""
    if work.engine == "torch" and work.training and not work.sharded:
        return 0
    if work.engine == "torch" and work.nf4 and not work.training:  # as the run had it, with its adapters
        others = work.size.end_parameters + work.size.trained(work.config.trainer.lora)
        return base_bytes(work).total + others * work.width
    size = work.size
    block_width = 1 if work.config.rollout.precision == "fp8" else work.width
    weights = size.block_parameters * block_width + size.end_parameters * work.width
    return (weights + _drafter_parameters(work) * work.width) // work.cluster.generator.tensor_parallel


def _drafter_parameters(work: Workload) -> int:
    """Return the size of vLLM's drafter. A head is taken to be one block of the policy."""
    size = work.size
    rollout = work.config.rollout
    block = size.block_parameters // size.layers
    if size.draft_model:
        return size.draft_model.parameters
    if rollout.drafts_with_own_head:
        return block
    return block + size.end_parameters if rollout.speculation.get("model") else 0


def _generator(work: Workload, rows: RowSettings, cache_bytes: int, sequences: int) -> tuple[Parts, Parts]:
    """Return what the generator holds while it is awake, and what it adds while it samples."""
    size = work.size
    awake = Parts({"generator's weights": _engine_weights(work), "KV cache": cache_bytes})
    sampling = Parts()
    if work.engine == "torch":
        awake["KV cache"] += KEPT_PROMPTS * 4 * size.state_per_sequence
        awake["routes"] = sequences * work.sequence_tokens * expert_footprints.route_bytes(work)
    else:  # those of one step, in 32 bits
        awake["routes"] = 4 * _VLLM_STEP_TOKENS * expert_footprints.route_bytes(work)
    if work.engine == "torch" and work.on_gpu:
        # The CUDA graph keeps each slot's logits. Prompts are computed a piece at a time.
        awake["activations"] = 8 * sequences * size.vocabulary
        piece = prefill_tokens(rows)
        mask = 3 * min(piece * work.sequence_tokens, 2**25)
        sampling["activations"] = piece * work.width * size.saved_per_layer + mask
        sampling["activations"] += expert_footprints.forward_bytes(work, size, piece)
    elif work.engine == "torch":  # it packs a copy of the weights, unless it runs the trainer's adapters
        runs_adapters = (work.training or work.nf4) and not work.sharded and work.config.trainer.lora
        if (work.hardware.bf16 or work.width == 4) and not runs_adapters:
            sampling["generator's weights"] = size.parameters * work.width
    if work.engine == "torch":
        sampling["activations"] += tower_bytes(work, size, rows, backward=False)
    if work.engine == "vllm" and size.tower is not None:  # it encodes as many images at once as fit a step
        tokens = max(work.longest_prompt, min(sequences * work.longest_prompt, _VLLM_STEP_TOKENS))
        numbers = size.tower.patches * TOWER_BLOCK_WIDTHS * size.tower.hidden + size.tower.features
        sampling["activations"] += tokens * numbers * work.width
    if work.engine == "torch" and not work.sharded:
        sampling["activations"] += dequantised_bytes(work, compiled=False)
    if work.on_gpu and work.training and not work.sharded:  # the best model is saved after its evaluation
        sampling["activations"] = max(sampling["activations"], _merging_bytes(work))
    return awake, sampling


def _own_trained(work: Workload) -> int:
    """Return how many parameters one trainer device trains."""
    size = work.size
    ends = 0 if work.config.trainer.lora else size.end_parameters - size.frozen_tower
    return ends // work.layout.weight_shards + trained_parameters(work).held(work)


def _trainer_state(work: Workload) -> Parts:
    """Return what a trainer's device holds all the time."""
    size = work.size
    trainer = work.config.trainer
    shards = work.layout.weight_shards
    trained = _own_trained(work)
    moments = size.moment_bytes(trainer) * trained // size.trained(trainer.lora)
    state = Parts({"master weights": 4 * trained, "optimiser": moments})
    # FSDP casts the master weights as it gathers them. In one process, fp32 needs no second copy.
    if not work.sharded and work.width != 4:
        state["weights"] += trained * work.width
    if trainer.lora:
        state["weights"] += size.end_parameters * work.width // shards + base_bytes(work).held(work)
    else:
        tower = size.frozen_tower // shards  # which one device holds only once
        state["weights"] += tower * work.width
        if work.config.algorithm.has_reference:
            state["reference"] = (trained + (tower if work.sharded else 0)) * work.width
    if not work.on_gpu:
        state["image features"] = kept_feature_bytes(work)
    for teacher in size.teachers:
        held = teacher.end_parameters // shards + parameters_of(teacher).held(work)
        state["teacher"] += held * work.width
    return state


def _update(work: Workload, rows: RowSettings) -> Parts:
    """Return what an update adds to the trainer's state, or the teacher's pass before it if that is more."""
    update = Parts({"gradients": 4 * _own_trained(work), "routes": expert_footprints.row_route_bytes(work)})
    update += (row_on_gpu if work.on_gpu else row_on_cpu)(work, rows)
    update["activations"] += tower_bytes(work, work.size, rows)
    if work.on_gpu:
        update = max(update, Parts({"activations": _merging_bytes(work)}), key=Parts.total)
    if not work.size.teachers:
        return update
    teacher = max(work.size.teachers, key=lambda size: size.parameters)  # they take turns
    teaching = Parts({"activations": forward_bytes(work, teacher, rows)})
    if work.sharded:  # the ends, a block at work, and the next in two buffers
        gathered = 2 * teacher.end_parameters + 3 * parameters_of(teacher).gathered(work)
        teaching["gathered layers"] = gathered * work.width
    return max(update, teaching, key=Parts.total) if work.on_gpu else update + teaching
