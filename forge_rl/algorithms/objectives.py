"""What each method minimises. The trainer asks for one row's sums, adds them up, and asks for the metrics."""

from collections.abc import Mapping
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from forge_rl.algorithms.loss import Tokens, kl_estimate, loss_weights, own_policy_loss, ratios, token_losses
from forge_rl.config import AlgorithmConfig
from forge_rl.records import Metrics


class Objective(Protocol):
    uses_reference: bool  # whose log-probs are then among the `Tokens`. A teacher stands in its place
    uses_entropy: bool  # with a gradient
    is_zero_without_advantage: bool  # so that such groups need not be computed
    compares_pairs: bool  # each group is a pair, and `Tokens.completions` counts the pairs

    def weights(self, lengths: Tensor) -> Tensor:
        """The weight of one token of each completion of an update, from their lengths."""

    def terms(self, tokens: Tokens, across_rows: Tensor | None) -> dict[str, Tensor]:
        """For each token: its `loss`, which is then weighted, and what else the metrics need the sum of.

        `across_rows` is what the loss needs to know of a pair or an episode that lies in several rows.
        """

    def metrics(self, sums: Mapping[str, float]) -> Metrics:
        """`sums` also has the number of `tokens`."""


def objective_for(config: AlgorithmConfig, max_new_tokens: int) -> Objective:
    if config.name == "sft":
        return Imitation()
    if config.name == "dpo":
        return Preference(config.beta)
    return (Distillation if config.name == "distill" else PolicyGradient)(config, max_new_tokens)


class PolicyGradient:
    """GRPO and its relatives. The formulas are in loss.py."""

    compares_pairs = False

    def __init__(self, config: AlgorithmConfig, max_new_tokens: int) -> None:
        self._config, self._max_new_tokens, self._own = config, max_new_tokens, own_policy_loss(config)
        self.uses_reference = config.kl_coef > 0 and not config.kl_in_reward
        self.uses_entropy = bool(config.entropy_coef or self._own)
        self.is_zero_without_advantage = not (self.uses_reference or self.uses_entropy)

    def weights(self, lengths: Tensor) -> Tensor:
        return loss_weights(self._config, lengths, self._max_new_tokens)

    def terms(self, tokens: Tokens, across_rows: Tensor | None) -> dict[str, Tensor]:
        terms = {
            "loss": token_losses(self._config, tokens, self._own, across_rows),
            "rollout/logprob_gap": (tokens.old_logprobs - tokens.sampler_logprobs).abs(),
            "clip_fraction": torch.ne(*ratios(self._config, tokens, across_rows)),
        }
        if tokens.reference_logprobs is not None:
            terms["kl"] = kl_estimate(tokens.logprobs.detach() - tokens.reference_logprobs)
        return terms

    def metrics(self, sums: Mapping[str, float]) -> Metrics:
        names = ("rollout/logprob_gap", "clip_fraction", "kl", "distill/kl")
        return {name: sums[name] / sums["tokens"] for name in names if name in sums}


class Distillation(PolicyGradient):
    """On-policy distillation (Agarwal et al., 2024): a policy gradient in which a teacher scores each token.

        A_t = A_reward + teacher_coef (log pi_teacher - log pi_sampler)

    In expectation, the second term gives the gradient of KL(pi, pi_teacher) at each position.
    """

    def __init__(self, config: AlgorithmConfig, max_new_tokens: int) -> None:
        super().__init__(config, max_new_tokens)
        self.uses_reference, self.is_zero_without_advantage = True, False

    def terms(self, tokens: Tokens, across_rows: Tensor | None) -> dict[str, Tensor]:
        teacher = tokens.reference_logprobs
        assert teacher is not None
        advantages = tokens.advantages + self._config.teacher_coef * (teacher - tokens.sampler_logprobs)
        terms = super().terms(tokens._replace(advantages=advantages, reference_logprobs=None), across_rows)
        return terms | {"distill/kl": tokens.logprobs.detach() - teacher}


class Imitation:
    """Supervised fine-tuning: the mean of -log pi over all of the batch's trained tokens."""

    uses_reference = uses_entropy = is_zero_without_advantage = compares_pairs = False

    def weights(self, lengths: Tensor) -> Tensor:
        return torch.ones(len(lengths)) / lengths.sum()

    def terms(self, tokens: Tokens, across_rows: Tensor | None) -> dict[str, Tensor]:
        return {"loss": -tokens.logprobs}

    def metrics(self, sums: Mapping[str, float]) -> Metrics:
        return {}


class Preference:
    """DPO (Rafailov et al., 2023): the mean over the pairs of -log sigmoid(beta margin).

        margin = the sum of log(pi / pi_reference) over the chosen reply, less that over the rejected one

    A token's advantage is the sign with which it enters its pair's margin.
    """

    uses_reference = compares_pairs = True
    uses_entropy = is_zero_without_advantage = False

    def __init__(self, beta: float) -> None:
        self._beta = beta

    def weights(self, lengths: Tensor) -> Tensor:
        return torch.full((len(lengths),), 2 / len(lengths))

    def terms(self, tokens: Tokens, across_rows: Tensor | None) -> dict[str, Tensor]:
        """`across_rows` has the whole margin of each token's pair, if any pair lies in several rows."""
        assert tokens.reference_logprobs is not None

        def pair_sum(values: Tensor) -> Tensor:
            return torch.zeros_like(values).index_add(0, tokens.completions, values)[tokens.completions]

        signed = tokens.advantages * (tokens.logprobs - tokens.reference_logprobs)
        margin = self._beta * (pair_sum(signed.detach()) if across_rows is None else across_rows)
        # The chosen reply's tokens share their pair's values, so that each pair counts once.
        chosen = (tokens.advantages > 0).float()
        share = chosen / pair_sum(chosen).clamp(min=1)
        # The slope of -log sigmoid(x) is -sigmoid(-x). In this form, each token brings its own gradient.
        gradient = -self._beta * torch.sigmoid(-margin) * (signed - signed.detach())
        return {
            "loss": -share * logsigmoid(margin) + gradient,
            "pairs": share,
            "dpo/accuracy": share * (margin > 0),
            "dpo/margin": share * margin,
        }

    def metrics(self, sums: Mapping[str, float]) -> Metrics:
        return {name: sums[name] / round(sums["pairs"]) for name in ("dpo/accuracy", "dpo/margin")}
