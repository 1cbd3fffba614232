"""Checks every row once, and keeps it on disk, so that memory does not grow with the text."""

import logging
import os
import pickle
import tempfile
import weakref
from array import array
from collections import Counter

import numpy as np

from forge_rl.config.schema import DataConfig
from forge_rl.data.columns import Columns, Example
from forge_rl.data.sources import read_source
from forge_rl.errors import SetupError

log = logging.getLogger(__name__)


class Table:
    """The usable rows of one source, by index. `key` is where `data` sits in the recipe."""

    def __init__(self, data: DataConfig, key: str, needs_answer: bool) -> None:
        self.data, self.key = data, key
        self.name = key.removeprefix("data.mix.").removeprefix("eval.sets.")
        self.source_key = f"{key}.{'task' if data.path is None else 'path'}"
        self._offsets = array("q", [0])
        try:
            # It has no name, so it vanishes however the process ends, and holds only our own pickles.
            self._file = tempfile.TemporaryFile()  # noqa: SIM115
            weakref.finalize(self, self._file.close)
            identities, sizes = self._fill(Columns(data, key, needs_answer))
        except SetupError as error:
            error.key = error.key or self.source_key
            raise
        except OSError as error:
            raise SetupError(
                f"Cannot copy the rows to {tempfile.gettempdir()}: {error}. Check the data's permissions, "
                "or set TMPDIR to a folder with room for it.",
                self.source_key,
            ) from error
        self.identities = np.asarray(identities)  # equal for equal prompts, within this process
        self.sizes = np.asarray(sizes)  # bytes of each conversation

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> Example:
        start, end = self._offsets[index], self._offsets[index + 1]
        return Example(*pickle.loads(os.pread(self._file.fileno(), end - start, start)))

    def _fill(self, columns: Columns) -> tuple["array[int]", "array[int]"]:
        identities, sizes = array("q"), array("I")
        dropped: Counter[str] = Counter()
        first: dict[str, str] = {}
        for place, row in read_source(self.data, self.key, columns.wanted):
            example, own_text = columns.read(place, row)
            if cause := _unusable(example, own_text, columns.needs_answer):
                dropped[cause] += 1
                first.setdefault(cause, place)
                continue
            try:
                sizes.append(len("".join([message["content"] for message in example.messages]).encode()))
            except UnicodeEncodeError as error:
                half = error.object[error.start]
                raise SetupError(f"{place}: {half!r} is half of a character. Remove it.") from error
            identities.append(hash(own_text))
            self._offsets.append(self._offsets[-1] + self._file.write(pickle.dumps(tuple(example))))
        self._file.flush()
        notes = [f"{count:,} with {cause} (first: {first[cause]})" for cause, count in dropped.items()]
        if not self:
            why = f"only {' and '.join(notes)}" if notes else "it is empty"
            raise SetupError(f"{self.data.path} has no usable rows: {why}. Check the data and its columns.")
        for note in notes:
            log.warning("%s: dropped rows: %s", self.key, note)
        return identities, sizes


def _unusable(example: Example, own_text: str, needs_answer: bool) -> str | None:
    if not own_text:
        return "an empty prompt"
    if needs_answer and example.answer is None:
        return "no answer"
    if example.has_lost_backslash():
        return r"LaTeX whose backslash became a control character; in JSON, write \\frac for \frac"
    return None
