"""Log-probs of chosen tokens, a fixed-size chunk at a time: a tokens x vocabulary tensor never exists."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from forge_rl.compilation import Role
from forge_rl.models.logits import Projection
from forge_rl.training.optimizer import gradient_sum


class LogprobHead:
    def __init__(self, chunk: int, temperature: float, role: Role, trainable: bool) -> None:
        self.chunk = chunk
        self.temperature = temperature
        self.forward = role.function(_chunk_forward, "log-prob head")
        self.backward = role.function(_chunk_backward, "its gradient") if trainable else _chunk_backward

    def __call__(self, hidden: Tensor, targets: Tensor, projection: Projection) -> tuple[Tensor, Tensor]:
        """[N, E], [N] -> log-probs [N] at the sampling temperature, and entropies [N] without gradient."""
        logprobs, entropy = _Chunked.apply(self, hidden, targets, *projection)  # type: ignore[no-untyped-call]
        return logprobs, entropy

    def chunks(self, *tensors: Tensor) -> Iterator[list[Tensor]]:
        """Zero-padded pieces of one shape, so that one graph serves every N."""
        for start in range(0, len(tensors[0]), self.chunk):
            pieces = [tensor[start : start + self.chunk].detach() for tensor in tensors]
            yield [pad(p, (0, 0) * (p.ndim - 1) + (0, self.chunk - len(p))) for p in pieces]


class _Chunked(torch.autograd.Function):
    """Backward computes each chunk's logits again, and adds the weight's gradient up in fp32."""

    @staticmethod
    def forward(
        ctx: Any,
        head: LogprobHead,
        hidden: Tensor,
        targets: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        *shape: Any,
    ) -> tuple[Tensor, Tensor]:
        projection = Projection(weight, bias, *shape)
        results = [head.forward(h, t, projection, head.temperature) for h, t in head.chunks(hidden, targets)]
        logprobs, entropy, normaliser = (torch.cat(r)[: len(targets)] for r in zip(*results, strict=True))
        ctx.head, ctx.shape, ctx.parameter = head, shape, weight
        ctx.save_for_backward(hidden, targets, normaliser, weight, bias)
        ctx.mark_non_differentiable(entropy)
        return logprobs.clone(), entropy  # FSDP warns of a view

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        hidden, targets, normaliser, weight, bias = ctx.saved_tensors
        head, projection = ctx.head, Projection(weight, bias, *ctx.shape)
        # Straight into the optimiser's sum where there is one, which saves three tensors of this size.
        total = gradient_sum(ctx.parameter)
        grad_weight = torch.zeros_like(weight, dtype=torch.float32) if total is None else total
        grad_bias = None if bias is None else torch.zeros_like(bias, dtype=torch.float32)
        grad_hidden = [
            head.backward(*chunk, grad_weight, grad_bias, projection, head.temperature)
            for chunk in head.chunks(hidden, targets, normaliser, grads[0])
        ]
        unsummed = grad_weight if total is None else None
        return None, torch.cat(grad_hidden)[: len(targets)], None, unsummed, grad_bias, None, None


def _chunk_forward(
    hidden: Tensor, targets: Tensor, projection: Projection, temperature: float
) -> tuple[Tensor, Tensor, Tensor]:
    logits = projection.logits(hidden) / temperature
    normaliser = logits.logsumexp(-1)
    logprobs = logits - normaliser[:, None]
    return logprobs.gather(1, targets[:, None])[:, 0], -(logprobs.exp() * logprobs).sum(-1), normaliser


def _chunk_backward(
    hidden: Tensor,
    targets: Tensor,
    normaliser: Tensor,
    grad: Tensor,
    grad_weight: Tensor,
    grad_bias: Tensor | None,
    projection: Projection,
    temperature: float,
) -> Tensor:
    """d logprob / d logits = (onehot(target) - softmax) / temperature, then back through cap and scale."""
    logits, weight = projection.logits(hidden), projection.weight
    # The clamp is for padding, whose normaliser is 0.
    probabilities = (logits / temperature - normaliser[:, None]).clamp(max=0).exp()
    chosen = torch.arange(len(weight), device=targets.device) == targets[:, None]
    grad_logits = (chosen.float() - probabilities) * (grad * projection.scale / temperature)[:, None]
    if projection.softcap is not None:
        grad_logits = grad_logits * (1 - (logits / projection.softcap) ** 2)
    if grad_bias is not None:
        grad_bias += grad_logits.sum(0)
    grad_logits = grad_logits.to(weight.dtype)
    grad_weight += grad_logits.T @ hidden.to(weight.dtype)
    return grad_logits @ weight
