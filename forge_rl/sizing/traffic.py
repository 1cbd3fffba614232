"""The bytes that a trainer's rank sends for a row, and the split of experts with which they are fewest."""

from typing import NamedTuple

from forge_rl.sizing.memory import MemoryPlan, plan_memory
from forge_rl.sizing.shares import policy_bytes, trained_parameters
from forge_rl.sizing.workload import Workload

EXPERT_PARALLEL = "cluster.trainer.expert_parallel"
_WORTH_CHANGING = 1.5  # the ratio of bytes, below which other costs may decide


def wire_bytes_per_token(work: Workload, plan: MemoryPlan) -> int:
    """Return what a rank sends for each of its tokens, to shard the policy and any reference.

    That leaves out what an update sends only once, such as the blocks that stay gathered.
    """
    size = work.size
    layout = work.layout
    references = int(work.config.algorithm.has_reference)

    def sent(dense: int, experts: int) -> float:
        return dense * (1 - 1 / layout.weight_shards) + experts * (1 - 1 / work.expert_shards)

    weights = policy_bytes(work)
    gather = sent(*weights.gathered_parts(work, size.layers))
    gather -= sent(*weights.gathered_parts(work, plan.gathered_blocks))
    dense, experts = trained_parameters(work).gathered_parts(work, size.layers)
    ends = 0 if work.config.trainer.lora else size.end_parameters - size.frozen_tower
    by_row = (2 + references) * gather + 4 * sent(dense + ends, experts)

    # At most, a token goes to as many ranks as it has experts. It goes out and back in forward and in
    # backward, and again in the recomputation, of which the compiler drops the way back.
    ranks = min(size.experts.k, layout.expert_parallel) * (1 - 1 / layout.expert_parallel)
    trips = (5 if work.config.compile else 6) + 2 * references
    exchange = size.experts.layers * trips * ranks * size.hidden * work.width
    return round(by_row * layout.context_parallel / plan.row_tokens + exchange)


def expert_degrees(work: Workload) -> list[int]:
    """Return the degrees above 1 that the policy's and the teachers' experts allow, in ascending order."""
    if work.layout.tensor_parallel > 1:
        return []
    teachers = [each.experts for each in work.size.teachers if each.experts.layers]
    return [n for n in work.size.experts.degrees if all(n in each.degrees for each in teachers)]


class ExpertSplit(NamedTuple):
    degree: int
    wire_bytes: int  # for a token


def advised_split(work: Workload, plan: MemoryPlan) -> ExpertSplit:
    """Return the degree that fits and sends least, or the recipe's own if that is nearly as good."""
    own = ExpertSplit(work.layout.expert_parallel, wire_bytes_per_token(work, plan))
    better = []
    for degree in (1, *expert_degrees(work)):
        if degree == own.degree or work.layout.weight_shards % degree:
            continue
        changed = work.overridden({EXPERT_PARALLEL: degree})
        its_plan = plan_memory(changed)
        wire_bytes = wire_bytes_per_token(changed, its_plan)
        if its_plan.fits and _WORTH_CHANGING * wire_bytes < own.wire_bytes:
            better.append(ExpertSplit(degree, wire_bytes))
    return min(better, key=lambda split: split.wire_bytes, default=own)
