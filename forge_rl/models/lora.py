"""LoRA: adapters in a model's blocks, and the plain model's weights with them merged in.

peft makes the adapters of linear layers, and `expert_adapters` those of stacked experts.
"""

import json
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from forge_rl.config import LoraConfig
from forge_rl.errors import SetupError
from forge_rl.models import nf4, peft_layout
from forge_rl.models.adapted_linear import round_once
from forge_rl.models.expert_adapters import adapter_names, add_expert_adapters, is_named_by, target_stacks
from forge_rl.models.experts import routers_of, stacks_of, takes_indices
from forge_rl.models.loading import SPARED_FROM_NF4, reading
from forge_rl.models.merging import merge_matrix, merge_stack
from forge_rl.models.split_experts import is_split
from forge_rl.models.structure import blocks_of, tower_modules
from forge_rl.models.token_rows import TokenRows, holder_of
from forge_rl.models.weights import (
    TOKEN_ROWS,
    Tensors,
    Weights,
    cast_frozen,
    export_weights,
    full_tensor,
    is_adapter,
    local_tensor,
    own_part,
    shard_like,
)
from forge_rl.system.seeds import seed_of

_FILE = "adapter_model.safetensors"
_PREFIX = "base_model.model."  # of the names in peft's file


def target_layers(model: PreTrainedModel, config: LoraConfig) -> dict[str, nn.Linear | Conv1D]:
    """Return the layers of a plain model that get an adapter: those of its blocks, and of a trained tower.

    Where experts are adapted, a router that is made of linear layers stays frozen like any other.
    """
    stacks = target_stacks(model, config)
    trained = [each for each in tower_modules(model) if any(p.requires_grad for p in each.parameters(False))]
    inside = {*blocks_of(model).modules(), *trained}
    if stacks:
        inside -= {module for router in routers_of(model) for module in router.modules()}
    # A subclass of Linear may be a router, so it counts only where there are no others, as in Falcon.
    layers = {n: m for n, m in model.named_modules() if m in inside and type(m) in (nn.Linear, Conv1D)}
    layers = layers or {n: m for n, m in model.named_modules() if m in inside and isinstance(m, nn.Linear)}
    # Two adapters on one weight, which blocks share, could not be merged into it.
    uses = Counter(id(layer.weight) for layer in layers.values())
    layers = {name: layer for name, layer in layers.items() if uses[id(layer.weight)] == 1}
    for target in config.targets:
        names_a_stack = any(is_named_by(stack, target) for stack in stacks)
        if not names_a_stack and not any(name.endswith(f".{target}") for name in layers):
            known = ", ".join(dict.fromkeys(name.rpartition(".")[2] for name in [*layers, *stacks]))
            raise SetupError(
                f"The model's blocks have no linear layer {target!r}. Choose from: {known}.",
                "trainer.lora.targets",
            )
    suffixes = tuple(f".{target}" for target in config.targets) or ""
    return {name: layer for name, layer in layers.items() if name.endswith(suffixes)}


def nf4_weights(model: PreTrainedModel) -> dict[str, nn.Parameter]:
    """Return the weights of a plain model that NF4 rounds: of its blocks' linear layers and experts."""
    linear = {layer.weight for layer in target_layers(model, LoraConfig(experts=False)).values()}
    experts = {stack for module in blocks_of(model).modules() for stack in stacks_of(module).values()}
    chosen = (linear | experts).intersection(blocks_of(model).parameters())
    weights = {name: p for name, p in model.named_parameters() if p in chosen and p.shape[-1] % 2 == 0}
    spared = [_path(module) for module in getattr(model.config, SPARED_FROM_NF4, ())]
    return {name: p for name, p in weights.items() if not any(module in _path(name) for module in spared)}


def _path(name: str) -> str:
    """Return a name between dots, without the wrappers whose order differs among transformers' versions."""
    parts = [part for part in name.split(".") if part not in ("model", "language_model")]
    return f".{'.'.join(parts)}."


def _peft_config(model: PreTrainedModel, config: LoraConfig, **settings: Any) -> Any:
    import peft

    layers = target_layers(model, config)
    check = peft.tuners.tuners_utils._check_lora_target_modules_mamba
    for name in list(layers):
        try:
            check(peft.LoraConfig(), model, name.split(".")[-1])
        except ValueError:
            if config.targets:
                raise SetupError(
                    f"peft takes no adapter on {name}, as Mamba's fused kernel would ignore it. Remove it.",
                    "trainer.lora.targets",
                ) from None
            del layers[name]
    return peft.LoraConfig(
        r=config.rank,
        lora_alpha=config.alpha,  # type: ignore[arg-type]
        target_modules=list(layers),
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in layers.values()),
        **settings,
    )


def add_adapters(
    model: PreTrainedModel, config: LoraConfig, dtype: torch.dtype, tokens: tuple[int, ...] = ()
) -> None:
    """Add fp32 adapters to an fp32 model on the meta device, and freeze its own weights in `dtype` or NF4.

    The rows of `tokens` in the output layer are trained too.
    """
    import peft

    rounded = defaultdict(list)  # by module, as peft will change the names
    for name in nf4_weights(model) if config.base == "nf4" else ():
        holder, _, attribute = name.rpartition(".")
        rounded[model.get_submodule(holder)].append(attribute)
    stacks = target_stacks(model, config)
    settings = _peft_config(model, config)
    model.requires_grad_(False)
    if settings.target_modules:
        peft.inject_adapter_in_model(settings, model, low_cpu_mem_usage=True).eval()
    for layer in adapted_layers(model).values():
        round_once(layer)
    add_expert_adapters(model, stacks, config)
    cast_frozen(model, dtype)
    for module, attributes in rounded.items():
        nf4.hold_in_nf4(module, tuple(attributes))
    # A first block whose input needs no gradient would be compiled apart from the other blocks.
    model.get_input_embeddings().register_forward_hook(_needing_gradient)
    if tokens:
        TokenRows.add_to(model, tokens)


def _needing_gradient(_module: nn.Module, _inputs: object, output: Tensor) -> None:
    output.requires_grad_(torch.is_grad_enabled())


@torch.no_grad()
def initialise(model: PreTrainedModel, seed: int) -> None:
    """Draw each adapter's A as peft does, but the same under any layout. B is zero already.

    Trained rows of tokens begin as the base's.
    """
    weights = export_weights(model)
    rows = TokenRows.of(model)
    for name, own in weights.items():
        if rows is not None and name.endswith(TOKEN_ROWS):
            frozen = full_tensor(weights[f"{name.removesuffix(TOKEN_ROWS)}.weight"])
            own.copy_(shard_like(own, torch.stack([frozen[token] for token in rows.tokens])))
        if ".lora_A." in name:
            values = torch.rand(own.shape, generator=torch.Generator().manual_seed(seed_of(seed, name)))
            own.copy_(shard_like(own, (2 * values - 1) / math.sqrt(own.shape[-1])))


def adapted_layers(model: nn.Module) -> dict[str, Any]:
    """Return the linear layers and the modules of experts that have adapters."""
    return {name: module for name, module in model.named_modules() if hasattr(module, "lora_A")}


@contextmanager
def adapters_off(layers: Sequence[Any]) -> Iterator[None]:
    """Run the base model inside the block. peft's own switch also freezes the adapters, which upsets FSDP."""
    try:
        for layer in layers:
            layer._disable_adapters = True
        yield
    finally:
        for layer in layers:
            layer._disable_adapters = False


class Adapter(NamedTuple):
    scaling: float
    transposed: bool  # its layer stores W as [inputs, outputs]

    @classmethod
    def of(cls, layer: Any) -> "Adapter":
        if takes_indices(layer):
            return cls(layer.lora_scaling, layer.is_transposed)
        return cls(layer.scaling["default"], layer.fan_in_fan_out)

    def factors(self, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        """Return the two matrices, or stacks of them, whose product has the shape of W."""
        return (a.mT, b.mT) if self.transposed else (b, a)


@dataclass(frozen=True)
class Merged:
    """The weights W + scaling B A under the plain model's names, made one at a time.

    W is left as it is. If it is held in NF4, it comes dequantised.
    """

    tensors: Mapping[str, Tensor]  # the base's and the adapters'
    layers: Mapping[str, Adapter]
    tokens: tuple[int, ...] = ()  # whose rows are trained
    only: Collection[str] | None = None  # the weights to make, if not all

    def keys(self) -> list[str]:
        names = [name for name in nf4.plain_names(self.tensors) if not is_adapter(name)]
        return names if self.only is None else [name for name in names if name in self.only]

    def items(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, full_tensor(self[name])) for name in self.keys())

    def __getitem__(self, name: str) -> Tensor:
        """Return one weight. Experts that are adapted or split stay sharded: a rank makes its own."""
        stored = self.tensors[name if name in self.tensors else nf4.stored_names(name)[0]]
        if is_split(stored) or self.is_adapted_stack(name):
            return self._own_experts(name, like=stored)
        tensor = nf4.whole_weight(self.tensors, name)
        prefix = name.removesuffix(".weight")
        layer = self.layers.get(prefix)
        if layer:
            a, b = (full_tensor(self.tensors[f"{prefix}.lora_{x}.weight"].detach()).float() for x in "AB")
            tensor = merge_matrix(tensor, *layer.factors(a, b), layer.scaling, name)
        if prefix + TOKEN_ROWS in self.tensors:
            tensor = tensor.clone()
            tensor[list(self.tokens)] = full_tensor(self.tensors[prefix + TOKEN_ROWS].detach()).to(tensor)
        return tensor

    def is_adapted_stack(self, name: str) -> bool:
        return not name.endswith(".weight") and adapter_names(name)[0] in self.tensors

    def _own_experts(self, name: str, like: Tensor) -> Tensor:
        merged = nf4.local_weight(self.tensors, name)
        if self.is_adapted_stack(name):
            a, b = (local_tensor(self.tensors[each].detach()).float() for each in adapter_names(name))
            layer = self.layers[name.rpartition(".")[0]]
            merged = merge_stack(merged, *layer.factors(a, b), layer.scaling, name, own_part(like)[0].start)
        if not isinstance(like, DTensor):
            return merged
        whole = torch.empty(len(like), *merged.shape[1:], device="meta")
        return DTensor.from_local(
            merged, like.device_mesh, like.placements, shape=whole.shape, stride=whole.stride()
        )


def changed_by_training(weights: Weights) -> set[str]:
    """Return the names of all weights or, with LoRA, of the layers that have an adapter or trained rows."""
    if not isinstance(weights, Merged):
        return set(weights.keys())
    with_rows = (name.removesuffix(TOKEN_ROWS) for name in weights.tensors if name.endswith(TOKEN_ROWS))
    layers = {*weights.layers, *with_rows}
    names = weights.keys()
    return {name for name in names if name.rpartition(".")[0] in layers}


def part_of(weights: Weights, names: Collection[str]) -> Weights:
    """Return the named weights. No other is merged or gathered."""
    if isinstance(weights, Merged):
        return replace(weights, only=names)
    return {name: tensor for name, tensor in weights.items() if name in names}


def save_adapter(
    folder: Path,
    base: PreTrainedModel,
    name: str,
    config: LoraConfig,
    tokens: Sequence[int],
    tensors: Tensors,
) -> None:
    """Save adapters for `PeftModel.from_pretrained`. `base` is the skeleton of the model `name`."""
    settings: dict[str, Any] = {"task_type": "CAUSAL_LM", "base_model_name_or_path": name}
    if tokens:
        layer = next(name for name, module in base.named_modules() if module is holder_of(base))
        settings["trainable_token_indices"] = {layer: list(tokens)}
    stacks = list(target_stacks(base, config))
    if stacks:
        settings["target_parameters"] = stacks
    if config.rank_of_experts != config.rank:
        alpha = config.alpha * config.rank_of_experts / config.rank  # so that the scale stays alpha / rank
        settings["rank_pattern"] = dict.fromkeys(stacks, config.rank_of_experts)
        settings["alpha_pattern"] = dict.fromkeys(stacks, alpha)
    _peft_config(base, config, **settings).save_pretrained(folder)
    stored = peft_layout.to_peft({key: tensor.cpu() for key, tensor in tensors}, stacks)
    saved = {_PREFIX + key: tensor.contiguous() for key, tensor in stored.items()}
    # Not in adapter_config.json, where peft warns of any key that it does not know. And as the only
    # entry, since safetensors writes several in a random order.
    metadata: dict[str, str] = {"base": config.base} if config.base else {"format": "pt"}
    save_file(saved, folder / _FILE, metadata)


def was_trained_on_nf4(folder: Path) -> bool:
    """Return whether the folder holds an adapter that a run has trained on an NF4 base."""
    if not (folder / _FILE).is_file():
        return False
    with reading(str(folder)):
        file: Any = safe_open(folder / _FILE, "pt")
    return (file.metadata() or {}).get("base") == "nf4"


def load_adapter(folder: Path, base: PreTrainedModel) -> dict[str, Tensor]:
    """Read an adapter's tensors, as a model that `add_adapters` has made of the skeleton `base` has them."""
    settings = json.loads((folder / "adapter_config.json").read_bytes())
    stored = {name.removeprefix(_PREFIX): tensor for name, tensor in load_file(folder / _FILE).items()}
    return peft_layout.from_peft(stored, settings, base)
