"""The torch engine's static KV cache: slots of one fixed length, each for one sequence."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from forge_rl.compilation import CompileScope
from forge_rl.engines.decode_attention import (
    CPU_BLOCK,
    FLEX_BLOCK,
    SharedPrompts,
    attend_by_block,
    attend_by_flex,
    filled_blocks,
    seen_blocks,
)
from forge_rl.engines.route_recorder import route_dtype
from forge_rl.engines.slot_states import SlotStates
from forge_rl.models.attention import Attend, AttentionParams, masked_attention, shared_memory_bytes
from forge_rl.models.routing import Routing
from forge_rl.models.structure import decoder_of

FREE = -1  # the position of a slot with no sequence. It writes to the last column, which no sequence needs


class KVCache:
    """Each attention layer of `model` holds its own part of the slots, as two buffers.

    A compiled block then finds its tensors as plain attributes. Looking them up by the layer's index, as
    transformers' caches do, would cost a graph for every layer.
    """

    def __init__(
        self, model: PreTrainedModel, slots: int, length: int, scope: CompileScope, recorded: Routing | None
    ) -> None:
        self._on_gpu = model.device.type == "cuda"
        self._length = length + -length % (FLEX_BLOCK if self._on_gpu else CPU_BLOCK)
        self._kernel: Callable[..., Tensor] = attend_by_block
        if self._on_gpu:
            kernel = scope.inner_kernel(attend_by_flex, "FlexAttention kernel")
            self._kernel = partial(kernel, shared_bytes=shared_memory_bytes(model.device))
        calls = run_one_token(model)
        self._windows = list(dict.fromkeys(call.params.window for call in calls))
        # A layer that takes the keys and values of an earlier one, as in Gemma 4, takes its cache too.
        distinct = {id(tensor): tensor for call in calls for tensor in (call.key, call.value)}
        caches = {
            key: tensor.new_zeros(slots, tensor.shape[1], self._length, tensor.shape[3])
            for key, tensor in distinct.items()
        }
        self._tensors = list(caches.values())
        if recorded is not None:  # each position's experts, which go wherever its keys do
            shape = slots, recorded.layers, self._length, recorded.k
            self.routes = torch.zeros(shape, dtype=route_dtype(recorded), device=model.device)
            self._tensors.append(self.routes)
        self.states = SlotStates(model, slots, run_one_token)
        self._is_released = False
        # The keys and values [slots, key heads, length, D] of each layer, in the order in which they run.
        self.layers = [(caches[id(call.key)], caches[id(call.value)]) for call in calls]
        for call, (keys, values) in zip(calls, self.layers, strict=True):
            call.layer.register_buffer("slot_keys", keys, persistent=False)
            call.layer.register_buffer("slot_values", values, persistent=False)

    def release(self) -> None:
        """Free the memory. The tensors stay, without storage, so compiled blocks need no new graph."""
        for tensor in (*self._tensors, *self.states.tensors):
            tensor.untyped_storage().resize_(0)
        self._is_released = True

    def restore(self) -> None:
        """Take the memory back, if it was released. Masked columns are still read, so they must be finite."""
        if self._is_released:
            for tensor in (*self._tensors, *self.states.tensors):
                tensor.untyped_storage().resize_(tensor.nbytes)
                tensor.zero_()
        self._is_released = False

    def copy(self, source: int, slots: Sequence[int], tokens: int) -> None:
        """Copy a slot's first tokens into others. What their last sequences left lies beyond the mask."""
        others = sorted(set(slots) - {source})
        for _, run in groupby(enumerate(others), key=lambda pair: pair[1] - pair[0]):
            neighbours = [slot for _, slot in run]
            for tensor in self._tensors:
                tensor[neighbours[0] : neighbours[-1] + 1, :, :tokens] = tensor[source, :, :tokens]

    def write_routes(self, positions: Tensor, routes: Tensor) -> None:
        """Keep the routes [width, layers, k] of one new token in each of the first slots."""
        slots = torch.arange(len(positions), device=positions.device)
        self.routes[slots, :, positions % self._length] = routes

    def attend_at(self, positions: Tensor, shared: SharedPrompts) -> Attend:
        """Return the attention for one new token in each of the first `len(positions)` slots."""
        blocks: dict[int | None, Any] = {}
        for window in self._windows:
            if self._on_gpu:
                blocks[window] = seen_blocks(positions.clamp(min=0), self._length, window)
            else:
                blocks[window] = filled_blocks(positions, self._length, window, shared)
        slots = torch.arange(len(positions), device=positions.device)
        return cast(Attend, _Decode(slots, positions % self._length, blocks, self._kernel))


class _Decode(NamedTuple):
    """Attention that writes each slot's new token into the layer's cache, and then reads the cache.

    As it is a tuple, the engine finds its tensors among a block's arguments, and marks them as dynamic.
    """

    slots: Tensor
    columns: Tensor
    blocks: dict[int | None, Any]  # by window
    kernel: Callable[..., Tensor]

    def __call__(
        self, layer: Any, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams
    ) -> Tensor:
        layer.slot_keys[self.slots, :, self.columns] = key[:, :, 0]
        layer.slot_values[self.slots, :, self.columns] = value[:, :, 0]
        # Queries that share a key head go in as one short sequence, so keys are read once, not repeated.
        grouped = query.reshape(*key.shape[:2], -1, query.shape[-1])
        output = self.kernel(grouped, layer.slot_keys, layer.slot_values, self.blocks[params.window], params)
        return output.reshape(*query.shape[:3], -1)


class AttentionCall(NamedTuple):
    layer: nn.Module
    key: Tensor
    value: Tensor
    params: AttentionParams


@torch.no_grad()
def run_one_token(model: PreTrainedModel, **keywords: Any) -> list[AttentionCall]:
    """Run the decoder on a single token, and return what each attention layer asked for."""
    calls = []

    def attend(layer: Any, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        calls.append(AttentionCall(layer, key, value, params))
        return masked_attention(query, key, value, None, params)

    token = torch.zeros(1, 1, dtype=torch.long, device=model.device)
    decoder_of(model)(input_ids=token, use_cache=False, attend=attend, **keywords)
    return calls
