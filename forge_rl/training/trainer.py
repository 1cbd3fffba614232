"""One training step: pack the groups into rows, and make the updates."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

import torch
from torch import Tensor
from transformers import PreTrainedModel

from forge_rl.algorithms.grpo import grpo_loss, kl_estimate
from forge_rl.compilation import Compiler
from forge_rl.config import AlgorithmConfig, TrainerConfig
from forge_rl.models.architecture import Architecture
from forge_rl.models.hardware import upload
from forge_rl.models.memory import MemoryPlan
from forge_rl.models.weights import Tensors, export_weights, frozen_copy, placed_like
from forge_rl.records import Completion, Group, Metrics
from forge_rl.training.fp8 import FP8_MULTIPLE
from forge_rl.training.layout import Layout, whole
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
        layout: Layout,
        temperature: float,
        steps: int,
        compiler: Compiler,
    ) -> None:
        self._config, self._algorithm, self._steps = config, algorithm, steps
        self._model, self._layout = model, layout
        self._share_rows = architecture.shares_rows
        # The reference is in FP8 too, or the KL term would measure the rounding.
        fp8 = config.precision == "fp8"
        one_sequence = plan.sequence_tokens + fp8 * (-plan.sequence_tokens % FP8_MULTIPLE)
        self._row_tokens = plan.row_tokens if self._share_rows else one_sequence
        self._several_updates = config.minibatches * config.epochs > 1
        frozen = frozen_copy(model, layout.dtype) if algorithm.kl_coef > 0 else None
        (row,) = pack([Tree((0,), {0: Completion((0,), (0.0,), (True,), "", False, 0)})], self._row_tokens)
        assert row is not None
        self._blank = row = row.to(layout.device)

        role = compiler.role("trainer")
        self.policy = wrap(model, architecture, plan, temperature, role, layout, fp8)
        layout.load(model)
        self.optimizer = Optimizer(model, config, layout.parameter_dtype)
        with role.warm_up():
            self.policy(row)[0].sum().backward()
            self.optimizer.zero_grad()
            if self._several_updates:
                _logprobs(self.policy, row)

        self.reference = None
        if frozen is not None:
            role = compiler.role("reference")
            self.reference = wrap(frozen, architecture, plan, temperature, role, layout, fp8)
            layout.load(frozen)
            with role.warm_up():
                _logprobs(self.reference, row)

    def step(self, groups: Sequence[Group], step: int) -> Metrics:
        lr, count = learning_rate(self._config, step, self._steps), self._config.minibatches
        minibatches = [self.prepare(groups[i::count]) for i in range(count)]
        totals, norms = torch.zeros(5, device=self._layout.device), []
        for minibatch in filter(None, minibatches * self._config.epochs):
            totals += self.backward(minibatch)
            norms.append(self.optimizer.step(lr))
        if not norms:
            return {"loss": 0.0, "grad_norm": 0.0, "lr": lr}
        loss, tokens, entropy, gap, kl = self._layout.sum(totals).tolist()
        metrics = {"loss": loss / len(norms), "grad_norm": fmean(norms), "lr": lr}
        metrics |= {"entropy": entropy / tokens, "rollout/logprob_gap": gap / tokens}
        metrics |= self._padding([batch.row for minibatch in minibatches for batch in minibatch[:-1]])
        return metrics if self.reference is None else metrics | {"kl": kl / tokens}

    def prepare(self, groups: Sequence[Group]) -> list[RowBatch]:
        """This rank's rows of one update. No row comes back when no token has anything to learn from."""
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
        device = self._layout.device
        advantage_of = upload(torch.tensor(advantages), device)
        share_of = upload(1 / (len(lengths) * torch.tensor(lengths)), device)
        batches = []
        for packed in pack(trees, self._row_tokens, self._share_rows, self._layout.rank, self._layout.ranks):
            row = self._blank if packed is None else packed.to(device)
            batches.append(
                RowBatch(
                    row,
                    advantage_of[row.samples],
                    share_of[row.samples] * (packed is not None),
                    reference_logprobs=None if self.reference is None else _logprobs(self.reference, row),
                    old_logprobs=_logprobs(self.policy, row) if self._several_updates else None,
                )
            )
        return batches

    def backward(self, minibatch: Sequence[RowBatch]) -> Tensor:
        """Add up the gradient of one update. Returns this rank's sums: loss, tokens, entropy, gap, KL."""
        sums = []
        for batch in minibatch:
            self._layout.before_row(self.policy, last=batch is minibatch[-1])
            logprobs, entropy = self.policy(batch.row)
            now = logprobs.detach()
            # Until the first update, the policy is the old policy: no forward of its own is needed.
            old_logprobs = now if batch.old_logprobs is None else batch.old_logprobs
            token_losses = grpo_loss(
                self._algorithm,
                logprobs=logprobs,
                old_logprobs=old_logprobs,
                sampler_logprobs=batch.row.sampler_logprobs,
                reference_logprobs=batch.reference_logprobs,
                advantages=batch.advantages,
            )
            losses = token_losses * batch.shares
            losses.sum().backward()
            gap = (old_logprobs - batch.row.sampler_logprobs).abs()
            kl = kl_estimate(now, now if batch.reference_logprobs is None else batch.reference_logprobs)
            by_token = torch.stack([losses.detach(), torch.ones_like(now), entropy, gap, kl])
            sums.append((by_token * (batch.shares > 0)).sum(1))
        self._layout.after_rows(self._model)
        return torch.stack(sums).sum(0)

    def _padding(self, rows: Sequence[Row]) -> Metrics:
        if not rows:
            return {}
        used = self._layout.sum(torch.stack([row.sources.max() + 1 for row in rows]).sum()).item()
        return {"tokens/padding": 1 - used / (len(rows) * self._layout.ranks * self._row_tokens)}

    def weights(self) -> dict[str, Tensor]:
        """The policy's own tensors, for a generator. On a cluster they are shards."""
        return export_weights(self._model)

    def master_weights(self) -> Tensors:
        return _one_by_one(self.weights() | self.optimizer.master)

    def optimizer_state(self) -> Tensors:
        return _one_by_one(self.optimizer.state())

    @torch.no_grad()
    def restore(self, step: int, tensors: Tensors) -> None:
        """The reference is not among them: it stays the model that the run began with."""
        weights, master = self.weights(), self.optimizer.master
        for name, tensor in tensors:
            if name not in weights:
                self.optimizer.restore(name, tensor)
                continue
            part = placed_like(weights[name], tensor)
            weights[name].copy_(part)
            master.get(name, weights[name]).copy_(part)


def _one_by_one(tensors: Mapping[str, Tensor]) -> Tensors:
    return ((name, whole(tensor.detach())) for name, tensor in tensors.items())


@torch.no_grad()
def _logprobs(model: RowModel, row: Row) -> Tensor:
    logprobs: Tensor = model(row)[0]
    return logprobs
