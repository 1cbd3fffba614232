"""Builds the trainer's models: the policy, any teachers and the reference, each wrapped and warmed up."""

import gc
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import NamedTuple

import torch
from torch import nn
from transformers import PreTrainedModel

from forge_rl.algorithms.policy_gradient import MAX_LOG_RATIO
from forge_rl.compilation import Compiler
from forge_rl.config import Config
from forge_rl.models import lora
from forge_rl.models.architecture import Architecture
from forge_rl.models.loading import Pretrained
from forge_rl.models.structure import Projection
from forge_rl.models.token_rows import TokenRows
from forge_rl.models.weights import frozen_copy
from forge_rl.sizing.memory import MemoryPlan
from forge_rl.training.head import Scores
from forge_rl.training.masks import with_all_ends
from forge_rl.training.optimizer import Optimizer
from forge_rl.training.packing import PackedRow, Sharing
from forge_rl.training.routers import routers_for
from forge_rl.training.row_batch import RowPacker
from forge_rl.training.row_model import RowModel, wrap
from forge_rl.training.trainer import ModelRole
from forge_rl.weights.starting_adapter import AdapterSnapshot, fill_adapters


class Teacher(NamedTuple):
    """A larger or better model, which scores the policy's tokens for distillation."""

    model: PreTrainedModel  # frozen, and on the meta device until it is wrapped
    architecture: Architecture
    fill: Callable[[PreTrainedModel, torch.device], None]  # gives it its weights
    ends: tuple[int, ...]  # the tokens with which it or the policy ends a completion


class Forward(NamedTuple):
    """One of the models that `Trainer.forward` can run."""

    run: Callable[[PackedRow], Scores]
    root: nn.Module  # whose weights that reads
    gathered_blocks: int
    weights_in_place: Callable[[], AbstractContextManager[None]] = nullcontext  # where `root` has others


class Roles:
    """The policy with its optimiser, and every model by its role. Building it compiles all that will run."""

    def __init__(
        self,
        model: PreTrainedModel,
        architecture: Architecture,
        teachers: Mapping[ModelRole, Teacher],
        config: Config,
        *,
        plan: MemoryPlan,
        packer: RowPacker,
        compiler: Compiler,
        source: Pretrained,
        entropy_gradient: bool,
        balancing: float,
    ) -> None:
        """`balancing` is the weight of the routers' balancing loss."""
        self._config = config
        self._plan = plan
        self._layout = layout = packer.layout
        self._compiler = compiler
        self._rows = [row.to(layout.device) for row in _warm_up_rows(packer, config)]
        self._fp8 = config.trainer.precision == "fp8"
        ends = teachers["teacher"].ends if teachers else ()
        self._wrap = partial(
            wrap, plan=plan, temperature=config.rollout.temperature, layout=layout, ends=ends
        )
        self.models: dict[ModelRole, Forward] = {}

        has_reference = config.algorithm.has_reference
        # The copy comes first, as wrapping changes the model.
        frozen = frozen_copy(model, layout.dtype) if has_reference and not config.trainer.lora else None
        self._scope = compiler.scope("trainer")
        routers = routers_for(model, architecture.routing, layout, balancing)
        self.policy = self._wrap(
            model,
            architecture,
            self._scope,
            fp8=self._fp8,
            entropy_gradient=entropy_gradient,
            routers=routers,
        )
        self.optimizer = self._load_policy(model, source)
        self._add_policy(packer.balances or _runs_policy_without_gradient(config, plan, packer.sharing))
        for role, teacher in teachers.items():
            self._add_teacher(role, teacher)
        if frozen is not None:
            self._add_frozen_reference(frozen, architecture)
        elif has_reference:
            self._add_adapted_reference(model, began_with_adapter=bool(source.adapter))
        if layout.device.type == "cuda":
            gc.collect()  # the compiler leaves a row's hidden states in reference cycles, once for each graph

    def _load_policy(self, model: PreTrainedModel, source: Pretrained) -> Optimizer:
        """Give the wrapped policy its weights, and return its optimiser."""
        layout = self._layout
        layout.load(model)
        lora.initialise(model, self._config.seed)
        if source.adapter:
            fill_adapters(model, source)
        in_fp16 = layout.dtype == torch.float16
        return Optimizer(model, self._config.trainer, layout.parameter_dtype, scales_loss=in_fp16)

    def _add_policy(self, runs_without_gradient: bool) -> None:
        gathered_blocks = self._plan.gathered_blocks
        self.models["policy"] = Forward(self.policy, self.policy, gathered_blocks)
        with self._scope.warm_up(), self._layout.keeping_gathered(self.policy, gathered_blocks):
            for row in self._rows:
                self.policy(row).logprobs.sum().backward()
            self.optimizer.warm_up(self._scope)
            if runs_without_gradient:
                self._warm_up("policy")

    def _add_teacher(self, role: ModelRole, teacher: Teacher) -> None:
        scope = self._compiler.scope(role)
        vocabulary = len(Projection.of(teacher.model).weight)
        root = self._wrap(teacher.model, teacher.architecture, scope)
        teacher.fill(teacher.model, self._layout.device)
        # None of its blocks stays gathered, as the plan has counted blocks of the policy's size.
        self.models[role] = Forward(partial(_with_known_ids, root, vocabulary), root, 0)
        self.models["student"] = self.models["policy"]._replace(run=partial(_as_student, self.policy))
        with scope.warm_up():
            self._warm_up(role)

    def _add_frozen_reference(self, frozen: PreTrainedModel, architecture: Architecture) -> None:
        scope = self._compiler.scope("reference")
        # The reference is in FP8 too, or the KL term would measure the rounding.
        root = self._wrap(frozen, architecture, scope, fp8=self._fp8)
        self._layout.load(frozen)
        self.models["reference"] = Forward(root, root, self._plan.gathered_blocks)
        with scope.warm_up():
            self._warm_up("reference")

    def _add_adapted_reference(self, model: PreTrainedModel, began_with_adapter: bool) -> None:
        """Add the policy itself as the reference, with its adapters as they were when the run began."""
        policy = self.models["policy"]._replace(run=partial(_with_own_routes, self.policy))
        if began_with_adapter:
            self.models["reference"] = policy._replace(weights_in_place=AdapterSnapshot(model).in_place)
        else:
            rows = TokenRows.of(model)
            adapters = [*lora.adapted_layers(model).values(), *([rows] if rows else [])]
            self.models["reference"] = policy._replace(run=partial(_without_adapters, policy.run, adapters))
        with self._compiler.scope("reference").warm_up_on(self._scope):
            self._warm_up("reference")

    @torch.no_grad()
    def _warm_up(self, role: ModelRole) -> None:
        for row in self._rows:
            self.models[role].run(row)


def _with_own_routes(policy: RowModel, row: PackedRow) -> Scores:
    """Let the routers choose. On the policy's routes, a reference would hide how far those have moved."""
    scores: Scores = policy(row._replace(routes=None))
    return scores


def _without_adapters(
    run: Callable[[PackedRow], Scores], adapters: Sequence[nn.Module], row: PackedRow
) -> Scores:
    with lora.adapters_off(adapters):
        return run(row)


def _as_student(policy: RowModel, row: PackedRow) -> Scores:
    scores: Scores = policy(row)
    return scores.with_ends_as_one()


def _warm_up_rows(packer: RowPacker, config: Config) -> list[PackedRow]:
    """Return a row for each graph. An agent's replies may be under a grammar, or under none."""
    rows = packer.blank_rows()
    if not (config.compile or packer.layout.device.type == "cuda"):  # a GPU's attention is always compiled
        return rows[-1:]
    has_agent = any(task.episodes and task.episodes.agent for task in config.by_task().values())
    if not (config.compile and has_agent):
        return rows
    allows_all = torch.full((1, 1), 255, dtype=torch.uint8)
    return [*rows, rows[-1]._replace(masks=allows_all, mask_indices=torch.zeros_like(rows[-1].targets))]


def _runs_policy_without_gradient(config: Config, plan: MemoryPlan, sharing: Sharing) -> bool:
    """Whether the recipe needs that pass, which has graphs of its own."""
    algorithm = config.algorithm
    needs_log_ratios = config.trainer.minibatches > 1 or algorithm.kl_in_reward
    needs_episode_ratios = config.trainer.epochs > 1 and algorithm.ratio == "sequence"
    pairs_fit_a_row = sharing == "prompts" and plan.row_tokens >= 2 * plan.longest_example
    needs_margins = algorithm.trains_on_pairs and not pairs_fit_a_row
    evaluates_loss = any(
        task.evaluates and (task.is_offline or not task.rewards) for task in config.by_task().values()
    )
    checks_reload = config.rollout.is_quantised
    return needs_log_ratios or needs_episode_ratios or needs_margins or evaluates_loss or checks_reload


def _with_known_ids(teacher: RowModel, vocabulary: int, row: PackedRow) -> Scores:
    """Run the teacher. Its ends count as one, and ids that only pad the student's embedding as unlikely."""
    known = row._replace(
        tokens=row.tokens.clamp(max=vocabulary - 1), targets=row.targets.clamp(max=vocabulary - 1)
    )
    if row.masks is not None:
        known = known._replace(masks=with_all_ends(row.masks, teacher.head.ends))
    scores: Scores = teacher(known).with_ends_as_one()
    return scores._replace(logprobs=scores.logprobs.where(row.targets < vocabulary, -MAX_LOG_RATIO))
