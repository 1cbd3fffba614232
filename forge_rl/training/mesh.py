"""A trainer on a mesh of workers: replicas x shards x context x tensor parallelism, and split experts."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from fnmatch import fnmatchcase
from functools import partial
from itertools import pairwise, product
from typing import Any, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from transformers import PreTrainedConfig, PreTrainedModel

from forge_rl.config import ClusterConfig, LoraConfig
from forge_rl.errors import SetupError
from forge_rl.models.loading import skeleton
from forge_rl.models.lora import target_layers
from forge_rl.training.adamw_8bit import BLOCK, has_blocks
from forge_rl.training.context import ContextGroup
from forge_rl.training.cpu_collectives import InPlaceAllGather, InPlaceReduceScatter
from forge_rl.training.expert_parallel import ExpertGroup
from forge_rl.training.layout import Layout
from forge_rl.weights.loading import WeightFiles

_STYLES = {"colwise": ColwiseParallel, "rowwise": RowwiseParallel}
# Whole on every worker, but applied to that worker's heads alone, such as Qwen3's q_norm and k_norm.
_PER_HEAD = "replicated_with_grad_allreduce"
# torch 2.14 made it public.
set_timeout = getattr(dist.distributed_c10d, "set_timeout", dist.distributed_c10d._set_pg_timeout)


def tensor_parallel_plan(model_config: PreTrainedConfig, tp_size: int) -> dict[str, str]:
    """Return the style for each pattern of module names. Refuse a model that it would split wrongly."""
    if tp_size == 1:
        return {}
    config = model_config.get_text_config()
    key = "cluster.trainer.tensor_parallel"
    plan = {name: style for name, style in (config.base_model_tp_plan or {}).items() if "*" in name}
    if not plan or set(plan.values()) - {*_STYLES, _PER_HEAD} or _has_gaps(plan, skeleton(model_config)):
        raise SetupError(
            f"A {config.model_type} model cannot be split this way. Set it to 1, and use shards.", key
        )
    layers = getattr(config, "per_layer_config", None) or [config]
    for layer, name in product(layers, ("num_attention_heads", "num_key_value_heads", "intermediate_size")):
        size = getattr(layer, name, None) or tp_size
        if size % tp_size:
            raise SetupError(f"The model's {name} is {size}. Use a number that divides it.", key)
    return plan


def check_8bit_split(model: PreTrainedModel, tp_size: int, lora: LoraConfig | None) -> None:
    """Refuse tensor parallelism that would cut a block of 8-bit moments. The model may be a skeleton."""
    styles = _styles_by_module(tensor_parallel_plan(model.config, tp_size), model)
    trained: Iterable[Any] = target_layers(model, lora).values() if lora else styles
    for layer in trained:
        if styles.get(layer) == "rowwise" and has_blocks(layer.weight):
            columns = layer.weight.shape[1]
            if columns % (BLOCK * tp_size):
                raise SetupError(
                    f"Tensor parallelism leaves rows of {columns // tp_size} numbers, and adamw_8bit needs a "
                    f"multiple of {BLOCK}. Lower cluster.trainer.tensor_parallel, or use adamw.",
                    key="trainer.optimizer.name",
                )


class MeshLayout(Layout):
    def __init__(
        self, config: ClusterConfig, files: WeightFiles, device: torch.device, dtype: torch.dtype
    ) -> None:
        super().__init__(device, dtype)
        self.parameter_dtype = torch.float32  # FSDP casts each block as it gathers it
        sizes = config.trainer
        self.tp_size = sizes.tensor_parallel
        self._files = files
        self._styles: dict[nn.Module, str] = {}  # of tensor parallelism
        shape = (sizes.replicas, sizes.weight_shards, sizes.tensor_parallel)
        mesh = init_device_mesh(device.type, shape, mesh_dim_names=("replica", "shard", "tensor"))
        # The same ranks again, by the rows that they read and by their part of each.
        self.ranks = sizes.replicas * sizes.shards
        shape = (self.ranks, sizes.context_parallel, sizes.tensor_parallel)
        rows = init_device_mesh(device.type, shape, mesh_dim_names=("row", "context", "tensor"))
        self.rank = rows.get_local_rank("row")
        self._by_rows = rows.get_group("row")
        if sizes.context_parallel > 1:
            self.context = ContextGroup(rows.get_group("context"))
        meshes = [mesh, rows]
        if sizes.expert_parallel > 1:
            self.experts = ExpertGroup(sizes, device)
            meshes.append(self.experts.mesh)
        for group in (group for each in meshes for group in each.get_all_groups()):
            set_timeout(timedelta(seconds=config.timeout), group)  # they do not inherit the default group's
        self._data = mesh["replica", "shard"] if sizes.replicas > 1 else mesh["shard"]
        self._tensor = mesh["tensor"]
        # It advises against gathering over two dimensions in turn, which only syncing and saving do.
        logging.getLogger("torch.distributed.tensor._redistribute").setLevel(logging.ERROR)

    def split(self, model: PreTrainedModel) -> None:
        styles = _styles_by_module(tensor_parallel_plan(model.config, self.tp_size), model)
        self._styles |= styles
        for module, style in styles.items():
            if style in _STYLES:
                parallelize_module(module, self._tensor, _STYLES[style](), src_data_rank=None)

    def shard(self, root: nn.Module, blocks: Sequence[nn.Module]) -> None:
        """Shard each block, and the rest as the root's, so that the head is not gathered for each chunk."""
        # Casting the inputs would round the RoPE tables that some models keep in fp32.
        precision = MixedPrecisionPolicy(self.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        shard = partial(fully_shard, mesh=self._data, mp_policy=precision, reshard_after_forward=True)
        placements = {block: self.experts.placements_in(block) for block in blocks} if self.experts else {}
        for module in (*blocks, root):
            of_experts = placements.get(module)
            sharded: Any = shard(module, shard_placement_fn=of_experts.get if of_experts else None)
            # The loss already has its one divisor, so ranks add their gradients and do not average them.
            sharded.set_gradient_divide_factor(1.0)
            sharded.set_force_sum_reduction_for_comms(True)
            if self.device.type == "cpu" and not of_experts:  # FSDP takes these for one mesh only
                sharded.set_custom_all_gather(InPlaceAllGather())
                sharded.set_custom_reduce_scatter(InPlaceReduceScatter())
        # The host waits for the device in each exchange of tokens, so FSDP cannot count on its running ahead.
        for block, following in pairwise(blocks):
            if placements.get(block):
                cast(Any, block).set_modules_to_forward_prefetch([following])

    def load(self, model: PreTrainedModel) -> None:
        self._files.fill(model, self.device)

    @contextmanager
    def keeping_gathered(self, root: nn.Module, blocks: int) -> Iterator[None]:
        kept = [module for module in root.modules() if isinstance(module, FSDPModule)][: 1 + blocks]
        for module in kept:
            module.set_reshard_after_forward(False, recurse=False)
            module.set_reshard_after_backward(False, recurse=False)
        try:
            yield
        finally:
            for module in kept:
                module.set_reshard_after_forward(True, recurse=False)
                module.set_reshard_after_backward(True, recurse=False)
                module.reshard()

    def before_row(self, root: Any, last: bool) -> None:
        """Reduce over replicas only after the last row. Shards always reduce, or gradients would pile up."""
        root.set_requires_all_reduce(last)

    def after_rows(self, model: PreTrainedModel) -> None:
        """Reduce the unsplit parameters' gradients: a sum for per-head ones, and a mean against drift."""
        if self.tp_size == 1:
            return
        style_of = {p: style for module, style in self._styles.items() for p in module.parameters()}
        for parameter in model.parameters():
            if isinstance(parameter.grad, DTensor) and style_of.get(parameter) not in _STYLES:
                gradient = parameter.grad.to_local()
                dist.all_reduce(gradient, group=self._tensor.get_group())
                if style_of.get(parameter) != _PER_HEAD:
                    gradient /= self.tp_size

    def sum(self, tensor: Tensor) -> Tensor:
        dist.all_reduce(tensor, group=self._by_rows)
        return tensor

    def is_first_holder(self, tensor: Tensor) -> bool:
        if not isinstance(tensor, DTensor):
            return dist.get_rank() == 0
        mesh = tensor.device_mesh
        copies = [axis for axis, placement in enumerate(tensor.placements) if placement.is_replicate()]
        unsplit = "tensor" not in (mesh.mesh_dim_names or ())
        return not any(map(mesh.get_local_rank, copies)) and not (unsplit and self._tensor.get_local_rank())


def _styles_by_module(plan: dict[str, str], model: PreTrainedModel) -> dict[nn.Module, str]:
    return {
        part: style
        for name, module in model.get_decoder().named_modules()
        for pattern, style in plan.items()
        if fnmatchcase(name, pattern)
        for part in _split_parts(module, style)
    }


def _has_gaps(plan: dict[str, str], model: PreTrainedModel) -> bool:
    """Whether the plan splits an attention or an MLP, but is silent about one of its parameters.

    Such a parameter, like the q_norm of GLM-4.5, may see only this rank's heads, and so get only a part
    of its gradient.
    """
    styles = _styles_by_module(plan, model)
    planned = {parameter for module in styles for parameter in module.parameters()}
    split = [module for module in model.modules() if any(child in styles for child in module.children())]
    return any(parameter not in planned for module in split for parameter in module.parameters())


def _split_parts(layer: Any, style: str) -> list[nn.Module]:
    """Return the layer, or its base and the one adapter matrix that lies on the side that is split."""
    if not hasattr(layer, "lora_A"):
        return [layer]
    return [layer.base_layer, (layer.lora_B if style == "colwise" else layer.lora_A)["default"]]
