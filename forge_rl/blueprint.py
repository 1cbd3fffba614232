"""Building the trainer, the generator and the reward models: all in this process, or one in each worker."""

import logging
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import torch
from transformers import PreTrainedModel

from forge_rl.algorithms.datum import Datum, with_column
from forge_rl.algorithms.supervised import SftLoss
from forge_rl.chat.renderers import Renderers
from forge_rl.compilation import Compiler
from forge_rl.config import Config
from forge_rl.engines.build import embedded_engine
from forge_rl.engines.engine import Engine, Sampling
from forge_rl.engines.generator import LocalGenerator
from forge_rl.engines.replay import RouterReplay
from forge_rl.engines.vllm_engine import VllmEngine
from forge_rl.errors import LEAVE_FP16, RunError, SetupError, blaming
from forge_rl.model_checks import check_models, check_teachers_see
from forge_rl.models import lora
from forge_rl.models.architecture import Architecture
from forge_rl.models.image_processor import ImageProcessor
from forge_rl.models.loading import Pretrained
from forge_rl.models.token_rows import holder_of, untrained_tokens
from forge_rl.models.weights import cast_frozen, export_weights, frozen_copy
from forge_rl.recipe import TEACHER, ResolvedRecipe
from forge_rl.records import ScoringModel, TokenArrays
from forge_rl.rewards.model import RewardModel, RewardModelSpec
from forge_rl.sizing.advice import shortfall
from forge_rl.sizing.memory import MemoryPlan, plan_memory
from forge_rl.sizing.size import ModelSize
from forge_rl.sizing.workload import Workload
from forge_rl.system.hardware import PROBE_TEXT, Hardware
from forge_rl.training.layout import Layout
from forge_rl.training.roles import Teacher
from forge_rl.training.routers import announce_balancing
from forge_rl.training.worker import TrainerWorker
from forge_rl.weights.loading import WeightFiles, allocate, empty_model, load_policy, probe
from forge_rl.weights.starting_adapter import fill_adapters, trained_tokens

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Blueprint:
    """A resolved recipe with all that the hardware and the data decide. A worker needs nothing else."""

    config: Config
    model: Pretrained
    teachers: dict[str, Pretrained]
    reward_models: list[RewardModelSpec]
    engine: str
    device: torch.device
    dtype: torch.dtype
    size: ModelSize
    plan: MemoryPlan
    shortfall: str | None  # why it does not fit, and what would
    end_ids: tuple[int, ...] = ()  # the tokens that end a completion
    token_rows: tuple[int, ...] = ()  # the tokens whose rows of the output layer LoRA trains
    probe_ids: tuple[int, ...] = ()  # a text, on which the models are tried in fp16
    images: ImageProcessor | None = None  # None for a run of text alone, which loads no tower
    replay: RouterReplay = field(default_factory=RouterReplay)

    @classmethod
    def of(
        cls,
        recipe: ResolvedRecipe,
        longest: int,
        engine: str,
        hardware: Hardware,
        training: bool = True,
        images: ImageProcessor | None = None,
    ) -> Self:
        """Plan the memory for prompts of up to `longest` tokens, from the models' configs alone."""
        trainer = recipe.config.trainer.model_copy(update={"precision": recipe.precision})
        config = recipe.config.model_copy(update={"trainer": trainer})
        check_models(recipe, longest, engine, hardware)
        replay = RouterReplay.of(config, recipe.model.skeleton, engine) if training else RouterReplay()
        if images is not None:
            check_teachers_see(recipe, images)
            recipe = _with_towers(recipe)
            images = replace(images, model=recipe.model)
        elif trainer.train_vision and training:
            raise SetupError("This run has no images to train on. Set it to false.", "trainer.train_vision")
        specs = [
            RewardModelSpec.of(reward, key, longest + config.new_tokens)
            for key, reward in config.reward_models().items()
        ]
        reward_sizes = tuple(spec.numbers(hardware.device) for spec in specs)
        size = ModelSize(recipe.model.config, trainer.lora, reward_sizes, recipe.model.tower)
        size.teachers += [ModelSize(each.config, tower=each.tower) for each in recipe.teachers.values()]
        size.draft_model = _draft_model_size(config)
        work = Workload(config, size, longest, engine, hardware, training, recipe.earlier_plan)
        plan = plan_memory(work)
        why = None if plan.fits else shortfall(work, plan)
        dtype = hardware.compute_dtype(trainer.precision)
        blueprint = cls(
            config, recipe.model, recipe.teachers, specs, engine, hardware.device, dtype, size, plan, why
        )
        token_rows = tuple(sorted(trained_tokens(recipe.model.adapter)))
        return replace(blueprint, token_rows=token_rows, images=images, replay=replay)

    def with_tokens(self, renderers: Renderers) -> Self:
        """Add what the chat template decides. For SFT or DPO with LoRA, that reads the output layer."""
        tokenizer = renderers.tokenizer
        untrained: set[int] = set()
        if self.config.is_offline and self.config.trainer.lora is not None:
            skeleton = self.model.skeleton
            layer = next(name for name, module in skeleton.named_modules() if module is holder_of(skeleton))
            weight = WeightFiles(self.model).key_map.read(f"{layer}.weight")
            untrained = untrained_tokens(weight, renderers.markup_ids()) | renderers.added_ends
        if untrained:
            names = ", ".join(tokenizer.convert_ids_to_tokens(sorted(untrained)))
            log.info(f"The model was never trained to write {names}, so LoRA trains those tokens' rows too.")
        end_ids = sorted(token for token in renderers.stop_ids if token < len(tokenizer))
        token_rows = sorted(untrained.union(self.token_rows))
        probe_ids = tuple(tokenizer.encode(PROBE_TEXT)[: self.plan.sequence_tokens])
        return replace(self, end_ids=tuple(end_ids), token_rows=tuple(token_rows), probe_ids=probe_ids)

    def announce(self, training: bool) -> None:
        """Log what is about to be built. Estimates err, so only a certain misfit is refused."""
        dtype = str(self.dtype).removeprefix("torch.")
        facts = [f"{self.size.parameters / 1e6:,.0f}M parameters on {self.device}", dtype]
        if self.model.nf4:
            facts.append("NF4 base")
        adapters = self.config.trainer.lora
        if training and adapters and self.size.trained_in_experts(adapters):
            facts.append(f"LoRA with {self.size.trained(adapters) / 1e6:,.0f}M parameters, experts included")
        if training:
            facts.append(f"rows of {self.plan.row_tokens} tokens")
        if training and self.plan.activation_checkpointing:
            facts.append("activation checkpointing")
        if training and self.plan.offloaded_blocks:
            facts.append(f"{self.plan.offloaded_blocks} blocks' inputs in main memory")
        log.info(f"{self.model}: {', '.join(facts)}")
        quantisation = self.model.quantisation
        if training and quantisation:
            then = f"The model is trained and saved in {dtype}, without quantisation."
            if self.model.nf4:
                then = "Those of its blocks are then rounded to NF4."
            method = quantisation["quant_method"].upper()
            log.info(f"Its {method} weights are dequantised as they are loaded. {then}")
        if training:
            announce_balancing(self.config, self.model)
        if self.plan.hopeless:
            raise SetupError(str(self.shortfall), "model")
        if self.shortfall:
            log.warning(self.shortfall)
        if training and self.plan.departs:
            log.warning(
                "This run cannot keep the rows, slots or checkpointing that it had before. It learns the "
                "same, but may be rounded differently from a run that was never stopped."
            )

    def policy(self) -> tuple[PreTrainedModel, Architecture, WeightFiles | None]:
        """Load the model to train, with any adapters. A cluster's stays empty until it has been sharded."""
        is_sharded = self.config.cluster is not None
        adapters = self.config.trainer.lora
        if adapters is None and not is_sharded:
            model = load_policy(self.model, self.device)
            architecture = probe(model, self.images)
            cast_frozen(model, self.dtype)
            return model, architecture, None
        model, architecture, files = empty_model(self.model, self.device, self.images)
        cast_frozen(model, self.dtype)
        if adapters is not None:  # before the weights, as in fp32 the whole base might not fit
            lora.add_adapters(model, adapters, self.dtype, self.token_rows)
        if not is_sharded:
            files.fill(model, self.device)
        return model, architecture, files

    def trainer(
        self, model: PreTrainedModel, architecture: Architecture, layout: Layout, compiler: Compiler
    ) -> TrainerWorker:
        trainer = TrainerWorker(
            model,
            architecture,
            self.config,
            plan=self.plan,
            layout=layout,
            compiler=compiler,
            source=self.model,
            teachers={role: self._teacher(each) for role, each in self.teachers.items()},
            replayed=self.replay.routing(architecture),
        )
        if self.dtype == torch.float16 and self.probe_ids:
            self._refuse_overflow(trainer)
        return trainer

    def _refuse_overflow(self, trainer: TrainerWorker) -> None:
        """Name a model whose activations do not fit fp16, which no loss scale can mend."""
        first, *rest = self.probe_ids
        data = [Datum((first,), TokenArrays.given(rest), group=0, completion=0)]
        data = with_column(data, "weights", np.ones(len(rest), np.float32))
        for role, model in {"policy": self.model, **self.teachers}.items():
            try:
                if role == "policy":  # it may have no graphs for a pass without a gradient
                    trainer.forward_backward(data, SftLoss())
                else:
                    trainer.forward(data, role)
            except RunError:
                message = f"The activations of {model} overflow in fp16, so {LEAVE_FP16}."
                raise SetupError(message, key="trainer.precision") from None
        trainer.optimizer.zero_grad()

    def _teacher(self, teacher: Pretrained) -> Teacher:
        images = self.images and ImageProcessor(teacher, self.images.kwargs)
        with blaming(TEACHER):
            model, architecture, files = empty_model(teacher, self.device, images)
        return Teacher(frozen_copy(model, self.dtype), architecture, files.fill, self.end_ids)

    def generator(
        self,
        sampling: Sampling,
        compiler: Compiler,
        cleanup: ExitStack,
        policy: tuple[PreTrainedModel, Architecture] | None = None,
    ) -> LocalGenerator:
        """Build a generator. A torch engine samples with `policy`'s tensors, or else has its own."""
        scope = compiler.scope("generator")
        cluster = self.config.cluster
        engine: Engine
        if self.engine == "vllm":
            engine = VllmEngine(
                self.model,
                sampling,
                self.config.rollout,
                plan=self.plan,
                device=self.device,
                dtype=self.dtype,
                scope=scope,
                images=self.images,
                replica_devices=cluster.generator.tensor_parallel if cluster else 0,
                colocated=not self.config.overlaps,
                records_routes=self.replay.records,
            )
            cleanup.callback(engine.close)
        else:
            model, architecture = policy or self._own_policy()
            recorded = self.replay.routing(architecture)
            engine = embedded_engine(model, architecture, sampling, self.plan, scope, recorded)
        return LocalGenerator(engine, set(export_weights(self.model.skeleton)))

    def _own_policy(self) -> tuple[PreTrainedModel, Architecture]:
        """Return a model for a torch engine without a trainer. It is empty, unless it has an NF4 base."""
        if self.model.nf4 and self.config.cluster is None:  # merged, it might not fit where it was trained
            model, architecture, _ = self.policy()
            if self.model.adapter:
                fill_adapters(model, self.model)
            for parameter in model.parameters():
                if parameter.requires_grad:
                    parameter.data = parameter.data.to(self.dtype)
            return model, architecture
        model, architecture, _ = empty_model(self.model, self.device, self.images)
        model = frozen_copy(model, self.dtype)
        allocate(model, self.device)
        return model, architecture

    def reward_model(self, spec: RewardModelSpec, compiler: Compiler) -> RewardModel:
        return RewardModel(spec, self.device, self.dtype, compiler.scope(f"reward/{spec.config.label}"))

    def scoring_models(self, compiler: Compiler) -> dict[str, ScoringModel]:
        return {spec.config.label: self.reward_model(spec, compiler).score for spec in self.reward_models}


def _with_towers(recipe: ResolvedRecipe) -> ResolvedRecipe:
    """Have the policy and the teachers load their towers for images."""
    model = replace(recipe.model, tower="trained" if recipe.config.trainer.train_vision else "frozen")
    teachers = {role: replace(teacher, tower="frozen") for role, teacher in recipe.teachers.items()}
    return replace(recipe, model=model, teachers=teachers)


def _draft_model_size(config: Config) -> ModelSize | None:
    name = config.rollout.draft_model
    if name is None:
        return None
    try:
        return ModelSize(Pretrained(name, config.rollout.speculation.get("revision")).config)
    except SetupError as error:
        raise SetupError(
            f"{error} If it is a head for the policy, such as EAGLE's, set `method` too.",
            key="rollout.vllm.speculative_config.model",
        ) from None
