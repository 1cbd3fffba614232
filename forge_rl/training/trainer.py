"""One training step: pack the groups into rows, and make the updates."""

import math
import time
from array import array
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from statistics import fmean

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from forge_rl.algorithms.loss import Tokens, kl_estimate
from forge_rl.algorithms.objectives import objective_for
from forge_rl.compilation import Compiler
from forge_rl.config import AlgorithmConfig, RolloutConfig, TrainerConfig
from forge_rl.models import lora
from forge_rl.models.architecture import Architecture
from forge_rl.models.logits import Projection
from forge_rl.models.weights import Tensors, Weights, export_weights, frozen_copy, full_tensor, shard_like
from forge_rl.records import Group, LogRatios, Metrics, TokenArrays, TrainingGroup
from forge_rl.sizing.memory import MemoryPlan
from forge_rl.system.hardware import upload
from forge_rl.training.fp8 import FP8_MULTIPLE
from forge_rl.training.layout import Layout
from forge_rl.training.optimizer import Optimizer, learning_rate
from forge_rl.training.packing import PackedRow, Sharing, Tree, pack, tree_size
from forge_rl.training.row_batch import RowBatch, Targets
from forge_rl.training.row_model import wrap
from forge_rl.training.teacher import Teacher, with_known_ids
from forge_rl.training.utilisation import Flops, peak_flops

Model = Callable[[PackedRow], tuple[Tensor, Tensor]]
Sums = dict[str, Tensor]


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
        teacher: Teacher | None = None,
        evaluates: bool = False,
    ) -> None:
        """With `config.lora`, the model comes with its adapters. `evaluates` says that `evaluate` is used."""
        self._config, self._algorithm, self._steps = config, algorithm, steps
        self._model, self._layout, self._adapted = model, layout, lora.adapted_layers(model)
        self._sharing = _sharing([architecture, *([teacher.architecture] if teacher else [])])
        self._objective = objective_for(algorithm, rollout.max_new_tokens)
        self._gathered_blocks = plan.gathered_blocks
        self._flops = Flops.of(model)
        # The reference is in FP8 too, or the KL term would measure the rounding.
        fp8 = config.precision == "fp8"
        one_sequence = plan.sequence_tokens + (-plan.sequence_tokens % FP8_MULTIPLE if fp8 else 0)
        self._row_tokens = one_sequence if self._sharing == "nothing" else plan.row_tokens
        self._may_split_pairs = self._objective.compares_pairs and (
            self._sharing != "prompts" or plan.row_tokens < 2 * plan.longest_example
        )
        frozen = frozen_copy(model, layout.dtype) if algorithm.has_reference and not self._adapted else None
        (row,) = pack([Tree((0,), {0: TokenArrays.sampled_by(0, [0], [0.0])})], self._row_tokens)
        assert row is not None
        self._blank = self._for_this_rank(row)
        row = self._blank.to(layout.device)

        scope, entropy = compiler.scope("trainer"), self._objective.uses_entropy
        self.policy = wrap(model, architecture, plan, rollout.temperature, scope, layout, fp8, entropy)
        layout.load(model)
        lora.initialise(model, seed)
        self.optimizer = Optimizer(model, config, layout.parameter_dtype)
        with scope.warm_up(), layout.keeping_gathered(self.policy, self._gathered_blocks):
            self.policy(row)[0].sum().backward()
            self.optimizer.zero_grad()
            needs_ratios = config.minibatches > 1 or (config.epochs > 1 and algorithm.ratio == "sequence")
            if needs_ratios or algorithm.kl_in_reward or evaluates or self._may_split_pairs:
                _logprobs(self.policy, row)

        self.reference: Model | None = None
        self._teacher: nn.Module | None = None
        if teacher is not None:
            scope, vocabulary = compiler.scope("teacher"), len(Projection.of(teacher.model).weight)
            self._teacher = wrap(
                teacher.model, teacher.architecture, plan, rollout.temperature, scope, layout
            )
            teacher.fill(teacher.model, layout.device)
            self.reference = partial(with_known_ids, self._teacher, vocabulary)
            with scope.warm_up():
                _logprobs(self.reference, row)
        elif frozen is not None:
            scope = compiler.scope("reference")
            self.reference = wrap(frozen, architecture, plan, rollout.temperature, scope, layout, fp8)
            layout.load(frozen)
            with scope.warm_up():
                _logprobs(self.reference, row)
        elif algorithm.has_reference:
            self.reference = self._without_adapters
            with compiler.scope("reference").warm_up_on(scope):
                _logprobs(self.reference, row)

    def step(self, groups: Sequence[TrainingGroup], step: int) -> Metrics:
        lr, count = learning_rate(self._config, step, self._steps), self._config.minibatches
        start, groups = time.perf_counter(), [group for group in groups if group.kept]
        minibatches: list[list[RowBatch]] = []
        for index in range(count):
            minibatches.append(self.prepare(groups[index::count], later=any(minibatches)))
        sums, norms = [], []
        for minibatch in filter(None, minibatches * self._config.epochs):
            sums += self.backward(minibatch)
            norms.append(self.optimizer.step(lr))
        if not norms:
            return {"loss": 0.0, "grad_norm": 0.0, "lr": lr}
        metrics = self._metrics(sums)
        metrics = {"loss": metrics.pop("loss") / len(norms), "grad_norm": fmean(norms), "lr": lr} | metrics
        if count * self._config.epochs == 1:
            metrics.pop("clip_fraction", None)
        metrics |= self._padding([batch.row for minibatch in minibatches for batch in minibatch[:-1]])
        metrics |= self._utilisation([batch for minibatch in minibatches for batch in minibatch], start)
        if log_ratios := [tokens for group in groups for tokens in group.log_ratios or ()]:
            return metrics | {"kl": kl_estimate(torch.from_numpy(np.concatenate(log_ratios))).mean().item()}
        return metrics

    @torch.no_grad()
    def evaluate(self, groups: Sequence[TrainingGroup]) -> Metrics:
        if not (batches := self.prepare(groups)):
            return {}
        with self._layout.keeping_gathered(self.policy, self._gathered_blocks):
            return self._metrics([self._row_sums(batch) for batch in batches])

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
        advantages, objective = targets.advantages(groups), self._objective
        if objective.is_zero_without_advantage:
            # A group whose advantages are all 0 has no gradient, so it is skipped, but stays in the divisor.
            # One group is always computed, so that the sampler is checked on every step.
            trees = [tree for tree in trees if any(advantages[i].any() for i in tree.branches)] or trees[:1]
        by_completion = objective.weights(torch.tensor(targets.lengths))
        by_sequence, flat, batches = by_completion[targets.owners], torch.cat(advantages), []
        for packed in self._pack(trees):
            row = packed or self._blank
            weights = torch.zeros(len(row.samples)) if packed is None else by_sequence[row.samples]
            batches.append(
                RowBatch.of(
                    row, flat[targets.places(row)], weights, self._layout.device, objective.compares_pairs
                )
            )
            if self._algorithm.ratio == "sequence" and len(targets.owners) > len(targets.lengths):
                batches[-1].episodes = upload(targets.owners[row.samples], self._layout.device)
                batches[-1].episode_count = len(targets.lengths)
            if packed is not None:
                batches[-1].flops = self._flops.of_row(
                    row, self._config.epochs, objective.uses_reference and not self._teacher
                )
        rows = [batch.row for batch in batches]
        if objective.uses_reference and self.reference is not None:
            for batch, logprobs in zip(batches, self._logprobs_of(self.reference, rows), strict=True):
                batch.reference_logprobs = logprobs
        if later:
            for batch, logprobs in zip(batches, self._logprobs_of(self.policy, rows), strict=True):
                batch.old_logprobs = logprobs
        if self._may_split_pairs and (
            self._sharing != "prompts" or max(map(tree_size, trees)) > self._row_tokens
        ):
            self._add_margins(batches, len(targets.lengths) // 2)
        return batches

    def backward(self, minibatch: Sequence[RowBatch]) -> list[Sums]:
        """Add up the gradient of one update. Returns the sums of this rank's rows, for the metrics."""
        sums = []
        if any(batch.episodes is not None and batch.old_logprobs is not None for batch in minibatch):
            self._add_episode_means(minibatch)
        with self._layout.keeping_gathered(self.policy, self._gathered_blocks):
            for batch in minibatch:
                self._layout.before_row(self.policy, last=batch is minibatch[-1])
                row_sums = self._row_sums(batch)
                row_sums["loss"].backward()
                sums.append(row_sums | {"loss": row_sums["loss"].detach()})
        self._layout.after_rows(self._model)
        return sums

    def _row_sums(self, batch: RowBatch) -> Sums:
        logprobs, entropy = self.policy(batch.row)
        now, reference = logprobs.detach(), batch.reference_logprobs
        if batch.old_logprobs is None:
            batch.old_logprobs = now  # until the first update, the policy is the old policy
        old, sampler = batch.old_logprobs, batch.row.sampler_logprobs
        tokens = Tokens(logprobs, old, sampler, reference, batch.advantages, entropy, batch.completions)
        terms = self._objective.terms(tokens, batch.across_rows)
        loss = (terms.pop("loss") * batch.loss_weights).sum()
        terms |= {"tokens": torch.ones_like(now), "entropy": entropy}
        sums = (torch.stack(list(terms.values())).detach() * (batch.loss_weights > 0)).sum(1)
        return {"loss": loss} | dict(zip(terms, sums, strict=True))

    def _metrics(self, rows: Sequence[Sums]) -> Metrics:
        own = torch.stack([torch.stack(list(row.values())) for row in rows]).sum(0)
        sums = dict(zip(rows[0], self._layout.sum(own).tolist(), strict=True))
        return {"loss": sums["loss"], "entropy": sums["entropy"] / sums["tokens"]} | self._objective.metrics(
            sums
        )

    def _add_margins(self, batches: Sequence[RowBatch], pairs: int) -> None:
        """A pair that no row can hold costs a further forward pass, as each half needs the whole margin."""
        margins = torch.zeros(pairs, device=self._layout.device)
        for batch, logprobs in zip(
            batches, self._logprobs_of(self.policy, [b.row for b in batches]), strict=True
        ):
            assert batch.reference_logprobs is not None
            signed = batch.advantages * (logprobs - batch.reference_logprobs) * (batch.loss_weights > 0)
            margins.index_add_(0, batch.row.samples // 2, signed)
        margins = self._layout.sum(margins)
        for batch in batches:
            batch.across_rows = margins[batch.row.samples // 2]

    def _add_episode_means(self, batches: Sequence[RowBatch]) -> None:
        """Finds each episode's mean log-ratio over all its branches, which costs a further forward pass."""
        sums = torch.zeros(2, batches[0].episode_count, device=self._layout.device)
        rows = [batch.row for batch in batches]
        for batch, logprobs in zip(batches, self._logprobs_of(self.policy, rows), strict=True):
            assert batch.episodes is not None and batch.old_logprobs is not None
            is_real = (batch.loss_weights > 0).float()
            sums.index_add_(
                1, batch.episodes, torch.stack([(logprobs - batch.old_logprobs) * is_real, is_real])
            )
        log_ratios, counts = self._layout.sum(sums)
        for batch in batches:
            batch.across_rows = (log_ratios / counts.clamp(min=1))[batch.episodes]

    def _logprobs_of(self, model: Model, rows: Sequence[PackedRow]) -> list[Tensor]:
        # With LoRA, the reference is a method that runs the policy's modules.
        root, blocks = model if isinstance(model, nn.Module) else self.policy, self._gathered_blocks
        if self._teacher is not None and model is self.reference:
            root, blocks = self._teacher, 0  # the plan has counted blocks of the policy's size
        with self._layout.keeping_gathered(root, blocks):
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
        sharing_a_row = layout.tp_size * (layout.context.size if layout.context else 1)
        return {"perf/mfu": flops / (peaks * sharing_a_row * (time.perf_counter() - start))}

    def _pack(self, trees: Sequence[Tree]) -> list[PackedRow | None]:
        rows = pack(
            trees,
            self._row_tokens,
            self._sharing,
            self._layout.rank,
            self._layout.ranks,
            self._objective.compares_pairs,
        )
        return [row and self._for_this_rank(row) for row in rows]

    def _for_this_rank(self, row: PackedRow) -> PackedRow:
        return self._layout.context.with_own_targets(row) if self._layout.context else row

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
        return self._one_by_one(self._trained())

    def optimizer_state(self) -> Tensors:
        return self._one_by_one(self.optimizer.state())

    def own_shards(self) -> tuple[dict[str, Tensor], ...]:
        """The parts of the master weights, and those of the optimiser's state, that this rank is to save."""
        return tuple(
            {name: tensor.detach() for name, tensor in each.items() if self._layout.is_first_holder(tensor)}
            for each in (self._trained(), self.optimizer.state())
        )

    def _trained(self) -> dict[str, Tensor]:
        return ({} if self._adapted else export_weights(self._model)) | self.optimizer.master

    def _one_by_one(self, tensors: Mapping[str, Tensor]) -> Tensors:
        """What has been offloaded goes back to the device, where the ranks can gather it."""
        return ((name, full_tensor(t.detach().to(self._layout.device))) for name, t in tensors.items())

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


def _sharing(architectures: Sequence[Architecture]) -> Sharing:
    """What all the models that read the rows allow."""
    if all(each.shares_prompts for each in architectures):
        return "prompts"
    return "rows" if all(each.shares_rows for each in architectures) else "nothing"


@torch.no_grad()
def _logprobs(model: Model, row: PackedRow) -> Tensor:
    return model(row)[0]
