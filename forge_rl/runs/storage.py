"""Writing so that a kill, a full disk or a power cut leaves the old state or the new, never a part."""

import json
import os
import shutil
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from forge_rl.errors import RunError

FORMAT_VERSION = 2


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
    partial = partial_of(folder)
    try:
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        write(partial)
        for path in (*partial.rglob("*"), partial):
            flush(path)
        discard(folder)
        partial.rename(folder)
        flush(folder.parent)
    except (OSError, SafetensorError) as error:
        raise RunError(
            f"Cannot write {folder}: {error}. Free some space there, and run the same command again."
        ) from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)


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


def checksum(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(2**24):
            crc = zlib.crc32(block, crc)
    return crc


def flush(path: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
