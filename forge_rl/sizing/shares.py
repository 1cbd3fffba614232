"""A trainer's share of a model's blocks: what it holds, and what it has once FSDP has gathered them."""

from math import ceil
from typing import NamedTuple

from forge_rl.sizing.size import ModelSize
from forge_rl.sizing.workload import Workload


class InBlocks(NamedTuple):
    """Parameters or bytes in all of a model's blocks. Routed experts are divided otherwise than the rest."""

    size: ModelSize
    total: int
    in_experts: int

    def held(self, work: Workload) -> int:
        """Return the shard of the device that holds most."""
        return self._dense(work) // work.layout.weight_shards + self._held_experts(work)

    def gathered(self, work: Workload, blocks: int = 1) -> int:
        """Return what a device has of that many gathered blocks, if those with experts come first."""
        dense, experts = self.gathered_parts(work, blocks)
        return dense + experts

    def gathered_parts(self, work: Workload, blocks: int) -> tuple[int, int]:
        """Return `gathered` in two parts: without the experts, and of them."""
        layers = self.size.experts.layers
        experts = self._held_experts(work) * work.expert_shards * min(blocks, layers) // max(1, layers)
        return self._dense(work) * blocks // self.size.layers, experts

    def _dense(self, work: Workload) -> int:
        return (self.total - self.in_experts) // work.layout.tensor_parallel

    def _held_experts(self, work: Workload) -> int:
        """Count whole experts. Tensor parallelism does not divide them."""
        count = self.size.experts.count
        return self.in_experts * ceil(count / work.layout.weight_shards) // count if count else 0


def parameters_of(size: ModelSize) -> InBlocks:
    """Return the parameters of a model's blocks, without any adapters."""
    return InBlocks(size, size.block_parameters, size.experts.parameters)


def trained_parameters(work: Workload) -> InBlocks:
    """Return the parameters that are trained in the policy's blocks."""
    size = work.size
    lora = work.config.trainer.lora
    if lora is None:
        return parameters_of(size)
    in_experts = size.trained_in_experts(lora)
    # Tensor parallelism leaves one of an adapter's matrices whole. Both are counted so.
    dense = (size.trained(lora) - in_experts) * work.layout.tensor_parallel
    return InBlocks(size, dense + in_experts, in_experts)


def base_bytes(work: Workload) -> InBlocks:
    """Return the bytes of the policy's blocks, without any adapters."""
    size = work.size
    total = size.block_parameters * work.width
    in_experts = size.experts.parameters * work.width
    if work.nf4:
        total += size.nf4_bytes[work.width] - size.nf4_parameters * work.width
        in_experts += size.experts.nf4_bytes[work.width] - size.experts.nf4_parameters * work.width
    return InBlocks(size, total, in_experts)


def policy_bytes(work: Workload) -> InBlocks:
    """Return the bytes of the policy's blocks as they compute, with any adapters."""
    base = base_bytes(work)
    if work.config.trainer.lora is None:
        return base
    adapters = trained_parameters(work)
    total = base.total + adapters.total * work.width
    return InBlocks(work.size, total, base.in_experts + adapters.in_experts * work.width)
