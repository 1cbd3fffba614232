"""Seeds that follow from a place in the run, so that no random state needs saving."""

import hashlib


def seed_of(*parts: object) -> int:
    """Seeds that merely counted up would overlap between runs, steps and prompts."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest()) >> 1
