"""The best and the worst completions of a run's first step and of its last."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import dropwhile, groupby
from pathlib import Path
from typing import Any

from forge_rl.commands.report.markup import figure
from forge_rl.commands.report.rows import JsonLine, backwards, forwards, number
from forge_rl.runs.journal import Redact

SHOWN = 2  # of the best, and of the worst
CHARACTERS = 4000  # of one text
TURNS = 20  # of one conversation
BRANCHES = 4  # of one episode, besides that of its last call


@dataclass(frozen=True)
class Passage:
    """A text that has lost its middle if it is long, as the answer is at the end."""

    role: str
    head: str
    omitted: int = 0
    tail: str = ""
    note: str = ""  # the tools that it calls, or the reward that it got


@dataclass(frozen=True)
class Conversation:
    turns: list[Passage]
    omitted_turns: int  # from the middle


@dataclass(frozen=True)
class Example:
    conversation: Conversation
    branches: list[Conversation]
    omitted_branches: int
    remarks: list[Passage]  # texts that rewards gave, such as a judge's reasons
    failure: str | None
    answer: Passage | None
    reward: float | None
    terms: dict[str, float | None]
    penalties: dict[str, float | None]
    failed: list[str]
    failures: list[Passage]  # the message of each reward that failed
    tokens: float | None
    truncated: bool


@dataclass(frozen=True)
class Snapshot:
    step: int
    completions: int
    unscored: int
    examples: dict[str, list[Example]]  # by heading


def early_and_late(folder: Path, last_step: int, redact: Redact) -> list[Snapshot]:
    """Reads those two steps only, however large the files are."""
    files = sorted(folder.glob("rollouts/*.jsonl"), key=lambda path: (len(path.name), path.name))
    early = _leading_step(row for path in files for row in forwards(path))
    # A step's rollouts are written before its metrics, so those of a later step may be incomplete.
    from_the_end = (row for path in reversed(files) for row in backwards(path))
    late = _leading_step(dropwhile(lambda row: row["step"] > last_step, from_the_end))[::-1]
    steps = {rows[0]["step"]: rows for rows in (early, late) if rows and rows[0]["step"] <= last_step}
    return [_snapshot(step, redact(rows)) for step, rows in steps.items()]


def _leading_step(rows: Iterable[JsonLine]) -> list[JsonLine]:
    return next((list(step) for _, step in groupby(rows, key=lambda row: row["step"])), [])


def _snapshot(step: int, rows: Sequence[JsonLine]) -> Snapshot:
    scored = [row for row in rows if number(row.get("reward")) is not None]
    rewards = {row["reward"] for row in scored}
    if not scored:
        chosen = {"None was scored": _first(rows)}
    elif len(rewards) == 1:
        chosen = {"All scored the same": _first(scored)}
    else:
        # Split at the middle of the range, so that a lone success is not joined by a failure as "best".
        middle = (min(rewards) + max(rewards)) / 2
        least_high = min((reward for reward in rewards if reward > middle), default=max(rewards))
        high = [row for row in scored if row["reward"] >= least_high]
        low = [row for row in scored if row["reward"] < least_high]
        chosen = {"Best": _first(high, sign=-1), "Worst": _first(low, sign=1)}
    examples = {heading: [_example(row) for row in picks] for heading, picks in chosen.items()}
    return Snapshot(step, len(rows), len(rows) - len(scored), examples)


def _first(rows: Sequence[JsonLine], sign: int = 0) -> list[JsonLine]:
    """By signed reward. A group often ties, so among equals each prompt gets its turn."""
    places = [
        place for _, group in groupby(rows, lambda row: row.get("group")) for place, _ in enumerate(group)
    ]
    order = sorted(range(len(rows)), key=lambda i: (sign and sign * rows[i]["reward"], places[i]))
    return [rows[i] for i in order[:SHOWN]]


def _example(row: JsonLine) -> Example:
    branches, extras = row.get("branches") or [], row.get("extras") or {}
    return Example(
        conversation=_conversation(row),
        branches=[_conversation(branch) for branch in branches[:BRANCHES]],
        omitted_branches=len(branches[BRANCHES:]),
        remarks=[_passage(name, text) for name, text in extras.items() if isinstance(text, str)],
        failure=row.get("failure"),
        answer=None if row.get("answer") is None else _passage("answer", row["answer"]),
        reward=number(row.get("reward")),
        terms={name: number(value) for name, value in (row.get("rewards") or {}).items()},
        penalties={name: number(value) for name, value in (row.get("penalties") or {}).items()},
        failed=row.get("failed") or [],
        failures=[_passage(f"{name} failed", text) for name, text in (row.get("failures") or {}).items()],
        tokens=number(row.get("tokens")),
        truncated=bool(row.get("truncated")),
    )


def _conversation(row: JsonLine) -> Conversation:
    opening = row.get("opening") or [{"role": "prompt", "content": row.get("prompt")}]
    turns = [_passage(str(message.get("role")), message.get("content")) for message in opening]
    rewards = list(row.get("turn_rewards") or ())
    for message in row.get("messages") or [{"role": "completion", "content": row.get("completion")}]:
        role, note = str(message.get("role")), ""
        if calls := message.get("tool_calls"):
            note = "calls " + ", ".join(call["function"]["name"][:40] for call in calls[:8])
        elif role == "assistant" and rewards:
            note = f"reward {figure(number(rewards.pop(0)))}"
        elif role == "tool":
            note = str(message.get("name") or "")[:40]
        turns.append(replace(_passage(role, message.get("content")), note=note))
    kept = turns if len(turns) <= TURNS + 1 else turns[: TURNS // 2 + 1] + turns[-TURNS // 2 :]
    return Conversation(kept, len(turns) - len(kept))


def _passage(role: str, content: Any) -> Passage:
    text = content or ""
    if not isinstance(text, str):
        text = json.dumps(content, ensure_ascii=False)
    if len(text) <= CHARACTERS:
        return Passage(role, text)
    return Passage(role, text[: CHARACTERS // 2], len(text) - CHARACTERS, text[-CHARACTERS // 2 :])
