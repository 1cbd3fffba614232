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
from transformers.utils.hub import cached_file

from forge_rl.errors import SetupError
from forge_rl.models.multimodal import is_multimodal, remove_towers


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


def file_of(name: str, file: str) -> str | None:
    """The path of one of a model's files, which is downloaded if need be. None if it has no such file."""
    with reading(name):
        return cached_file(name, file, revision=commit_of(name), _raise_exceptions_for_missing_entries=False)


def load_model_config(name: str) -> PreTrainedConfig:
    """Of the model as it is trained and saved, which is not quantised."""
    config = _published_config(name)
    if _loader(config) is None or config.is_encoder_decoder:
        raise SetupError(f"{name} is a {config.model_type} model. Name a causal language model.", key="model")
    for part in (config, config.get_text_config()):
        settings = vars(part).pop("quantization_config", None)
        if settings and settings.get("quant_method") not in ("mxfp4", "fp8"):
            raise SetupError(
                f"{name} is quantised with {settings.get('quant_method', 'bitsandbytes')}, and only MXFP4 "
                "and FP8 can be undone for training. Name the original model.",
                key="model",
            )
    return config


def quantisation_of(name: str) -> dict[str, Any] | None:
    config = _published_config(name)
    found = (vars(part).get("quantization_config") for part in (config, config.get_text_config()))
    return next(filter(None, found), None)


def _published_config(name: str) -> PreTrainedConfig:
    with reading(name):
        config: PreTrainedConfig = transformers.AutoConfig.from_pretrained(
            name, revision=commit_of(name), trust_remote_code=False
        )
    return config


def _loader(config: PreTrainedConfig) -> Any:
    """The auto class that gives the model as it was published, if it is a language model."""
    if is_multimodal(config) and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    return (
        transformers.AutoModelForCausalLM
        if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        else None
    )


def context_of(config: PreTrainedConfig) -> int | None:
    """The most tokens that the model takes, if it has a limit."""
    text = config.get_text_config()
    context: int = getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None) or 0
    for rope in _ropes(config, "yarn"):
        # Model cards have users switch YaRN on, and leave max_position_embeddings as it is.
        original = rope.get("original_max_position_embeddings") or context
        context = max(context, int(original * (rope.get("factor") or 1)))
    return context if context > 0 else None


def longest_sequence(config: PreTrainedConfig) -> int:
    return min(filter(None, [context_of(config), rope_switch_of(config), 2**31]))


def rope_switch_of(config: PreTrainedConfig) -> int | None:
    """The length beyond which LongRoPE takes other frequencies, for all of a sequence's tokens."""
    ropes = [rope for rope in _ropes(config, "longrope") if rope["short_factor"] != rope["long_factor"]]
    return min((rope["original_max_position_embeddings"] for rope in ropes), default=None)


def _ropes(config: PreTrainedConfig, kind: str) -> list[dict[str, Any]]:
    """A model has one set of RoPE parameters, or one for each type of layer."""
    parameters = getattr(config.get_text_config(), "rope_parameters", None) or {}
    sets = [parameters, *parameters.values()]
    return [each for each in sets if isinstance(each, dict) and each.get("rope_type") == kind]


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
    loader: Any = None,
    key: str = "model",
) -> PreTrainedModel:
    """It stays in eval mode for good, which keeps dropout off. With no `loader`, it is a policy."""
    is_policy, loader = loader is None, loader or _loader(load_model_config(name))
    with reading(name, key):
        model, info = loader.from_pretrained(
            name,
            revision=commit_of(name),
            dtype=dtype,
            trust_remote_code=False,
            output_loading_info=True,
            key_mapping={r"_orig_mod\.": ""},  # what torch.compile(model) leaves in a checkpoint
        )
    if is_policy:
        remove_towers(model)
    if missing := sorted(model.state_dict().keys() & info["missing_keys"]):
        raise SetupError(
            f"{name} lacks {len(missing)} of the model's weights, such as {missing[0]}, which would start "
            f"random. Name a complete checkpoint of a {type(model).__name__}.",
            key,
        )
    _bypass_kernel_routing(model)
    loaded: PreTrainedModel = model.to(device).eval()
    return loaded


def not_really_tied(name: str) -> SetupError:
    return SetupError(
        f"{name} has an output layer that differs from its embedding, but its config.json ties the two. "
        "Set tie_word_embeddings to false there.",
        "model",
    )


def _bypass_kernel_routing(model: PreTrainedModel) -> None:
    """The `kernels` package wraps some layers to set a global at each call, for kernels that we never load.

    Compiled, that write is refused under activation checkpointing, and costs graphs around FlexAttention.
    """
    for module in model.modules():
        forward: Any = type(module).forward
        if "_ACTIVE_KERNEL_FUNCS" in forward.__code__.co_names:
            module.forward = MethodType(forward.__wrapped__, module)


def skeleton(config: PreTrainedConfig, towers: bool = False) -> PreTrainedModel:
    """The fp32 model's names and shapes, without memory behind them."""
    try:
        with torch.device("meta"):
            model: PreTrainedModel = _loader(config).from_config(copy.deepcopy(config), dtype=torch.float32)
    except ImportError as error:  # as for a tower from timm
        raise SetupError(f"transformers cannot build this model: {str(error).strip()}", "model") from error
    if not towers:
        remove_towers(model)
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
