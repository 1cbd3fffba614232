"""Attention on a CPU that skips what a query cannot see, as FlexAttention does on a GPU.

Each run of queries goes to torch's flash kernel with just the keys that one of them sees. Their number
differs from row to row, so the work hides in a custom operator, whose inputs have one shape.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from forge_rl.training.packing import visibility

QUERIES = 64
_flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
_flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward

Tile = tuple[slice, Tensor, Tensor]  # the queries, the offsets of their keys, and the mask to add


@torch.library.custom_op("forge_rl::sparse_attention", mutates_args=(), device_types="cpu")
def sparse_attention(
    query: Tensor, key: Tensor, value: Tensor, places: Tensor, window: int | None, scale: float
) -> tuple[Tensor, Tensor]:
    """`places` [3, T] is a row's positions, tree and branch. Returns the output, and its log-sum-exps."""
    output, normaliser = _empty_outputs(query)
    for queries, keys, mask in _tiles(places, window, query.dtype):
        output[:, :, queries], normaliser[:, :, queries] = _flash(
            query[:, :, queries], _take(key, keys), _take(value, keys), attn_mask=mask, scale=scale
        )
    return output, normaliser


@torch.library.custom_op("forge_rl::sparse_attention_backward", mutates_args=(), device_types="cpu")
def _gradients(
    grad: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    places: Tensor,
    output: Tensor,
    normaliser: Tensor,
    window: int | None,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    grad_query = _like(query)
    grad_key, grad_value = (_like(key, torch.float32).zero_() for _ in range(2))
    for queries, keys, mask in _tiles(places, window, query.dtype):
        grad_, query_, output_, normaliser_ = (t[:, :, queries] for t in (grad, query, output, normaliser))
        inputs = query_, _take(key, keys), _take(value, keys)
        grad_query[:, :, queries], *parts = _flash_backward(
            grad_, *inputs, output_, normaliser_, 0.0, False, attn_mask=mask, scale=scale
        )
        for total, part in zip((grad_key, grad_value), parts, strict=True):
            total[0].transpose(0, 1).index_add_(0, keys, part[0].transpose(0, 1).float())
    return grad_query, grad_key.to(key.dtype), grad_value.to(value.dtype)


def _tiles(places: Tensor, window: int | None, dtype: torch.dtype) -> list[Tile]:
    return _tiles_of(places.numpy().tobytes(), window, dtype)


@functools.lru_cache(maxsize=4)  # every layer asks for the same
def _tiles_of(places: bytes, window: int | None, dtype: torch.dtype) -> list[Tile]:
    positions, tree, branch = torch.frombuffer(bytearray(places), dtype=torch.long).view(3, -1)
    visible, offsets, tiles = visibility(positions, tree, branch, window), torch.arange(len(tree)), []
    for start in range(0, len(tree), QUERIES):
        queries = slice(start, start + QUERIES)
        seen = visible(None, None, offsets[queries, None], offsets[: queries.stop])
        keys = seen.any(0).nonzero()[:, 0]
        tiles.append((queries, keys, torch.where(seen[:, keys], 0.0, -torch.inf).to(dtype)))
    return tiles


def _take(tensor: Tensor, offsets: Tensor) -> Tensor:
    return tensor[0].transpose(0, 1).index_select(0, offsets).transpose(0, 1)[None]


def _like(tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """[1, H, T, D], stored token by token as the projections on either side have it."""
    return tensor.new_empty(tensor.transpose(1, 2).shape, dtype=dtype).transpose(1, 2)


def _empty_outputs(query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return _like(query), query.new_empty(query.shape[:3], dtype=torch.float32)


def _empty_gradients(_grad: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Any:
    return _like(query), _like(key), _like(value)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:4], *output)
    ctx.settings = inputs[4:]


def _backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    return *_gradients(grad, *ctx.saved_tensors, *ctx.settings), None, None, None


sparse_attention.register_fake(_empty_outputs)
_gradients.register_fake(_empty_gradients)
sparse_attention.register_autograd(_backward, setup_context=_save)
