"""Hashes that tell whether two rows ask the same thing. Runs store them, so they never change."""

import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from forge_rl.data.columns import Example

Hashes = NDArray[np.uint64]

NO_HASHES: Hashes = np.empty(0, np.uint64)
_MOST_WORDS = 100_000  # that are split apart, as each takes memory


class RowHashes(NamedTuple):
    """Two rows overlap if any of the first three of one is among those of the other."""

    prompt: int  # of the row's own parts of its prompt, so no template changes it
    shown: int  # of the prompt with its template filled in, as a rollout or another file may have it
    content: int  # of the whole row, so it does not matter which columns make the prompt
    rank: int  # in the holdout. It is `prompt`, but in whichever order a template has the columns


class Seen(NamedTuple):
    """The rows that a saved model's run and its ancestors have trained on."""

    run: Path
    hashes: Hashes
    holdout: int  # that run's `eval.holdout`
    withheld: Hashes = NO_HASHES  # where that run is resumed, the rows of its first evaluation sets


def row_hashes(example: Example, own: list[str], content: bytes) -> RowHashes:
    """`own` is the row's own parts of its prompt, and `content` its canonical form."""
    whole = xxhash.xxh3_64_intdigest(content)
    if not example.text and not example.is_plain:  # an environment or an agent makes the task
        return RowHashes(whole, whole, whole, whole)
    prompt = _text_hash(own)
    messages = [message["content"] for message in example.messages if message["role"] != "system"]
    shown = prompt if example.is_plain or messages == own else _text_hash(messages)
    rank = prompt if len(own) == 1 else _text_hash(sorted(own, key=str.strip))
    return RowHashes(prompt, shown, whole, rank)


def _text_hash(parts: Iterable[str]) -> int:
    """Hashes texts, whatever the kind and amount of their white space, and however accents are encoded."""
    text = "\0".join(map(_with_single_spaces, parts))
    return xxhash.xxh3_64_intdigest(unicodedata.normalize("NFC", text).encode(errors="surrogatepass"))


def _with_single_spaces(text: str) -> str:
    text = text.strip()
    if "  " not in text and text.isprintable():  # which is several times faster than splitting
        return text
    return " ".join(text.split(maxsplit=_MOST_WORDS))


def overlaps(rows: Hashes, others: Hashes) -> NDArray[np.bool_]:
    """Returns, for each row of hashes, whether one of them is among `others`."""
    found = np.zeros(len(rows), bool)
    known = np.sort(others, axis=None)
    for column in rows.T if len(known) else ():
        found |= known.take(known.searchsorted(column), mode="clip") == column
    return found


def union(parts: Iterable[Hashes]) -> Hashes:
    hashes = np.concatenate([part.ravel() for part in parts])
    hashes.sort()  # np.unique is many times slower on hashes
    is_first = np.ones(len(hashes), bool)
    is_first[1:] = hashes[1:] != hashes[:-1]
    return hashes[is_first]
