"""Reading a model from the hub or a folder."""

import copy
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import MethodType
from typing import Any, Self

import torch
import transformers
from safetensors import SafetensorError
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from forge_rl.errors import SetupError


class ModelName(str):
    """A model's name, which carries its commit to whatever loads it, in this process or in a worker."""

    commit: str | None

    def __new__(cls, name: str, commit: str | None = None) -> Self:
        model = super().__new__(cls, name)
        model.commit = commit
        return model


def commit_of(name: str) -> str | None:
    """None is a folder, or the newest commit of a hub model."""
    return name.commit if isinstance(name, ModelName) else None


def load_model_config(name: str) -> PreTrainedConfig:
    with reading(name):
        config: PreTrainedConfig = transformers.AutoConfig.from_pretrained(
            name, revision=commit_of(name), trust_remote_code=False
        )
    if type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder:
        raise SetupError(f"{name} is a {config.model_type} model. Name a causal language model.", key="model")
    if getattr(config, "quantization_config", None):
        raise SetupError(f"{name} is quantised and cannot be trained. Name the original model.", key="model")
    return config


def context_of(config: PreTrainedConfig) -> int | None:
    """The most tokens that the model takes, if it has a limit."""
    text = config.get_text_config()
    context: int = getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None) or 0
    return context if context > 0 else None


def load_tokenizer(name: str, key: str = "model") -> PreTrainedTokenizerBase:
    with reading(name, key):
        tokenizer: PreTrainedTokenizerBase = transformers.AutoTokenizer.from_pretrained(
            name, revision=commit_of(name), trust_remote_code=False
        )
    # Without tokenizer files, transformers builds an empty tokenizer of the model's class.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise SetupError(f"{name} has no tokenizer. Save the model's tokenizer there too.", key)
    return tokenizer


def load_model(
    name: str,
    device: torch.device,
    dtype: torch.dtype = torch.float32,
    loader: Any = transformers.AutoModelForCausalLM,
    key: str = "model",
) -> PreTrainedModel:
    """It stays in eval mode for good, which keeps dropout off."""
    with reading(name, key):
        model, info = loader.from_pretrained(
            name,
            revision=commit_of(name),
            dtype=dtype,
            trust_remote_code=False,
            output_loading_info=True,
            key_mapping={r"_orig_mod\.": ""},  # what torch.compile(model) leaves in a checkpoint
        )
    if missing := sorted(info["missing_keys"]):
        raise SetupError(
            f"{name} lacks {len(missing)} of the model's weights, such as {missing[0]}, which would start "
            f"random. Name a complete checkpoint of a {type(model).__name__}.",
            key,
        )
    _bypass_kernel_routing(model)
    loaded: PreTrainedModel = model.to(device).eval()
    return loaded


def _bypass_kernel_routing(model: PreTrainedModel) -> None:
    """The `kernels` package wraps some layers to set a global at each call, for kernels that we never load.

    Compiled, that write is refused under activation checkpointing, and costs graphs around FlexAttention.
    """
    for module in model.modules():
        forward: Any = type(module).forward
        if "_ACTIVE_KERNEL_FUNCS" in forward.__code__.co_names:
            module.forward = MethodType(forward.__wrapped__, module)


def skeleton(config: PreTrainedConfig) -> PreTrainedModel:
    """The fp32 model's names and shapes, without memory behind them."""
    with torch.device("meta"):
        model: PreTrainedModel = transformers.AutoModelForCausalLM.from_config(
            copy.deepcopy(config), dtype=torch.float32
        )
    _bypass_kernel_routing(model)
    model.eval()
    return model


def load_generation_config(name: str, config: PreTrainedConfig) -> GenerationConfig:
    try:
        return GenerationConfig.from_pretrained(name, revision=commit_of(name) or "main")
    except OSError:  # the file is optional
        return GenerationConfig.from_model_config(config)


def end_token_ids(name: str, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase) -> frozenset[int]:
    """Every id that ends a completion. Nothing else is taken from the model's generation config."""
    found: list[Any] = [tokenizer.eos_token_id, getattr(config.get_text_config(), "eos_token_id", None)]
    found.append(load_generation_config(name, config).eos_token_id)
    return frozenset(i for ids in found if ids is not None for i in (ids if isinstance(ids, list) else [ids]))


@contextmanager
def without_progress_bars() -> Iterator[None]:
    """transformers' bars for loading and saving would tear ours. Downloads keep theirs."""
    hook = transformers.logging.set_tqdm_hook(
        lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True})
    )
    try:
        yield
    finally:
        transformers.logging.set_tqdm_hook(hook)


@contextmanager
def reading(name: str, key: str = "model", revision: str | None = None) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:
        cause = str(error).strip().splitlines()[0]
        remedy = "Name a model on the Hugging Face hub that you have access to, or a folder that holds one."
        if not os.path.exists(name) and (name.count("/") > 1 or name.startswith(("/", ".", "~"))):  # noqa: PTH110
            cause = "there is no such folder."
        elif os.path.isfile(inner := Path(name, "model", "config.json")):  # noqa: PTH113 (these never raise)
            remedy = f"If this is a run's folder, name its model: {inner.parent}"
        elif revision:
            remedy += f" It must have the `revision` {revision}."
        raise SetupError(f"Cannot load {name}: {cause}\n{remedy}", key) from error
