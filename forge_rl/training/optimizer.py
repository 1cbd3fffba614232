"""AdamW, or Muon beside it, on fp32 master weights, behind a model that may compute in 16 bits."""

import math
from collections import defaultdict
from collections.abc import Iterable
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor, nn

from forge_rl.compilation import CompileScope
from forge_rl.config import TrainerConfig
from forge_rl.errors import LEAVE_FP16, RunError
from forge_rl.models.structure import blocks_of
from forge_rl.models.weights import export_weights, full_tensor, local_tensor, plain_name, shard_like
from forge_rl.training.adamw_8bit import AdamW8bit, has_blocks
from forge_rl.training.loss_scale import MAX_SKIPS, PREFIX, LossScale


def learning_rate(config: TrainerConfig, step: int, steps: int) -> float:
    """Return the step's rate: it rises to `lr` in warm-up, then decays to `min_lr` just after the end."""
    warmup = config.warmup_steps or math.ceil(Fraction(str(config.warmup_ratio or 0)) * steps)
    if step <= warmup:
        return config.lr * step / warmup
    progress = (step - 1 - warmup) / (steps - warmup)
    decay = {"constant": 1.0, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return config.min_lr + (config.lr - config.min_lr) * decay[config.schedule]


class Optimizer:
    """Casts a model's trainable fp32 parameters to `dtype`, keeping the originals as master weights.

    An update of 1e-6 is far below bf16's resolution near 1, so it has to land in fp32.
    """

    def __init__(
        self, model: nn.Module, config: TrainerConfig, dtype: torch.dtype, scales_loss: bool = False
    ) -> None:
        """`scales_loss` is for a model that computes in fp16, whatever the dtype of its parameters."""
        self.loss_scale = LossScale() if scales_loss else None
        self._norm = 0.0  # of the gradient that was last clipped
        self._max_grad_norm = config.max_grad_norm or math.inf
        self._compute = {plain_name(name): p for name, p in model.named_parameters() if p.requires_grad}
        self.master = dict(self._compute)
        saved = export_weights(model)
        for name, parameter in self._compute.items():
            if dtype != torch.float32:
                self._set_master(name, parameter.data)
                parameter.data = parameter.data.to(dtype)
            elif saved[name].shape != parameter.shape:  # split experts, which are updated as whole stacks
                self._set_master(name, saved[name])
        if dtype != torch.float32:
            # A dense gradient, the size of the vocabulary, costs a CPU more than a whole block does.
            for module in model.modules():
                if isinstance(module, nn.Embedding):
                    module.sparse = module.weight.is_cpu
        self._optimizers = self._torch_optimizers(model, config)
        self._owners = {p: each for each in self._optimizers for g in each.param_groups for p in g["params"]}

    def warm_up(self, scope: CompileScope) -> None:
        """Compile what an update needs, and drop the gradient of the model's own warm-up."""
        self.zero_grad()
        for optimizer in self._optimizers:
            if isinstance(optimizer, AdamW8bit):
                optimizer.warm_up(scope)

    def scaled(self, loss: Tensor) -> Tensor:
        """Return the loss from which to take the gradient. `clip_gradient` divides any scale out again."""
        return loss * self.loss_scale.value if self.loss_scale and self.loss_scale.value else loss

    @torch.no_grad()
    def clip_gradient(self) -> float:
        """Clip the gradient, and return its norm before that, which is the same on every rank.

        A gradient that is not finite is refused. In fp16 it is first put down to the scale, and skipped.
        """
        groups = _by_mesh(self.master.values())
        gradients = [[p.grad for p in group if p.grad is not None] for group in groups]
        if self.loss_scale and self.loss_scale.value:
            for each in filter(None, gradients):
                torch._foreach_mul_(each, 1 / self.loss_scale.value)
        total = torch.stack([full_tensor(nn.utils.get_total_norm(each)) for each in gradients]).norm()
        self._norm = total.item()
        if not math.isfinite(self._norm):
            self._refuse_unless_skipped()
        elif self._norm > self._max_grad_norm:
            for group in groups:
                nn.utils.clip_grads_with_norm_(group, self._max_grad_norm, total)
        return self._norm

    @torch.no_grad()
    def step(self, lr: float) -> None:
        """Update the weights, unless `clip_gradient` has found an overflow, and drop the gradient."""
        if self.loss_scale:
            self.loss_scale.record(self._norm)
            if not math.isfinite(self._norm):
                self.zero_grad()
                return
        for group in self._groups():
            group["lr"] = lr
        self._move_moments(to_host=False)
        for optimizer in self._optimizers:
            optimizer.step()
        self.zero_grad()
        for name, parameter in self._compute.items():
            if parameter is not self.master[name]:
                # In place: the torch engine and its CUDA graph read this very memory.
                local_tensor(parameter).copy_(local_tensor(self.master[name]))

    def zero_grad(self) -> None:
        """Free the gradient on a GPU, for the KV cache. A CPU only zeroes it, to spare page faults."""
        if self.loss_scale:
            self.loss_scale.value = None
        for optimizer in self._optimizers:
            optimizer.zero_grad(set_to_none=not next(iter(self.master.values())).is_cpu)

    def offload(self) -> None:
        """Move the moments to main memory until the next update."""
        self._move_moments(to_host=True)

    def _set_master(self, name: str, values: Tensor) -> None:
        """Have a parameter's gradient and its updates go through a master weight with these values."""
        self.master[name] = nn.Parameter(values)
        self._compute[name].register_post_accumulate_grad_hook(_move_gradient)
        self._compute[name].__dict__["master"] = self.master[name]

    def _refuse_unless_skipped(self) -> None:
        if self.loss_scale is None:
            raise RunError(
                "The gradient is not finite, so no update was made. In a new run, lower trainer.lr or set "
                "trainer.precision=fp32."
            )
        if not self.loss_scale.may_skip:
            raise RunError(
                f"The gradient is still not finite after {MAX_SKIPS} skipped updates, each of which halved "
                "the loss scale. Look for huge rewards or a loss that is NaN. Otherwise, in a new run or a "
                f"fork, {LEAVE_FP16}."
            )

    def _torch_optimizers(self, model: Any, config: TrainerConfig) -> list[torch.optim.Optimizer]:
        """Return AdamW for what the recipe's own optimiser, if it names another, is not meant for.

        Muon leaves it embeddings, the head, norms and experts. `adamw_8bit` leaves it norms and biases.
        """
        in_blocks = set(blocks_of(model).parameters()) if config.optimizer.name == "muon" else set()
        for_muon = []
        for_8bit = []
        for_adamw = []
        for name, parameter in self.master.items():
            if self._compute[name] in in_blocks and parameter.ndim == 2:
                for_muon.append(parameter)
            elif config.optimizer.name == "adamw_8bit" and has_blocks(parameter):
                for_8bit.append(parameter)
            else:
                for_adamw.append(parameter)
        optimizers: list[torch.optim.Optimizer] = []
        decay = config.weight_decay
        eps = config.optimizer.eps
        betas: Any = tuple(config.optimizer.betas)
        if for_8bit:
            optimizers.append(AdamW8bit(for_8bit, betas, eps, decay))
        if for_adamw:
            groups = [{"params": parameters} for parameters in _by_mesh(for_adamw)]
            adamw = torch.optim.AdamW(groups, betas=betas, eps=eps, weight_decay=decay, fused=True)
            optimizers.append(adamw)
        if for_muon:  # Liu et al., 2025, "Muon is Scalable for LLM Training", so that one lr serves both
            optimizers.append(torch.optim.Muon(for_muon, weight_decay=decay, adjust_lr_fn="match_rms_adamw"))
        return optimizers

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._optimizers for group in optimizer.param_groups]

    def _move_moments(self, to_host: bool) -> None:
        for parameter, optimizer in self._owners.items():
            state = optimizer.state.get(parameter, {})
            for kind in state.keys() - {"step"}:
                # Without blocking, a copy to the host lands in pinned memory, which is far faster both ways.
                state[kind] = state[kind].to("cpu" if to_host else parameter.device, non_blocking=True)

    def state(self) -> dict[str, Tensor]:
        """Return the moments and counts, as `<parameter>.<kind>`, and the state of any loss scale."""
        return (self.loss_scale.state() if self.loss_scale else {}) | {
            f"{name}.{kind}": tensor
            for name, parameter in self.master.items()
            for kind, tensor in self._owners[parameter].state.get(parameter, {}).items()
        }

    def restore(self, key: str, tensor: Tensor) -> None:
        """Take back one entry of `state`."""
        name, _, kind = key.rpartition(".")
        if name == PREFIX:
            if self.loss_scale:  # a fork may have left fp16
                self.loss_scale.restore(kind, tensor)
            return
        parameter = self.master[name]
        state = self._owners[parameter].state[parameter]
        if isinstance(self._owners[parameter], AdamW8bit):  # its state has dtypes and shapes of its own
            state[kind].copy_(shard_like(state[kind], tensor))
        else:
            own = tensor.to(parameter.device) if kind == "step" else shard_like(parameter, tensor)
            state[kind] = own.clone()


def _by_mesh(parameters: Iterable[Tensor]) -> list[list[Tensor]]:
    """Group parameters by their mesh, as no operation can span those that split layers or experts leave."""
    groups = defaultdict(list)
    for parameter in parameters:
        groups[getattr(parameter, "device_mesh", None)].append(parameter)
    return list(groups.values())


def gradient_sum(parameter: Tensor) -> Tensor | None:
    """Return the fp32 tensor in which a parameter's gradient adds up over rows, if it has a master."""
    master: Tensor | None = parameter.__dict__.get("master")
    if master is not None and master.grad is None:
        master.grad = torch.zeros_like(master)
    return None if master is None else master.grad


def _move_gradient(parameter: Tensor) -> None:
    """Move a low-precision gradient into the fp32 sum, so that only one block's exists at a time."""
    total = gradient_sum(parameter)
    gradient = parameter.grad
    parameter.grad = None
    assert total is not None
    if gradient is not None and gradient.is_sparse:
        total.index_add_(0, gradient._indices()[0], gradient._values().float())
    elif gradient is not None:
        local_tensor(total).add_(local_tensor(gradient))
