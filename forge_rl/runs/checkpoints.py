"""When weights are written to the run folder. Each folder appears whole or not at all."""

import json
import logging
import shutil
import time
from collections.abc import Callable
from pathlib import Path

from safetensors import SafetensorError

from forge_rl.config import CheckpointConfig
from forge_rl.errors import RunError

log = logging.getLogger(__name__)

FORMAT_VERSION = 1


class Checkpoints:
    def __init__(
        self,
        config: CheckpointConfig,
        run_folder: Path,
        save_policy: Callable[[Path], None],
        save_state: Callable[[Path], None],
    ) -> None:
        self._config, self._folder = config, run_folder
        self._save_policy, self._save_state = save_policy, save_state
        self._saved: list[Path] = []
        self._saved_at = time.monotonic()

    def after_step(self, step: int, last: bool) -> None:
        config = self._config
        if last:
            _publish(self._folder / "model", self._save_policy)
            log.info(f"saved the model to {self._folder / 'model'}")
        if config.export_every is not None and step % config.export_every == 0:
            _publish(self._folder / "exports" / f"step_{step}", self._save_policy)
        overdue = config.every_minutes is not None and self._minutes_unsaved() >= config.every_minutes
        if overdue or (config.every is not None and (last or step % config.every == 0)):
            self._checkpoint(step)

    def _minutes_unsaved(self) -> float:
        return (time.monotonic() - self._saved_at) / 60

    def _checkpoint(self, step: int) -> None:
        def write(folder: Path) -> None:
            self._save_state(folder)
            # Data order, seeds and the learning rate are functions of the recipe and the step.
            (folder / "state.json").write_text(json.dumps({"format": FORMAT_VERSION, "step": step}) + "\n")

        self._saved.append(self._folder / "checkpoints" / f"step_{step}")
        _publish(self._saved[-1], write)
        self._saved_at = time.monotonic()
        while len(self._saved) > self._config.keep:
            shutil.rmtree(self._saved.pop(0), ignore_errors=True)


def _publish(folder: Path, write: Callable[[Path], None]) -> None:
    partial = folder.with_name(f".{folder.name}.partial")
    try:
        partial.mkdir(parents=True)
        write(partial)
        partial.rename(folder)
    except (OSError, SafetensorError) as error:
        raise RunError(
            f"Cannot write {folder}: {error}. Free some space there, or set output_dir to another disk."
        ) from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)
