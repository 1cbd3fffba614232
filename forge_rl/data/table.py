"""Checks every row once, and keeps it on disk, so that memory does not grow with the text."""

import io
import logging
import os
import pickle
import tempfile
import weakref
from array import array
from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import xxhash

from forge_rl.data.columns import Columns, Example
from forge_rl.data.content import canonical
from forge_rl.data.json_files import WrittenFloat
from forge_rl.data.overlap import RowHashes, comparable, holdout_ranks, row_hashes
from forge_rl.data.rows import CHUNK, Row
from forge_rl.data.sources import read_source
from forge_rl.errors import SetupError

log = logging.getLogger(__name__)

GoldCheck = Callable[[str, str, Row], None]  # refuses a gold answer, given its place, its text and its row
_MOST_PLACES = 10  # that an error lists


class Table:
    """The usable rows of one source, by index."""

    def __init__(self, columns: Columns, check_gold: GoldCheck | None = None) -> None:
        self._check_gold = check_gold if columns.rules.refuses_doubtful_rows else None
        self.data = columns.data
        self.key = columns.key
        self.rules = columns.rules
        self._columns = columns
        self.name = self.key.removeprefix("data.mix.").removeprefix("eval.sets.")
        self.source_key = f"{self.key}.{'task' if self.data.path is None else 'path'}"
        self._content = xxhash.xxh3_128()
        try:
            self._rows = _RowFile()
            hashes, exact, sizes = self._fill(self._columns)
        except SetupError as error:
            error.key = error.key or self.source_key
            raise
        except OSError as error:
            raise SetupError(
                f"Cannot copy the rows to {tempfile.gettempdir()}: {error}. Check the data's permissions, "
                "or set TMPDIR to a folder with room for it.",
                self.source_key,
            ) from error
        by_row = np.asarray(hashes).reshape(-1, len(RowHashes._fields))
        self.hashes = comparable(by_row)  # by which rows overlap
        self.contents = by_row[:, 2]
        self.ranks = holdout_ranks(by_row)
        # What this run's holdout compares. In formats 1 and 2 that was the exact prompt alone.
        self.identities = np.asarray(exact).view(np.uint64)[:, None] if exact else self.hashes
        self.sizes = np.asarray(sizes)  # bytes of each conversation

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Example:
        return self.example(index, None)

    def example(self, index: int, quote: Callable[[str], str] | None) -> Example:
        example, _ = self._columns.read(self.key, self._rows[index], quote)
        # Pickling makes each `WrittenFloat` the plain float that rewards expect.
        return Example(*pickle.loads(pickle.dumps(tuple(example))))

    def row_bytes(self, index: int) -> int:
        return self._rows.size(index)

    def digest(self, stored_format: int) -> str:
        """Hashes the usable rows, in order, as a run of that format stores them."""
        return self._content.hexdigest() if stored_format >= 3 else self._rows.pickle_digest()

    def _fill(self, columns: Columns) -> tuple["array[int]", "array[int]", "array[int]"]:
        hashes = array("Q")
        exact = array("q")
        sizes = array("I")
        dropped: Counter[str] = Counter()
        first: dict[str, str] = {}
        refused = _RefusedGold()
        for place, row in read_source(self.data, self.key, columns.wanted, self.rules):
            example, own = columns.read(place, row)
            own_text = "".join(own).strip()
            if cause := columns.fault(example) or _unusable(example, own_text, columns.needs_answer):
                dropped[cause] += 1
                first.setdefault(cause, place)
                continue
            if self._check_gold is not None and example.answer is not None:
                try:
                    self._check_gold(place, example.answer, example.row)
                except SetupError as error:
                    refused.add(place, error)
            try:
                messages = [*example.messages, *(each for reply in example.replies for each in reply)]
                sizes.append(len("".join([message["content"] for message in messages]).encode()))
            except UnicodeEncodeError as error:
                half = error.object[error.start]
                raise SetupError(f"{place}: {half!r} is half of a character. Remove it.") from error
            if not self.rules.holds_out_by_hash:
                # Joined, the parts 1 and 23 would be the same prompt as 12 and 3.
                is_joined = len(own) == 1 or not self.rules.compares_prompt_parts
                exact.append(hash(own_text if is_joined else tuple(map(str.strip, own))))
            content = canonical(row)
            hashes.extend(row_hashes(example, own, content, self.data.system_prompt))
            self._content.update(content)
            self._rows.append(row)
        refused.raise_if_any()
        self._rows.flush()
        columns.choice_answers.settle()
        notes = [f"{count:,} with {cause} (first: {first[cause]})" for cause, count in dropped.items()]
        if not self:
            why = f"only {' and '.join(notes)}" if notes else "it is empty"
            source = self.data.path or self.data.task
            raise SetupError(f"{source} has no usable rows: {why}. Check the data and its columns.")
        for note in notes:
            log.warning("%s: dropped rows: %s", self.key, note)
        return hashes, exact, sizes


class _RefusedGold:
    """Gathers the rows whose gold answer is refused, so that one error reports them all."""

    def __init__(self) -> None:
        self._count = 0
        self._first: list[tuple[str, SetupError]] = []

    def add(self, place: str, error: SetupError) -> None:
        self._count += 1
        if self._count <= _MOST_PLACES:
            self._first.append((place, error))

    def raise_if_any(self) -> None:
        if not self._count:
            return
        error = self._first[0][1]
        if self._count == 1:
            raise error
        places = ", ".join(place for place, _ in self._first)
        rest = f" and {self._count - _MOST_PLACES:,} more" if self._count > _MOST_PLACES else ""
        raise SetupError(f"{error} In all, {self._count:,} gold answers are refused: {places}{rest}.")


class _RowFile:
    """Rows by index, in a temporary file."""

    def __init__(self) -> None:
        # It has no name, so it vanishes however the process ends, and holds only our own pickles.
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._offsets, self._written, self._pending = array("q", [0]), 0, io.BytesIO()
        # Format 2 stored a hash of these bytes. Protocol 3 has no frames, and `fast` turns off the
        # references by which the bytes would depend on which objects are shared.
        self._pickler = pickle.Pickler(self._pending, protocol=3)
        self._pickler.fast = True

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> Row:
        start, end = self._offsets[index], self._offsets[index + 1]
        row: Row = _Unpickler(io.BytesIO(os.pread(self._file.fileno(), end - start, start))).load()
        return row

    def size(self, index: int) -> int:
        return self._offsets[index + 1] - self._offsets[index]

    def append(self, row: Row) -> None:
        self._pickler.dump(row)
        size = self._pending.tell()
        self._offsets.append(self._written + size)
        if size > CHUNK:
            self.flush()

    def flush(self) -> None:
        self._written += self._file.write(self._pending.getvalue())
        self._file.flush()
        self._pending.seek(0)
        self._pending.truncate()

    def pickle_digest(self) -> str:
        digest = xxhash.xxh3_128()
        for start in range(0, self._written, CHUNK):
            digest.update(os.pread(self._file.fileno(), CHUNK, start))
        return digest.hexdigest()


class _Unpickler(pickle.Unpickler):
    """Gives numbers their spelling back."""

    def find_class(self, module: str, name: str) -> Any:
        return WrittenFloat if (module, name) == ("builtins", "float") else super().find_class(module, name)


def _unusable(example: Example, own_text: str, needs_answer: bool) -> str | None:
    if not own_text:
        return "an empty prompt"
    if needs_answer and example.answer is None:
        return "no answer"
    if example.has_lost_backslash():
        return r"LaTeX whose backslash became a control character; in JSON, write \\frac for \frac"
    return None
