"""How the trainer is spread over devices."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from forge_rl.training.context import ContextGroup

if TYPE_CHECKING:  # only a cluster needs torch's sharding
    from forge_rl.training.expert_parallel import ExpertGroup


class Layout:
    """One device, which holds a whole model that is already loaded. `MeshLayout` fills in the methods."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device = device
        self.dtype = dtype  # of the computation
        self.parameter_dtype = dtype  # of the policy's own parameters
        self.rank = 0  # among the `ranks` that train on different rows
        self.ranks = 1
        self.tp_size = 1  # the ranks that tensor parallelism splits each layer over
        self.context: ContextGroup | None = None  # the ranks that split each row
        self.experts: ExpertGroup | None = None  # the ranks that share each layer's experts

    def split(self, model: PreTrainedModel) -> None:
        """Apply tensor parallelism."""

    def shard(self, root: nn.Module, blocks: Sequence[nn.Module]) -> None:
        """Apply FSDP."""

    def load(self, model: PreTrainedModel) -> None:
        """Give a wrapped model its weights."""

    @contextmanager
    def keeping_gathered(self, root: nn.Module, blocks: int) -> Iterator[None]:
        """Gather the root and that many blocks only once, for rows between which no weight changes."""
        yield

    def before_row(self, root: nn.Module, last: bool) -> None:
        """Say whether the next row is the last of its update."""

    def after_rows(self, model: PreTrainedModel) -> None:
        """Complete the gradients of an update."""

    def sum(self, tensor: Tensor) -> Tensor:
        """Return the sum over the ranks that train on different rows."""
        return tensor

    def is_first_holder(self, tensor: Tensor) -> bool:
        """Whether this rank is the first of those with the same part of the tensor, and so saves it."""
        return True
