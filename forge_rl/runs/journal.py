"""The files that grow with each step: metrics.jsonl and rollouts/."""

import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from forge_rl.records import Group, Metrics, Score

STEPS_PER_FILE = 100
_SURROGATE = re.compile("[\ud800-\udfff]")
# JSON allows these bare, but terminals act on some and str.splitlines() splits at others.
_UNSAFE_BARE = re.compile("[\x7f-\x9f\u2028\u2029]")


def append_step(folder: Path, step: int, metrics: Metrics, groups: Sequence[Group]) -> None:
    """Rollouts are written first, so a step that is in metrics.jsonl has all of them."""
    if groups:
        first = step - step % STEPS_PER_FILE
        path = folder / "rollouts" / f"steps_{first:06d}-{first + STEPS_PER_FILE - 1:06d}.jsonl"
        path.parent.mkdir(exist_ok=True)
        _append(path, (row for i, group in enumerate(groups) for row in rollout_rows(step, i, group)))
    _append(folder / "metrics.jsonl", [metrics])


def rollout_rows(step: int, index: int, group: Group) -> list[dict[str, Any]]:
    """One row per completion of the step's `index`th group, in values that any JSON reader accepts."""
    scores = group.scores or [Score(None)] * len(group.completions)
    advantages = group.advantages or [None] * len(group.completions)
    rows = [
        {
            "step": step,
            "group": index,
            "prompt": group.prompt.text,
            "completion": completion.text,
            "answer": group.prompt.answer,
            "reward": score.total,
            "rewards": score.terms,
            "failed": sorted(score.failed),
            "advantage": advantage,
            "tokens": len(completion.token_ids),
            "truncated": completion.truncated,
            "version": completion.version,
        }
        for completion, score, advantage in zip(group.completions, scores, advantages, strict=True)
    ]
    return [_strict(row) for row in rows]


def _append(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    with path.open("a", encoding="utf-8") as file:
        for row in rows:
            line = json.dumps(_strict(row), ensure_ascii=False, allow_nan=False)
            file.write(_UNSAFE_BARE.sub(lambda match: f"\\u{ord(match[0]):04x}", line) + "\n")


def _strict(value: Any) -> Any:
    """Strict readers, such as Arrow's, refuse a whole file for one NaN or one lone surrogate."""
    if isinstance(value, Mapping):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, str):
        return _SURROGATE.sub("\ufffd", value)
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value
