"""What a GPU's trainer holds in main memory."""

from math import ceil

from forge_rl.sizing.expert_footprints import route_bytes, row_route_bytes
from forge_rl.sizing.workload import Parts, RowSettings, Workload
from forge_rl.system.memory import GIB
from forge_rl.weights.saving import FILE_BYTES

NODE_GPUS = 8
# Offloaded inputs are held in pages of one size, so that rows of any length use the same ones. It is a power
# of two, to which torch rounds pinned memory up.
PAGE_BYTES = 2**23
_RUNTIME = 3 * GIB  # an allowance for Python, CUDA's libraries and the compiler
_JOINING = 12  # bytes for each number of a stack: its indices in two forms, and the result in fp32


def main_memory(work: Workload, rows: RowSettings, optimiser_bytes: int = 0, cached_tokens: int = 0) -> Parts:
    """Return the parts for all the trainers of one machine. On a CPU, the footprints have them already.

    `optimiser_bytes` is the state that a trainer moves there while a colocated generator works.
    `cached_tokens` is the capacity of one generator's KV cache.
    """
    if not (work.on_gpu and work.training):
        return Parts()
    trainers = min(work.layout.workers, NODE_GPUS)
    one_input = rows.tokens // work.layout.context_parallel * work.size.hidden * work.width
    inputs = rows.offloaded_blocks * ceil(one_input / PAGE_BYTES) * PAGE_BYTES
    parts = Parts({"runtime": trainers * _RUNTIME, "offloaded activations": trainers * inputs})
    parts["optimiser"] = trainers * optimiser_bytes
    parts["files being saved"] = min(trainers * FILE_BYTES, work.size.parameters * work.width)
    parts["routes"] = _route_bytes(work, trainers, cached_tokens)
    # Nothing else is held yet while a model loads, so this part is only what that takes beyond the others.
    sizes = work.size, *work.size.teachers
    stack = max(size.experts.largest_stack * size.experts.may_be_joined for size in sizes)
    parts["joining experts"] = trainers * (_JOINING * stack + _RUNTIME) - parts.total()
    return +parts


def _route_bytes(work: Workload, trainers: int, cached_tokens: int) -> int:
    """Count the routes of the trainers, of the driver, and of any vLLM on the same machine."""
    copies = 1 + work.config.rollout.max_staleness  # the batches in flight
    if work.sharded:
        copies += 1 + trainers  # in Ray's store, and in each rank
    tokens = copies * work.step_tokens
    generator = work.cluster.generator
    if work.engine == "vllm":  # it has room for the routes of all that its cache holds
        gpus = NODE_GPUS if work.cluster.colocate else NODE_GPUS - trainers
        tokens += min(generator.replicas, gpus // generator.tensor_parallel) * cached_tokens
    return tokens * route_bytes(work) + trainers * row_route_bytes(work)
