from math import log

import pytest
import torch

from forge_rl.algorithms.grpo import grpo_loss
from forge_rl.config import AlgorithmConfig


def loss_and_gradient(p, old, advantage, sampler=None, reference=None, **settings):
    """Of one token, from probabilities. The gradient is with respect to log p."""
    logprobs = torch.tensor([log(p)], requires_grad=True)
    loss = grpo_loss(
        AlgorithmConfig(**settings),
        logprobs=logprobs,
        old_logprobs=torch.tensor([log(old)]),
        sampler_logprobs=torch.tensor([log(sampler or old)]),
        reference_logprobs=reference and torch.tensor([log(reference)]),
        advantages=torch.tensor([float(advantage)]),
    )
    loss.backward()
    return pytest.approx((loss.item(), logprobs.grad.item()), abs=1e-5)


@pytest.mark.parametrize(
    ("p", "advantage", "expected"),
    [
        (0.4, 2, (-2.0, -2.0)),
        (0.5, 2, (-2.5, -2.5)),  # ratio 1.25, within the range
        (0.6, 2, (-2.6, 0.0)),  # ratio 1.5, clipped at 1.3
        (0.6, -2, (3.0, 3.0)),  # a move the wrong way is never clipped
        (0.2, -2, (1.8, 0.0)),  # ratio 0.5, clipped at 0.9
        (0.2, 2, (-1.0, -1.0)),
    ],
)
def test_clipping(p, advantage, expected):
    assert expected == loss_and_gradient(p, 0.4, advantage, clip_low=0.1, clip_high=0.3)


@pytest.mark.parametrize(
    ("sampler", "cap", "weight"), [(0.8, 2, 0.5), (0.1, 2, 2), (0.1, 5, 4), (0.1, None, 1)]
)
def test_importance_weight_is_truncated(sampler, cap, weight):
    assert (-weight, -weight) == loss_and_gradient(0.4, 0.4, 1, sampler, max_importance_weight=cap)


def test_kl_term():
    # q = 2, so the estimate is 2 - log 2 - 1, and its gradient 1 - q.
    assert (0.5 * (1 - log(2)), -0.5) == loss_and_gradient(0.25, 0.25, 0, reference=0.5, kl_coef=0.5)


def test_a_wild_ratio_stays_finite():
    found = loss_and_gradient(1e-60, 1e-120, -1, 1e-200, reference=0.5, kl_coef=0.1)
    assert torch.tensor(found.expected).isfinite().all()
