"""The schema's verdict on a recipe, in the user's terms."""

from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from forge_rl.config import keys
from forge_rl.config.origin import Key, Problem, dotted
from forge_rl.config.rules import ALSO_READS
from forge_rl.config.schema import Config
from forge_rl.config.tree import Node

_BOUNDS = ("greater_than", "greater_than_equal", "less_than", "less_than_equal", "finite_number")
_EXAMPLES = {
    "compile": "`compile: true`",
    "model": "`model: Qwen/Qwen3-0.6B`",
    "data": "`data: {path: train.jsonl}`",
    "rewards": "`rewards: [{builtin: math}]`",
    "url": "`url: http://localhost:8000/v1`",
    "rubric": "`rubric: 1 if the response is correct, and 0 if not.`",
}


def validate(values: Any, tree: Node, problems: list[Problem], unknown: list[Key]) -> Config | None:
    """Adds to `problems` all that is not explained by those there, or by a key of `unknown` value.

    A section's rules run only once its keys are valid, so bad keys are removed and the rest is tried again.
    """
    _keep_later_length(values, tree)
    settled = [*unknown, *(problem.key for problem in problems if problem.key)]
    removed: list[Key] = []
    while True:
        try:
            config = Config.model_validate(values)
        except ValidationError as error:
            entries = error.errors()
        else:
            return None if removed or unknown else config
        found = {_key_of(entry): entry for entry in reversed(entries)}
        for key, entry in reversed(found.items()):
            if key not in settled and not _follows_from(key, entry, [*removed, *unknown]):
                problems.append(Problem(tree.place_of(key), key, _explain(key, entry)))
        newly_removed = [key for key in found if _remove(values, key)]
        if not newly_removed:
            return None
        removed += newly_removed
        settled += found


def _keep_later_length(values: Any, tree: Node) -> None:
    """`steps` and `data.epochs` are one setting: an override beats the file, and the file its `defaults:`."""

    def layer(node: Node) -> tuple[bool, bool]:
        return node.place.override is not None, node.place.file == tree.place.file

    steps, epochs = tree.get("steps"), tree.get("data", "epochs")
    if steps is None or epochs is None or epochs.is_null:
        return
    if layer(steps) < layer(epochs):
        _remove(values, ("steps",))
    elif layer(epochs) < layer(steps):
        _remove(values, ("data", "epochs"))


def _key_of(entry: ErrorDetails) -> Key:
    """pydantic ends the location of an error in a union with the member's name."""
    key = entry["loc"]
    return key if entry["type"] in ("extra_forbidden", "rule") or keys.expected(key) else key[:-1]


def _follows_from(key: Key, entry: ErrorDetails, causes: list[Key]) -> bool:
    """Whether an error at `key` may only reflect that the value of one of `causes` is absent."""
    reads = [dotted(key)]
    if entry["type"] == "rule" and (keys.section_at(key) or key[-1] in ("name", "minibatches", "samples")):
        reads += [other for blamed, other in ALSO_READS.items() if dotted(key).startswith(blamed)]
    return any(
        f"{dotted(cause)}.".startswith(f"{read}.") or key[: len(cause)] == cause
        for cause in causes
        for read in reads
    )


def _remove(values: Any, key: Key) -> bool:
    try:
        for name in key[:-1]:
            values = values[name]
    except (LookupError, TypeError):
        return False
    if not isinstance(values, dict) or key[-1] not in values:
        return False
    del values[key[-1]]
    return True


def _explain(key: Key, entry: ErrorDetails) -> str:
    kind, value = entry["type"], entry["input"]
    if kind == "rule":
        return entry["msg"]
    if kind == "extra_forbidden":
        return keys.unknown(key)
    if kind in ("missing", "too_short"):
        return f"is required. Add it, as in {_EXAMPLES[str(key[-1])]}."
    if kind == "string_too_short":
        return "must not be empty. Give it a value, or remove it."
    if kind in _BOUNDS:
        return f"{entry['msg'].replace('Input should', 'must')}, not {value}."
    shown = {dict: "a mapping", list: "a list", type(None): "null"}.get(type(value)) or repr(value)
    remedy = keys.suggest(value, keys.choices(key)) if isinstance(value, str) else ""
    if str in keys.expected(key) and isinstance(value, dict | list):
        remedy = " If it is text, put it in single quotes."
    return f"must be {keys.describe(key)}, not {shown}.{remedy}"
