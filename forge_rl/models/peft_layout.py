"""Converts adapters between our layout and that of peft's files, which differ for stacked experts.

For a stack in `target_parameters`, peft stores A as [E r, inputs] and B as [outputs, r E]. It wraps the
experts' module once for each stack, so all but the last have `base_layer` in their names. Adapters from
before transformers stacked the experts have a pair of matrices for each layer of each expert instead.

Two older layouts have the same names, and may have the same shapes. Until 0.19, peft took every stack for
[E, inputs, outputs], so its A and B are mostly the other way round. And Unsloth stored B as [outputs, E r].
"""

import re
from collections import defaultdict
from collections.abc import Collection
from typing import Any

import torch
from packaging.version import Version
from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from forge_rl.errors import SetupError
from forge_rl.models.expert_adapters import adaptable_stacks, adapter_names, sizes_of

_SINGLE_EXPERT = re.compile(r"\.experts\.(\d+)\.\w+$")
_BEFORE_THE_BLOCK = re.compile(r"^.*?(?=\.\d+\.)")  # which differs between a model's classes
# Layers by their expert's number and their place in its matrix: 0 for a gate, and 1 for its up projection.
_Places = dict[tuple[int, int], str]


def to_peft(tensors: dict[str, Tensor], stacks: Collection[str]) -> dict[str, Tensor]:
    """Return adapters as peft stores them. `stacks` are those that are adapted, in the model's order."""
    stored = dict(tensors)
    for stack, wrapper in _wrappers(stacks).items():
        a, b = (stored.pop(name) for name in adapter_names(stack))
        stored |= _flattened(wrapper, a, b)
    return stored


def from_peft(
    stored: dict[str, Tensor], settings: dict[str, Any], model: PreTrainedModel
) -> dict[str, Tensor]:
    """Return a file's adapters in our layout, for the scale alpha / r. What fits no stack stays as it is."""
    tensors = stored | from_older_layouts(stored, settings, model)
    stack_of = _stacks_by_wrapper(settings, model)
    for layer in _layers(tensors):
        is_parameter = _is_target_parameter(f"{layer}.weight", settings)
        factor = _relative_scale(stack_of.get(layer, f"{layer}.weight" if is_parameter else layer), settings)
        if factor != 1:
            tensors[f"{layer}.lora_B.weight"] = tensors[f"{layer}.lora_B.weight"].float() * factor
        if layer in stack_of:
            _unflatten(tensors, layer, stack_of[layer], model)
    if any(_SINGLE_EXPERT.search(layer) for layer in _layers(tensors)):
        return _stacked(tensors, adaptable_stacks(model), model)
    return tensors


def from_older_layouts(
    stored: dict[str, Tensor], settings: dict[str, Any], model: PreTrainedModel
) -> dict[str, Tensor]:
    """Return those of a file's tensors that today's peft would misread, in its layout."""
    stack_of = {_BEFORE_THE_BLOCK.sub("", k): v for k, v in _stacks_by_wrapper(settings, model).items()}
    named = {layer: stack_of.get(_BEFORE_THE_BLOCK.sub("", layer)) for layer in _layers(stored)}
    stacks = {
        layer: stack
        for layer, stack in named.items()
        if stack and len(stored[f"{layer}.lora_A.weight"]) % sizes_of(model, stack)[0] == 0
    }
    if not stacks:
        return {}
    is_grouped = _has_b_grouped_by_expert(settings)
    is_flipped = _is_flipped(stored, stacks, settings, model)
    converted: dict[str, Tensor] = {}
    for layer, stack in stacks.items() if is_grouped or is_flipped else ():
        count = sizes_of(model, stack)[0]
        a = stored[f"{layer}.lora_A.weight"].unflatten(0, (count, -1))
        b = stored[f"{layer}.lora_B.weight"]
        b = b.unflatten(1, (count, -1)) if is_grouped else b.unflatten(1, (-1, count)).mT
        b = b.transpose(0, 1)  # [E, outputs, r]
        converted |= _flattened(layer, b.mT, a.mT) if is_flipped else _flattened(layer, a, b)
    return converted


def _has_b_grouped_by_expert(settings: dict[str, Any]) -> bool:
    """Whether B is [outputs, E r]. Unsloth stored it so for some models, and did not say for which."""
    is_from_unsloth = (settings.get("auto_mapping") or {}).get("unsloth_fixed")
    layout = settings.get("lora_B_layout", None if is_from_unsloth else "rank_major")
    if layout not in ("rank_major", "grouped_by_expert"):
        raise SetupError(
            "This adapter is Unsloth's, and does not say in which order it holds its experts. Load and save "
            "it with a recent Unsloth, which records that. Or, in its adapter_config.json, set lora_B_layout "
            'to "grouped_by_expert" if Unsloth\'s own code for experts trained it before unsloth_zoo '
            '2026.9.6, and otherwise to "rank_major".',
            "model",
        )
    return bool(layout == "grouped_by_expert")


def _is_flipped(
    stored: dict[str, Tensor], stacks: dict[str, str], settings: dict[str, Any], model: PreTrainedModel
) -> bool:
    """Whether A has the width of the outputs. Only if all the matrices are square does the version decide."""
    for layer, stack in stacks.items():
        _, inputs, outputs = sizes_of(model, stack)
        if inputs != outputs:
            return stored[f"{layer}.lora_A.weight"].shape[1] == outputs
    version = Version(str(settings.get("peft_version") or 0).partition("@")[0])
    return version.release < (0, 19) and not model.get_submodule(stack.rpartition(".")[0]).is_transposed


def _flattened(wrapper: str, a: Tensor, b: Tensor) -> dict[str, Tensor]:
    """Return A [E, r, inputs] and B [E, outputs, r] as peft stores them."""
    return {
        f"{wrapper}.lora_A.weight": a.flatten(0, 1).contiguous(),
        f"{wrapper}.lora_B.weight": b.permute(1, 2, 0).flatten(1).contiguous(),
    }


def _stacks_by_wrapper(settings: dict[str, Any], model: PreTrainedModel) -> dict[str, str]:
    stacks = [name for name in adaptable_stacks(model) if _is_target_parameter(name, settings)]
    return {wrapper: stack for stack, wrapper in _wrappers(stacks).items()}


def _layers(tensors: dict[str, Tensor]) -> list[str]:
    """Return the names of the modules that have both an A and a B."""
    names = [name.removesuffix(".lora_A.weight") for name in tensors]
    return [name for name in names if f"{name}.lora_B.weight" in tensors]


def _wrappers(stacks: Collection[str]) -> dict[str, str]:
    """Return the name of the module in which peft keeps each stack's adapters."""
    wrappers: dict[str, str] = {}
    for stack in reversed(list(stacks)):
        wrapper = stack.rpartition(".")[0]
        while wrapper in wrappers.values():
            wrapper += ".base_layer"
        wrappers[stack] = wrapper
    return wrappers


def _is_target_parameter(name: str, settings: dict[str, Any]) -> bool:
    return any(f".{name}".endswith(f".{target}") for target in settings.get("target_parameters") or ())


def _relative_scale(name: str, settings: dict[str, Any]) -> float:
    """Return the scale that `alpha_pattern` and `rank_pattern` give an adapter, as a share of alpha / r."""

    def share(pattern: str, default: str) -> float:
        values = settings.get(pattern) or {}
        matching = (value for key, value in values.items() if re.match(rf"(.*\.)?({key})$", name))
        return float(next(matching, settings[default]) / settings[default])

    return share("alpha_pattern", "lora_alpha") / share("rank_pattern", "r")


def _unflatten(tensors: dict[str, Tensor], wrapper: str, stack: str, model: PreTrainedModel) -> None:
    """Replace a wrapper's two matrices with the stack's adapters, if they have its sizes."""
    count, inputs, outputs = sizes_of(model, stack)
    a = tensors[f"{wrapper}.lora_A.weight"]
    b = tensors[f"{wrapper}.lora_B.weight"]
    rank = len(a) // count
    if a.shape == (count * rank, inputs) and b.shape == (outputs, rank * count):
        del tensors[f"{wrapper}.lora_A.weight"], tensors[f"{wrapper}.lora_B.weight"]
        a_name, b_name = adapter_names(stack)
        tensors[a_name] = a.view(count, rank, inputs)
        tensors[b_name] = b.view(outputs, rank, count).permute(2, 0, 1)


def _stacked(
    tensors: dict[str, Tensor], stacks: Collection[str], model: PreTrainedModel
) -> dict[str, Tensor]:
    """Convert an adapter with single experts as transformers converts a checkpoint with such names."""
    conversions = get_model_conversion_mapping(model)
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, WeightConverter)]
    tensors = {rename_source_key(name, renamings, [])[0]: tensor for name, tensor in tensors.items()}
    found: dict[str, _Places] = defaultdict(dict)
    for layer in _layers(tensors):
        expert = _SINGLE_EXPERT.search(layer)
        stack, pattern = rename_source_key(f"{layer}.weight", [], converters)
        if expert and pattern and stack in stacks:
            patterns = next(each.source_patterns for each in converters if pattern in each.source_patterns)
            found[stack][int(expert[1]), patterns.index(pattern)] = layer
    for stack, layers in found.items():
        _join(tensors, layers, stack, model)
    return tensors


def _join(tensors: dict[str, Tensor], layers: _Places, stack: str, model: PreTrainedModel) -> None:
    """Replace single layers' adapters with the stack's. Where it joins two layers, their ranks add up.

    A = [A_gate; A_up] and the block-diagonal B = [B_gate, 0; 0, B_up] give each layer its own change.
    """
    count, inputs, outputs = sizes_of(model, stack)
    places = sorted({place for _, place in layers})
    rank = max(len(tensors[f"{layer}.lora_A.weight"]) for layer in layers.values())
    a = torch.zeros(count, len(places), rank, inputs)
    b = torch.zeros(count, outputs, len(places), rank)
    for (expert, place), layer in layers.items():
        own_a = tensors.pop(f"{layer}.lora_A.weight")
        own_b = tensors.pop(f"{layer}.lora_B.weight")
        rows = slice(place * len(own_b), (place + 1) * len(own_b))
        a[expert, places.index(place), : len(own_a)] = own_a
        b[expert, rows, places.index(place), : len(own_a)] = own_b
    a_name, b_name = adapter_names(stack)
    tensors[a_name] = a.flatten(1, 2)
    tensors[b_name] = b.flatten(2)
