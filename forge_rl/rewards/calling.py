"""Calling a reward function as its author wrote it: for us, for TRL or for verl. This runs in a worker."""

import contextlib
import math
import reprlib
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

from forge_rl.plugins.functions import check_call, load
from forge_rl.plugins.process import CallError
from forge_rl.plugins.worker import call
from forge_rl.records import Completion, Prompt, Sample


class Extras(NamedTuple):
    """What TRL's functions are told beside a sample."""

    prompt: Prompt
    completion: Completion
    steps: int


Items = Sequence[tuple[Sample, Extras]]


def own(spec: str, args: dict[str, Any]) -> Callable[[Sample], float | None]:
    function = load(spec)
    form = (
        "A reward function takes one sample, and the entries of `args` as keyword arguments. For one written "
        "for another framework, set `style: trl` or `style: verl`."
    )
    check_call(spec, function, form, "sample", **args)
    return lambda sample: _number(call(function, sample, **args))


def verl(spec: str, args: dict[str, Any]) -> Callable[[Sample], float | None]:
    function, names = load(spec), ("data_source", "solution_str", "ground_truth", "extra_info")
    check_call(spec, function, "That is how verl calls `compute_score`.", **dict.fromkeys(names) | args)

    def score(sample: Sample) -> float | None:
        row, truth = sample.row, sample.answer
        if isinstance(row.get("reward_model"), Mapping):
            truth = row["reward_model"].get("ground_truth", truth)  # as stored, which may not be text
        values = row.get("data_source", sample.source), sample.completion, truth, row.get("extra_info") or {}
        result = call(function, **dict(zip(names, values, strict=True)) | args)
        return _number(result.get("score", result) if isinstance(result, Mapping) else result)

    return score


def trl(spec: str, args: dict[str, Any]) -> Callable[[Items], list[float | None]]:
    """The columns are not known yet, so its signature cannot be checked before the first call."""
    function = load(spec)

    def score(items: Items) -> list[float | None]:
        columns = dict.fromkeys(name for sample, _ in items for name in sample.row)
        arguments: dict[str, Any] = {name: [sample.row.get(name) for sample, _ in items] for name in columns}
        pairs = [
            (s.messages[: len(e.prompt.messages)], s.messages[len(e.prompt.messages) :])
            if e.prompt.conversational
            else (s.prompt, s.completion)
            for s, e in items
        ]
        arguments.pop("prompt", None)
        arguments |= {
            "prompts": [prompt for prompt, _ in pairs],
            "completions": [completion for _, completion in pairs],
            "completion_ids": [list(extras.completion.token_ids) for _, extras in items],
            "trainer_state": SimpleNamespace(
                global_step=items[0][1].completion.version, max_steps=items[0][1].steps
            ),
            "log_extra": _discard,
            "log_metric": _discard,
        }
        result = call(function, **arguments | args)
        if not hasattr(result, "__len__") or len(result) != len(items):
            raise CallError("returned no list with one reward for each completion", reprlib.repr(result))
        # TRL reads NaN as None.
        return [_number(None if value != value else value) for value in result]

    return score


def _discard(*_: object, **__: object) -> None:
    """Stands for TRL's hooks for logging."""


def _number(result: Any) -> float | None:
    if result is None:
        return None
    with contextlib.suppress(Exception):
        # __float__ admits numpy's and torch's scalars; numpy's strings have it too.
        if hasattr(result, "__float__") and not isinstance(result, str | bytes) and math.isfinite(result):
            return float(result)
    raise CallError("returned neither a finite number nor None", reprlib.repr(result))
