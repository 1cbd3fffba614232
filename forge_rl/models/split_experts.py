"""Experts that are split over ranks: which models allow that, and gathering a rank's share at a time."""

from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate
from transformers import PreTrainedModel

from forge_rl.models.experts import expert_count, expert_layers, takes_indices

AXES = (
    "replica",
    "expert",
    "shard",
)  # of the mesh of split experts, in the order in which they divide a stack


def why_unsplittable(model: PreTrainedModel, degree: int) -> str | None:
    """Return why that many ranks cannot share a model's experts, with the remedy. It may be a skeleton."""
    if degree == 1:
        return None
    kind = model.config.model_type
    layers = expert_layers(model)
    if not layers:
        return f"A {kind} model has no stacked experts to split. Set it to 1, and use shards."
    for experts in layers:
        count = expert_count(experts)
        if not takes_indices(experts) or any(p.shape[:1] != (count,) for p in experts.parameters()):
            return f"The experts of a {kind} model cannot be run apart. Set it to 1, and use shards."
        if count % degree:
            return f"The model has {count} experts in a layer. Use a number that divides that."
    return None


def expert_weights(model: PreTrainedModel) -> set[str]:
    """Return the names of a plain model's tensors that expert parallelism splits. It may be a skeleton."""
    inside = {parameter for experts in expert_layers(model) for parameter in experts.parameters()}
    return {name for name, parameter in model.named_parameters() if parameter in inside}


def is_split(tensor: Tensor) -> bool:
    return isinstance(tensor, DTensor) and tensor.device_mesh.mesh_dim_names == AXES


def in_shares(stack: Tensor) -> Iterator[Tensor]:
    """Yield a split stack's experts in order, those of one rank at a time. All ranks must draw them all."""
    assert isinstance(stack, DTensor)
    group = stack.device_mesh.get_group("expert")
    own = stack.redistribute(placements=[*stack.placements[:-1], Replicate()]).to_local().contiguous()
    for owner in range(group.size()):
        share = own if owner == group.rank() else torch.empty_like(own)
        dist.broadcast(share, group=group, group_src=owner)
        yield share
