"""Filling a model built on the meta device, one tensor at a time, so that no worker holds all of it."""

import json
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from torch.distributed.tensor import DTensor
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.utils.hub import cached_file

from forge_rl.errors import SetupError
from forge_rl.models.architecture import Architecture, block_kinds, blocks_of, choose_attention
from forge_rl.models.loading import commit_of, reading, skeleton
from forge_rl.models.weights import Tensors, as_on_disk, export_weights, is_adapter, shard_like


class WeightFiles:
    """The safetensors files of the model `name`. Tensors are read when asked for."""

    def __init__(self, name: str, config: PreTrainedConfig) -> None:
        self._name, self._skeleton = name, skeleton(config)
        commit = commit_of(name)
        with reading(name):
            index = cached_file(
                name,
                "model.safetensors.index.json",
                revision=commit,
                _raise_exceptions_for_missing_entries=False,
            )
            names = (
                set(json.loads(Path(index).read_text())["weight_map"].values())
                if index
                else {"model.safetensors"}
            )
            paths = [cached_file(name, file, revision=commit) for file in sorted(names)]
            if None in paths:
                raise OSError("LoRA, clusters and eval read weights from safetensors files, and it has none.")
            files: dict[str, Any] = {str(path): safe_open(str(path), "pt") for path in paths}
        keys = ((path, key) for path, file in files.items() for key in file.keys())  # noqa: SIM118
        self._places = {key.replace("_orig_mod.", ""): (path, key) for path, key in keys}

    @torch.no_grad()
    def fill(self, model: PreTrainedModel, device: torch.device) -> None:
        """Give the model memory and its weights. Of a sharded tensor, this worker keeps its own part."""
        allocate(model, device)
        for name, own in export_weights(model).items():
            if not is_adapter(name):
                own.copy_(shard_like(own, self._read(name, own.shape)))

    def tensors(self) -> Tensors:
        """All of the model's, whole, under the names that they have in memory."""
        return ((name, self._read(name, t.shape)) for name, t in export_weights(self._skeleton).items())

    def _read(self, name: str, shape: torch.Size) -> Tensor:
        if (tensor := self._find(name)) is not None:
            return tensor
        # It is stored under other names, or in pieces. Converting its own indices shows where each belongs.
        flat = torch.empty(shape.numel())
        for key, indices in as_on_disk(self._skeleton, [(name, torch.arange(len(flat)).view(shape))]):
            if (piece := self._find(key)) is None:
                raise SetupError(f"{self._name} lacks the weight {key}. Name a complete checkpoint.", "model")
            flat[indices] = piece.float()
        return flat.view(shape)

    def _find(self, name: str) -> Tensor | None:
        bare = name.removeprefix(f"{self._skeleton.base_model_prefix}.")
        if not (place := self._places.get(name) or self._places.get(bare)):
            return None
        # Opened anew, since all that was read through one mapping stays resident until it is closed.
        file: Any = safe_open(place[0], "pt")
        tensor: Tensor = file.get_tensor(place[1])
        return tensor


@torch.no_grad()
def allocate(model: PreTrainedModel, device: torch.device) -> None:
    """Move from the meta device, with zeros for weights, and rebuild the buffers that no file holds."""
    sharded = any(isinstance(parameter, DTensor) for parameter in model.parameters())
    model.to_empty(device=device)
    if not sharded:  # moving unties plain parameters
        model.tie_weights()
    for tensor in export_weights(model).values():
        tensor.zero_()
    for module in model.modules():
        if module._non_persistent_buffers_set:
            model._init_weights(module)


def probe_first_blocks(files: WeightFiles, config: PreTrainedConfig, device: torch.device) -> Architecture:
    """`choose_attention` on as few blocks as still include one of every kind."""
    model = skeleton(config)
    blocks, kinds = blocks_of(model), block_kinds(model)
    del blocks[max(map(kinds.index, kinds)) + 1 :]
    files.fill(model, device)
    return choose_attention(model)


def empty_model(
    name: str, config: PreTrainedConfig, device: torch.device
) -> tuple[PreTrainedModel, Architecture, WeightFiles]:
    """A model on the meta device with its attention chosen, and the files that will fill it."""
    files = WeightFiles(name, config)
    architecture = probe_first_blocks(files, config, device)
    model = skeleton(config)
    model.set_attn_implementation(architecture.attention)
    return model, architecture, files
