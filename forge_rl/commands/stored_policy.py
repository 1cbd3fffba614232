"""A saved model or adapter, as a generator without a trainer loads it."""

import re
from collections import ChainMap
from collections.abc import Iterator, Mapping
from dataclasses import replace
from datetime import datetime
from pathlib import Path

import torch

from forge_rl.config import Config, LoraConfig
from forge_rl.data.row_rules import RowRules
from forge_rl.models import loading, lora
from forge_rl.models.experts import takes_indices
from forge_rl.models.loading import Pretrained
from forge_rl.models.structure import TowerUse
from forge_rl.models.weights import Weights, export_weights
from forge_rl.recipe import ResolvedRecipe
from forge_rl.runs import identity
from forge_rl.runs.earlier_defaults import with_defaults_of
from forge_rl.runs.unseen import run_of_model
from forge_rl.system.extras import require_extra
from forge_rl.weights.loading import WeightFiles
from forge_rl.weights.starting_adapter import (
    adapter_of,
    expert_ranks,
    is_plain_lora,
    settings_of,
    trained_tokens,
)
from forge_rl.weights.starting_point import adapts_a_tower, base_of, model_of_run, whole_model


class StoredPolicy:
    """A model or an adapter on disk. Plain LoRA is merged as a run merges it, and peft merges the rest.

    An adapter of an NF4 base is used on that base, also in place of the merged model that is saved with it.
    """

    def __init__(self, name: str, revision: str | None = None, nf4: bool = False) -> None:
        """`revision` is of a hub model, or of the base of adapters that do not name one.

        With `nf4`, a whole model is rounded, as a run would begin with it.
        """
        self.run = run_of_model(name)
        adapter = adapter_of(name)
        on_nf4 = adapter is not None and lora.was_trained_on_nf4(adapter)
        name = str(adapter) if on_nf4 else model_of_run(name)
        self._adapters: dict[str, torch.Tensor] = {}
        if not Path(name, "adapter_config.json").is_file():
            self.base = replace(loading.pinned(name, revision), nf4=nf4)
            return
        settings = settings_of(name)
        self.base = base_of(Path(name), settings, revision)
        if is_plain_lora(settings) and Path(name, "adapter_model.safetensors").is_file():
            self._scaling = lora.Adapter(settings["lora_alpha"] / settings["r"], settings["fan_in_fan_out"])
            with loading.reading(name):
                adapters = lora.load_adapter(Path(name), self.base.skeleton)
            weights = export_weights(self.base.skeleton)
            if on_nf4 or all(_weight_of(each) in weights for each in adapters):
                self._adapters = adapters
        if not self._adapters:
            self.base = whole_model(name, revision=self.base.commit)
            return
        if Path(name, "tokenizer_config.json").is_file():
            self.base = replace(self.base, tokenizer=name)
        if on_nf4:
            tower: TowerUse = "trained" if adapts_a_tower(Path(name), self.base) else None
            self.base = replace(self.base, adapter=name, nf4=True, tower=tower)

    def resolve(self, config: Config) -> ResolvedRecipe:
        """Resolve a recipe as the policy's run did, for the same precision, prompts and held-out rows."""
        adapters = {"lora": self._lora(), "train_vision": self.base.tower == "trained"}
        config = config.model_copy(update={"trainer": config.trainer.model_copy(update=adapters)})
        if self.run is None:
            return ResolvedRecipe(config, self.base)
        stored = identity.read(self.run, "model")
        began = datetime.fromisoformat(stored.began)
        rules = RowRules(stored.first_format)
        config = with_defaults_of(stored, config)
        return ResolvedRecipe(config, self.base, {}, stored.precision, began, rules, self.run)

    def weights(self, dtype: torch.dtype, tower: TowerUse) -> Weights:
        """Return the weights as a run in `dtype` would give them to its generator, one at a time."""
        unread = _Unread(replace(self.base, tower=tower), dtype)
        tensors = ChainMap(self._adapters, unread)  # type: ignore[arg-type]
        layers = {_layer_of(name): self._scaling for name in self._adapters}
        for name, module in self.base.skeleton.named_modules():
            if name in layers and takes_indices(module):
                layers[name] = self._scaling._replace(transposed=bool(module.is_transposed))
        return lora.Merged(tensors, layers, tuple(trained_tokens(self.base.adapter)))

    def _lora(self) -> LoraConfig | None:
        """Return the settings of the adapters that a torch engine runs unmerged, which is on an NF4 base."""
        if not self.base.nf4:
            return None
        for module in ("peft", "torchao"):
            require_extra("nf4", module, key="model", otherwise="<a merged model>")
        if self.base.adapter is None:
            return LoraConfig(rank=1, experts=False, base="nf4")  # its adapters are zero
        settings = settings_of(self.base.adapter)
        ranks = expert_ranks(self._adapters, self.base.skeleton)
        return LoraConfig(
            rank=settings["r"],
            alpha=settings["lora_alpha"],
            targets=[name.partition(".")[2] for name in [*settings["target_modules"], *ranks]],
            experts=bool(ranks),
            expert_rank=max(ranks.values(), default=None),
            base="nf4",
        )


class _Unread(Mapping[str, torch.Tensor]):
    """A model's tensors, each read as it is asked for. Parameters come in `dtype`."""

    def __init__(self, model: Pretrained, dtype: torch.dtype) -> None:
        self._files = WeightFiles(model)
        self._names = export_weights(model.skeleton).keys()
        self._parameters = dict(model.skeleton.named_parameters())
        self._dtype = dtype

    def __getitem__(self, name: str) -> torch.Tensor:
        tensor = self._files.read(name)
        return tensor.to(self._dtype) if name in self._parameters else tensor

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def _layer_of(adapter_name: str) -> str:
    return adapter_name.rpartition(".lora_")[0]


def _weight_of(adapter_name: str) -> str | None:
    """Return the name of the weight or the stack that an A or a B changes. None for any other tensor."""
    name, count = re.subn(r"\.lora_[AB]\.", ".", adapter_name)
    return name if count else None
