"""Streaming a journal from either end. A line that is cut short or damaged is passed over."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

JsonLine = dict[str, Any]

_BLOCK = 2**20
_LARGEST = 1e300  # a sum of larger numbers could overflow


def forwards(path: Path) -> Iterator[JsonLine]:
    with suppress(FileNotFoundError), path.open("rb") as file:
        yield from _parsed(file)


def backwards(path: Path) -> Iterator[JsonLine]:
    with suppress(FileNotFoundError), path.open("rb") as file:
        yield from _parsed(_lines_from_the_end(file))


def number(value: Any) -> float | None:
    """None for anything that cannot be drawn."""
    return value if isinstance(value, (int, float)) and -_LARGEST < value < _LARGEST else None


def _lines_from_the_end(file: BinaryIO) -> Iterator[bytes]:
    end, rest = file.seek(0, os.SEEK_END), b""
    while end:
        start = file.seek(max(0, end - _BLOCK))
        rest, *lines = (file.read(end - start) + rest).split(b"\n")
        yield from reversed(lines)
        end = start
    yield rest


def _parsed(lines: Iterable[bytes]) -> Iterator[JsonLine]:
    for line in lines:
        try:
            row = json.loads(line)
        except ValueError:
            continue
        if isinstance(row, dict) and isinstance(row.get("step"), int):
            yield row
