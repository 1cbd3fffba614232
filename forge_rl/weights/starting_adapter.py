"""An adapter that a run trains further, so that the result is still an adapter of the same base."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from forge_rl.config import LoraConfig
from forge_rl.errors import SetupError
from forge_rl.models import loading, lora
from forge_rl.models.expert_adapters import adaptable_stacks, adapter_names
from forge_rl.models.loading import Pretrained
from forge_rl.models.token_rows import TokenRows
from forge_rl.models.weights import (
    TOKEN_ROWS,
    export_weights,
    full_tensor,
    is_adapter,
    local_tensor,
    shard_like,
)
from forge_rl.system.extras import require_extra
from forge_rl.system.plain_data import leaves_of
from forge_rl.system.signals import uninterrupted
from forge_rl.weights.starting_point import model_of_run, whole_model

log = logging.getLogger(__name__)

# Settings of peft that plain LoRA has too. Any other that is set, such as `use_dora`, makes another kind.
_PLAIN_SETTINGS = (
    *("peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision"),
    *("r", "lora_alpha", "lora_dropout", "fan_in_fan_out", "inference_mode", "trainable_token_indices"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("target_parameters", "rank_pattern", "alpha_pattern"),
    *("megatron_core", "qalora_group_size", "lora_B_layout", "unsloth_fused_expert_lora"),
)
_PLAIN_VALUES = (("bias", "none"), ("init_lora_weights", True), ("init_lora_weights", "gaussian"))


def settings_of(adapter: str | Path) -> dict[str, Any]:
    with loading.reading(str(adapter)):
        return dict(json.loads(Path(adapter, "adapter_config.json").read_bytes()))


def is_plain_lora(settings: dict[str, Any]) -> bool:
    """Return whether an adapter with these settings adds a multiple of B A to an unchanged base."""
    others = (item for item in settings.items() if item[0] not in _PLAIN_SETTINGS)
    return settings.get("peft_type") == "LORA" and all(item in _PLAIN_VALUES for item in others if item[1])


def trained_tokens(adapter: str | None) -> list[int]:
    """Return the tokens whose rows an adapter has trained, in the order of those rows."""
    indices = settings_of(adapter).get("trainable_token_indices") if adapter else None
    return [index for _, index in leaves_of(indices or [])]


def adapter_of(name: str) -> Path | None:
    """Return the adapter that `name` is, or that a run has saved in it: in its own folder, best or export."""
    for folder in (Path(name), Path(name, "adapter")) if _is_in_a_run(name) else (Path(name),):
        with loading.reading(name):
            if (folder / "adapter_config.json").is_file() and not (folder / "config.json").is_file():
                return folder.absolute()
    return None


def _is_in_a_run(name: str) -> bool:
    with loading.reading(name):
        folder = Path(name).resolve()
        return folder.is_dir() and any(
            (each / "run.json").is_file() for each in (folder, *folder.parents[:2])
        )


def base_with_adapter(
    name: str, config: LoraConfig, revision: str | None, train_vision: bool = False
) -> tuple[Pretrained, LoraConfig] | None:
    """Return the base of the adapter that `name` is or holds, and `config` as it trains that further.

    If it cannot, return None, and log why if there is an adapter.
    """
    merged = model_of_run(name)
    folder = adapter_of(name)
    if folder is None:
        if _is_in_a_run(name):
            log.info(f"A new adapter is trained on {merged}, and will load only on that model.")
        return None
    has_merged = folder != Path(name).absolute()
    require_extra("lora", "peft", key="trainer.lora", otherwise="null")
    on_nf4 = lora.was_trained_on_nf4(folder)
    try:
        base = whole_model(str(folder), merge=False, revision=revision)
        on_nf4 = on_nf4 or base.is_stored_in_nf4
        config, obstacle = _fitted(folder, base, config, train_vision)
    except SetupError as error:
        if not has_merged:
            raise
        obstacle = str(error).splitlines()[0]  # a run's merged model needs no base
    if obstacle and config.base == "nf4" and on_nf4:
        raise SetupError(
            f"The adapter of {name} cannot be trained further. {obstacle} Nor can its merged model be "
            "rounded to NF4, which would erase most of what it has learnt. Mend that, or set this to null.",
            "trainer.lora.base",
        )
    if obstacle:
        log.warning(
            f"The adapter of {name} cannot be trained further. {obstacle} A new adapter is trained on the "
            "merged model, and will load only on that."
        )
        return None
    log.info(f"The adapter of {name} is trained further, on its base {base}.")
    # Earlier releases saved a run's chat template and end tokens only with its merged model.
    tokenizer = merged if has_merged else base.tokenizer
    tokenizer = tokenizer and str(Path(tokenizer).absolute())
    return replace(base, adapter=str(folder), tokenizer=tokenizer), config


def expert_ranks(tensors: dict[str, Tensor], base: PreTrainedModel) -> dict[str, int]:
    """Return the rank of each stack of experts for which these tensors hold adapters."""
    names = {stack: adapter_names(stack)[0] for stack in adaptable_stacks(base)}
    return {stack: tensors[name].shape[1] for stack, name in names.items() if name in tensors}


def _fitted(
    folder: Path, base: Pretrained, config: LoraConfig, train_vision: bool
) -> tuple[LoraConfig, str | None]:
    """Return `config` with the defaults that suit the adapter, and why it cannot train that, if it cannot."""
    settings = settings_of(folder)
    if not is_plain_lora(settings) or not (folder / "adapter_model.safetensors").is_file():
        return config, "It is not plain LoRA in safetensors."
    if (settings["r"], settings["lora_alpha"]) != (config.rank, config.alpha):
        return (
            config,
            f"That needs rank {settings['r']} and alpha {settings['lora_alpha']:g} in trainer.lora.",
        )
    if lora.was_trained_on_nf4(folder) and config.base != "nf4":
        return config, "That needs trainer.lora.base=nf4."
    if base.vocabulary:
        return config, "It adds tokens to its base."
    with loading.reading(str(folder)):
        saved = lora.load_adapter(folder, base.skeleton)
    rank = max(expert_ranks(saved, base.skeleton).values(), default=0)
    fitted = config
    if rank:
        fitted = config.with_default("experts", True)
        if not fitted.experts:
            return config, "That needs trainer.lora.experts=true."
        if config.expert_rank is None and rank != config.rank:
            fitted = fitted.model_copy(update={"expert_rank": rank})
        if fitted.rank_of_experts < rank:
            return config, f"That needs trainer.lora.expert_rank={rank}, or more."
    elif config.expert_rank is None:
        fitted = config.with_default("experts", config.experts and not _adapts_a_router(saved, base))
    model = loading.skeleton(base.config, "trained" if train_vision else None)
    lora.add_adapters(model, fitted, torch.float32, tuple(trained_tokens(str(folder))))
    expected = {name: each.shape for name, each in export_weights(model).items() if is_adapter(name)}
    found = {name: each.shape for name, each in saved.items()}
    # The adapters of experts may be new, or of a higher rank.
    found |= {name: shape for name, shape in expected.items() if len(shape) == 3}
    differing = sorted(name for name in expected | found if expected.get(name) != found.get(name))
    if differing:
        return config, f"Its tensors are not those that trainer.lora.targets gives, as {differing[0]} shows."
    return fitted, None


def _adapts_a_router(tensors: dict[str, Tensor], base: Pretrained) -> bool:
    """Whether a router's linear layer has an adapter, as it gets only where the experts have none."""
    layers = lora.target_layers(base.skeleton, LoraConfig(experts=False))
    routers = layers.keys() - lora.target_layers(base.skeleton, LoraConfig())
    return any(f"{name}.lora_A.weight" in tensors for name in routers)


@torch.no_grad()
def fill_adapters(model: PreTrainedModel, source: Pretrained) -> None:
    """Give a model's adapters the values of `source.adapter`. What that lacks stays as it is.

    That may be token rows, the adapters of experts, or a part of their rank.
    """
    assert source.adapter
    weights = export_weights(model)
    rows = TokenRows.of(model)
    with loading.reading(source.adapter):
        saved = lora.load_adapter(Path(source.adapter), source.skeleton)
    for name, tensor in saved.items():
        own = weights[name]
        values = tensor.to(own.device, own.dtype)
        if rows is not None and name.endswith(TOKEN_ROWS):
            by_token = dict(zip(rows.tokens, full_tensor(own), strict=True))
            by_token |= zip(trained_tokens(source.adapter), values, strict=True)
            values = torch.stack(list(by_token.values()))
        elif values.shape != own.shape:
            whole = full_tensor(own).clone()
            whole[tuple(map(slice, values.shape))] = values
            values = whole
        own.copy_(shard_like(own, values))


class AdapterSnapshot:
    """This rank's part of a model's adapters as they are now, kept in main memory."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._kept = [part.to("cpu", copy=True) for part in self._parts()]

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Give the model the kept values inside the block. No sharded block may be gathered at its ends."""
        with uninterrupted():  # a signal would have the run save whichever values are in place
            trained = [part.clone() for part in self._parts()]
            try:
                self._put(self._kept)
                yield
            finally:
                self._put(trained)

    def _parts(self) -> list[Tensor]:
        return [local_tensor(each) for name, each in export_weights(self._model).items() if is_adapter(name)]

    def _put(self, values: list[Tensor]) -> None:
        for part, value in zip(self._parts(), values, strict=True):
            part.copy_(value)
