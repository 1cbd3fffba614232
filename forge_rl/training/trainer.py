"""One training step: pack the groups into rows, and make the updates."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import torch
from torch import Tensor
from transformers import PreTrainedModel

from forge_rl.algorithms.grpo import grpo_loss, kl_estimate
from forge_rl.compilation import Compiler
from forge_rl.config import AlgorithmConfig, TrainerConfig
from forge_rl.models.architecture import Architecture
from forge_rl.models.memory import MemoryPlan
from forge_rl.models.weights import Weights, export_weights, frozen_copy
from forge_rl.records import Completion, Group, Metrics
from forge_rl.training.optimizer import Optimizer, learning_rate
from forge_rl.training.packing import Row, Tree, pack
from forge_rl.training.row_model import RowModel, wrap


@dataclass
class RowBatch:
    """A row, with what stays fixed about its N targets during a step."""

    row: Row
    advantages: Tensor
    shares: Tensor  # of the update's loss: 1 / (tokens in the completion x completions in the update)
    reference_logprobs: Tensor | None = None
    old_logprobs: Tensor | None = None


class Trainer:
    def __init__(
        self,
        model: PreTrainedModel,
        architecture: Architecture,
        config: TrainerConfig,
        algorithm: AlgorithmConfig,
        *,
        plan: MemoryPlan,
        dtype: torch.dtype,
        temperature: float,
        steps: int,
        compiler: Compiler,
    ) -> None:
        self._config, self._algorithm, self._steps = config, algorithm, steps
        self._model, self._row_tokens, self._share_rows = model, plan.row_tokens, architecture.shares_rows
        self._several_updates = config.minibatches * config.epochs > 1
        frozen = frozen_copy(model, dtype) if algorithm.kl_coef > 0 else None
        self.optimizer = Optimizer(model, config, dtype)
        blank = Tree((0,), {0: Completion((0,), (0.0,), (True,), "", False, 0)})
        (row,) = self._pack([blank])

        role = compiler.role("trainer")
        self.policy = wrap(model, architecture, plan, temperature, role)
        with role.warm_up():
            self.policy(row)[0].sum().backward()
            self.optimizer.zero_grad()
            if self._several_updates:
                _logprobs(self.policy, row)

        self.reference = None
        if frozen is not None:
            role = compiler.role("reference")
            self.reference = wrap(frozen, architecture, plan, temperature, role)
            with role.warm_up():
                _logprobs(self.reference, row)

    def step(self, groups: Sequence[Group], step: int) -> Metrics:
        lr, count = learning_rate(self._config, step, self._steps), self._config.minibatches
        minibatches = [self.prepare(groups[i::count]) for i in range(count)]
        per_token: dict[str, list[Tensor]] = defaultdict(list)
        losses, norms = [], []
        for minibatch in filter(None, minibatches * self._config.epochs):
            loss, observed = self.backward(minibatch)
            losses.append(loss)
            for name, values in observed.items():
                per_token[name] += values
            norms.append(self.optimizer.step(lr))
        means = {name: torch.cat(values).mean().item() for name, values in per_token.items()}
        return {"loss": fmean(losses or [0]), "grad_norm": fmean(norms or [0]), "lr": lr} | means

    def prepare(self, groups: Sequence[Group]) -> list[RowBatch]:
        """The rows of one update. No row comes back when no token has anything to learn from."""
        trees, advantages, lengths = [], list[float](), []
        for group in groups:
            branches = {}
            for completion, advantage in zip(group.completions, group.advantages, strict=True):
                if advantage is not None and any(completion.loss_mask):
                    branches[len(advantages)] = completion
                    advantages.append(advantage)
                    lengths.append(sum(completion.loss_mask))
            if branches:
                trees.append(Tree(group.prompt.token_ids, branches))
        if self.reference is None:
            # Without a KL term these have no gradient. They stay in the divisor, and if all are alike one
            # is still computed, so that the sampler is checked on every step.
            trees = [tree for tree in trees if any(advantages[i] for i in tree.branches)] or trees[:1]
        advantage_of = torch.tensor(advantages, device=self._model.device)
        share_of = 1 / (len(lengths) * torch.tensor(lengths, device=self._model.device))
        return [
            RowBatch(
                row,
                advantage_of[row.samples],
                share_of[row.samples],
                reference_logprobs=None if self.reference is None else _logprobs(self.reference, row),
                old_logprobs=_logprobs(self.policy, row) if self._several_updates else None,
            )
            for row in self._pack(trees)
        ]

    def backward(self, minibatch: Sequence[RowBatch]) -> tuple[float, dict[str, list[Tensor]]]:
        """Add up the gradient of one update. Returns its loss, and metrics by token."""
        losses = []
        per_token: dict[str, list[Tensor]] = defaultdict(list)
        for batch in minibatch:
            logprobs, entropy = self.policy(batch.row)
            # Until the first update, the policy is the old policy: no forward of its own is needed.
            old_logprobs = logprobs.detach() if batch.old_logprobs is None else batch.old_logprobs
            token_losses = grpo_loss(
                self._algorithm,
                logprobs=logprobs,
                old_logprobs=old_logprobs,
                sampler_logprobs=batch.row.sampler_logprobs,
                reference_logprobs=batch.reference_logprobs,
                advantages=batch.advantages,
            )
            loss = (token_losses * batch.shares).sum()
            loss.backward()
            losses.append(loss.detach())
            per_token["entropy"].append(entropy)
            per_token["rollout/logprob_gap"].append((old_logprobs - batch.row.sampler_logprobs).abs())
            if batch.reference_logprobs is not None:
                per_token["kl"].append(kl_estimate(logprobs.detach(), batch.reference_logprobs))
        return torch.stack(losses).sum().item(), per_token

    def weights(self) -> Weights:
        """The weights that the policy computes with, for a generator."""
        return export_weights(self._model).items()

    def save_model(self, folder: Path) -> None:
        """The master weights: rounding to bf16 would undo much of what small updates have learned."""
        master = {name: parameter.detach() for name, parameter in self.optimizer.master.items()}
        self._model.save_pretrained(folder, state_dict=export_weights(self._model) | master)
        # save_pretrained has recorded the dtype of the computation, which loading would round to.
        self._model.config.dtype = torch.float32
        self._model.config.save_pretrained(folder)

    def _pack(self, trees: Sequence[Tree]) -> list[Row]:
        return [row.to(self._model.device) for row in pack(trees, self._row_tokens, self._share_rows)]


@torch.no_grad()
def _logprobs(model: RowModel, row: Row) -> Tensor:
    logprobs: Tensor = model(row)[0]
    return logprobs
