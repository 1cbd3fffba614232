"""AdamW on fp32 master weights, behind a model that may compute in bf16."""

import math
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor, nn

from forge_rl.config import TrainerConfig
from forge_rl.errors import RunError


def learning_rate(config: TrainerConfig, step: int, steps: int) -> float:
    """Rises linearly to `lr` at step `warmup_steps`, then decays towards 0 just after the last step."""
    if step <= config.warmup_steps:
        return config.lr * step / config.warmup_steps
    progress = (step - 1 - config.warmup_steps) / (steps - config.warmup_steps)
    decay = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return config.lr * decay[config.schedule]


class Optimizer:
    """Takes an fp32 model and casts its parameters to `dtype`, keeping the originals as master weights.

    An update of 1e-6 is far below bf16's resolution near 1, so it has to land in fp32.
    """

    def __init__(self, model: nn.Module, config: TrainerConfig, dtype: torch.dtype) -> None:
        self._max_grad_norm = config.max_grad_norm or math.inf
        self._compute = dict(model.named_parameters())
        self.master = dict(self._compute)
        if dtype != torch.float32:
            for name, parameter in self._compute.items():
                self.master[name] = nn.Parameter(parameter.data)
                parameter.data = parameter.data.to(dtype)
                parameter.register_post_accumulate_grad_hook(partial(_move_gradient, self.master[name]))
        self._adamw = torch.optim.AdamW(self.master.values(), weight_decay=config.weight_decay, fused=True)

    @torch.no_grad()
    def step(self, lr: float) -> float:
        """Clip, update and drop the gradients. Returns their norm before clipping."""
        norm = nn.utils.clip_grad_norm_(self.master.values(), self._max_grad_norm).item()
        if not math.isfinite(norm):
            raise RunError(
                "The gradient is not finite, so no update was made. Lower trainer.lr, or set "
                "trainer.precision=fp32."
            )
        self._adamw.param_groups[0]["lr"] = lr
        self._adamw.step()
        self.zero_grad()
        for name, parameter in self._compute.items():
            if parameter is not self.master[name]:
                # In place: the torch engine and its CUDA graph read this very memory.
                parameter.copy_(self.master[name])
        return norm

    def zero_grad(self) -> None:
        self._adamw.zero_grad()

    def save(self, file: Path) -> None:
        """Adam's moments and counts, as `<parameter>.<kind>`."""
        state = {
            f"{name}.{kind}": tensor
            for name, parameter in self.master.items()
            for kind, tensor in self._adamw.state.get(parameter, {}).items()
        }
        save_file(state, file)


def _move_gradient(master: nn.Parameter, parameter: Tensor) -> None:
    """Rows add up in fp32, and only one block's low-precision gradient exists at a time."""
    assert parameter.grad is not None
    master.grad = parameter.grad.float() if master.grad is None else master.grad.add_(parameter.grad)
    parameter.grad = None
