"""Where the page goes, and what it may replace."""

import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from forge_rl.commands.report.page import render_page
from forge_rl.commands.report.reading import read_runs
from forge_rl.errors import SetupError
from forge_rl.runs import identity
from forge_rl.runs.storage import partial_of, write_text

FILE = "report.html"
_MARK = b'<meta name="generator" content="forge-rl report">'


def write_report(
    folders: Sequence[str | Path], output: str | Path | None = None, beside: Path | None = None
) -> Path:
    """Raises `SetupError` for a folder that is no run, and for a place that cannot be written.

    `beside` is the folder for the page, where `output` names no file.
    """
    # `forge-rl report *` also names the page that it wrote the last time.
    named = [Path(folder) for folder in folders if not _is_report(Path(folder))] or [Path(folders[0])]
    named = list({os.path.realpath(folder): folder for folder in named}.values())
    runs = read_runs(list({os.path.realpath(run): run for each in named for run in _runs_in(each)}.values()))
    path = Path(output) if output else (beside or (named[0] if len(named) == 1 else Path())) / FILE
    page = render_page(runs)
    target = Path(os.path.realpath(path))
    try:
        # The rename that makes the write atomic would replace even /dev/null.
        if path.exists() and not path.is_file():
            raise SetupError(f"{path} is not a regular file. Name the page's file with --output.")
        if path.exists() and not output and not _is_report(path):
            raise SetupError(f"{path} exists, and is not a report. Move it, or name a file with --output.")
        target.parent.mkdir(parents=True, exist_ok=True)
        write_text(target, page)
    except OSError as error:
        with suppress(OSError):
            partial_of(target).unlink()
        raise SetupError(
            f"Cannot write {path}: {error.strerror or error}. Name another place with --output."
        ) from error
    return path


def _runs_in(folder: Path) -> list[Path]:
    """A sweep's folder stands for its runs."""
    with suppress(OSError):
        if not (folder / identity.FILE).exists():
            return sorted(path.parent for path in folder.glob(f"*/{identity.FILE}")) or [folder]
    return [folder]


def _is_report(path: Path) -> bool:
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return _MARK in file.read(512)
    return False
