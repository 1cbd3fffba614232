"""The forward pass of a linear layer with an adapter, which rounds W x + B A x once.

peft rounds W x first. In 16 bits, a change below half its spacing is then lost whole, while the merged
weights that vLLM samples from keep it. Added inside the product, it moves the result rightly on average.
"""

from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, Shard
from transformers.pytorch_utils import Conv1D

from forge_rl.models.nf4 import NF4Linear
from forge_rl.models.weights import local_tensor


def round_once(layer: Any) -> None:
    """Replace the forward pass of one of peft's layers. The three modules in it keep their hooks."""
    layer.forward = MethodType(_forward, layer)
    layer.base_layer.forward = MethodType(_base_forward, layer.base_layer)


def _forward(layer: Any, inputs: Tensor) -> Tensor:
    a = layer.lora_A["default"]
    b = layer.lora_B["default"]
    if layer._disable_adapters:  # by the same kernel, so that a new adapter changes no bit
        change = inputs.new_zeros(*inputs.shape[:-1], len(local_tensor(b.weight)))
    else:
        change = b(a(inputs.to(a.weight.dtype)) * layer.scaling["default"]).to(inputs.dtype)
    output: Tensor = layer.base_layer(inputs, change=change)
    return output


def _base_forward(base: Any, inputs: Tensor, change: Tensor) -> Tensor:
    rows = inputs.reshape(-1, inputs.shape[-1])
    change = change.reshape(-1, change.shape[-1])
    if isinstance(rows, DTensor):  # under tensor parallelism, which splits the outputs or else the inputs
        placement = Shard(1) if base.weight.placements[0].is_shard(0) else Replicate()
        change = DTensor.from_local(change, rows.device_mesh, [placement], run_check=False)
    if isinstance(base, NF4Linear):
        output = base.product(rows, change)
    else:
        output = torch.addmm(change, rows, base.weight if isinstance(base, Conv1D) else base.weight.T)
    output = output.view(*inputs.shape[:-1], output.shape[-1])
    # Added to the change instead, a large bias would round it away.
    return output if base.bias is None else output + base.bias
