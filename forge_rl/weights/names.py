"""The one mapping between a model's tensors in memory and those of its checkpoint.

transformers renames some tensors as it loads them, and fuses others, such as experts. Loading follows this
mapping one way. Saving and vLLM follow it back, so both get the layout in which the model was published.
"""

import functools
from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    PrefixChange,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from forge_rl.errors import SetupError
from forge_rl.models.multimodal import decoder_prefix
from forge_rl.models.weights import Tensors
from forge_rl.weights.tensor_files import TensorFiles


class Names:
    def __init__(self, model: str, skeleton: PreTrainedModel) -> None:
        self._model, self._skeleton, self.files = model, skeleton, TensorFiles(model)
        self._own, self._prefix = skeleton.state_dict(keep_vars=True), decoder_prefix(skeleton)
        conversions = get_model_conversion_mapping(skeleton)
        renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
        converters = [each for each in conversions if isinstance(each, WeightConverter)]
        # Unless a model brings its conversions, transformers works them out at each call.
        vars(skeleton)["_weight_conversions"] = [
            each
            for each in get_model_conversion_mapping(skeleton, add_legacy=False)
            if not isinstance(each, PrefixChange)
        ]
        self._shape = functools.cache(lambda key: self.files.read(key).shape)
        first_names = {id(tensor): name for name, tensor in reversed(self._own.items())}  # of tied tensors
        self._copies: dict[str, list[str]] = defaultdict(list)  # stored whole, once or more
        self._pieces: dict[str, list[str]] = defaultdict(list)  # stored in another form
        self.untouched: list[str] = []  # towers, extra heads, and all else that the language model lacks
        for key in sorted(self.files.names, key=dot_natural_key):
            for candidate in (key, self.in_whole_model(key)):
                name, converted = rename_source_key(
                    candidate, renamings, converters, skeleton.base_model_prefix, self._own
                )
                if name not in self._own:
                    name, converted = candidate, None
                if name in self._own:
                    stored = self._pieces if converted else self._copies
                    stored[first_names[id(self._own[name])]].append(key)
                    break
            else:
                self.untouched.append(key)

    def in_whole_model(self, name: str) -> str:
        """For a name from a multimodal model's text-only class, whose decoder is `model`."""
        if name.startswith("model.") and not name.startswith(self._prefix):
            return self._prefix + name.removeprefix("model.")
        return name

    def read(self, name: str) -> Tensor:
        shape = self._own[name].shape
        if name in self._copies:
            return self._checked(self._copies[name][0], shape)
        if name not in self._pieces:
            raise self._lacks(name)
        # Converting its own indices shows where each piece belongs.
        flat = torch.empty(shape.numel())
        for key, indices in self._in_pieces(name, torch.arange(len(flat)).view(shape)):
            flat[indices] = self._checked(key, indices.shape).float()
        return flat.view(shape)

    def as_published(self, tensors: Tensors, repeat_tied: bool = False) -> Iterator[tuple[str, Tensor]]:
        """With `repeat_tied`, a tied tensor comes under each name that the checkpoint has for it."""
        for name, tensor in tensors:
            if name in self._copies:
                first, *others = sorted(self._copies[name], key=lambda key: "lm_head" in key)
                yield first, tensor
                yield from ((key, tensor.clone()) for key in others if repeat_tied)
            elif name in self._pieces:
                yield from self._in_pieces(name, tensor)
            else:  # a buffer, which transformers does not need to find
                yield name, tensor

    def _in_pieces(self, name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        keys, pieces = self._pieces[name], revert_weight_conversion(self._skeleton, {name: tensor})
        if len(keys) != len(pieces):
            raise self._lacks(min(pieces.keys() - set(keys), default=name))
        for key, standard_key in zip(keys, sorted(pieces, key=dot_natural_key), strict=True):
            piece = pieces[standard_key]
            # transformers takes some tensors either way round, and leaves those as they are in memory.
            if len(keys) == 1 and piece.ndim > 1 and self._shape(key) != piece.shape:
                piece = piece.mT
            yield key, piece

    def _checked(self, key: str, shape: torch.Size) -> Tensor:
        if (tensor := self.files.read(key)).shape != shape:
            raise SetupError(
                f"In {self._model}, the weight {key} has the shape {list(tensor.shape)}, and config.json "
                f"calls for {list(shape)}. Name a checkpoint whose files belong together.",
                "model",
            )
        return tensor

    def _lacks(self, key: str) -> SetupError:
        return SetupError(f"{self._model} lacks the weight {key}. Name a complete checkpoint.", "model")
