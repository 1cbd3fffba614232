"""One training step: pack the groups into rows, and make the updates."""

import math
import time
from array import array
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from forge_rl.algorithms.loss import Tokens, kl_estimate, loss_weights, own_policy_loss, ratios, token_losses
from forge_rl.compilation import Compiler
from forge_rl.config import AlgorithmConfig, RolloutConfig, TrainerConfig
from forge_rl.models import lora
from forge_rl.models.architecture import Architecture
from forge_rl.models.weights import Tensors, Weights, export_weights, frozen_copy, full_tensor, shard_like
from forge_rl.records import Group, LogRatios, Metrics, TokenArrays, TrainingGroup
from forge_rl.sizing.memory import MemoryPlan
from forge_rl.system.hardware import upload
from forge_rl.training.fp8 import FP8_MULTIPLE
from forge_rl.training.layout import Layout
from forge_rl.training.optimizer import Optimizer, learning_rate
from forge_rl.training.packing import PackedRow, Sharing, Tree, pack
from forge_rl.training.row_batch import RowBatch, Targets
from forge_rl.training.row_model import wrap
from forge_rl.training.utilisation import Flops, peak_flops

Model = Callable[[PackedRow], tuple[Tensor, Tensor]]


class Trainer:
    def __init__(
        self,
        model: PreTrainedModel,
        architecture: Architecture,
        config: TrainerConfig,
        algorithm: AlgorithmConfig,
        rollout: RolloutConfig,
        *,
        plan: MemoryPlan,
        layout: Layout,
        steps: int,
        seed: int,
        compiler: Compiler,
    ) -> None:
        """With `config.lora`, the model comes with its adapters."""
        self._config, self._algorithm, self._steps = config, algorithm, steps
        self._model, self._layout, self._adapted = model, layout, lora.adapted_layers(model)
        self._sharing, self._max_new_tokens = _sharing(architecture), rollout.max_new_tokens
        self._own_loss, self._gathered_blocks = own_policy_loss(algorithm), plan.gathered_blocks
        self._flops = Flops.of(model)
        # The reference is in FP8 too, or the KL term would measure the rounding.
        fp8 = config.precision == "fp8"
        one_sequence = plan.sequence_tokens + (-plan.sequence_tokens % FP8_MULTIPLE if fp8 else 0)
        self._row_tokens = plan.row_tokens if architecture.shares_rows else one_sequence
        self._kl_in_loss = algorithm.kl_coef > 0 and not algorithm.kl_in_reward
        frozen = frozen_copy(model, layout.dtype) if algorithm.kl_coef > 0 and not self._adapted else None
        (row,) = pack([Tree((0,), {0: TokenArrays.sampled_by(0, [0], [0.0])})], self._row_tokens)
        assert row is not None
        self._blank, row = row, row.to(layout.device)

        scope, entropy = compiler.scope("trainer"), bool(algorithm.entropy_coef or self._own_loss)
        self.policy = wrap(model, architecture, plan, rollout.temperature, scope, layout, fp8, entropy)
        layout.load(model)
        lora.initialise(model, seed)
        self.optimizer = Optimizer(model, config, layout.parameter_dtype)
        with scope.warm_up(), layout.keeping_gathered(self.policy, self._gathered_blocks):
            self.policy(row)[0].sum().backward()
            self.optimizer.zero_grad()
            if config.minibatches > 1 or algorithm.kl_in_reward:
                _logprobs(self.policy, row)

        self.reference: Model | None = None
        if frozen is not None:
            scope = compiler.scope("reference")
            self.reference = wrap(frozen, architecture, plan, rollout.temperature, scope, layout, fp8)
            layout.load(frozen)
            with scope.warm_up():
                _logprobs(self.reference, row)
        elif algorithm.kl_coef > 0:
            self.reference = self._without_adapters
            with compiler.scope("reference").warm_up_on(scope):
                _logprobs(self.reference, row)

    def step(self, groups: Sequence[TrainingGroup], step: int) -> Metrics:
        lr, count = learning_rate(self._config, step, self._steps), self._config.minibatches
        start, groups = time.perf_counter(), [group for group in groups if group.kept]
        minibatches: list[list[RowBatch]] = []
        for index in range(count):
            minibatches.append(self.prepare(groups[index::count], later=any(minibatches)))
        totals, norms = torch.zeros(6, device=self._layout.device), []
        for minibatch in filter(None, minibatches * self._config.epochs):
            totals += self.backward(minibatch)
            norms.append(self.optimizer.step(lr))
        if not norms:
            return {"loss": 0.0, "grad_norm": 0.0, "lr": lr}
        loss, tokens, entropy, gap, kl, clipped = self._layout.sum(totals).tolist()
        metrics = {"loss": loss / len(norms), "grad_norm": fmean(norms), "lr": lr}
        metrics |= {"entropy": entropy / tokens, "rollout/logprob_gap": gap / tokens}
        if count * self._config.epochs > 1:
            metrics["clip_fraction"] = clipped / tokens
        metrics |= self._padding([batch.row for minibatch in minibatches for batch in minibatch[:-1]])
        metrics |= self._utilisation([batch for minibatch in minibatches for batch in minibatch], start)
        if log_ratios := [tokens for group in groups for tokens in group.log_ratios or ()]:
            return metrics | {"kl": kl_estimate(torch.from_numpy(np.concatenate(log_ratios))).mean().item()}
        return metrics | {"kl": kl / tokens} if self._kl_in_loss else metrics

    def log_ratios(self, groups: Sequence[Group]) -> list[LogRatios] | None:
        if not self._algorithm.kl_in_reward or self.reference is None:
            return None
        targets, device = Targets(groups, lambda g, i: True), self._layout.device
        found = torch.zeros(sum(targets.lengths), device=device)
        packed_rows = self._pack(targets.trees)
        rows = [(packed or self._blank).to(device) for packed in packed_rows]
        both = self._logprobs_of(self.policy, rows), self._logprobs_of(self.reference, rows)
        for packed, policy, reference in zip(packed_rows, *both, strict=True):
            if packed is not None:
                found[upload(targets.places(packed), device)] = policy - reference
        pieces = iter(self._layout.sum(found).cpu().split(targets.lengths))
        return [tuple(array("f", next(pieces).numpy().tobytes()) for _ in g.completions) for g in groups]

    def prepare(self, groups: Sequence[TrainingGroup], later: bool = False) -> list[RowBatch]:
        """This rank's rows of one update, which may come `later` than the step's first. It may have none."""
        targets = Targets(groups, lambda g, i: groups[g].advantages[i] is not None)
        if not (trees := targets.trees):
            return []
        advantages = targets.advantages(groups)
        if not (self._kl_in_loss or self.policy.head.entropy_gradient):
            # A group whose advantages are all 0 has no gradient, so it is skipped, but stays in the divisor.
            # One group is always computed, so that the sampler is checked on every step.
            trees = [tree for tree in trees if any(advantages[i].any() for i in tree.branches)] or trees[:1]
        by_completion = loss_weights(self._algorithm, torch.tensor(targets.lengths), self._max_new_tokens)
        by_sequence, flat, batches = by_completion[targets.owners], torch.cat(advantages), []
        for packed in self._pack(trees):
            row = packed or self._blank
            weights = torch.zeros(len(row.samples)) if packed is None else by_sequence[row.samples]
            batches.append(RowBatch.of(row, flat[targets.places(row)], weights, self._layout.device))
            if packed is not None:
                batches[-1].flops = self._flops.of_row(row, self._config.epochs, self._kl_in_loss)
        rows = [batch.row for batch in batches]
        if self._kl_in_loss and self.reference is not None:
            for batch, logprobs in zip(batches, self._logprobs_of(self.reference, rows), strict=True):
                batch.reference_logprobs = logprobs
        if later:
            for batch, logprobs in zip(batches, self._logprobs_of(self.policy, rows), strict=True):
                batch.old_logprobs = logprobs
        return batches

    def backward(self, minibatch: Sequence[RowBatch]) -> Tensor:
        """Add up the gradient of one update. Returns this rank's sums, for the metrics."""
        sums = []
        with self._layout.keeping_gathered(self.policy, self._gathered_blocks):
            for batch in minibatch:
                self._layout.before_row(self.policy, last=batch is minibatch[-1])
                sums.append(self._backward_row(batch))
        self._layout.after_rows(self._model)
        return torch.stack(sums).sum(0)

    def _backward_row(self, batch: RowBatch) -> Tensor:
        logprobs, entropy = self.policy(batch.row)
        now, reference = logprobs.detach(), batch.reference_logprobs
        if batch.old_logprobs is None:
            batch.old_logprobs = now  # until the first update, the policy is the old policy
        old, sampler = batch.old_logprobs, batch.row.sampler_logprobs
        tokens = Tokens(logprobs, old, sampler, reference, batch.advantages, entropy, batch.completions)
        losses = token_losses(self._algorithm, tokens, self._own_loss) * batch.loss_weights
        losses.sum().backward()
        kl = kl_estimate(now - (now if reference is None else reference))
        gap, clipped = (old - sampler).abs(), torch.ne(*ratios(self._algorithm, tokens))
        by_token = torch.stack([losses, torch.ones_like(now), entropy, gap, kl, clipped]).detach()
        return (by_token * (batch.loss_weights > 0)).sum(1)

    def _logprobs_of(self, model: Model, rows: Sequence[PackedRow]) -> list[Tensor]:
        # With LoRA, the reference is a method that runs the policy's modules.
        root = model if isinstance(model, nn.Module) else self.policy
        with self._layout.keeping_gathered(root, self._gathered_blocks):
            return [_logprobs(model, row) for row in rows]

    def _utilisation(self, batches: Sequence[RowBatch], start: float) -> Metrics:
        layout = self._layout
        if layout.device.type != "cuda":
            return {}
        peak = peak_flops(torch.cuda.get_device_name(layout.device), layout.dtype)
        # Every rank takes part in the sum, as the cards of a cluster may differ.
        own = torch.tensor([sum(batch.flops for batch in batches), peak or math.nan])
        flops, peaks = layout.sum(upload(own, layout.device)).tolist()
        if math.isnan(peaks):
            return {}
        return {"perf/mfu": flops / (peaks * layout.tp_size * (time.perf_counter() - start))}

    def _pack(self, trees: Sequence[Tree]) -> list[PackedRow | None]:
        return pack(trees, self._row_tokens, self._sharing, self._layout.rank, self._layout.ranks)

    def _without_adapters(self, row: PackedRow) -> tuple[Tensor, Tensor]:
        with lora.adapters_off(self._adapted):
            result: tuple[Tensor, Tensor] = self.policy(row)
        return result

    def _padding(self, rows: Sequence[PackedRow]) -> Metrics:
        if not rows:
            return {}
        used = self._layout.sum(torch.stack([row.sources.max() + 1 for row in rows]).sum()).item()
        return {"tokens/padding_share": 1 - used / (len(rows) * self._layout.ranks * self._row_tokens)}

    def weights(self) -> Weights:
        """For a generator: the policy's own tensors, which on a cluster are shards, or merged copies."""
        own = export_weights(self._model)
        adapters = {name: lora.Adapter.of(layer) for name, layer in self._adapted.items()}
        return lora.Merged(own | self.optimizer.master, adapters) if adapters else own

    def policy_weights(self) -> Tensors:
        """Whole, and under the plain model's names."""
        return self.weights().items() if self._adapted else self.master_weights()

    def master_weights(self) -> Tensors:
        """All that training has changed: with LoRA, the adapters alone."""
        return _one_by_one(({} if self._adapted else export_weights(self._model)) | self.optimizer.master)

    def optimizer_state(self) -> Tensors:
        return _one_by_one(self.optimizer.state())

    @torch.no_grad()
    def restore(self, step: int, tensors: Tensors) -> None:
        """The reference is not among them: it stays the model that the run began with."""
        weights, master = export_weights(self._model), self.optimizer.master
        for name, tensor in tensors:
            if name not in weights:
                self.optimizer.restore(name, tensor)
                continue
            part = shard_like(weights[name], tensor)
            weights[name].copy_(part)
            master.get(name, weights[name]).copy_(part)


def _sharing(architecture: Architecture) -> Sharing:
    if architecture.shares_prompts:
        return "prompts"
    return "rows" if architecture.shares_rows else "nothing"


def _one_by_one(tensors: Mapping[str, Tensor]) -> Tensors:
    return ((name, full_tensor(tensor.detach())) for name, tensor in tensors.items())


@torch.no_grad()
def _logprobs(model: Model, row: PackedRow) -> Tensor:
    return model(row)[0]
