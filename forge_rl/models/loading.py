"""Reading a model from the hub or a folder."""

import copy
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import astuple, dataclass
from functools import cached_property
from pathlib import Path
from types import MethodType
from typing import Any, Self

import torch
import transformers
from huggingface_hub import (
    _CACHED_NO_EXIST,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    is_offline_mode,
    try_to_load_from_cache,
)
from huggingface_hub.errors import (
    GatedRepoError,
    HfHubHTTPError,
    LocalEntryNotFoundError,
    RemoteEntryNotFoundError,
)
from huggingface_hub.utils import httpx  # type: ignore[attr-defined]
from safetensors import SafetensorError
from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME, WEIGHTS_INDEX_NAME, WEIGHTS_NAME
from transformers.utils.hub import cached_file

from forge_rl.errors import SetupError
from forge_rl.models.expert_products import use_grouped_products
from forge_rl.models.structure import TowerUse, is_multimodal, keep_tower

# In the order in which transformers looks for them.
_WEIGHT_FILES = SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME, WEIGHTS_NAME, WEIGHTS_INDEX_NAME
_TOKENIZER_FILES = "tokenizer_config.json", "tokenizer.json", "special_tokens_map.json", "chat_template.jinja"
_DEQUANTISED = "bitsandbytes", "mxfp4", "fp8"  # as they are read
_FROM_NF4 = "trained_on_nf4_base"  # in the config.json of a model whose weights lie near NF4's levels
SPARED_FROM_NF4 = "modules_spared_from_nf4"  # in a config, those that its checkpoint has left in 16 bits


@dataclass(frozen=True)
class Pretrained:
    """A model's files: a folder, or a model on the hub at one commit."""

    name: str
    commit: str | None = None  # None for a folder, or for whichever commit is the newest
    # Of an adapter for which this model stands:
    tokenizer: str | None = None  # the folder of its own tokenizer
    vocabulary: int | None = None  # the rows of its embedding
    adapter: str | None = None  # its folder, if the run trains it further
    nf4: bool = False  # whether its blocks' weights are rounded to NF4 as they are read
    tower: TowerUse = None  # None in a run without images

    def __str__(self) -> str:
        return self.name

    @cached_property
    def config(self) -> PreTrainedConfig:
        """The config of the model as it is trained and saved, without quantisation. Copy it to change it."""
        config = copy.deepcopy(self._published_config)
        if _loader(config) is None or config.is_encoder_decoder:
            raise SetupError(f"{self} is a {config.model_type} model. Name a causal language model.", "model")
        if self.quantisation and self.quantisation.get("quant_method") not in _DEQUANTISED:
            raise SetupError(
                f"{self} is quantised with {self.quantisation.get('quant_method', 'an unnamed method')}, and "
                "only bitsandbytes, MXFP4 and FP8 can be undone for training. Name the original model.",
                key="model",
            )
        if self.nf4 and getattr(config, _FROM_NF4, False):
            raise SetupError(
                f"{self} was trained from a base in NF4, and rounding it again would erase most of what it "
                "has learnt. Set `model` to its adapter or that adapter's run, or set this to null.",
                key="trainer.lora.base",
            )
        if self.nf4 or self.is_stored_in_nf4:
            setattr(config, _FROM_NF4, True)
        if self.quantisation and self.is_stored_in_nf4:
            setattr(config, SPARED_FROM_NF4, self.quantisation.get("llm_int8_skip_modules") or [])
        if self.vocabulary:
            config.get_text_config().vocab_size = self.vocabulary
        return without_quantisation(config)

    @property
    def tokenizer_source(self) -> "Pretrained":
        return Pretrained(self.tokenizer) if self.tokenizer else self

    @property
    def generation_source(self) -> "Pretrained":
        """The model whose generation config applies. An adapter may have one beside its tokenizer."""
        has_own = self.tokenizer and Path(self.tokenizer, "generation_config.json").is_file()
        return self.tokenizer_source if has_own else self

    @property
    def quantisation(self) -> dict[str, Any] | None:
        """The settings with which the files' weights are quantised, if they are."""
        parts = self._published_config, self._published_config.get_text_config()
        return next(filter(None, (vars(part).get("quantization_config") for part in parts)), None)

    @property
    def is_stored_in_nf4(self) -> bool:
        settings = self.quantisation or {}
        # A checkpoint in 8 bits names a type of 4 bits too.
        return bool(settings.get("load_in_4bit")) and settings.get("bnb_4bit_quant_type") == "nf4"

    @cached_property
    def _published_config(self) -> PreTrainedConfig:
        with reading(self.name):
            config: PreTrainedConfig = transformers.AutoConfig.from_pretrained(
                self.name, revision=self.commit, trust_remote_code=False
            )
        return config

    @cached_property
    def skeleton(self) -> PreTrainedModel:
        """The model on the meta device, built once, for reading names and shapes."""
        return skeleton(self.config, self.tower)

    def __reduce__(self) -> tuple[type[Self], tuple[Any, ...]]:
        return type(self), astuple(self)


def pinned(name: str, revision: str | None = None, key: str = "model") -> Pretrained:
    """Return the model `name` at the commit to which `revision` points now. A folder has no commit."""
    with reading(name, key, revision):
        if Path(name).is_dir():
            return Pretrained(name)
        # The hub's cache keeps a file in `snapshots/<commit>/`. It also answers while the hub is down.
        file = cached_file(name, "config.json", revision=revision)
        if file is None:
            raise OSError("it has no config.json.")
    return Pretrained(name, Path(file).parent.name)


def file_of(source: Pretrained, file: str, key: str = "model") -> str | None:
    """Return the path of one of a model's files, downloading it if need be. None if it has no such file.

    A file is missing only if the hub says so, now or earlier. With HF_HUB_OFFLINE, the cache is all there is.
    """
    with reading(source.name, key):
        if Path(source.name).is_dir():
            return str(Path(source.name, file)) if Path(source.name, file).is_file() else None
        if try_to_load_from_cache(source.name, file, revision=source.commit) is _CACHED_NO_EXIST:
            return None
        try:
            return hf_hub_download(source.name, file, revision=source.commit)
        except RemoteEntryNotFoundError:
            return None
        except LocalEntryNotFoundError as error:
            if is_offline_mode() or _mirror_lacks_file(source, error.__cause__):
                return None
            raise


def _mirror_lacks_file(source: Pretrained, answer: BaseException | None) -> bool:
    """Whether `answer` is a mirror's plain 404, which has none of the hub's error codes.

    A proxy that is down may say that of every file, so it counts only while config.json is being served.
    """
    if not (isinstance(answer, HfHubHTTPError) and answer.response.status_code == 404):
        return False
    with suppress(HfHubHTTPError):
        return bool(get_hf_file_metadata(hf_hub_url(source.name, "config.json", revision=source.commit)))
    return False


def weights_file(source: Pretrained, key: str = "model") -> Path:
    """Return the file that holds a model's weights, or the index of its several files."""
    for file in _WEIGHT_FILES:
        path = file_of(source, file, key)
        if path:
            return Path(path)
    with reading(source.name, key):
        raise FileNotFoundError(f"it has no weights, such as {SAFE_WEIGHTS_NAME}.")


def without_quantisation(config: PreTrainedConfig) -> PreTrainedConfig:
    for part in (config, config.get_text_config()):
        vars(part).pop("quantization_config", None)
    return config


def _loader(config: PreTrainedConfig) -> Any:
    """Return the auto class that loads the model as it was published, if it is a language model."""
    if is_multimodal(config) and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return transformers.AutoModelForCausalLM if is_causal else None


def context_of(config: PreTrainedConfig) -> int | None:
    """Return the most tokens that the model takes, if it has a limit."""
    text = config.get_text_config()
    context: int = getattr(text, "max_position_embeddings", None) or getattr(text, "max_seq_len", None) or 0
    for rope in _ropes(config, "yarn"):
        # Model cards have users switch YaRN on, and leave max_position_embeddings as it is.
        original = rope.get("original_max_position_embeddings") or context
        context = max(context, int(original * (rope.get("factor") or 1)))
    return context if context > 0 else None


def longest_sequence(config: PreTrainedConfig) -> int:
    """Return the most tokens that a sequence can be trained with."""
    return min(filter(None, [context_of(config), rope_switch_of(config), 2**31]))


def rope_switch_of(config: PreTrainedConfig) -> int | None:
    """Return the length beyond which LongRoPE takes other frequencies, for all of a sequence's tokens."""
    ropes = [rope for rope in _ropes(config, "longrope") if rope["short_factor"] != rope["long_factor"]]
    return min((rope["original_max_position_embeddings"] for rope in ropes), default=None)


def _ropes(config: PreTrainedConfig, kind: str) -> list[dict[str, Any]]:
    """Return the sets of RoPE parameters of one kind. A model has one set, or one for each type of layer."""
    parameters = getattr(config.get_text_config(), "rope_parameters", None) or {}
    sets = [parameters, *parameters.values()]
    return [each for each in sets if isinstance(each, dict) and each.get("rope_type") == kind]


def load_tokenizer(source: Pretrained, key: str = "model") -> PreTrainedTokenizerBase:
    source = source.tokenizer_source
    for file in _TOKENIZER_FILES:  # transformers would go on without those that an outage keeps from it
        file_of(source, file, key)
    with reading(source.name, key):
        tokenizer: PreTrainedTokenizerBase = transformers.AutoTokenizer.from_pretrained(
            source.name, revision=source.commit, trust_remote_code=False
        )
    # Without tokenizer files, transformers builds an empty tokenizer of the model's class.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise SetupError(f"{source} has no tokenizer. Save the model's tokenizer there too.", key)
    return tokenizer


def load_classifier(
    source: Pretrained,
    device: torch.device,
    dtype: torch.dtype,
    key: str,
    config: PreTrainedConfig | None = None,
    replaced: Collection[str] = (),
) -> PreTrainedModel:
    """Load a reward model. It stays in eval mode for good, which keeps dropout off.

    An adapter gives its own `config`, and names the weights that it will have `replaced`.
    """
    weights_file(source, key)  # transformers would take an outage for a model without weights
    with reading(source.name, key):
        model, info = transformers.AutoModelForSequenceClassification.from_pretrained(
            source.name,
            revision=source.commit,
            dtype=dtype,
            trust_remote_code=False,
            config=config,
            ignore_mismatched_sizes=bool(replaced),
            output_loading_info=True,
            key_mapping={r"_orig_mod\.": ""},  # what torch.compile(model) leaves in a checkpoint
        )
    unread = {*info["missing_keys"], *(name for name, *_ in info["mismatched_keys"])}
    missing = sorted(model.state_dict().keys() & unread.difference(replaced))
    if missing:
        raise SetupError(
            f"{source} lacks {len(missing)} of the model's weights, such as {missing[0]}, which would start "
            f"random. Name a complete checkpoint of a {type(model).__name__}.",
            key,
        )
    _bypass_kernel_routing(model)
    _collect_no_outputs(model)
    loaded: PreTrainedModel = model.to(device).eval()
    return loaded


def _bypass_kernel_routing(model: PreTrainedModel) -> None:
    """Unwrap the layers in which the `kernels` package sets a global at each call. We load no such kernel.

    Compiled, that write is refused under activation checkpointing, and costs graphs around FlexAttention.
    """
    for module in model.modules():
        forward: Any = type(module).forward
        if "_ACTIVE_KERNEL_FUNCS" in forward.__code__.co_names:
            module.forward = MethodType(forward.__wrapped__, module)


def _collect_no_outputs(model: PreTrainedModel) -> None:
    """Ignore a config that asks for the blocks' inner results. The hooks that collect them do not compile."""
    for config in model.config, model.config.get_text_config():
        for key in "output_router_logits", "output_hidden_states", "output_attentions":
            if getattr(config, key, False):
                setattr(config, key, False)


def skeleton(config: PreTrainedConfig, tower: TowerUse = None) -> PreTrainedModel:
    """Build the fp32 model on the meta device: names and shapes, without memory behind them."""
    try:
        with torch.device("meta"):
            model: PreTrainedModel = _loader(config).from_config(copy.deepcopy(config), dtype=torch.float32)
    except ImportError as error:  # as for a tower from timm
        raise SetupError(f"transformers cannot build this model: {str(error).strip()}", "model") from error
    keep_tower(model, tower)
    use_grouped_products(model)
    _bypass_kernel_routing(model)
    _collect_no_outputs(model)
    model.eval()
    return model


def load_generation_config(source: Pretrained, config: PreTrainedConfig) -> GenerationConfig:
    source = source.generation_source
    if file_of(source, "generation_config.json") is None:
        return GenerationConfig.from_model_config(config)
    with reading(source.name):
        return GenerationConfig.from_pretrained(source.name, revision=source.commit or "main")


def end_token_ids(
    source: Pretrained, config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase
) -> frozenset[int]:
    """Return every id that ends a completion. Nothing else is taken from the model's generation config."""
    found: list[Any] = [tokenizer.eos_token_id, getattr(config.get_text_config(), "eos_token_id", None)]
    found.append(load_generation_config(source, config).eos_token_id)
    return frozenset(i for ids in found if ids is not None for i in (ids if isinstance(ids, list) else [ids]))


@contextmanager
def without_progress_bars() -> Iterator[None]:
    """Hide transformers' bars for loading and saving, which would tear ours. Downloads keep theirs."""
    hook = transformers.logging.set_tqdm_hook(
        lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True})
    )
    try:
        yield
    finally:
        transformers.logging.set_tqdm_hook(hook)


@contextmanager
def reading(name: str, key: str = "model", revision: str | None = None) -> Iterator[None]:
    """Turn a failure to read the model `name` into a `SetupError` with its cause and remedy."""
    try:
        yield
    except (OSError, ValueError, SafetensorError, httpx.HTTPError) as error:
        raise SetupError(f"Cannot load {name}: {_explanation(error, name, revision)}", key) from error


def _explanation(error: BaseException, name: str, revision: str | None) -> str:
    causes = [error]
    while causes[-1].__cause__ is not None:  # transformers wraps the hub's errors
        causes.append(causes[-1].__cause__)
    if any(isinstance(each, GatedRepoError) for each in causes):
        return (
            f"it is gated.\nAccept its licence at https://huggingface.co/{name}, and log in to that account "
            "with `hf auth login` or HF_TOKEN. On a cluster, every node needs the token."
        )
    outages = list(filter(_is_outage, causes))
    if outages and not is_offline_mode():
        return (
            f"the Hugging Face hub cannot be reached ({_first_line(outages[-1])})\nTry again later. If this "
            "machine's cache holds the whole model, HF_HUB_OFFLINE=1 loads it from there."
        )
    cause = _first_line(error)
    remedy = "Name a model on the Hugging Face hub that you have access to, or a folder that holds one."
    if not os.path.exists(name) and (name.count("/") > 1 or name.startswith(("/", ".", "~"))):  # noqa: PTH110
        cause = "there is no such folder."
    elif os.path.isfile(Path(name, "model", "config.json")):  # noqa: PTH113 (these never raise)
        remedy = f"If this is a run's folder, name its model: {Path(name, 'model')}"
    elif not os.path.exists(name) and is_offline_mode():  # noqa: PTH110
        remedy += " HF_HUB_OFFLINE is set, so only the cache was searched."
    if revision:
        remedy += f" It must have the `revision` {revision}."
    return f"{cause}\n{remedy}"


def _is_outage(error: BaseException) -> bool:
    if isinstance(error, HfHubHTTPError):
        return error.response.status_code in (408, 429) or error.response.status_code >= 500
    return isinstance(error, httpx.TransportError)


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
