"""Multiple-choice rows: a list as in MMLU, `text` and `label` as in ARC, or a mapping from letters."""

from string import ascii_uppercase
from typing import Any

from forge_rl.data.cells import as_text

USUAL_COLUMNS = ("choices", "options", "endings")


def labelled(value: Any) -> dict[str, str] | None:
    """The text of each choice by its label, or None if `value` is not two or more choices."""
    if isinstance(value, list) and all(
        isinstance(each, dict) and {"text", "label"} <= each.keys() for each in value
    ):
        pairs = [(each["label"], each["text"]) for each in value]
    elif isinstance(value, list) and len(value) <= len(ascii_uppercase):
        pairs = list(zip(ascii_uppercase, value, strict=False))
    elif isinstance(value, dict) and all(isinstance(value.get(name), list) for name in ("text", "label")):
        pairs = list(zip(value["label"], value["text"], strict=False))
    elif isinstance(value, dict) and all(len(str(name)) == 1 for name in value):
        pairs = [(label, text) for label, text in value.items() if text is not None]
    else:
        return None
    return {as_text(label): as_text(text) for label, text in pairs} if len(pairs) > 1 else None


def listing(choices: dict[str, str]) -> str:
    return "\n".join(f"{label}. {text}" for label, text in choices.items())


def is_index(answer: str, choices: dict[str, str]) -> bool:
    return answer not in choices and answer in map(str, range(len(choices)))


def label_of(answer: str, choices: dict[str, str]) -> str | None:
    """The label that a gold answer names by itself, by its index from 0, or by the choice's text."""
    if answer.upper() in choices:
        return answer.upper()
    if is_index(answer, choices):
        return list(choices)[int(answer)]
    return next((label for label, text in choices.items() if answer in (label, text.strip())), None)
