"""A reward that differs between any two texts, so that no contender can skip a group."""

import zlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from forge_rl import Sample


def text_hash(text: str) -> float:
    return zlib.crc32(text.encode()) / 2**32


def hashed(sample: "Sample") -> float:
    return text_hash(sample.completion)
