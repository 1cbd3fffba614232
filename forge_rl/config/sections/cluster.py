"""`cluster`: how the trainer and the generator are laid out on the devices of a Ray cluster."""

import math
import re
from typing import Annotated, Any, Literal

from pydantic import Field

from forge_rl.config.sections.base import Faults, Section, Text
from forge_rl.config.sections.trainer import ROW_MULTIPLE


def row_multiple(context_parallel: int) -> int:
    """Return what a row's length must be a multiple of. FP8 needs multiples of 16 on each worker."""
    return math.lcm(ROW_MULTIPLE, 16 * context_parallel)


class TrainerLayout(Section):
    replicas: int = Field(default=1, ge=1)
    """The data-parallel copies of the sharded model."""
    shards: int = Field(default=1, ge=1)
    """The workers over which FSDP spreads weights, gradients and optimiser state."""
    tensor_parallel: int = Field(default=1, ge=1)
    """The workers, on one node, that split each matrix product."""
    context_parallel: int = Field(default=1, ge=1)
    """The workers that split each row, for long sequences. They also shard the weights."""
    expert_parallel: int = Field(default=1, ge=1)
    """The workers, among those that shard the weights, that each hold some of a mixture's experts."""
    offload: bool | Literal["auto"] = "auto"
    """With `colocate`, keep Adam's state in main memory while the generator has the GPU."""
    gathered_blocks: Annotated[int, Field(ge=0)] | Literal["auto"] = "auto"
    """How many blocks FSDP keeps unsharded between the rows of an update. `auto` is all that fit a GPU."""

    @property
    def workers(self) -> int:
        return self.replicas * self.weight_shards * self.tensor_parallel

    @property
    def weight_shards(self) -> int:
        """The workers over which FSDP spreads one copy of the weights."""
        return self.shards * self.context_parallel

    def __str__(self) -> str:
        sizes = {"replicas": self.replicas, "shards": self.shards}
        if self.context_parallel > 1:
            sizes["context parallel"] = self.context_parallel
        sizes["tensor parallel"] = self.tensor_parallel
        experts = f", with experts split over {self.expert_parallel}" if self.expert_parallel > 1 else ""
        return f"{' x '.join(map(str, sizes.values()))} ({' x '.join(sizes)}){experts}"

    def check_experts(self) -> Faults:
        if self.expert_parallel > 1 and self.tensor_parallel > 1:
            yield "expert_parallel", "does not work with `tensor_parallel`. Set that to 1, and use `shards`."
        elif self.weight_shards % self.expert_parallel:
            shards = f"`shards` times `context_parallel`, which is {self.weight_shards}"
            yield "expert_parallel", f"takes its workers from the shards, so it must divide {shards}."


class GeneratorLayout(Section):
    replicas: int = Field(default=1, ge=1)
    """The engines that share the prompts. With `colocate`, the default is as many as fit."""
    tensor_parallel: int = Field(default=1, ge=1)
    """The devices, on one node, of each replica. More than 1 needs vLLM."""


class ClusterConfig(Section):
    address: Text | None = None
    """A running Ray cluster, as `auto` or `host:port`. Null starts a private, local one."""
    colocate: bool = False
    """Let trainer and generator take turns on the same devices, so that none stands idle."""
    trainer: TrainerLayout = TrainerLayout()
    generator: GeneratorLayout = GeneratorLayout()
    timeout: float = Field(default=3600.0, gt=0)
    """The time limit in seconds for any one wait on a worker."""
    join_timeout: float = Field(default=0.0, ge=0)
    """The seconds to wait for more nodes, if the cluster at `address` is too small."""
    max_restarts: int = Field(default=3, ge=0)
    """How often the run restarts itself after losing a trainer worker, with no new checkpoint between."""

    def model_post_init(self, context: Any) -> None:
        """Give a colocated generator all the trainer's devices, unless the recipe sets its replicas."""
        if self.colocate and "replicas" not in self.generator.model_fields_set:
            replicas = max(1, self.trainer.workers // self.generator.tensor_parallel)
            # Through `__dict__`, as the section is frozen, and `generator` must not count as set.
            self.__dict__["generator"] = self.generator.model_copy(update={"replicas": replicas})

    def check_address(self) -> Faults:
        if self.address is None and self.join_timeout:
            yield "join_timeout", "is for a running cluster; a private Ray has one node. Set `address`."
        if self.address is not None and not re.fullmatch(r"auto|[^/\s]+:\d+", self.address):
            yield "address", "must be `auto` or the head's `host:port`. Run this on a node of the cluster."

    def check_colocation(self) -> Faults:
        if not self.colocate:
            if self.trainer.offload is True:
                yield "trainer.offload", "makes room for a generator on its GPUs. Set `colocate: true`."
            return
        devices = f"the trainer's devices, which number {self.trainer.workers}"
        most, left_over = divmod(self.trainer.workers, self.generator.tensor_parallel)
        if left_over:
            yield "generator.tensor_parallel", f"must divide {devices}, for `colocate`. Change either."
        elif self.generator.replicas > most:
            remedy = f"Use at most {most}, or raise cluster.trainer.shards."
            yield "generator.replicas", f"with `colocate`, the generator runs on {devices}. {remedy}"
