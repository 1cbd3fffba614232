"""A language model as a function from a row to log-probs, and the order in which it is wrapped."""

import logging
from collections import UserDict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from types import MethodType
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from transformers import GradientCheckpointingLayer, PreTrainedModel

from forge_rl.compilation import CompileScope
from forge_rl.errors import SetupError
from forge_rl.models.architecture import Architecture
from forge_rl.models.experts import expert_layers, routers_of
from forge_rl.models.lora import adapted_layers
from forge_rl.models.row_tree import RowTree
from forge_rl.models.structure import Projection, blocks_of, decoder_of, tower_modules, tower_parameters
from forge_rl.models.tower import Tower
from forge_rl.sizing.memory import MemoryPlan
from forge_rl.training.attention import RowAttention
from forge_rl.training.context import ContextGroup
from forge_rl.training.head import LogprobHead, Scores
from forge_rl.training.layout import Layout
from forge_rl.training.offload import ActivationOffload
from forge_rl.training.packing import PackedRow
from forge_rl.training.routers import Routers
from forge_rl.training.tiling import tile_mlps
from forge_rl.training.token_exchange import PLAN_EXCHANGE

FP8_MULTIPLE = 16  # of every size in a matrix product, for the kernels
# A compiled backward pass recomputes with other kernels, which round otherwise. So a router's choice is kept,
# or some tokens would get the gradient of experts that they never passed. The sizes of an exchange are too.
_CHOICES = [torch.ops.aten.topk.default, torch.ops.aten.max.dim, PLAN_EXCHANGE]
_keeping_choices: Any = partial(create_selective_checkpoint_contexts, _CHOICES)
_keeping_choices.cache_hash = str(_CHOICES)  # without which the compiler would not cache the block


class RowModel(nn.Module):
    """A language model that reads packed rows. Without an `attention`, the model keeps its own."""

    def __init__(
        self,
        model: PreTrainedModel,
        attention: RowAttention | None,
        head: LogprobHead,
        recurrent: bool,
        context: ContextGroup | None = None,
        tower: Tower | None = None,
        routers: Routers | None = None,
    ) -> None:
        super().__init__()
        self.model = model
        self.attention = attention
        self.head = head
        self.recurrent = recurrent
        self.context = context
        self.tower = tower
        self.routers = routers
        self.expert_group: Any = None  # an `ExpertGroup`, if experts are split over ranks

    def forward(self, row: PackedRow) -> Scores:
        """Score each of the row's targets."""
        if self.context is not None:
            return self._forward_in_parts(row, self.context)
        # A row with one sequence needs nothing more: causal layers never look at the padding after it.
        packing: dict[str, Any] = {}
        if self.attention is not None:
            packing["attend"] = self.attention.for_row(row)
        if self.recurrent:
            packing["recurrence"] = RowTree.of(row.parents, len(row.tokens), row.tokens.device)
        hidden = _at(self._hidden(row, slice(None), **packing), row.sources)
        return self.head(hidden, row.targets, Projection.of(self.model), row.masks, row.mask_indices)

    def _forward_in_parts(self, row: PackedRow, context: ContextGroup) -> Scores:
        assert self.attention is not None
        part = context.part(len(row.tokens))
        attend = context.around(self.attention.for_row(row))
        hidden = self._hidden(row, part, attend=attend)
        sources, targets, mask_indices = context.own_targets(row)
        scores = self.head(_at(hidden, sources), targets, Projection.of(self.model), row.masks, mask_indices)
        return Scores(*(context.of_all_targets(row, each) for each in scores))

    def _hidden(self, row: PackedRow, part: slice, **packing: Any) -> Tensor:
        """Return the hidden states of a part of the row."""
        tokens = row.tokens[part]
        if self.routers is not None:
            self.routers.steer(row, part)
        if self.expert_group is not None:
            self.expert_group.is_real = row.counts[part] > 0
        if self.tower is not None:
            placed = self.tower.place(self.model, row.images, len(row.tokens)).part(part)
            hidden = self.tower.decode(self.model, tokens, row.positions[part], placed, **packing)
            return _depending_on(hidden, tower_parameters(self.model)) if self.tower.is_trained else hidden
        if self.attention is not None:
            packing["position_ids"] = row.positions[None, part]
        output = decoder_of(self.model)(input_ids=tokens[None], use_cache=False, **packing)
        return cast(Tensor, output[0][0])


def _at(hidden: Tensor, sources: Tensor) -> Tensor:
    """Return `hidden[sources]`, with a gradient that repeats.

    A prompt's last token is the source of each completion's first. The backward pass of plain indexing has
    a CPU's threads add those terms in an order that varies.
    """
    return embedding(sources, hidden)


def _depending_on(hidden: Tensor, parameters: Sequence[Tensor]) -> Tensor:
    """Add a zero through which each trained parameter gets a gradient, whatever images the row holds.

    FSDP reduces only the gradients that a rank has, so the ranks' collectives would otherwise differ.
    """
    return (
        hidden + torch.cat([p.flatten()[:0] for p in parameters if p.requires_grad] or [hidden[0, :0]]).sum()
    )


def wrap(
    model: PreTrainedModel,
    architecture: Architecture,
    scope: CompileScope,
    *,
    plan: MemoryPlan,
    temperature: float,
    layout: Layout,
    fp8: bool = False,
    entropy_gradient: bool = False,
    ends: tuple[int, ...] = (),
    routers: Routers | None = None,
) -> RowModel:
    """Wrap a model in the one order: FP8, tensor parallelism, activation checkpointing, FSDP, compilation.

    Each step must see the layers that the one before has made. FSDP works through hooks around a block's
    `forward`, and only `forward` is compiled, so its collectives stay outside the graphs. A tower belongs to
    FSDP's root, which every rank gathers whatever images its row holds. It runs eager, as images come in
    any size.
    """
    trainable = any(parameter.requires_grad for parameter in model.parameters())
    blocks = list(blocks_of(model))
    attention = None
    if architecture.shares_rows:
        both_ways = architecture.tower.both_ways if architecture.tower else ()
        attention = RowAttention(architecture.windows, scope, layout.device, both_ways)
    elif layout.context is not None:
        raise SetupError(
            f"A {model.config.model_type} model keeps its own attention, which cannot be split. Set it to 1.",
            key="cluster.trainer.context_parallel",
        )
    head = LogprobHead(
        plan.head_chunk, temperature, scope, trainable, entropy_gradient, ends, plan.keeps_logits
    )
    root = RowModel(
        model, attention, head, architecture.recurrent, layout.context, architecture.tower, routers
    )
    if fp8:
        _convert_to_fp8(model, layout)
    layout.split(model)
    if layout.experts is not None:
        layout.experts.split(model, plan.activation_checkpointing)
        root.expert_group = layout.experts
    if trainable and plan.tiled:
        tile_mlps(blocks)
    if trainable and plan.activation_checkpointing:
        _checkpoint(blocks, is_mixture=bool(expert_layers(model)))
    if trainable and architecture.tower and architecture.tower.is_trained:
        # Always, as a tower has up to 16 patches for each token of the row.
        for module in tower_modules(model):
            if isinstance(module, GradientCheckpointingLayer):
                module.forward = MethodType(_checkpointed_forward, module)
    layout.shard(root, blocks)
    if trainable and plan.offloaded_blocks:  # after FSDP, whose hook may cast a block's input
        ActivationOffload(blocks[: plan.offloaded_blocks], layout.device)
    scope.modules(blocks, "FP8 blocks" if fp8 else "blocks", has_adapters=bool(adapted_layers(model)))
    return root


def _convert_to_fp8(model: PreTrainedModel, layout: Layout) -> None:
    """Have the blocks' linear layers run in FP8. Routers, weights and gradients keep their types."""
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    device = layout.device
    blocks = blocks_of(model)
    in_routers = {module for router in routers_of(model) for module in router.modules()}
    multiple = FP8_MULTIPLE * layout.tp_size

    def suits(layer: nn.Module, _name: str = "") -> bool:
        if type(layer) is not nn.Linear or layer in in_routers:
            return False
        return layer.in_features % multiple == layer.out_features % multiple == 0

    if device.type == "cuda" and torch.cuda.get_device_capability(device) < (8, 9):
        raise SetupError(
            "This GPU has no FP8 (compute capability 8.9 or later). Use bf16.", "trainer.precision"
        )
    if not any(suits(layer) for block in blocks for layer in block.modules()):
        raise SetupError("No layer of this model can take FP8. Use bf16.", "trainer.precision")
    # A scale for each token, not one for the tensor, so that a log-prob owes nothing to the rest of its row.
    config = replace(Float8LinearConfig.from_recipe_name("rowwise"), emulate=device.type == "cpu")
    for block in blocks:
        convert_to_float8_training(block, config=config, module_filter_fn=suits)


def _checkpoint(blocks: Sequence[nn.Module], is_mixture: bool) -> None:
    if is_mixture:  # torch warns of any checkpoint that keeps a result
        logging.getLogger("torch._higher_order_ops.wrap").setLevel(logging.ERROR)
    for block in blocks:
        vars(block).update(forward=MethodType(_checkpointed_forward, block), keeps_choices=is_mixture)


def _checkpointed_forward(block: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Run a block under activation checkpointing.

    transformers' own switch needs train mode, which turns dropout on, and torch's wrapper renames weights.
    """
    # A block may leave tensors for later ones in a mapping, as Gemma 4 does with keys and values. A
    # checkpoint must have no such side effect, so the block writes into copies, which are among its results.
    shared = {name: value for name, value in kwargs.items() if isinstance(value, UserDict)}
    before = {name: dict(mapping.data) for name, mapping in shared.items()}

    def forward(*inputs: Any) -> Any:
        copies = {name: dict(entries) for name, entries in before.items()}
        output = type(block).forward(block, *inputs, **kwargs | copies)
        added = {name: {k: v for k, v in copies[name].items() if k not in before[name]} for name in copies}
        return output, added

    keeps_choices = torch.compiler.is_compiling() and getattr(block, "keeps_choices", False)
    options = {"context_fn": _keeping_choices} if keeps_choices else {}
    output, added = checkpoint(forward, *args, use_reentrant=False, **options)
    for name, entries in added.items():
        shared[name].data.update(entries)
    return output
