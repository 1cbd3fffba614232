"""`model` may name a run's folder or a peft adapter's. Either stands for a whole model."""

import hashlib
import json
import logging
import shutil
import tempfile
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import cached_assets_path
from safetensors.torch import save_file

from forge_rl.errors import SetupError
from forge_rl.models import loading
from forge_rl.models.loading import Pretrained, pinned
from forge_rl.models.lora import was_trained_on_nf4
from forge_rl.models.peft_layout import from_older_layouts
from forge_rl.models.structure import decoder_prefix, is_multimodal
from forge_rl.models.weights import export_weights
from forge_rl.system.extras import require_extra
from forge_rl.system.plain_data import leaves_of
from forge_rl.weights.loading import WeightFiles
from forge_rl.weights.saving import ModelWriter

log = logging.getLogger(__name__)


def whole_model(name: str, merge: bool = True, revision: str | None = None) -> Pretrained:
    """Return the whole model for which a run's folder or an adapter stands.

    Without `merge`, an adapter stands for its base, with its own tokens. `revision` is the recipe's: it
    chooses the commit of an adapter's base, and is refused where it can choose nothing.
    """
    folder = Path(model_of_run(name))
    with loading.reading(name):
        if not (folder / "adapter_config.json").is_file() or (folder / "config.json").is_file():
            if revision and folder.is_dir():
                raise _unused_revision(f"{name} is a folder")
            return Pretrained(model_of_run(name))
        settings = json.loads((folder / "adapter_config.json").read_bytes())
    base = base_of(folder, settings, revision)
    if revision and base.commit is None:
        raise _unused_revision(f"The base of the adapter {name} is a folder")
    if revision and pinned(base.name, revision).commit != base.commit:
        raise _unused_revision(f"The adapter {name} names another commit of its base")
    if not merge:
        return _with_own_tokens(base, folder)
    merged = cached_assets_path("forge_rl", subfolder="merged") / _digest(folder, base)
    if not merged.is_dir():
        with tempfile.TemporaryDirectory(dir=merged.parent) as scratch:
            _merge(folder, base, Path(scratch, "model"))
            if not merged.is_dir():  # another run may have got there first
                Path(scratch, "model").rename(merged)
    log.info(f"The adapter {name} is merged into {base}, in {merged}.")
    return Pretrained(str(merged))


def base_of(adapter: Path, settings: dict[str, Any], revision: str | None) -> Pretrained:
    """Return the base that an adapter's settings name. `revision` applies if they name none."""
    file = adapter / "adapter_config.json"
    if not settings.get("base_model_name_or_path"):
        raise SetupError(f"Set base_model_name_or_path in {file}.", "model")
    try:
        return pinned(settings["base_model_name_or_path"], settings.get("revision") or revision)
    except SetupError as error:
        if not settings.get("revision"):
            raise
        # Older versions of Unsloth wrote "unsloth" there, which is no revision of the base.
        remedy = f"That revision is from {file}. If the base has none such, set it to null there."
        raise SetupError(f"{error}\n{remedy}", "model") from error


def _unused_revision(reason: str) -> SetupError:
    return SetupError(
        f"{reason}, so this cannot choose the weights. Set it to null, or name a model on the hub.",
        "revision",
    )


def model_of_run(name: str) -> str:
    """Return the final model's folder, if `name` is a run's. Any other name stays as it is."""
    with loading.reading(name):
        if not Path(name, "run.json").is_file():
            return name
    if not Path(name, "model").is_dir():
        raise SetupError(
            f"The run in {name} has not finished. Finish it, or name one of its checkpoints or exports.",
            "model",
        )
    return str(Path(name, "model"))


def _digest(adapter: Path, base: Pretrained) -> str:
    """Return a name for the merged model that changes with any file of the adapter or of the base."""
    folders = [adapter] if base.commit else [adapter, Path(base.name)]
    files = [path for folder in folders for path in sorted(folder.resolve().iterdir()) if path.is_file()]
    states = [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in files]
    return hashlib.sha256(json.dumps([base.name, base.commit, states]).encode()).hexdigest()[:16]


def _tensors(adapter: Path) -> dict[str, torch.Tensor]:
    require_extra("lora", "peft", key="model", otherwise="<a merged model>")
    from peft import load_peft_weights

    if not any(adapter.glob("adapter_model.*")):  # peft would look for it on the hub
        raise SetupError(f"{adapter} has no adapter_model.safetensors. Name a whole adapter.", "model")
    with loading.reading(str(adapter)):
        return dict(load_peft_weights(str(adapter), device="cpu"))


def _with_own_tokens(base: Pretrained, adapter: Path) -> Pretrained:
    """Return the base with the adapter's tokenizer, and with the embedding's size that the adapter needs."""
    layers = _head_and_embedding(base.skeleton)
    names = {name.rpartition(".")[2] for name, module in base.skeleton.named_modules() if module in layers}
    # peft saves a resized embedding whole, unless it has trained only some tokens' rows.
    whole = tuple(f".{name}{wrapper}.weight" for name in names for wrapper in ("", ".base_layer"))
    rows = next((len(tensor) for name, tensor in _tensors(adapter).items() if name.endswith(whole)), None)
    tokenizer = str(adapter) if (adapter / "tokenizer_config.json").is_file() else None
    return replace(base, tokenizer=tokenizer, vocabulary=rows or _rows_for_trained_tokens(base, adapter))


def _rows_for_trained_tokens(base: Pretrained, adapter: Path) -> int | None:
    """Return the embedding's size, if the adapter's `trainable_token_indices` lie beyond the base's."""
    indices = json.loads((adapter / "adapter_config.json").read_bytes()).get("trainable_token_indices") or []
    trained = {index for _, index in leaves_of(indices)}
    added = range(base.config.get_text_config().vocab_size, max(trained, default=0) + 1)
    if not trained.issuperset(added):
        raise SetupError(
            f"The adapter {adapter} adds tokens, and has no weights for {min(set(added) - trained)}. Save it "
            "with save_embedding_layers=True.",
            "model",
        )
    return added.stop if added else None


def _head_and_embedding(model: Any) -> tuple[Any, Any]:
    return model.get_output_embeddings(), model.get_input_embeddings()


def adapts_a_tower(adapter: Path, base: Pretrained) -> bool:
    """Return whether the adapter has a tensor outside the language model."""
    if not is_multimodal(base.config):
        return False
    modules = {name for name, _ in loading.skeleton(base.config, "all").named_modules()}
    modules -= {name for name, _ in base.skeleton.named_modules()}
    prefixes = tuple(f"base_model.model.{name}." for name in modules)
    return any(name.startswith(prefixes) for name in _tensors(adapter))


def _as_peft_reads(adapter: Path, base: Pretrained, scratch: Path) -> Path:
    """Return the adapter's folder, or a converted copy in `scratch` if its experts have an older layout."""
    tensors = _tensors(adapter)
    settings = json.loads((adapter / "adapter_config.json").read_bytes())
    converted = from_older_layouts(tensors, settings, base.skeleton)
    if not converted:
        return adapter
    shutil.copy(adapter / "adapter_config.json", scratch)
    save_file(tensors | converted, scratch / "adapter_model.safetensors")
    return scratch


def _merge(adapter: Path, base: Pretrained, folder: Path) -> None:
    """Write the merged model into `folder`. It is in fp32, as bf16 would round most of the change away."""
    if was_trained_on_nf4(adapter):
        require_extra("nf4", "torchao", key="model", otherwise="<a merged model>")
        base = replace(base, nf4=True)
    target = _with_own_tokens(base, adapter)
    import peft

    readable = _as_peft_reads(adapter, base, folder.parent)
    towers = adapts_a_tower(adapter, base)
    base = replace(base, tower="all" if towers else None)
    model = loading.skeleton(base.config, base.tower)
    WeightFiles(base).fill(model, torch.device("cpu"))
    if target.vocabulary:
        model.resize_token_embeddings(target.vocabulary, mean_resizing=False)
    head, embedding = _head_and_embedding(model)
    tied = head.weight is embedding.weight
    # An adapter of a multimodal model may have been trained on its text-only class.
    prefix = decoder_prefix(model)
    names = {rf"^(?!{prefix})model\.": prefix} if prefix.startswith("model.") and not towers else None
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("error", ".*missing adapter keys")
            warnings.filterwarnings("error", r".*unexpected adapter keys.*\.experts\.")
            adapted: Any = peft.PeftModel.from_pretrained(
                model, readable, torch_device="cpu", key_mapping=names
            )
        if tied:  # an adapter may change one and not the other
            head.weight = torch.nn.Parameter(head.weight.detach().clone())
        merged = adapted.merge_and_unload()
    except (ValueError, RuntimeError, AttributeError, OSError, UserWarning) as error:
        cause = str(error).strip().splitlines()[0][:300]
        raise SetupError(
            f"peft cannot merge the adapter {adapter} into {base}: {cause}\nMerge it as it was trained, "
            "and name the result.",
            "model",
        ) from error
    head, embedding = _head_and_embedding(merged)
    untie = tied and not torch.equal(head.weight, embedding.weight)
    if tied and not untie:
        head.weight = embedding.weight
    writer = ModelWriter(replace(target, tower=base.tower), untie=untie)
    writer.save(folder, export_weights(merged).items())
