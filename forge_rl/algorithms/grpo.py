"""The GRPO loss. Every tensor holds one value per completion token: [N]."""

import torch
from torch import Tensor

from forge_rl.config import AlgorithmConfig

# exp() of a larger log-ratio says nothing more, and one infinite term would spoil the whole gradient.
MAX_LOG_RATIO = 20.0


def grpo_loss(
    config: AlgorithmConfig,
    *,
    logprobs: Tensor,
    old_logprobs: Tensor,
    sampler_logprobs: Tensor,
    reference_logprobs: Tensor | None,
    advantages: Tensor,
) -> Tensor:
    """Each token's loss, from GRPO (Shao et al., 2024, equation 3):

        -w min(r A, clip(r, 1 - clip_low, 1 + clip_high) A) + kl_coef KL,    r = pi / pi_old

    The trainer averages it over each completion, then over completions. The departure from the paper is
    w = min(pi_old / pi_sampler, max_importance_weight): the tokens came from the generator, whose
    probabilities differ from the trainer's by rounding and by top-p.
    """
    ratio = _ratio(logprobs, old_logprobs)
    clipped = ratio.clamp(1 - config.clip_low, 1 + config.clip_high)
    loss = -torch.minimum(ratio * advantages, clipped * advantages)
    if config.max_importance_weight is not None:
        loss = loss * _ratio(old_logprobs, sampler_logprobs).clamp(max=config.max_importance_weight)
    if reference_logprobs is not None:
        loss = loss + config.kl_coef * kl_estimate(logprobs, reference_logprobs)
    return loss


def kl_estimate(logprobs: Tensor, reference_logprobs: Tensor) -> Tensor:
    """q - log q - 1 with q = pi_ref / pi: never negative, and KL(pi, pi_ref) on average (equation 4)."""
    log_ratio = (reference_logprobs - logprobs).clamp(max=MAX_LOG_RATIO)
    return log_ratio.expm1() - log_ratio


def _ratio(logprobs: Tensor, other_logprobs: Tensor) -> Tensor:
    return (logprobs - other_logprobs).clamp(max=MAX_LOG_RATIO).exp()
