"""Loads weights into a model built on the meta device, a tensor at a time, so that no rank holds them all."""

from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedConfig, PreTrainedModel

from forge_rl.models import nf4
from forge_rl.models.architecture import Architecture, choose_attention
from forge_rl.models.experts import expert_layers
from forge_rl.models.image_processor import ImageProcessor
from forge_rl.models.loading import Pretrained, skeleton
from forge_rl.models.lora import nf4_weights
from forge_rl.models.routing import probe_routing
from forge_rl.models.structure import block_kinds, blocks_of, decoder_of, tower_modules
from forge_rl.models.tower_probe import with_tower
from forge_rl.models.weights import (
    Part,
    Tensors,
    export_weights,
    is_adapter,
    local_tensor,
    own_part,
)
from forge_rl.weights.state_dict_adapter import StateDictAdapter

_PROBED_ROWS = 1024  # of the vocabulary


class WeightFiles:
    """The weights of a model, under the names that they have in memory."""

    def __init__(self, source: Pretrained, config: PreTrainedConfig | None = None) -> None:
        """`config` is that of the model in memory, where it may differ from the files' own."""
        self._skeleton = skeleton(config or source.config, source.tower)
        self.key_map = StateDictAdapter(source, self._skeleton)
        self._rounded = nf4_weights(self._skeleton) if source.nf4 else {}

    @torch.no_grad()
    def fill(self, model: PreTrainedModel, device: torch.device) -> None:
        """Give the model memory and its weights. Of a sharded tensor, this worker keeps its own part."""
        allocate(model, device)
        weights = export_weights(model)
        for name in nf4.plain_names(weights):
            if name not in weights:
                self._fill_nf4(name, [weights[each] for each in nf4.stored_names(name)], device)
            elif not is_adapter(name):
                own = weights[name]
                # Straight from the host, as a card may have no room for a second embedding.
                local_tensor(own).copy_(self.read(name, device, own_part(own)))

    def _fill_nf4(self, name: str, stored: list[Tensor], device: torch.device) -> None:
        """Round this worker's rows of a weight. One that has none still needs the levels, so it takes one."""
        rows = own_part(stored[0])[0] if local_tensor(stored[0]).numel() else slice(0, 1)
        for own, tensor in zip(stored, nf4.quantise(self.key_map.read(name, (rows,)), device), strict=True):
            local_tensor(own).copy_(tensor)

    def tensors(self) -> Tensors:
        return ((name, self.read(name)) for name in export_weights(self._skeleton))

    def read(self, name: str, device: torch.device | str = "cpu", part: Part = ()) -> Tensor:
        """Read a tensor for a plain model, or a part. `device` rounds it, if the source is an NF4 base."""
        if name in self._rounded:
            return nf4.quantise(self.key_map.read(name), device).dequantise()[part]
        return self.key_map.read(name, part)


def load_policy(source: Pretrained, device: torch.device) -> PreTrainedModel:
    """Return the whole model, in fp32."""
    model = skeleton(source.config, source.tower)
    WeightFiles(source).fill(model, device)
    return model


@torch.no_grad()
def allocate(model: PreTrainedModel, device: torch.device) -> None:
    """Move a model off the meta device, with zeros for weights, and rebuild the buffers no file holds."""
    sharded = any(isinstance(parameter, DTensor) for parameter in model.parameters())
    model.to_empty(device=device)
    if not sharded:  # moving unties plain parameters
        model.tie_weights()
    for tensor in export_weights(model).values():
        tensor.zero_()
    for parameter in model.parameters():
        vars(parameter)["_is_hf_initialized"] = True  # so that transformers draws no random numbers for it
    decoder = decoder_of(model)
    owners = dict.fromkeys(tower_modules(model), model)  # the innermost model that holds each module
    for tower in [module for module in owners if isinstance(module, PreTrainedModel)]:
        owners |= dict.fromkeys(tower.modules(), tower)
    for module in model.modules():
        if module._non_persistent_buffers_set:
            owners.get(module, decoder)._init_weights(module)
    if any(module._non_persistent_buffers_set for module in blocks_of(model).modules()):
        decoder._init_weights(decoder)  # Falcon-H1 sets the buffers of its blocks from there


def probe(model: PreTrainedModel, images: ImageProcessor | None) -> Architecture:
    """Choose the fp32 model's attention, and find out how it routes to any experts and takes any images."""
    routing = probe_routing(model)
    architecture = replace(choose_attention(model), routing=routing)
    return architecture if images is None else with_tower(model, architecture, images)


def probe_first_blocks(
    files: WeightFiles, config: PreTrainedConfig, device: torch.device, images: ImageProcessor | None = None
) -> Architecture:
    """Run `probe` on as few blocks as still include one of every kind."""
    model = skeleton(config, images.model.tower if images else None)
    blocks = blocks_of(model)
    kinds = block_kinds(model)
    layers = len(expert_layers(model))
    if len(model.all_tied_weights_keys) <= 1:  # any more are blocks that share weights, as in Zamba2
        del blocks[max(map(kinds.index, kinds)) + 1 :]
    _shorten_vocabulary(model)
    files.fill(model, device)
    architecture = probe(model, images)
    model.to_empty(device="meta")  # its modules may refer to themselves, and so outlive this function
    routing = architecture.routing and replace(architecture.routing, layers=layers)
    return replace(architecture, routing=routing)


def _shorten_vocabulary(model: PreTrainedModel) -> None:
    """Keep only the first rows of an empty model's embeddings and output layer. Higher ids wrap around.

    In fp32, those layers may take more memory than the whole model does in NF4.
    """
    vocabulary = model.get_input_embeddings().num_embeddings
    tables = [m for m in model.modules() if isinstance(m, nn.Embedding) and m.num_embeddings == vocabulary]
    for layer in [*tables, model.get_output_embeddings()]:
        for name, parameter in list(layer.named_parameters(recurse=False)):
            setattr(layer, name, nn.Parameter(parameter[:_PROBED_ROWS]))
    for table in tables:
        table.padding_idx = None
        vars(table)["forward"] = lambda ids, look_up=table.forward: look_up(ids % _PROBED_ROWS)


def empty_model(
    source: Pretrained, device: torch.device, images: ImageProcessor | None = None
) -> tuple[PreTrainedModel, Architecture, WeightFiles]:
    """Return a model on the meta device with its attention chosen, and the files that will fill it."""
    files = WeightFiles(source)
    architecture = probe_first_blocks(files, source.config, device, images)
    model = skeleton(source.config, source.tower)
    decoder_of(model).set_attn_implementation(architecture.attention)
    return model, architecture, files
