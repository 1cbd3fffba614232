"""Expert parallelism: each rank of a group holds some of every layer's experts, and tokens travel to them.

The model's own code runs on a rank's experts as if there were no others, so its parameters are plain tensors
of that size. FSDP shards those over the ranks that hold the same experts. Only the model's state dict shows
them as parts of whole stacks, which is how loading, the optimiser and checkpoints see them.
"""

from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from forge_rl.config.sections.cluster import TrainerLayout
from forge_rl.models.experts import expert_layers
from forge_rl.models.split_experts import AXES
from forge_rl.models.structure import blocks_of
from forge_rl.training.token_exchange import ExchangePlan, combine, dispatch, plan_exchange


class ExpertGroup:
    """The neighbouring ranks that hold one copy of the experts between them."""

    is_real: Tensor  # [T] for the row in progress: whether a token is more than padding

    def __init__(self, sizes: TrainerLayout, device: torch.device) -> None:
        # Only now, as other layouts also work with a torch that lacks these.
        from torch.distributed.fsdp._fully_shard._fsdp_common import ShardPlacementResult
        from torch.distributed.fsdp._fully_shard._fsdp_init import _get_mesh_info

        ranks = torch.arange(sizes.workers).view(sizes.replicas, -1, sizes.expert_parallel)
        self.mesh = DeviceMesh(device.type, ranks.mT, mesh_dim_names=AXES)
        self.name = self.mesh.get_group("expert").group_name
        self.rank = self.mesh.get_local_rank("expert")
        self.size = sizes.expert_parallel
        holders = self.mesh["replica", "shard"] if sizes.replicas > 1 else self.mesh["shard"]
        mesh_info: Any = _get_mesh_info(holders)
        self._placement = ShardPlacementResult(Shard(0), mesh_info)

    def split(self, model: PreTrainedModel, blocks_are_checkpointed: bool) -> None:
        """Leave a model on the meta device with this rank's experts, behind an exchange of tokens."""
        layers = expert_layers(model)
        for block in blocks_of(model):
            if any(module in layers for module in block.modules()):
                vars(block)["split_experts"] = [module for module in block.modules() if module in layers]
        for experts in layers:
            self._split(experts, blocks_are_checkpointed)

    def placements_in(self, block: nn.Module) -> dict[nn.Parameter, Any]:
        """Return how FSDP is to shard the parameters of a block's split experts."""
        layers = getattr(block, "split_experts", ())
        return {parameter: self._placement for experts in layers for parameter in experts.parameters()}

    def _split(self, experts: Any, is_checkpointed: bool) -> None:
        for module in experts.modules():
            for name, whole in list(module.named_parameters(recurse=False)):
                own = whole.new_empty(len(whole) // self.size, *whole.shape[1:])
                module.register_parameter(name, nn.Parameter(own, whole.requires_grad))
        experts.num_experts //= self.size
        experts.own_forward = experts.forward
        experts.forward = MethodType(_exchanging_forward, experts)
        experts.group = self
        experts.is_checkpointed = is_checkpointed
        experts.register_state_dict_post_hook(partial(_show_whole_stacks, self.mesh))


def _exchanging_forward(
    experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """Return what all the experts would, with zeros for padding. The arguments have transformers' names."""
    group = experts.group
    plan = ExchangePlan(
        *plan_exchange(top_k_index, group.is_real, experts.num_experts, group.rank, group.size, group.name)
    )

    def through_experts(hidden: Tensor, weights: Tensor) -> Tensor:
        pair_hidden, pair_experts, pair_weights = dispatch(hidden, weights, plan, group.name)
        results = experts.own_forward(pair_hidden, pair_experts, pair_weights)
        return combine(results, pair_weights, plan, len(hidden), group.name)

    if experts.is_checkpointed or not torch.is_grad_enabled():
        return through_experts(hidden_states, top_k_weights)
    # A lopsided router may send one rank all of the group's tokens. It has room for that in one layer only.
    output: Tensor = checkpoint(through_experts, hidden_states, top_k_weights, use_reentrant=False)
    return output


def _show_whole_stacks(
    mesh: DeviceMesh, experts: nn.Module, state: dict[str, Any], prefix: str, _metadata: Any
) -> None:
    """Replace a sharded layer's entries in a state dict by whole stacks, which share their memory."""
    for name, _ in experts.named_parameters():
        own = state[prefix + name].detach()
        whole = torch.empty(mesh["expert"].size() * len(own), *own.shape[1:], device="meta")
        state[prefix + name] = DTensor.from_local(
            own.to_local(), mesh, [Replicate(), Shard(0), Shard(0)], shape=whole.shape, stride=whole.stride()
        )
