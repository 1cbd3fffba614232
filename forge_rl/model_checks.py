"""Refusing, before any weight loads, a model that does not suit the recipe, its cluster or its GPU."""

import torch
from transformers import PreTrainedConfig

from forge_rl.config import Config
from forge_rl.errors import SetupError, blaming
from forge_rl.models import loading
from forge_rl.models.attention import T4_WIDEST_HEAD
from forge_rl.models.expert_adapters import check_adaptable
from forge_rl.models.experts import expert_layers
from forge_rl.models.image_processor import ImageProcessor, has_processor
from forge_rl.models.loading import Pretrained
from forge_rl.models.split_experts import why_unsplittable
from forge_rl.recipe import TEACHER, ResolvedRecipe
from forge_rl.sizing.size import layers_of
from forge_rl.system.hardware import Hardware
from forge_rl.training.routers import balancing_coefficient


def check_models(recipe: ResolvedRecipe, longest_prompt: int, engine: str, hardware: Hardware) -> None:
    """Check the policy and any teachers."""
    config = recipe.config
    trainer = config.trainer
    _check_model(recipe.model.config, config, longest_prompt, engine)
    balancing_coefficient(config, recipe.model)  # which refuses a weight for a dense model
    if trainer.lora:
        check_adaptable(recipe.model.skeleton, trainer.lora)
    if config.cluster and trainer.optimizer.name == "adamw_8bit":
        from forge_rl.training.mesh import check_8bit_split  # only a cluster needs torch's sharding

        check_8bit_split(recipe.model.skeleton, config.cluster.trainer.tensor_parallel, trainer.lora)
    for teacher in recipe.teachers.values():
        with blaming(TEACHER):
            teacher_config = teacher.config
        try:
            _check_model(teacher_config, config, longest_prompt, engine)
        except SetupError as error:
            raise SetupError(f"For the teacher: {error}", error.key) from None
    _check_split_experts(recipe)
    if hardware.device.type == "cuda" and not hardware.bf16:
        for model in (recipe.model, *recipe.teachers.values()):
            _check_heads_for_t4(model)


def check_teachers_see(recipe: ResolvedRecipe, images: ImageProcessor) -> None:
    """Refuse a teacher that could not score the student's sequences, as an image has other tokens for it."""
    for teacher in recipe.teachers.values():
        with blaming(TEACHER):
            own = ImageProcessor(teacher, images.kwargs)
            sizes = (64, 64), (1600, 900)
            is_alike = has_processor(teacher) and all(own.expansion(s) == images.expansion(s) for s in sizes)
        if not is_alike:
            cause = f"This run has images, and {teacher} does not take them in the student's tokens"
            raise SetupError(f"{cause}. Name a vision model of the same family.", TEACHER)


def _check_split_experts(recipe: ResolvedRecipe) -> None:
    """Refuse a degree of expert parallelism that does not suit the policy, or a teacher that has experts."""
    cluster = recipe.config.cluster
    degree = cluster.trainer.expert_parallel if cluster else 1
    if degree == 1:
        return
    key = "cluster.trainer.expert_parallel"
    if torch.__version__ < "2.12":  # until then, FSDP has one mesh for all of a block
        raise SetupError(f"This needs torch 2.12 or later. Upgrade it from {torch.__version__}.", key)
    reason = why_unsplittable(recipe.model.skeleton, degree)
    if reason:
        raise SetupError(reason, key)
    for teacher in recipe.teachers.values():
        with blaming(TEACHER):
            reason = why_unsplittable(teacher.skeleton, degree) if expert_layers(teacher.skeleton) else None
        if reason:
            raise SetupError(f"For the teacher: {reason}", key)


def _check_heads_for_t4(model: Pretrained) -> None:
    widths = [layer.attention.head_dim for layer in layers_of(model.skeleton) if layer.attention]
    if max(widths, default=0) > T4_WIDEST_HEAD:
        raise SetupError(
            f"{model} has attention heads of {max(widths)} numbers, and this GPU's shared memory holds those "
            f"of up to {T4_WIDEST_HEAD}. Use an RTX 30, an L4 or a newer card, or another model.",
            key="model",
        )


def _check_model(model_config: PreTrainedConfig, config: Config, longest_prompt: int, engine: str) -> None:
    """Refuse a model that cannot take the recipe's sequences, or cannot be split as its cluster asks."""
    length = longest_prompt + config.new_tokens
    too_long = f"The longest prompt ({longest_prompt} tokens) and {config.new_tokens} new tokens exceed"
    context = loading.context_of(model_config)
    if context is not None and context < length:
        raise SetupError(
            f"{too_long} the model's context of {context}. Lower this or data.max_prompt_tokens.",
            key="rollout.max_new_tokens",
        )
    switch = loading.rope_switch_of(model_config)
    if switch is not None and switch < length:
        raise SetupError(
            f"{too_long} {switch}, where this model's LongRoPE switches frequencies, so training would not "
            "see the model that sampled. Lower this or data.max_prompt_tokens. Or train with the long "
            "frequencies throughout: in a copy of the model's config.json, give short_factor the values of "
            "long_factor.",
            key="rollout.max_new_tokens",
        )
    if config.cluster is None:
        return
    from forge_rl.training.mesh import tensor_parallel_plan  # only a cluster needs torch's sharding

    tensor_parallel_plan(model_config, config.cluster.trainer.tensor_parallel)
    if engine == "torch" and config.cluster.generator.tensor_parallel > 1:
        raise SetupError(
            "The torch engine cannot split a model. Set this to 1, or rollout.engine=vllm.",
            key="cluster.generator.tensor_parallel",
        )
