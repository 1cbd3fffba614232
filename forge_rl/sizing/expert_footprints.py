"""What a mixture's experts need for one row, and the routes that a run records for replay.

A pair is a token with one of its k experts. Unless the experts are split over ranks, a row of T tokens has
T k pairs in each layer, whatever the router does.
"""

from math import ceil

from forge_rl.sizing.size import ModelSize
from forge_rl.sizing.workload import RowSettings, Workload

# The pairs that a rank of split experts must have room for, over those that an even router would give it.
BUSIEST_RANK = 4


def planned_load(work: Workload, size: ModelSize) -> int:
    """Return `BUSIEST_RANK`, or less where even a collapsed router could not send one rank that much."""
    one_expert = ceil(size.experts.count / max(1, size.experts.k))  # with every token, over its even share
    return min(BUSIEST_RANK, work.layout.expert_parallel, one_expert)


def kept_bytes(work: Workload, rows: RowSettings) -> int:
    """Return what all the routers and their experts keep for backward."""
    if rows.checkpointing:
        return 0
    experts = work.size.experts
    pairs = 0 if _are_recomputed(work) else experts.k * _kept_by_pair(work)
    return experts.layers * rows.tokens * (8 * experts.count + pairs)


def backward_bytes(work: Workload, rows: RowSettings) -> int:
    """Return what the backward pass of one layer of experts adds, with any recomputation."""
    size = work.size
    experts = size.experts
    by_pair = (3 * size.hidden + experts.projected + 2 * experts.inner) * work.width  # their gradients
    if rows.checkpointing or _are_recomputed(work):
        by_pair += _kept_by_pair(work)
    pairs = experts.k * planned_load(work, size)
    degree = work.layout.expert_parallel
    exchanged = min(degree, pairs) + min(degree, experts.k) if degree > 1 else 0  # received, and sent
    return rows.tokens * (pairs * by_pair + exchanged * size.hidden * work.width)


def forward_bytes(work: Workload, size: ModelSize, tokens: int) -> int:
    """Return the peak of one layer of experts, for that many tokens and without gradients."""
    return tokens * size.experts.k * (4 * size.hidden + size.experts.projected) * _result_width(work)


def _are_recomputed(work: Workload) -> bool:
    return work.layout.expert_parallel > 1 or work.nf4


def _result_width(work: Workload) -> int:
    """Return the bytes of a number that a product gives. With an adapter's added, it is in fp32."""
    lora = work.config.trainer.lora
    return 4 if lora and work.size.trained_in_experts(lora) else work.width


def _kept_by_pair(work: Workload) -> int:
    """Count the results of both products. Eager, their inputs and the steps between them are kept too."""
    hidden = work.size.hidden
    experts = work.size.experts
    results = (experts.projected + hidden) * _result_width(work)
    if work.config.compile:
        return results
    return (
        results + (4 * experts.inner + hidden) * _result_width(work) + (hidden + experts.inner) * work.width
    )


def route_bytes(work: Workload) -> int:
    """Return the bytes in which an engine records one token's routes, or 0 if the run replays none."""
    config = work.config
    experts = work.size.experts
    if config.rollout.router_replay is False or config.is_offline or not work.training:
        return 0
    return experts.layers * experts.k * (1 if experts.count <= 256 else 2)


def row_route_bytes(work: Workload) -> int:
    """Return the bytes of the routes in one rank's rows of an update, which are on its device together."""
    if not route_bytes(work):
        return 0
    layout = work.layout
    tokens = work.step_tokens // (work.config.trainer.minibatches * layout.replicas * layout.shards)
    return 2 * work.size.experts.layers * work.size.experts.k * tokens
