"""Reading a judge's own verdict out of its reply, which may also quote one that the policy made up."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from forge_rl.models.thinking import split_thinking
from forge_rl.plugins.failures import CallError, ServiceError
from forge_rl.plugins.functions import brief
from forge_rl.rewards.calling import Outcome, Term

_FENCE = re.compile(r"\A```\w*|```\Z")
_BACKSLASH = re.compile(r'(\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4}))|\\')
_SCORE_KEY = re.compile(r"""score\\*["']\s*:""", re.IGNORECASE)
_STATED_SCORE = re.compile(r"score\b[^\w.]*(?:(?:is|of)\W+)?(\d+(?:\.\d+)?)", re.IGNORECASE)


def read_verdict(reply: str, max_score: float, graded: str = "") -> Outcome:
    """Returns the reward that a judge's reply gives. `graded` is all that the policy wrote.

    A reply that is one JSON object is the verdict. One with prose around the object counts only if nothing in
    it can be a quotation: the policy wrote no score, and the reply states no other.
    """
    policy_wrote_score = _SCORE_KEY.search(graded) is not None
    # A policy that confuses the judge with a verdict of its own must not escape a low score by it.
    failure = CallError if policy_wrote_score else ServiceError
    text = reply.strip()
    verdict = _whole_object(text)
    if verdict is None:
        text = split_thinking(text).response
        verdict = _whole_object(text)
    if verdict is None and not policy_wrote_score:
        verdict = _only_verdict(text)
    if verdict is None or "score" not in verdict or (policy_wrote_score and verdict in _objects(graded)):
        return failure("found no single verdict in the judge's reply", brief(text))
    score = _as_number(verdict["score"])
    if score is None or not 0 <= score <= max_score:
        return failure(f"got a score from the judge that is no number from 0 to {max_score:g}", brief(text))
    return Term(score / max_score, {"reasons": str(verdict.get("reasons", ""))})


def _whole_object(text: str) -> dict[str, Any] | None:
    """Returns the JSON object that is all of the text, perhaps in a code fence."""
    with suppress(ValueError, RecursionError):
        value = _DECODER.decode(_with_valid_escapes(_FENCE.sub("", text)))
        if isinstance(value, dict):
            return value
    return None


def _only_verdict(text: str) -> dict[str, Any] | None:
    """Returns the verdict among prose, unless the text also states another score."""
    verdicts = [each for each in _objects(text) if "score" in each]
    scores = {_as_number(each["score"]) for each in verdicts} | set(map(float, _STATED_SCORE.findall(text)))
    return verdicts[-1] if verdicts and len(scores) == 1 else None


def _objects(text: str) -> Iterator[dict[str, Any]]:
    """Yields the outermost JSON objects in the text."""
    text = _with_valid_escapes(text)
    start = text.find("{")
    while start >= 0:
        try:
            found, end = _DECODER.raw_decode(text, start)
        except (ValueError, RecursionError):
            end = start + 1
        else:
            yield found
        start = text.find("{", end)


def _with_valid_escapes(text: str) -> str:
    r"""Doubles the backslashes that JSON does not allow, as in the LaTeX `\sqrt`."""
    return _BACKSLASH.sub(lambda found: found[1] or r"\\", text)


def _without_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Refuses a key that is given twice, which a quotation with bare quote marks can bring about."""
    found = dict(pairs)
    if len(found) < len(pairs):
        raise ValueError("A key is repeated.")
    return found


def _as_number(score: object) -> float | None:
    if isinstance(score, int | float | str) and not isinstance(score, bool):
        with suppress(ValueError, OverflowError):
            return float(score)
    return None


_DECODER = json.JSONDecoder(strict=False, object_pairs_hook=_without_repeated_keys)
