"""Writing so that a kill, a full disk or a power cut leaves the old state or the new, never a part."""

import json
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from forge_rl.system.files import explain_write_errors, flush

FORMAT_VERSION = 3


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value) + "\n")


def write_text(path: Path, text: str) -> None:
    partial = partial_of(path)
    partial.write_text(text, encoding="utf-8")
    flush(partial)
    partial.replace(path)


def partial_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def publish(folder: Path, write: Callable[[Path], None]) -> None:
    """A folder of that name is replaced only once the new one is whole."""
    with drafting(folder) as partial:
        write(partial)
    commit(folder)


@contextmanager
def drafting(folder: Path, fresh: bool = True) -> Iterator[Path]:
    """The hidden folder in which `folder` is written. It is removed if the body fails."""
    partial = partial_of(folder)
    try:
        with explain_write_errors(folder):
            if fresh:
                shutil.rmtree(partial, ignore_errors=True)
                partial.mkdir(parents=True)
            yield partial
    except BaseException:
        shutil.rmtree(partial, ignore_errors=True)
        raise


def commit(folder: Path) -> None:
    with drafting(folder, fresh=False) as partial:
        for path in (*partial.rglob("*"), partial):
            flush(path)
        discard(folder)
        partial.rename(folder)
        flush(folder.parent)


def discard(folder: Path) -> None:
    """It loses its name first, so that half a folder is never taken for a damaged one."""
    trash = folder.with_name(".discarded")
    shutil.rmtree(trash, ignore_errors=True)
    if folder.exists():
        folder.rename(trash)
        shutil.rmtree(trash, ignore_errors=True)


def remove_leftovers(run_folder: Path) -> None:
    """Of writes and removals that a kill cut short."""
    for parent in (run_folder, run_folder / "checkpoints", run_folder / "exports"):
        for path in (*parent.glob(".*.partial"), parent / ".discarded"):
            shutil.rmtree(path, ignore_errors=True)
