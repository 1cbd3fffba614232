"""Noting the experts that a transformers model chooses, for router replay."""

from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from forge_rl.models.experts import expert_layers
from forge_rl.models.routing import Routing
from forge_rl.records import route_type


class _Chosen:
    """One layer's latest indices [T, k]. A compiled block returns them, as it does any such side effect."""

    indices: Tensor


class RouteRecorder:
    """Hooks the experts of `model` for good. Its blocks must not have been compiled yet."""

    def __init__(self, model: PreTrainedModel, routing: Routing) -> None:
        self._dtype = route_dtype(routing)
        self._chosen = []
        for experts in expert_layers(model):
            self._chosen.append(_Chosen())
            vars(experts)["chosen"] = self._chosen[-1]
            experts.register_forward_pre_hook(_note)

    def take(self) -> Tensor:
        """Return the experts [T, layers, k] of the model's last pass, on its device."""
        return torch.stack([vars(each).pop("indices") for each in self._chosen], 1).to(self._dtype)


def route_dtype(routing: Routing) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, route_type(routing.experts))
    return dtype


def _note(experts: Any, inputs: tuple[Tensor, ...]) -> None:
    experts.chosen.indices = inputs[1]
