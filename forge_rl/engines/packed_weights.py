"""Copies of the weights in the layout of a CPU's matrix kernels.

A matrix product would otherwise rearrange its weight at every call, which for one token a sequence takes
up to a third of its time. Layers that take the same input, such as those for queries, keys and values, are
packed together, and computed by one product.
"""

from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers import PreTrainedModel

from forge_rl.engines.kv_cache import run_one_token
from forge_rl.models.lora import adapted_layers
from forge_rl.models.structure import Projection, blocks_of
from forge_rl.system.hardware import Hardware


class _Pack:
    """Linear layers that take the same input, in the order in which the model calls them."""

    def __init__(self, layers: list[Any]) -> None:
        self.layers = layers
        self.sizes = tuple(layer.weight.shape[0] for layer in layers)
        self.weight: Any = None
        self.bias: Tensor | None = None
        self.outputs: Any = None  # from the first layer's call until the last one's

    def joined(self, name: str) -> Tensor:
        tensors: list[Tensor] = [getattr(layer, name).detach() for layer in self.layers]
        return torch.cat(tensors) if len(tensors) > 1 else tensors[0]


class PackedWeights:
    """Makes the linear layers of `model` use packed copies of their weights, where that helps.

    With `invariant`, they are not used if a sequence would then round by its place in the batch.
    """

    def __init__(self, model: PreTrainedModel, batch: int, invariant: bool) -> None:
        self._model = model
        self._batch = batch
        self._packs: list[_Pack] = []  # the last is the output layer's
        has_kernels = model.device.type == "cpu" and has_onednn_kernels(model.dtype)
        if has_kernels and not adapted_layers(model):  # LoRA is for where a second copy would not fit
            self._packs = [*map(_Pack, _layers_by_input(model)), _Pack([model.get_output_embeddings()])]
        kinds = {(pack.sizes, pack.layers[0].weight.shape): pack for pack in self._packs}
        if invariant and not all(_rounds_rows_alike(pack.joined("weight"), batch) for pack in kinds.values()):
            self._packs = []
        for pack in self._packs[:-1]:
            for place, layer in enumerate(pack.layers):
                layer.pack = pack
                layer.place_in_pack = place
                layer.forward = MethodType(_forward, layer)
        self.product = _linear if self._packs else linear  # for `projection`
        self.refresh()

    def refresh(self) -> None:
        """Pack the layers' current weights."""
        for pack in self._packs:
            pack.weight = torch.ops.mkldnn._reorder_linear_weight(pack.joined("weight"), self._batch)
            if pack.layers[0].bias is not None:
                pack.bias = pack.joined("bias")

    def release(self) -> None:
        for pack in self._packs:
            pack.weight = None

    def projection(self) -> Projection:
        projection = Projection.of(self._model)
        return projection._replace(weight=self._packs[-1].weight) if self._packs else projection


def _layers_by_input(model: PreTrainedModel) -> list[list[nn.Module]]:
    """Run the model, and return the linear layers of its blocks, grouped by the tensor that they took."""
    calls: list[tuple[nn.Module, nn.Module, Tensor, int]] = []  # it keeps each input, so no id is used twice
    with ExitStack() as hooks:
        for parent in blocks_of(model).modules():

            def note(layer: nn.Module, inputs: tuple[Tensor, ...], parent: nn.Module = parent) -> None:
                calls.append((parent, layer, inputs[0], inputs[0]._version))

            for layer in parent.children():
                if type(layer) is nn.Linear:
                    hooks.enter_context(layer.register_forward_pre_hook(note))
        run_one_token(model)
    counts = Counter(layer for _, layer, _, _ in calls)
    groups = defaultdict(list)
    for parent, layer, inputs, version in calls:
        if counts[layer] == 1:
            groups[parent, id(inputs), version, layer.bias is None].append(layer)
    return list(groups.values())


def has_onednn_kernels(dtype: torch.dtype) -> bool:
    """Whether oneDNN multiplies matrices of this type on this CPU."""
    if not torch.backends.mkldnn.is_available():
        return False
    if dtype == torch.float32:
        return True
    if dtype == torch.float16:
        return bool(torch.ops.mkldnn._is_mkldnn_fp16_supported())
    # ONEDNN_MAX_CPU_ISA can forbid bf16 on a CPU that has it.
    return Hardware.of(torch.device("cpu")).bf16 and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def _rounds_rows_alike(weight: Tensor, batch: int) -> bool:
    """Return whether the kernel rounds a row alike wherever it is. Those of torch 2.11 for AVX2 do not."""
    inputs = torch.randn(batch, weight.shape[1], dtype=weight.dtype, generator=torch.Generator())
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), batch)
    return torch.equal(_packed(inputs, packed, None).roll(1, 0), _packed(inputs.roll(1, 0), packed, None))


def _forward(layer: Any, inputs: Tensor) -> Tensor:
    pack = layer.pack
    if len(pack.sizes) == 1:
        return _linear(inputs, pack.weight, pack.bias)
    if layer.place_in_pack == 0:
        pack.outputs = _linear(inputs, pack.weight, pack.bias).split(pack.sizes, -1)
    output: Tensor = pack.outputs[layer.place_in_pack].contiguous()
    if layer.place_in_pack == len(pack.sizes) - 1:
        pack.outputs = None
    return output


def _packed(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    output: Tensor = torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")
    return output


# `linear`, for a weight in oneDNN's own layout. Inductor takes oneDNN's operator only with constant weights,
# and `custom_op` would add much to a call this short.
_library = torch.library.Library("forge_rl", "FRAGMENT")
_library.define("packed_linear(Tensor inputs, Tensor weight, Tensor? bias) -> Tensor")
_library.impl("packed_linear", _packed, "MkldnnCPU")
torch.library.register_fake("forge_rl::packed_linear", lambda x, w, _: x.new_empty(*x.shape[:-1], w.shape[0]))
_linear: Callable[[Tensor, Tensor, Tensor | None], Tensor] = torch.ops.forge_rl.packed_linear.default
