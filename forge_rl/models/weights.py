"""The one way out for weights, and second module trees on the same model."""

import copy
from collections.abc import Iterable

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

Weights = Iterable[tuple[str, Tensor]]


def export_weights(model: nn.Module) -> dict[str, Tensor]:
    """Every saved tensor under the plain model's name, tied ones once. For syncing and for saving."""
    first_names: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        first_names.setdefault(id(tensor), (name, tensor.detach()))
    return dict(first_names.values())


def sharing_weights(model: PreTrainedModel) -> PreTrainedModel:
    """New modules, free to be compiled their own way, on the very same parameters."""
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def frozen_copy(model: PreTrainedModel, dtype: torch.dtype) -> PreTrainedModel:
    """A copy with its parameters in `dtype`. Buffers keep theirs: a rounded RoPE table fails far out."""
    copies = {id(p): nn.Parameter(p.detach().to(dtype, copy=True), False) for p in model.parameters()}
    return copy.deepcopy(model, copies)
