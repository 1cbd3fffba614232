"""What a device needs for one row, in a pass with gradients or without."""

from forge_rl.models.tower import CACHE_BYTES
from forge_rl.sizing import expert_footprints
from forge_rl.sizing.shares import policy_bytes, trained_parameters
from forge_rl.sizing.size import MLP_TILES, ModelSize
from forge_rl.sizing.workload import Parts, RowSettings, Workload, dequantised_bytes

TOWER_BLOCK_WIDTHS = 20  # the numbers that a patch needs in a block, in units of its hidden size


def forward_bytes(work: Workload, size: ModelSize, rows: RowSettings) -> int:
    """Return the peak of a pass without gradients: one block's activations, or one chunk of logits."""
    block = rows.tokens * work.width * size.saved_per_layer
    load = expert_footprints.planned_load(work, size)
    block += expert_footprints.forward_bytes(work, size, load * rows.tokens)
    return max(_logit_bytes(work, size, rows), block) + tower_bytes(work, size, rows, backward=False)


def tower_bytes(work: Workload, size: ModelSize, rows: RowSettings, backward: bool = True) -> int:
    """Return what the tower adds to a row that is all images, each as large as the longest prompt."""
    tower = size.tower
    if tower is None:
        return 0
    tokens = rows.tokens * work.layout.context_parallel  # every rank encodes the whole row's
    in_one_block = work.longest_prompt * tower.patches * TOWER_BLOCK_WIDTHS * tower.hidden
    features = 2 * tokens * tower.features  # apart, and joined
    if not (backward and tower.is_trained):
        return (in_one_block + features) * work.width
    # Its blocks are checkpointed. The pixels and the projector keep about as much as eight more would.
    inputs = tokens * tower.patches * (tower.layers + 8) * tower.hidden
    return (2 * in_one_block + 2 * features + inputs) * work.width


def kept_feature_bytes(work: Workload) -> int:
    """Return the main memory in which a frozen tower's results are kept for a step."""
    tower = work.size.tower
    if tower is None or tower.is_trained:
        return 0
    config = work.config
    prompts = config.trainer.batch_size if config.is_offline else config.rollout.prompts_per_step
    sequences = prompts * (config.rollout.group_size if config.episodes else 1)
    return min(CACHE_BYTES, sequences * work.longest_prompt * tower.features * work.width)


def _logit_bytes(work: Workload, size: ModelSize, rows: RowSettings) -> int:
    return rows.head_chunk * size.vocabulary * (2 * work.width if work.config.compile else 24)


def _kept_logit_bytes(work: Workload, rows: RowSettings) -> int:
    return rows.tokens * work.size.vocabulary * work.width if rows.keeps_logits else 0


def _scan_bytes(size: ModelSize, rows: RowSettings) -> int:
    """Return what backward needs for transformers' own recurrent scan, which keeps every chunk in fp32."""
    return 12 * 4 * size.scanned * rows.tokens


def row_on_cpu(work: Workload, rows: RowSettings) -> Parts:
    """Return what a row needs on a CPU. The heap keeps what it has once held, so all the parts add up."""
    size = work.size
    width = work.width
    lora = work.config.trainer.lora
    # Compiled blocks were measured to keep 0.7 of what eager ones do.
    saved = (0.7 if work.config.compile else 1.0) * size.layers * size.saved_per_layer
    if rows.checkpointing:
        saved = size.layers * size.hidden + size.saved_per_layer
    head = 12 * size.vocabulary * rows.head_chunk + _kept_logit_bytes(work, rows)  # a chunk in several forms
    parts = Parts({"activations": int(rows.tokens * saved * width) + head + _scan_bytes(size, rows)})
    parts["activations"] += 2 * dequantised_bytes(work, work.config.compile)
    parts["activations"] += expert_footprints.kept_bytes(work, rows)
    parts["activations"] += expert_footprints.backward_bytes(work, rows)
    if work.sharded:
        # Embedding and head stay gathered, beside the block at work and the one being fetched. Each needs
        # its weights and, to be trained, their gradient and an fp32 buffer to reduce that in.
        weights = policy_bytes(work)
        trained = 2 * trained_parameters(work).gathered(work) + (0 if lora else size.end_parameters)
        parts["gathered layers"] = size.end_parameters * width + 2 * weights.gathered(work)
        parts["gathered layers"] += trained * (width + 4) + weights.gathered(work, rows.gathered_blocks)
    return parts


def _block_backward_bytes(work: Workload, rows: RowSettings, kept: int) -> int:
    """Return what one block's backward pass adds on a GPU, if a token keeps `kept` numbers in it."""
    compiled = work.config.compile
    inner = work.size.dense_inner // work.layout.tensor_parallel
    passes = 2 if rows.checkpointing else 1  # the gradients, and the recomputed activations
    # An adapter's result is held beside its layer's, and so is the gradient of each.
    adapters = (6 if compiled and not rows.tiled else 3) * inner if work.config.trainer.lora else 0
    per_token = passes * kept + adapters
    weights = passes  # that are dequantised at once
    if rows.tiled:
        mlp = passes * (2 if compiled else 4) * inner + adapters
        per_token -= mlp - mlp // MLP_TILES
        weights = 4  # as the tiles share the MLP's
    return rows.tokens * work.width * per_token + weights * dequantised_bytes(work, compiled)


def row_on_gpu(work: Workload, rows: RowSettings) -> Parts:
    """Return what a row needs on a GPU, at the fullest of three moments in its backward pass."""
    size = work.size
    width = work.width
    block = trained_parameters(work).gathered(work)
    weights = policy_bytes(work)
    trained = work.config.trainer.lora is None
    kept = size.kept_compiled if work.config.compile else size.kept_eager
    per_block = kept.whole + kept.split // work.layout.tensor_parallel
    # Of the offloaded inputs, one is in use and one is on its way.
    inputs = min(size.layers, size.layers - rows.offloaded_blocks + 2)
    per_token = (inputs * size.hidden if rows.checkpointing else size.layers * per_block) + 6 * size.hidden
    activations = rows.tokens * width * per_token + expert_footprints.kept_bytes(work, rows)
    head = size.vocabulary * size.hidden if trained else 0
    gathered = (
        size.end_parameters * width + weights.gathered(work, rows.gathered_blocks) if work.sharded else 0
    )
    # One device adds the head's gradient straight into the optimiser's. FSDP takes it in `width` bytes.
    direct = not work.sharded and width != 4

    logits = _logit_bytes(work, size, rows) + _kept_logit_bytes(work, rows)
    states = 4 * rows.head_chunk * size.hidden * width  # a chunk's and their gradient, each with a copy
    in_head = Parts({"activations": activations + logits + states, "gathered layers": gathered})
    in_head["gradients"] = 0 if direct else head * (4 + width)

    in_last_block = Parts({"gradients": 0 if direct else head * width, "gathered layers": gathered})
    in_last_block["activations"] = activations + _block_backward_bytes(work, rows, per_block)
    in_last_block["activations"] += max(_scan_bytes(size, rows), expert_footprints.backward_bytes(work, rows))
    if work.sharded:
        # This block and the next, which arrives in a buffer; its gradient; two buffers to reduce that.
        in_last_block["gathered layers"] += 3 * weights.gathered(work) + block * (width + 8)

    # By the time that the embedding has its gradient, the activations are gone.
    at_end = Parts({"gradients": head * width, "gathered layers": gathered})
    if work.sharded:
        at_end["gradients"] = size.end_parameters * (width + 4) + 4 * block if trained else 0
        at_end["gathered layers"] += 0 if trained else size.end_parameters * width
    return max(in_head, in_last_block, at_end, key=Parts.total)
