"""A trainer's tensors on their way into a run folder, and back."""

from pathlib import Path

import torch

from forge_rl.components import Models
from forge_rl.config import Config
from forge_rl.errors import DivergedError
from forge_rl.models import loading, lora
from forge_rl.models.weights import Tensors
from forge_rl.weights.saving import ModelWriter, load_tensors, save_tensors
from forge_rl.weights.sharded_loading import WeightFiles


class TrainerFiles:
    def __init__(
        self, config: Config, models: Models, chat_template: str | None, turn_ends: list[int]
    ) -> None:
        """`chat_template` is the text of the recipe's own, if any. `turn_ends` join the model's EOS."""
        self._config, self._trainer, self._dtype = config, models.trainer, models.dtype
        self._writer = ModelWriter(config.model, chat_template)
        self._writer.add_end_tokens(turn_ends)
        # A buffer may be infinite on purpose, as a bound that clips nothing is.
        self._buffers = set(dict(loading.skeleton(loading.load_model_config(config.model)).named_buffers()))

    def save_policy(self, folder: Path) -> None:
        self._writer.save_policy(folder, self._finite(self._trainer.policy_weights()), self._dtype)

    def save_trained(self, folder: Path) -> None:
        weights = self._finite(self._trainer.master_weights())
        if self._config.trainer.lora is None:
            self._writer.save(folder, weights, self._dtype)
        else:
            self._writer.save_adapter(folder, self._config.trainer.lora, weights)

    def save_state(self, folder: Path) -> None:
        self.save_trained(folder)
        save_tensors(folder, "optimizer", self._finite(self._trainer.optimizer_state()))

    def load_state(self, folder: Path) -> Tensors:
        if self._config.trainer.lora is not None:
            yield from lora.load_adapter(folder)
            yield from load_tensors(folder, "optimizer")
            return
        files = WeightFiles(str(folder), loading.load_model_config(self._config.model))
        yield from files.tensors()
        # Run format 1 has some multimodal models under the names of their text-only class.
        yield from (
            (files.names.in_whole_model(n), tensor) for n, tensor in load_tensors(folder, "optimizer")
        )

    def _finite(self, tensors: Tensors) -> Tensors:
        for name, tensor in tensors:
            # The extremes show any NaN or infinity, and need no mask the size of the tensor.
            if (
                name not in self._buffers
                and tensor.numel()
                and not all(map(torch.isfinite, tensor.aminmax()))
            ):
                raise DivergedError(
                    f"Training has diverged: {name} is not finite, so these weights were not saved. In a new "
                    "run, lower trainer.lr."
                )
            yield name, tensor
