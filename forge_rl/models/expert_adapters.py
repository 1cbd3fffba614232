"""LoRA on stacked experts: each of a stack's E matrices has an adapter of its own.

A stack's adapters are `lora_A.<stack>` [E, r, inputs] and `lora_B.<stack>` [E, outputs, r] in the experts'
module, where `expert_products` finds them. peft's own layer would build W + B A for all experts at each call.
"""

from typing import Any

from torch import nn
from transformers import PreTrainedModel

from forge_rl.config import LoraConfig
from forge_rl.config.sections.trainer import STACK_NAMES
from forge_rl.errors import SetupError
from forge_rl.models.experts import expert_layers, stacks_of, takes_indices


def adaptable_stacks(model: PreTrainedModel) -> dict[str, nn.Parameter]:
    """Return the stacks of a plain model that can take adapters, by name."""
    layers = set(filter(takes_indices, expert_layers(model)))
    return {
        f"{holder}.{name}": stack
        for holder, module in model.named_modules()
        if module in layers
        for name, stack in stacks_of(module).items()
        if name in STACK_NAMES
    }


def is_named_by(stack: str, target: str) -> bool:
    """Whether a target names a stack, or a layer that checkpoints store apart and the stack includes."""
    holder, _, name = stack.rpartition(".")
    return any(f".{holder}.{each}".endswith(f".{target}") for each in STACK_NAMES[name])


def target_stacks(model: PreTrainedModel, config: LoraConfig) -> dict[str, nn.Parameter]:
    """Return the stacks of a plain model that get adapters: those that `targets` names, or else all."""
    stacks = adaptable_stacks(model) if config.experts else {}
    named = [name for name in stacks if any(is_named_by(name, target) for target in config.targets)]
    return {name: stacks[name] for name in named or stacks}


def has_unadaptable_experts(model: PreTrainedModel) -> bool:
    """Whether the model's experts have code of their own, which takes no adapters, as Llama 4's do."""
    has_experts = any("Experts" in type(module).__name__ for module in expert_layers(model))
    return has_experts and not adaptable_stacks(model)


def check_adaptable(model: PreTrainedModel, config: LoraConfig) -> None:
    """Refuse experts that would stay frozen although they are to be adapted, and a rank for no experts."""
    if config.experts and has_unadaptable_experts(model):
        raise SetupError(
            f"The experts of a {model.config.model_type} model have code of their own, which takes no "
            "adapters. Remove this, to adapt its other layers.",
            "trainer.lora.expert_rank" if config.expert_rank else "trainer.lora.experts",
        )
    if config.expert_rank and not adaptable_stacks(model):
        raise SetupError("This model has no stacked experts. Remove this.", "trainer.lora.expert_rank")


def sizes_of(model: PreTrainedModel, stack: str) -> tuple[int, int, int]:
    """Return the numbers of a stack's experts, inputs and outputs."""
    count, rows, columns = model.get_parameter(stack).shape
    is_transposed = model.get_submodule(stack.rpartition(".")[0]).is_transposed
    return (count, rows, columns) if is_transposed else (count, columns, rows)


def adapter_names(stack: str) -> tuple[str, str]:
    """Return the names of a stack's A and B."""
    holder, _, name = stack.rpartition(".")
    return f"{holder}.lora_A.{name}", f"{holder}.lora_B.{name}"


def add_expert_adapters(model: PreTrainedModel, stacks: dict[str, nn.Parameter], config: LoraConfig) -> None:
    """Give these stacks of an fp32 model on the meta device their adapters."""
    rank = config.rank_of_experts
    for stack, weight in stacks.items():
        holder, _, name = stack.rpartition(".")
        experts: Any = model.get_submodule(holder)
        if not hasattr(experts, "lora_A"):
            experts.lora_A = nn.ParameterDict()
            experts.lora_B = nn.ParameterDict()
            experts.lora_scaling = config.alpha / config.rank
            experts._disable_adapters = False
        count, inputs, outputs = sizes_of(model, stack)
        experts.lora_A[name] = nn.Parameter(weight.new_empty(count, rank, inputs))
        experts.lora_B[name] = nn.Parameter(weight.new_empty(count, outputs, rank))
