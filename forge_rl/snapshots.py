"""A trainer's tensors on their way into a run folder, and back."""

from pathlib import Path

from forge_rl.components import Models
from forge_rl.config import Config
from forge_rl.models import loading, lora
from forge_rl.models.piecewise import WeightFiles
from forge_rl.models.saving import ModelWriter, load_tensors, save_tensors
from forge_rl.models.weights import Tensors


class Snapshots:
    def __init__(self, config: Config, models: Models) -> None:
        self._config, self._trainer, self._dtype = config, models.trainer, models.dtype
        self._writer = ModelWriter(config.model)

    def save_policy(self, folder: Path) -> None:
        self._writer.save_policy(folder, self._trainer.policy_weights(), self._dtype)

    def save_trained(self, folder: Path) -> None:
        if self._config.trainer.lora is None:
            self._writer.save(folder, self._trainer.master_weights(), self._dtype)
        else:
            self._writer.save_adapter(folder, self._config.trainer.lora, self._trainer.master_weights())

    def save_state(self, folder: Path) -> None:
        self.save_trained(folder)
        save_tensors(folder, "optimizer", self._trainer.optimizer_state())

    def load_state(self, folder: Path) -> Tensors:
        if self._config.trainer.lora is None:
            yield from WeightFiles(str(folder), loading.load_model_config(self._config.model)).tensors()
        else:
            yield from lora.load_adapter(folder)
        yield from load_tensors(folder, "optimizer")
