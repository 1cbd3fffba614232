"""The language model inside a multimodal checkpoint. Only that is loaded and trained.

The model keeps its published class, so that every parameter has the name that transformers and peft give it.
"""

from typing import cast

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel


def is_multimodal(config: PreTrainedConfig) -> bool:
    return config.get_text_config() is not config


def decoder_of(model: PreTrainedModel) -> PreTrainedModel:
    """The part that turns token ids into hidden states."""
    decoder = cast(PreTrainedModel, model.get_decoder() if is_multimodal(model.config) else model.base_model)
    if hasattr(decoder, "lm_head"):  # Llama 4 names the model that has the output layer too
        return next((child for child in decoder.children() if isinstance(child, PreTrainedModel)), decoder)
    return decoder


def decoder_prefix(model: PreTrainedModel) -> str:
    """What the names of the decoder's parameters begin with."""
    decoder = decoder_of(model)
    return next(f"{name}." for name, module in model.named_modules() if module is decoder)


def remove_towers(model: PreTrainedModel) -> None:
    """Leave the decoder, the output layer, and the modules that hold them."""
    if not is_multimodal(model.config):
        return
    kept, holders = {decoder_of(model), model.get_output_embeddings()}, list[nn.Module]([model])
    while holders:
        holder = holders.pop()
        for name, _ in list(holder.named_parameters(recurse=False)):
            setattr(holder, name, None)
        for name, child in list(holder.named_children()):
            if kept.isdisjoint(child.modules()):
                setattr(holder, name, None)
            elif child not in kept:
                holders.append(child)
