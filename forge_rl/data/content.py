"""The canonical form of a row, in which rows are hashed. Runs store such hashes, so it never changes."""

import json
import pickle
from datetime import date, time, timedelta
from numbers import Number
from pathlib import PurePath
from typing import Any
from uuid import UUID

import xxhash

_AS_IT_IS = (str, int)
_to_json = json.JSONEncoder(sort_keys=True, separators=(",", ":"), check_circular=False).encode


def canonical(value: Any) -> bytes:
    """Returns the same bytes for the same content, whatever the order of keys and the reader's types."""
    return _to_json(_plain(value)).encode()


def _plain(value: Any) -> Any:
    if value is None or isinstance(value, _AS_IT_IS):
        return value
    if isinstance(value, dict):
        # Arrow fills in the keys that a row lacks with null.
        return {str(name): _plain(each) for name, each in value.items() if each is not None}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if hasattr(value, "tolist"):  # of NumPy
        return _plain(value.tolist())
    if isinstance(value, Number):
        return {"number": str(value)}  # as it is spelled, since the answer 1.10 may differ from 1.1
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, timedelta):
        return {"seconds": value.total_seconds()}
    if isinstance(value, PurePath | UUID):
        return str(value)
    # Bytes, or an object that `datasets` has decoded, such as an image.
    data = value if isinstance(value, bytes | bytearray) else pickle.dumps(value, protocol=3)
    return {"bytes": xxhash.xxh3_128_hexdigest(data)}
