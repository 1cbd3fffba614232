"""What tells runs apart."""

import json
import re
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path

from forge_rl.commands.report.markup import NOTHING
from forge_rl.commands.report.reading import RunLog

_START_TIME = re.compile(r"\d{4}-\d\d-\d\d_\d\d-\d\d-\d\d(_\d+)?")
_LONGEST_NAME = 48


def differences(runs: Sequence[RunLog]) -> dict[str, list[str]]:
    """By recipe key, its value in each run."""
    keys = dict.fromkeys(key for run in runs for key in run.recipe if key != "output_dir")
    # A block that is null in one run and filled in another shows through its keys.
    blocks = {key[: dot.start()] for key in keys for dot in re.finditer(r"\.", key)}
    table = {key: [_written(run, key) for run in runs] for key in keys if key not in blocks}
    return {
        key: values
        for key, values in table.items()
        if len({"null" if value == NOTHING else value for value in values}) > 1
    }


def names(runs: Sequence[RunLog]) -> list[str]:
    """Distinct. Folders' names or, where those are start times, the overrides that set the runs apart."""
    folders = places(runs)
    if all(_START_TIME.fullmatch(folder) for folder in folders):
        table = differences(runs)
        overrides = [
            " ".join(f"{key}={values[i]}" for key, values in table.items()) for i in range(len(runs))
        ]
        if len(set(overrides)) == len(runs) and max(map(len, overrides)) <= _LONGEST_NAME:
            return overrides
    return folders


def places(runs: Sequence[RunLog]) -> list[str]:
    """The runs' paths, without the start and the end that all share."""
    paths = [run.folder.resolve().parts for run in runs]
    if len(paths) == 1:
        return [str(Path(*paths[0][-2 if _START_TIME.fullmatch(paths[0][-1]) else -1 :]))]
    spare = min(map(len, paths)) - 1
    start = min(spare, _shared(paths))
    end = min(spare - start, _shared([path[::-1] for path in paths]))
    return [str(Path(*path[start : len(path) - end])) for path in paths]


def _written(run: RunLog, key: str) -> str:
    if key not in run.recipe:
        return NOTHING
    value = run.recipe[key]
    return value if isinstance(value, str) and value else json.dumps(value, ensure_ascii=False)


def _shared(paths: Sequence[Sequence[str]]) -> int:
    return len(list(takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))))
