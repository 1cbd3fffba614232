"""Streams the rows of one file, however it was saved. Text is never guessed to be a number."""

import codecs
import csv
import gzip
import io
import itertools
import json
import logging
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, Self

from forge_rl.errors import SetupError

log = logging.getLogger(__name__)

Row = dict[str, Any]
Rows = Iterator[tuple[str, Row]]  # each with its place, for messages

SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
CHUNK = 1 << 20
MAX_CELL = 1 << 26
HEADER_LINES = 50

_BETWEEN_OBJECTS = re.compile(r"[\s,\[\]\ufeff\x1a]*")
_TOTAL = re.compile(r"(?:(?:grand |sub)?totals?|sum):?", re.IGNORECASE)
_TEXT_FORMULA = re.compile(r'\A="([^"]*)"\Z')  # how exporters keep a spreadsheet from turning 007 into 7
_MONTH = "(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)"
_COMMA = "its comma may be a decimal one, which `math` does not read. If so, write 2.5 for 2,5"
_REFORMATTED = {
    _COMMA: r"-?\d[\d.\s]*,(?:\d\d?|\d{4,})|-?\d+\.\d{3},\d+|-?0,\d+",
    "it may be a fraction that a spreadsheet made a date. If so, format the column as text": (
        rf"\d\d?-{_MONTH}|{_MONTH}-\d\d"
    ),
    "a spreadsheet may have rounded it. If so, format the column as text": r"-?\d\.\d+E\+[1-9]\d",
    "it may be an accountant's negative number. If so, put the minus first": r"\(\d+(?:\.\d+)?\)|\d[\d,.]*-",
}
# Under errors="surrogateescape", each byte that is not UTF-8 becomes one of these code points.
_STRAY_BYTE = re.compile("[\udc80-\udcff]")
_UTF8_LETTER = re.compile("[^\x00-\x7f\udc80-\udcff]")
# Western text has scattered accents; whole words of high bytes are another script's code page.
_NOT_WESTERN = re.compile("[\udc80-\udcff]{5}|[\udc81\udc8d\udc8f\udc90\udc9d]")


def fold(name: str) -> str:
    """The form in which column names are compared."""
    return "_".join(name.casefold().split())


def suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read_file(path: Path, wanted: set[str]) -> Rows:
    """`wanted` holds the folded names of the columns that the recipe may use, which mark a table's header."""
    kind = suffix(path)
    if kind not in (*SUFFIXES, ".txt"):
        raise SetupError(f"{path}: unknown kind of file. Save it as one of {', '.join(SUFFIXES)}.")
    try:
        if kind == ".parquet":
            yield from _parquet_rows(path)
            return
        with io.TextIOWrapper(_open(path), _encoding(path)) as text:
            yield from _json_rows(path, text, wanted) if "json" in kind else _table_rows(path, text, wanted)
    except (OSError, EOFError, ValueError, RecursionError, zlib.error) as error:
        raise SetupError(f"{path} cannot be read: {error}. Check the file, or export it again.") from error


def _open(path: Path) -> Any:
    with path.open("rb") as file:
        compressed = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if compressed else path.open("rb")


def _encoding(path: Path) -> str:
    with _open(path) as file:
        start = file.read(64)
    if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise SetupError(f"{path} is a workbook or an archive. Save the sheet as CSV UTF-8.")
    if start.startswith(b"version https://git-lfs"):
        raise SetupError(f"{path} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if start.count(0) > len(start) / 4:
        return "utf-16-be" if start[::2].count(0) > start[1::2].count(0) else "utf-16-le"
    line, stray_line, not_western = 1, 0, False
    with io.TextIOWrapper(_open(path), "utf-8", "surrogateescape") as text:
        while chunk := text.read(CHUNK):
            if not chunk.isascii():
                if not stray_line and (stray := _STRAY_BYTE.search(chunk)):
                    stray_line = line + chunk.count("\n", 0, stray.start())
                not_western = not_western or bool(_UTF8_LETTER.search(chunk) or _NOT_WESTERN.search(chunk))
            line += chunk.count("\n")
    if not stray_line:
        return "utf-8-sig"
    if not_western:
        raise SetupError(f"{path}:{stray_line}: the encoding is mixed or unknown. Save the file as UTF-8.")
    log.warning("%s:%d is not UTF-8; reading the file as Windows-1252", path, stray_line)
    return "cp1252"


class WrittenFloat(float):
    """Prints as the file spelled it, so that the answer 1.50 stays 1.50. It is stored as a plain float."""

    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number

    def __str__(self) -> str:
        return self.text

    def __reduce__(self) -> tuple[type[float], tuple[str]]:
        return float, (self.text,)


def _json_rows(path: Path, text: IO[str], wanted: set[str]) -> Rows:
    objects = _json_objects(path, text)
    first = list(itertools.islice(objects, 2))
    if len(first) == 1 and (rows := _rows_within(first[0][1], wanted)) is not None:
        return ((f"{path}, row {number}", row) for number, row in enumerate(rows, 1))
    return itertools.chain(first, objects)


def _rows_within(whole: Row, wanted: set[str]) -> Iterable[Row] | None:
    """The rows of a whole table saved as one object, as pandas saves it. None if the object is one row."""
    values = list(whole.values())
    if wanted & set(map(fold, whole)):
        if all(isinstance(value, dict) and value.keys() == values[0].keys() for value in values):
            return ({name: column[index] for name, column in whole.items()} for index in values[0])
        if not all(isinstance(value, list) for value in values):
            return None
        if any(isinstance(item, dict) and "role" in item for value in values for item in value):
            return None
        if len(set(map(len, values))) > 1:
            raise ValueError("its columns differ in length")
        return (dict(zip(whole, cells, strict=True)) for cells in zip(*values, strict=True))
    lists = {name: value for name, value in whole.items() if isinstance(value, list)}
    if {"columns", "data"} <= lists.keys() and all(isinstance(cells, list) for cells in lists["data"]):
        return (dict(zip(map(str, lists["columns"]), cells, strict=True)) for cells in lists["data"])
    tables = [
        rows for rows in [values, *lists.values()] if rows and all(isinstance(row, dict) for row in rows)
    ]
    return tables[0] if len(tables) == 1 and "role" not in tables[0][0] else None


def _without_repeats(pairs: list[tuple[str, Any]]) -> Row:
    row = dict(pairs)
    if len(row) < len(pairs):
        raise KeyError(Counter(name for name, _ in pairs).most_common(1)[0][0])
    return row


def _json_objects(path: Path, text: IO[str]) -> Rows:
    """One object a line, or one array of objects, without holding the whole array."""
    decode = json.JSONDecoder(parse_float=WrittenFloat, object_pairs_hook=_without_repeats).raw_decode
    buffer, end, line = text.read(CHUNK), 0, 1
    is_array = buffer.lstrip().startswith("[")
    while True:
        start = _BETWEEN_OBJECTS.match(buffer, end).end()  # type: ignore[union-attr]
        try:
            row, stop = decode(buffer, start)
        except KeyError as name:
            line += buffer.count("\n", end, start)
            raise SetupError(f"{path}:{line}: this row gives the key {name} twice. Keep one.") from None
        except json.JSONDecodeError as error:
            # No token spans lines, so only a fault on the buffer's last line can come from where it was cut.
            if buffer.find("\n", error.pos) < 0 and (more := text.read(max(CHUNK, len(buffer) - end))):
                buffer, end = buffer[end:] + more, 0
                continue
            line += buffer.count("\n", end, start)
            if start < len(buffer):
                near = buffer[max(start, error.pos - 20) : error.pos + 20]
                cause = error.msg.removesuffix(" at")
                raise SetupError(
                    f"{path}:{line}: this row is not valid JSON ({cause}, near {near!r}). Fix or remove it."
                ) from error
            if is_array and "]" not in buffer[end:]:
                raise SetupError(f"{path}:{line}: the array is not closed. Export the file again.") from error
            return
        line += buffer.count("\n", end, start)
        if not isinstance(row, dict):
            raise SetupError(f'{path}:{line}: a row must be an object such as {{"prompt": "..."}}.')
        yield f"{path}:{line}", row
        line += buffer.count("\n", start, stop)
        end = stop


def _find_header(lines: list[str], wanted: set[str], delimiters: str) -> tuple[int, str]:
    """The line, from 0, and the delimiter that show the most wanted columns; else the first with several."""

    def merit(candidate: tuple[int, str]) -> tuple[int, int]:
        number, delimiter = candidate
        cells = next(csv.reader([lines[number]], delimiter=delimiter, skipinitialspace=True))
        names = {fold(cell) for cell in cells} - {""}
        found = len(names & wanted)
        return found, len(names) if found else min(len(names), 2)

    return max(itertools.product(range(len(lines)), delimiters), key=merit)


def _table_rows(path: Path, text: IO[str], wanted: set[str]) -> Rows:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL))
    # Joining files leaves their byte-order marks inside and, on Windows, a Ctrl-Z at the end.
    lines = (line.strip("\ufeff\x1a") for line in text)
    head = list(itertools.islice(lines, HEADER_LINES))
    if not head:
        return
    skipped, delimiter = _find_header(head, wanted, ",;\t|" if suffix(path) == ".csv" else "\t,;|")
    if any(line.strip() for line in head[:skipped]):
        log.info("%s: the header is on line %d; the lines above it are skipped", path, skipped + 1)
    records = _records(path, itertools.chain(head[skipped:], lines), skipped + 1, delimiter)
    header: list[str] = []
    names: set[str] = set()
    doubts = _REFORMATTED | ({_COMMA: r"-?[\d.\s]+,\d+"} if delimiter == ";" else {})
    doubtful = re.compile("|".join(f"({pattern})" for pattern in doubts.values()))
    warned: set[str] = set()
    total = None
    for place, cells in records:
        if total:
            yield total
            total = None
        # Each of several joined files brings its header, perhaps with the columns in another order.
        if not header or (fold(cells[0][:200]) in names and {*map(fold, cells), ""} == names):
            header = _header(place, cells)
            names = {*map(fold, header), ""}
            used = [name for name in header if fold(name) in wanted]
            continue
        if len(cells) < len(header) or any(cells[len(header) :]):
            raise SetupError(
                f"{place}: {len(cells)} cells, but the header has {len(header)}. "
                f"Give each column a cell, and put quotes round text that contains {delimiter!r}."
            )
        row = dict(zip(header, cells, strict=False))
        row.pop("", None)
        for name in used:
            if found := doubtful.fullmatch(row[name]):
                doubt = list(doubts)[(found.lastindex or 0) - 1]
                if doubt not in warned:
                    warned.add(doubt)
                    log.warning("%s: %s %r is kept as text, but %s", place, name, row[name], doubt)
        if _TOTAL.fullmatch(cells[0]) and not any(map(str.isalpha, "".join(cells[1:]))):
            total = place, row
        else:
            yield place, row
    if total:
        log.warning("%s: skipped the last row, which holds the sheet's totals", total[0])


def _header(place: str, cells: list[str]) -> list[str]:
    header = [cell.strip() for cell in cells]
    while header and not header[-1]:
        header.pop()
    if repeated := [name for name in header if name and header.count(name) > 1]:
        raise SetupError(f"{place}: two columns are named {repeated[0]!r}. Rename one.")
    return header


def _records(
    path: Path, lines: Iterator[str], number: int, delimiter: str
) -> Iterator[tuple[str, list[str]]]:
    """The place and cells of each record that is not blank. `number` is that of the first line."""
    written: list[str] = []

    def noted() -> Iterator[str]:
        for line in lines:
            written.append(line)
            yield line

    def are_whole_rows() -> bool:
        """Many programs write TSV without quoting, so that a quote which starts a cell is only text."""
        return delimiter == "\t" and tabs > 0 and all(line.count("\t") == tabs for line in written)

    reader = csv.reader(noted(), delimiter=delimiter, skipinitialspace=True, strict=True)
    tabs = 0
    while True:
        number += len(written)
        written.clear()
        try:
            cells = next(reader)
            if len(written) > 1 and are_whole_rows():
                raise csv.Error(f"a quote joins {len(written)} lines that could each be a row")
        except StopIteration:
            return
        except csv.Error as error:
            if len(written) > 1 or not are_whole_rows():
                raise SetupError(
                    f"{path}:{number}: broken quoting ({error}). "
                    'Put quotes round the whole cell, and write a quote inside it as "".'
                ) from error
            cells = written[0].rstrip("\n").split("\t")
        # Around several lines, white space may be a program's indentation.
        cells = [cell if "\n" in cell else cell.strip() for cell in cells]
        if '="' in "".join(written):
            cells = [_TEXT_FORMULA.sub(r"\1", cell) for cell in cells]
        if any(cells):
            tabs = tabs or len(cells) - 1
            yield f"{path}:{number}", cells


def _parquet_rows(path: Path) -> Rows:
    import pyarrow.parquet

    with _open(path) as file:
        # By default a whole row group, often the whole file, is read at once.
        reader = pyarrow.parquet.ParquetFile(file, pre_buffer=False, buffer_size=CHUNK)
        batches = reader.iter_batches(batch_size=1000, use_threads=False)
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            yield f"{path}, row {number}", row
