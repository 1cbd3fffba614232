"""The trainer's computation in one process: all of it, or one rank's share."""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from forge_rl.algorithms.datum import Column, Datum
from forge_rl.algorithms.loss import Loss
from forge_rl.compilation import Compiler
from forge_rl.config import Config
from forge_rl.errors import LEAVE_FP16, RunError
from forge_rl.models import lora
from forge_rl.models.architecture import Architecture
from forge_rl.models.loading import Pretrained
from forge_rl.models.routing import Routing
from forge_rl.models.token_rows import TokenRows
from forge_rl.models.weights import (
    Tensors,
    export_weights,
    full_tensor,
    read_shard,
    shard_like,
)
from forge_rl.records import Metrics
from forge_rl.sizing.memory import MemoryPlan
from forge_rl.sizing.row_length import shorter_rows
from forge_rl.system.hardware import upload
from forge_rl.training.algorithm import loss_for
from forge_rl.training.head import Scores
from forge_rl.training.layout import Layout
from forge_rl.training.packing import Sharing
from forge_rl.training.roles import Roles, Teacher
from forge_rl.training.routers import balancing_coefficient
from forge_rl.training.row_batch import RowBatch, RowPacker
from forge_rl.training.row_model import FP8_MULTIPLE
from forge_rl.training.trainer import BackwardResult, ModelRole, Trainer
from forge_rl.training.utilisation import Flops, peak_flops
from forge_rl.weights.stored_state import StoredTensor


class TrainerWorker(Trainer):
    """Holds the models and the optimiser. On a cluster, all ranks must get the same calls and data."""

    def __init__(
        self,
        model: PreTrainedModel,
        architecture: Architecture,
        config: Config,
        *,
        plan: MemoryPlan,
        layout: Layout,
        compiler: Compiler,
        source: Pretrained,
        teachers: Mapping[str, Teacher] | None = None,
        replayed: Routing | None = None,
    ) -> None:
        """Wrap the models, and compile all that the recipe will run. `model` brings any adapters."""
        trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
        rows = TokenRows.of(model)
        images = architecture.tower.processor if architecture.tower else None
        super().__init__(
            source, config.trainer.lora, layout.dtype, trained, rows.tokens if rows else (), images
        )
        self.config = config.trainer
        self.loss = loss_for(config)  # the one that it is compiled for
        self.layout = layout
        self._model = model
        self._adapted = lora.adapted_layers(model)
        self._flops = Flops.of(model)
        teachers = teachers or {}
        architectures = [architecture, *(each.architecture for each in teachers.values())]
        self._towers = [each.tower for each in architectures if each.tower]
        self.packer = _packer(config, plan, layout, architectures, self.loss)
        balancing = balancing_coefficient(config, source)
        self.packer.balances = balancing > 0
        self.packer.routing = replayed
        roles = Roles(
            model,
            architecture,
            teachers,
            config,
            plan=plan,
            packer=self.packer,
            compiler=compiler,
            source=source,
            entropy_gradient=self.loss.uses_entropy,
            balancing=balancing,
        )
        self.policy = roles.policy
        self.optimizer = roles.optimizer
        self.models = roles.models

    def replays_routes(self) -> bool:
        return self.packer.routing is not None

    def forward(self, data: Sequence[Datum], model: ModelRole = "policy") -> Column:
        if not data:
            return np.zeros(0, np.float32)
        batches = self.packer.batches(data)
        return self._as_column(data, batches, [each.logprobs for each in self._outputs(model, batches)])

    def forward_backward(self, data: Sequence[Datum], loss: Loss) -> BackwardResult:
        batches = self.packer.batches(data)
        routers = self.policy.routers
        scale = {"loss_scale": self.optimizer.loss_scale.choose(data)} if self.optimizer.loss_scale else {}
        needs_totals = loss.needs_totals(data[0].columns) and self.packer.may_split_completions(data)
        if needs_totals or self.packer.balances:  # each depends on rows that come later
            outputs = self._outputs("policy", batches)
        if needs_totals:
            self._add_totals(batches, outputs, loss, completions=len(data))
        if routers is not None and self.packer.balances:
            routers.balance(scale.get("loss_scale", 1.0))
        sums, logprobs = self.backward(batches, loss)
        usage = self._usage(batches, loss)
        by_row = torch.stack([torch.stack(list(each.values())) for each in sums])
        own = torch.cat([by_row.sum(0), upload(torch.tensor(list(usage.values())), self.layout.device)])
        totals = self.layout.sum(own)
        column = self._as_column(data, batches, logprobs)  # only now does the host wait for the device
        results = dict(zip([*sums[0], *usage], totals.tolist(), strict=True)) | scale
        if routers is not None:
            results |= routers.metrics()
            results["loss"] += routers.coefficient * results.get("moe/balancing_loss", 0)
        return BackwardResult(results, column)

    def backward(
        self, batches: Sequence[RowBatch], loss: Loss
    ) -> tuple[list[dict[str, Tensor]], list[Tensor]]:
        """Add up the gradient over this rank's rows. Return each row's sums, and its log-probs."""
        all_sums = []
        all_logprobs = []
        with self.layout.keeping_gathered(self.policy, self.models["policy"].gathered_blocks):
            for batch in self._tallied(batches):
                self.layout.before_row(self.policy, last=batch is batches[-1])
                scores = self.policy(batch.row)
                sums = loss.sums(batch.loss_inputs(scores))
                self.optimizer.scaled(sums["loss"]).backward()
                all_sums.append(sums | {"loss": sums["loss"].detach()})
                all_logprobs.append(scores.logprobs.detach())
        self.layout.after_rows(self._model)
        return all_sums, all_logprobs

    def optim_step(self, lr: float) -> float:
        norm = self.optimizer.clip_gradient()
        self.updates_begun += 1
        self.optimizer.step(lr)
        if self.updates_begun % (self.config.minibatches * self.config.epochs) == 0:  # the step's last
            for tower in self._towers:
                tower.forget()
        return norm

    def weights(self) -> dict[str, Tensor] | lora.Merged:
        """Return the tensors for a generator: the policy's own, which may be shards, or merged copies."""
        own = export_weights(self._model)
        adapters = {name: lora.Adapter.of(layer) for name, layer in self._adapted.items()}
        return lora.Merged(own | self.optimizer.master, adapters, self._token_rows) if adapters else own

    def policy_weights(self) -> Tensors:
        return self.weights().items() if self._adapted else self.master_weights()

    def master_weights(self) -> Tensors:
        return self._gathered(self._trained())

    def optimizer_state(self) -> Tensors:
        return self._gathered(self.optimizer.state())

    def own_shards(self) -> list[dict[str, Tensor]]:
        """Return the parts of the master weights, and of the optimiser's state, that this rank saves."""
        return [
            {name: tensor.detach() for name, tensor in each.items() if self.layout.is_first_holder(tensor)}
            for each in (self._trained(), self.optimizer.state())
        ]

    @torch.no_grad()
    def restore(self, tensors: Tensors) -> None:
        weights = export_weights(self._model)
        for name, tensor in tensors:
            if name in weights:
                part = shard_like(weights[name], tensor)
                weights[name].copy_(part)
                self.optimizer.master.get(name, weights[name]).copy_(part)
            else:
                self.optimizer.restore(name, tensor)

    def _read(self, stored: StoredTensor) -> Tensor:
        """Read this rank's part of a parameter, or of the optimiser's state for one. Read all else whole."""
        master = self.optimizer.master
        like = master.get(stored.name, master.get(stored.name.rpartition(".")[0]))
        if isinstance(like, DTensor) and like.ndim == len(stored.shape):
            return read_shard(like, stored.shape, stored.read)
        return stored.read(())

    @torch.no_grad()
    def _outputs(self, model: ModelRole, batches: Sequence[RowBatch]) -> list[Scores]:
        """Return each row's scores, without a gradient."""
        run, root, gathered_blocks, weights_in_place = self.models[model]
        with weights_in_place(), self.layout.keeping_gathered(root, gathered_blocks):
            return [run(batch.row) for batch in self._tallied(batches)]

    def _tallied(self, batches: Sequence[RowBatch]) -> Iterable[RowBatch]:
        routers = self.policy.routers
        return batches if routers is None else routers.tallying(batches)

    def _as_column(
        self, data: Sequence[Datum], batches: Sequence[RowBatch], values: Sequence[Tensor]
    ) -> Column:
        """Put the values of every rank's rows in the order of the data."""
        column = torch.zeros(sum(datum.tokens.sampled for datum in data) + 1, device=self.layout.device)
        for batch, of_row in zip(batches, values, strict=True):
            column[batch.places] = of_row
        logprobs: Column = self.layout.sum(column)[:-1].cpu().numpy()
        if self.layout.dtype == torch.float16 and not np.isfinite(logprobs).all():
            raise RunError(f"A model's activations have overflowed fp16. In a fork of the run, {LEAVE_FP16}.")
        return logprobs

    def _add_totals(
        self, batches: Sequence[RowBatch], outputs: Sequence[Scores], loss: Loss, completions: int
    ) -> None:
        """Add up the loss's summands by completion, over all rows and ranks."""
        summands = [
            loss.summands(batch.loss_inputs(each)) for batch, each in zip(batches, outputs, strict=True)
        ]
        totals = torch.zeros(len(summands[0]), completions, device=self.layout.device)
        for batch, of_row in zip(batches, summands, strict=True):
            if not batch.is_blank:
                totals.index_add_(1, batch.completion_numbers, of_row)
        totals = self.layout.sum(totals)
        for batch in batches:
            batch.totals = totals[:, batch.completion_numbers]

    def _usage(self, batches: Sequence[RowBatch], loss: Loss) -> Metrics:
        """Return this rank's part of the sums behind `tokens/padding_share` and `perf/mfu`."""
        layout = self.layout
        rows = [batch.host_row for batch in batches if not batch.is_blank]
        peak = None
        if layout.device.type == "cuda":  # each rank gives its own, as the cards of a cluster may differ
            peak = peak_flops(torch.cuda.get_device_name(layout.device), layout.dtype)
        cards_for_a_row = layout.tp_size * (layout.context.size if layout.context else 1)
        return {
            "used_tokens": float(sum(row.used_tokens for row in rows)),
            "row_tokens": float(sum(len(batch.host_row.tokens) for batch in batches)),
            "flops": sum(map(self._flops.of_training, rows)),
            "reference_flops": sum(map(self._flops.of_forward, rows)) if loss.reference == "reference" else 0,
            "peak_flops": (peak or math.nan) * cards_for_a_row,
        }

    def _trained(self) -> dict[str, Tensor]:
        return ({} if self._adapted else export_weights(self._model)) | self.optimizer.master

    def _gathered(self, tensors: Mapping[str, Tensor]) -> Tensors:
        """Yield each tensor whole. One that has been offloaded first goes back to the device."""
        return ((name, full_tensor(t.detach().to(self.layout.device))) for name, t in tensors.items())


def _packer(
    config: Config, plan: MemoryPlan, layout: Layout, architectures: Sequence[Architecture], loss: Loss
) -> RowPacker:
    """Return a packer with the most sharing that all the models which read the rows allow."""
    sharing: Sharing = "prompts" if all(each.shares_rows for each in architectures) else "nothing"
    row_tokens = plan.row_tokens
    if sharing == "nothing":
        multiple = FP8_MULTIPLE if config.trainer.precision == "fp8" else 1
        row_tokens = plan.sequence_tokens + -plan.sequence_tokens % multiple
    shorter = shorter_rows(config, plan.sequence_tokens, row_tokens)
    has_images = architectures[0].tower is not None
    return RowPacker(layout, row_tokens, sharing, loss.compares_pairs, shorter, has_images)
