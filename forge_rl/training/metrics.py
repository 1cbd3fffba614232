"""The trainer's metrics: of a step's updates, and of a method's own objective on held-out data."""

import math
import time
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

import numpy as np
import torch

from forge_rl.algorithms.datum import Column, columns_of, completion_numbers, rollout_data, supervised_data
from forge_rl.algorithms.loss import Loss, LossInputs
from forge_rl.algorithms.policy_gradient import kl_estimate
from forge_rl.config import TrainerConfig
from forge_rl.records import Metrics, Prompt, ScoredGroup
from forge_rl.training.trainer import Trainer, with_reference_logprobs


class UpdateMetrics:
    """Adds up the updates of one step. The time for `perf/mfu` runs from its construction."""

    def __init__(self, loss: Loss, config: TrainerConfig, lr: float) -> None:
        self._loss = loss
        self._config = config
        self._lr = lr
        self._start = time.perf_counter()
        self._sums = defaultdict[str, float](float)
        self._grad_norms: list[float] = []  # one that is not finite is of an update that fp16 has skipped

    def add(self, sums: Metrics, grad_norm: float) -> None:
        """Take one update's results, from `forward_backward` and `optim_step`."""
        self._grad_norms.append(grad_norm)
        for name, value in sums.items():
            self._sums[name] += value

    def means(self) -> Metrics:
        if not self._grad_norms:
            return {"loss": 0.0, "grad_norm": 0.0, "lr": self._lr}
        sums = self._sums
        norms = list(filter(math.isfinite, self._grad_norms))
        metrics = {
            "loss": sums["loss"] / len(self._grad_norms),
            "grad_norm": fmean(norms or [0.0]),
            "lr": self._lr,
            "entropy": sums["entropy"] / sums["tokens"],
        } | self._loss.metrics(sums)
        metrics |= {name: sums[name] / len(self._grad_norms) for name in sums if name.startswith("moe/")}
        if "loss_scale" in sums:
            metrics["loss_scale"] = sums["loss_scale"] / len(self._grad_norms)
            metrics["skipped_updates"] = len(self._grad_norms) - len(norms)
        if self._config.minibatches * self._config.epochs == 1:
            metrics.pop("clip_fraction", None)  # one update on-policy clips nothing
        metrics["tokens/padding_share"] = 1 - sums["used_tokens"] / sums["row_tokens"]
        peak = sums["peak_flops"] / len(self._grad_norms)
        if not math.isnan(peak):
            flops = sums["flops"] + sums["reference_flops"] / self._config.epochs  # that pass is made once
            metrics["perf/mfu"] = flops / (peak * (time.perf_counter() - self._start))
        return metrics


def kl_metrics(log_ratios: Sequence[Column]) -> Metrics:
    """Return `kl` for a KL term in the reward, of which the loss knows nothing."""
    if not any(map(len, log_ratios)):
        return {}
    return {"kl": kl_estimate(torch.from_numpy(np.concatenate(log_ratios))).mean().item()}


def loss_metrics(trainer: Trainer, loss: Loss, examples: Sequence[Prompt]) -> Metrics:
    """Return the loss of SFT or DPO on the examples, and that method's own metrics."""
    data = supervised_data(examples, loss)
    if not data:
        return {}
    data = with_reference_logprobs(trainer, data, loss)
    logprobs = torch.tensor(trainer.forward(data))
    lengths = torch.tensor([datum.tokens.sampled for datum in data])
    inputs = LossInputs(
        logprobs,
        entropy=torch.zeros_like(logprobs),
        sequences=torch.arange(len(data)).repeat_interleave(lengths),
        completions=torch.tensor(completion_numbers(data)).repeat_interleave(lengths),
        columns={name: torch.from_numpy(column) for name, column in columns_of(data).items()},
    )
    sums = {name: total.item() for name, total in loss.sums(inputs).items()}
    return {"loss": sums["loss"]} | loss.metrics(sums)


def teacher_kl(trainer: Trainer, groups: Sequence[ScoredGroup], teacher: str = "teacher") -> Metrics:
    """Estimate KL(pi, pi_teacher) per token. The groups must be sampled at the training's temperature."""
    data = [d for d in rollout_data(groups) if not groups[d.group].scores[d.completion].is_left_out]
    if not data:
        return {}
    return {"distill/kl": float(np.mean(trainer.forward(data, "student") - trainer.forward(data, teacher)))}
