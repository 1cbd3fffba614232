"""When weights are written to the run folder, and which checkpoint a run resumes from."""

import json
import logging
import re
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from forge_rl.config import CheckpointConfig
from forge_rl.errors import SetupError
from forge_rl.records import Progress
from forge_rl.runs.in_flight import read_in_flight, write_in_flight
from forge_rl.runs.storage import FORMAT_VERSION, commit, discard, drafting, publish
from forge_rl.system.files import checksum, flush

if TYPE_CHECKING:  # it imports torch, which `forge-rl report` must not wait for
    from forge_rl.components import Checksums, StateWrite

log = logging.getLogger(__name__)

STATE, CHECKSUMS = "state.json", "checksums.json"


class Checkpoints:
    """One is written at a time, by a thread, from a copy of the trainer's state."""

    def __init__(
        self,
        config: CheckpointConfig,
        run_folder: Path,
        save_policy: Callable[[Path], None],
        begin_state: Callable[[Path], "StateWrite"],
        save_adapter: Callable[[Path], None] | None = None,
    ) -> None:
        self._config = config
        self._folder = run_folder
        self._save_policy, self._begin_state, self._save_adapter = save_policy, begin_state, save_adapter
        self._saved_at = time.monotonic()
        self._writing: Future[None] | None = None

    def after_step(self, progress: Progress, last: bool) -> None:
        config, step = self._config, progress.step
        if not self.is_writing:
            self.wait()
        if config.export_every is not None and step % config.export_every == 0:
            publish(self._folder / "exports" / f"step_{step}", self._save_policy)
        overdue = config.every_minutes is not None and self._minutes_unsaved() >= config.every_minutes
        due = config.every is not None and step % config.every == 0
        if due or overdue or (last and (config.every or config.every_minutes)):
            self._begin(progress, config.keep)
        if last:
            self.save_final()

    def save(self, progress: Progress, keep_previous: bool = False) -> Path:
        """It is whole on return. With `keep_previous`, the one before it stays, even if `keep` is 1."""
        folder = self._begin(progress, max(self._config.keep, 2) if keep_previous else self._config.keep)
        self.wait()
        return folder

    @property
    def is_writing(self) -> bool:
        return self._writing is not None and not self._writing.done()

    def wait(self) -> None:
        """For the write that is under way. Raises its error, once."""
        if (writing := self._writing) is not None:
            writing.exception()  # a signal may end this wait, and the write must then not be forgotten
            self._writing = None
            writing.result()

    def join(self) -> None:
        """It cannot be interrupted: a write that outlived its run could prune the next run's checkpoint."""
        while self._writing is not None and self.is_writing:
            with suppress(KeyboardInterrupt):
                self._writing.exception()

    def save_final(self) -> None:
        self.wait()  # nothing is left to do meanwhile
        if self._save_adapter:
            publish(self._folder / "adapter", self._save_adapter)
        publish(self._folder / "model", self._save_policy)
        log.info(f"saved the model to {self._folder / 'model'}")

    def _begin(self, progress: Progress, keep: int) -> Path:
        self.wait()
        folder = self._folder / "checkpoints" / f"step_{progress.step}"
        if folder.exists():
            return folder
        with drafting(folder) as partial:
            # Data order, seeds and the learning rate are functions of the recipe and the step.
            state: dict[str, object] = {"format": FORMAT_VERSION, "step": progress.step}
            state |= {"metrics": progress.metrics, "sampled": write_in_flight(partial, progress.in_flight)}
            (partial / STATE).write_text(json.dumps(state) + "\n")
            write, in_background = self._begin_state(partial)
        self._saved_at = time.monotonic()
        thread = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._writing = thread.submit(self._finish, folder, write, keep)
        thread.shutdown(wait=False)
        if not in_background:
            self.wait()
        return folder

    def _finish(self, folder: Path, write: Callable[[], "Checksums"], keep: int) -> None:
        with drafting(folder, fresh=False) as partial:
            known = write()
            for path in (*self._folder.glob("metrics.jsonl"), *self._folder.glob("rollouts/*.jsonl")):
                flush(path)  # the steps so far will never be written again
            names = {path.relative_to(partial).as_posix() for path in partial.rglob("*") if path.is_file()}
            sums = known | {name: checksum(partial / name) for name in names - known.keys()}
            (partial / CHECKSUMS).write_text(json.dumps(sums, indent=2, sort_keys=True) + "\n")
        commit(folder)
        for old in newest_first(self._folder)[keep:]:
            discard(old)

    def _minutes_unsaved(self) -> float:
        return (time.monotonic() - self._saved_at) / 60


def newest_first(run_folder: Path) -> list[Path]:
    found = [p for p in (run_folder / "checkpoints").glob("step_*") if re.fullmatch("step_[0-9]+", p.name)]
    return sorted(found, key=step_of, reverse=True)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step_"))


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
        if step_of(folder) > step:
            folder.rename(folder.with_name(f"{folder.name}.damaged-{time.time_ns()}"))


def _read(folder: Path) -> Progress:
    sums = json.loads((folder / CHECKSUMS).read_text())
    names = sorted({STATE, *sums})
    with ThreadPoolExecutor(8) as threads:
        for name, found in zip(names, threads.map(checksum, (folder / name for name in names)), strict=True):
            if found != sums.get(name):
                raise ValueError(f"{name} is not what was written.")
    state = json.loads((folder / STATE).read_text())
    return Progress(state["step"], state["metrics"], read_in_flight(folder, state["sampled"]))
