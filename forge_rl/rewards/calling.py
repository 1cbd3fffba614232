"""Calling a reward function, and reading its result. This runs in a worker.

Functions that were written for TRL or verl are called by peers.py.
"""

import contextlib
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from forge_rl.plugins.functions import brief, check_call, load
from forge_rl.plugins.process import CallError
from forge_rl.plugins.worker import call
from forge_rl.records import Completion, Prompt, Sample


class Item(NamedTuple):
    """A sample, with what other frameworks tell their functions beside it."""

    sample: Sample
    prompt: Prompt
    completion: Completion
    steps: int


class Term(NamedTuple):
    """What one reward gives one completion."""

    value: float | None
    extras: Mapping[str, float | str]  # further results, which are recorded and not trained on


Outcome = Term | CallError


def own(spec: str, args: dict[str, Any]) -> Callable[[Sample], Term]:
    function = load(spec)
    form = (
        "A reward function takes one sample, and the entries of `args` as keyword arguments. For one written "
        "for another framework, set `style: trl` or `style: verl`."
    )
    check_call(spec, function, form, "sample", **args)
    return lambda sample: term_of(call(function, sample, **args), "reward")


def term_of(result: Any, key: str) -> Term:
    """The result is a number, None, or a dict that has one of them at `key`."""
    if not isinstance(result, Mapping):
        return Term(number_of(result), {})
    if key not in result:
        raise CallError(f"returned a dict without the key `{key}`", brief(result))
    return Term(number_of(result[key]), extras_of({k: value for k, value in result.items() if k != key}))


def number_of(result: Any) -> float | None:
    if result is None:
        return None
    number = as_float(result)
    if number is None or not math.isfinite(number):
        raise CallError("returned neither a finite number nor None", brief(result))
    return number


def extras_of(values: Mapping[Any, Any]) -> dict[str, float | str]:
    """Numbers stay numbers, and anything else becomes text. None and NaN say that there is no value."""
    extras: dict[str, float | str] = {}
    for key, value in values.items():
        number = as_float(value)
        if number is None and value is not None:
            extras[str(key)] = str(value)
        elif number is not None and math.isfinite(number):
            extras[str(key)] = number
    return extras


def as_float(value: Any) -> float | None:
    # __float__ admits numpy's and torch's scalars; numpy's strings have it too.
    if hasattr(value, "__float__") and not isinstance(value, str | bytes):
        with contextlib.suppress(Exception):  # an array, or an integer beyond any float
            return float(value)
    return None
