"""The experts' products in decoding on a CPU, a tile of rows at a time.

How many rows an expert gets depends on the other sequences in the batch, and a kernel may sum in another
order for another number of rows. So an expert's rows are filled up to one of a few sizes of tile, which a
probe has found to round alike. Reading the weights takes most of the time, so the spare rows cost little.
"""

import functools
from collections import defaultdict

import torch
from torch import Tensor
from torch.nn.functional import linear, pad
from transformers import PreTrainedModel

from forge_rl.engines.invariance import Linear, RoundingProbe
from forge_rl.engines.packed_weights import has_onednn_kernels
from forge_rl.models.experts import expert_layers

_SIZES = (1, 2, 4, 8, 12, 16, 24, 32, 48, 64)  # of a tile, in rows
_TYPICAL = 8


def use_tiles(model: PreTrainedModel) -> None:
    """Have the experts of a model on a CPU use `tiled_product`, which takes no gradient."""
    for experts in expert_layers(model):
        vars(experts)["product"] = tiled_product


@torch.library.custom_op("forge_rl::tiled_product", mutates_args=())
def tiled_product(rows: Tensor, stack: Tensor, ends: Tensor) -> Tensor:
    """Multiply rows [S, in] by their experts in `stack` [E, in, out]. Expert e's rows end at `ends[e]`."""
    weights = stack.mT
    threads = torch.get_num_threads()
    sizes = _sizes_that_round_alike(weights.shape[1:], weights.stride()[1:], weights.dtype, threads)
    kernel = _kernel(weights.dtype)
    padded = pad(rows, (0, 0, 0, sizes[-1]))
    output = rows.new_zeros(len(rows), weights.shape[1])
    start = 0
    for expert, end in enumerate(ends.tolist()):
        while start < end:
            count = min(end - start, sizes[-1])
            size = next(size for size in sizes if size >= count)
            # The rows that follow fill the tile up. It is copied, as a kernel may round by its alignment.
            tile = padded[start : start + size].clone()
            output[start : start + count] = kernel(tile, weights[expert])[:count]
            start += count
    return output


tiled_product.register_fake(lambda rows, stack, _ends: rows.new_empty(rows.shape[0], stack.shape[2]))


@functools.cache
def _sizes_that_round_alike(
    shape: torch.Size, strides: tuple[int, ...], dtype: torch.dtype, _threads: int
) -> tuple[int, ...]:
    """Return the most sizes of tile that all give a row the same bits. One row alone always does."""
    probe = RoundingProbe(_kernel(dtype), torch.empty_strided(shape, strides, dtype=dtype, device="meta"))
    alike = defaultdict(list)
    for size in _SIZES:
        errors = probe.errors(size)
        if errors is not None:
            alike[errors].append(size)
    return tuple(max(alike.values(), key=lambda sizes: (len(sizes), _TYPICAL in sizes)))


@functools.cache
def _kernel(dtype: torch.dtype) -> Linear:
    """Return oneDNN's product if there is one. On a few rows it is faster than the one that torch picks."""
    return _onednn_linear if has_onednn_kernels(dtype) else linear


def _onednn_linear(rows: Tensor, weight: Tensor) -> Tensor:
    output: Tensor = torch.ops.mkldnn._linear_pointwise.default(rows, weight, None, "none", [], "")
    return output
