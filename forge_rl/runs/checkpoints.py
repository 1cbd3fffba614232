"""When weights are written to the run folder, and which checkpoint a run resumes from."""

import json
import logging
import re
import time
from collections.abc import Callable
from pathlib import Path

from forge_rl.config import CheckpointConfig
from forge_rl.errors import SetupError
from forge_rl.records import Progress
from forge_rl.runs.in_flight import read_in_flight, write_in_flight
from forge_rl.runs.storage import FORMAT_VERSION, checksum, discard, flush, publish

log = logging.getLogger(__name__)

STATE, CHECKSUMS = "state.json", "checksums.json"


class Checkpoints:
    def __init__(
        self,
        config: CheckpointConfig,
        run_folder: Path,
        wandb_id: str,
        save_policy: Callable[[Path], None],
        save_state: Callable[[Path], None],
        save_adapter: Callable[[Path], None] | None = None,
    ) -> None:
        self._config, self._folder, self._wandb_id = config, run_folder, wandb_id
        self._save_policy, self._save_state, self._save_adapter = save_policy, save_state, save_adapter
        self._saved_at = time.monotonic()

    def after_step(self, progress: Progress, last: bool) -> None:
        config, step = self._config, progress.step
        overdue = config.every_minutes is not None and self._minutes_unsaved() >= config.every_minutes
        due = config.every is not None and step % config.every == 0
        if due or overdue or (last and (config.every or config.every_minutes)):
            self.save(progress)
        if config.export_every is not None and step % config.export_every == 0:
            publish(self._folder / "exports" / f"step_{step}", self._save_policy)
        if last and self._save_adapter:
            publish(self._folder / "adapter", self._save_adapter)
        if last:
            publish(self._folder / "model", self._save_policy)
            log.info(f"saved the model to {self._folder / 'model'}")

    def save(self, progress: Progress, keep_previous: bool = False) -> Path:
        """With `keep_previous`, the checkpoint before this one stays, even if `keep` is 1."""

        def write(folder: Path) -> None:
            self._save_state(folder)
            for path in (*self._folder.glob("metrics.jsonl"), *self._folder.glob("rollouts/*.jsonl")):
                flush(path)  # the steps so far will never be written again
            # Data order, seeds and the learning rate are functions of the recipe and the step.
            state = {"format": FORMAT_VERSION, "wandb_id": self._wandb_id, "step": progress.step}
            state |= {"metrics": progress.metrics, "sampled": write_in_flight(folder, progress.in_flight)}
            (folder / STATE).write_text(json.dumps(state) + "\n")
            files = (path for path in sorted(folder.rglob("*")) if path.is_file())
            sums = {path.relative_to(folder).as_posix(): checksum(path) for path in files}
            (folder / CHECKSUMS).write_text(json.dumps(sums, indent=2) + "\n")

        folder = self._folder / "checkpoints" / f"step_{progress.step}"
        if not folder.exists():
            publish(folder, write)
            self._saved_at = time.monotonic()
        keep = max(self._config.keep, 2) if keep_previous else self._config.keep
        for old in newest_first(self._folder)[keep:]:
            discard(old)
        return folder

    def _minutes_unsaved(self) -> float:
        return (time.monotonic() - self._saved_at) / 60


def newest_first(run_folder: Path) -> list[Path]:
    found = [p for p in (run_folder / "checkpoints").glob("step_*") if re.fullmatch("step_[0-9]+", p.name)]
    return sorted(found, key=lambda path: -int(path.name.removeprefix("step_")))


def newest_whole(run_folder: Path) -> tuple[Path | None, Progress]:
    """The checkpoint to resume from, if the run has any. Newer ones that are damaged are reported."""
    candidates = newest_first(run_folder)
    for folder in candidates:
        try:
            return folder, _read(folder)
        except (OSError, ValueError, AttributeError) as error:
            log.warning(f"The checkpoint {folder} is damaged: {error}")
    if candidates:
        raise SetupError(
            f"Every checkpoint in {run_folder} is damaged. Restore one, or set output_dir to a new folder.",
            key="output_dir",
        )
    return None, Progress()


def set_aside_after(run_folder: Path, step: int) -> None:
    """The run is about to write those steps again. What is left of them stays for its owner to look at."""
    for folder in newest_first(run_folder):
        if int(folder.name.removeprefix("step_")) > step:
            folder.rename(folder.with_name(f"{folder.name}.damaged-{time.time_ns()}"))


def _read(folder: Path) -> Progress:
    sums = json.loads((folder / CHECKSUMS).read_text())
    for name in {STATE, *sums}:
        if checksum(folder / name) != sums.get(name):
            raise ValueError(f"{name} is not what was written.")
    state = json.loads((folder / STATE).read_text())
    return Progress(state["step"], state["metrics"], read_in_flight(folder, state["sampled"]))
