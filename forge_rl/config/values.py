"""Text to typed values. The key's type decides, so `no` and `007` stay text where text belongs."""

import os
import re
from pathlib import Path
from types import NoneType
from typing import Any

from forge_rl.config import keys
from forge_rl.config.origin import Key, Problem
from forge_rl.config.tree import Node

BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_CODE = (
    *(("algorithm", "advantage_function"), ("algorithm", "loss_function")),
    *(("episodes", "tools"), ("episodes", "environment"), ("episodes", "agent")),
)
_DIGITS = r"[0-9]+(?:_[0-9]+)*"
_INTEGER = re.compile(rf"[-+]?{_DIGITS}")
_FLOAT = re.compile(rf"[-+]?(?:{_DIGITS}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})(?:[eE][-+]?[0-9]+)?")
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_DATA_FILE = re.compile(r"\.(jsonl?|ndjson|csv|tsv|txt|parquet|arrow|xlsx?|gz)$", re.IGNORECASE)


def escape(text: str) -> str:
    """`text` in the form that interpolation turns back into `text`."""
    return re.sub(r"(?<!\\)(\\*)\$\{", r"\1\1\\${", text)


def to_values(node: Node, problems: list[Problem], key: Key = ()) -> Any:
    """Plain data. Text that holds `${` is left for interpolation, and a wrong type for the schema."""
    if isinstance(node.value, list):
        return [to_values(child, problems, (*key, index)) for index, child in enumerate(node.value)]
    if isinstance(node.value, dict):
        return {
            name: to_values(child, problems, (*key, name))
            for name, child in node.value.items()
            if not (child.is_null and _null_is_default((*key, name)))
        }
    if node.is_null:
        return None
    if "${" in node.value:
        return node.value
    if node.value == "???" and not node.quoted:
        problems.append(Problem(node.place, key, "is `???`, which asks for a value. Give it one."))
    if keys.expected(key) == [Any] and not node.quoted:
        if node.value.lower() in ("yes", "no", "on", "off"):
            message = f"`{node.value}` could be text or a boolean. Quote it, or write true or false."
            problems.append(Problem(node.place, key, message))
        return guess(node.value)
    value = convert(node.value, key, node.place.folder)
    return escape(value) if isinstance(value, str) else value


def _null_is_default(key: Key) -> bool:
    block = keys.section_at(key) or keys.holds(key, dict) or keys.holds(key, list)
    return bool(block) and NoneType not in keys.expected(key)


def _number(text: str) -> int | float | None:
    if len(text) > 100:
        return None
    if _INTEGER.fullmatch(text):
        return int(text)
    if text.lower().lstrip("+-") in (".inf", ".nan") and not text.startswith(("--", "++", "+-", "-+")):
        return float(text.replace(".", ""))
    return float(text) if _FLOAT.fullmatch(text) else None


def guess(text: str) -> Any:
    """The value of unquoted text where the schema gives no type. A leading zero marks an identifier."""
    if text.lower() in BOOLEANS:
        return BOOLEANS[text.lower()]
    number = _number(text)
    return text if number is None or re.match(r"0[0-9]", text) else number


def convert(text: str, key: Key, folder: Path) -> Any:
    """`text` as the type that `key` takes, or unchanged if it is not one. Paths become absolute."""
    kinds = keys.expected(key)
    if bool in kinds and text.lower() in BOOLEANS:
        return BOOLEANS[text.lower()]
    if str in kinds:
        return _absolute(text, key, folder)
    number = _number(text)
    if number is None or not (int in kinds or float in kinds):
        return text
    if float in kinds:
        return float(number)
    return int(number) if float(number).is_integer() else number


def names_code(key: Key) -> bool:
    return (key[:1] == ("rewards",) and key[2:] == ("function",)) or key[:2] in _CODE


def _absolute(text: str, key: Key, folder: Path) -> str:
    # These os.path functions answer where pathlib's raise: an unknown `~user`, a name that is too long.
    def beside(name: str) -> str:
        path = os.path.normpath(folder / os.path.expanduser(name))  # noqa: PTH111
        portable = os.path.normpath(folder / name.replace("\\", "/"))
        return portable if not os.path.exists(path) and os.path.exists(portable) else path  # noqa: PTH110

    if not text:
        return text
    if key == ("output_dir",) or key[-1] == "chat_template":
        return beside(text)
    if names_code(key):
        file, _, name = text.rpartition(":")
        return f"{beside(file)}:{name}" if file.endswith(".py") else text
    if (
        (key[0] == "rewards" and key[2:] == ("model",))
        or key in (("model",), ("algorithm", "teacher"))
        or (key[-1] == "path" and key[0] in ("data", "eval"))
    ):
        like_hub_name = _HUB_NAME.fullmatch(text) and not _DATA_FILE.search(text)
        remote = "://" in text or (like_hub_name and not os.path.exists(beside(text)))  # noqa: PTH110
        return text if remote else beside(text)
    return text
