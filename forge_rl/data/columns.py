"""Picks the conversation and the answer out of a row."""

import ast
import difflib
import json
import logging
import re
from typing import Any, NamedTuple

from forge_rl.config.schema import DataConfig
from forge_rl.data.files import Row, fold
from forge_rl.errors import SetupError
from forge_rl.records import Message

log = logging.getLogger(__name__)

VERL_ANSWER = "reward_model.ground_truth"

_PLACEHOLDER = re.compile(r"\{([^{}]+)\}")
_MESSAGES_AS_TEXT = re.compile(r"""\[\s*\{\s*["'](role|content)["']\s*:""")
_SPREADSHEET_ERRORS = {"#DIV/0!", "#N/A", "#NAME?", "#NULL!", "#NUM!", "#REF!", "#VALUE!"}
# What JSON makes of "\boxed", "\frac", "\times" and "\right" when they are typed with one backslash.
_LOST_BACKSLASH = re.compile(r"\x08(?:oxed|egin|inom|eta|ar)|\frac|\t(?:ext\{|imes\b|heta\b)|\right")


class Example(NamedTuple):
    messages: list[Message]
    text: str
    answer: str | None
    row: Row
    conversational: bool

    def has_lost_backslash(self) -> bool:
        text = f"{self.text} {self.answer}"
        # Looking for the four characters is several times faster than the pattern.
        suspect = "\t" in text or "\f" in text or "\b" in text or "\r" in text
        return suspect and bool(_LOST_BACKSLASH.search(text))


class Columns:
    """The recipe's column names, matched to those of each row."""

    def __init__(self, data: DataConfig, key: str, needs_answer: bool) -> None:
        self.data, self.key, self.needs_answer = data, key, needs_answer
        self.placeholders = list(dict.fromkeys(_PLACEHOLDER.findall(data.prompt_template or "")))
        self.names = [data.prompt_field, data.answer_field, *self.placeholders]
        self.wanted = {fold(name) for name in self.names}
        self.inputs: list[str] = []  # the columns that make the prompt, settled by the first row
        self._seen: tuple[str, ...] | None = None
        self._renames: dict[str, str] = {}

    def read(self, place: str, row: Row) -> tuple[Example, list[str]]:
        """The example, and the row's own parts of its prompt: blank if it is empty, equal in duplicates."""
        if (columns := tuple(row)) != self._seen:
            self._match(place, row)
            self._seen = columns
        if self._renames:
            row = {self._renames.get(name, name): value for name, value in row.items()}
        values = {name: _text(row[name]) for name in self.inputs if name != self.data.prompt_field}
        messages: list[Message] = [{"role": "user", "content": ""}]
        if self.data.prompt_field in self.inputs:
            messages = self._conversation(place, row[self.data.prompt_field])
        question = next(message for message in reversed(messages) if message["role"] == "user")
        own = list(values.values())
        if question["content"].strip():
            own += [message["content"] for message in messages if message["role"] != "system"]
        if self.data.prompt_template is not None:
            if self.data.prompt_field in self.inputs:
                values[self.data.prompt_field] = question["content"]
            question["content"] = _PLACEHOLDER.sub(
                lambda m: values.get(m[1], m[0]), self.data.prompt_template
            )
        if system := self.data.system_prompt:
            if messages[0]["role"] == "system":
                system += "\n\n" + messages.pop(0)["content"]
            messages.insert(0, {"role": "system", "content": system})
        answer = _text(self._answer(row)[1])
        if not _LOST_BACKSLASH.match(answer):  # stripping would hide it
            answer = answer.strip()
        missing = not answer or answer in _SPREADSHEET_ERRORS
        given = row.get(self.data.prompt_field)
        conversational = bool(system or isinstance(given, list) or _MESSAGES_AS_TEXT.match(str(given)))
        example = Example(messages, question["content"], None if missing else answer, row, conversational)
        return example, own

    def _answer(self, row: Row) -> tuple[bool, Any]:
        """Whether the row has the answer's column, and its value. Dots reach into nested values."""
        name = self.data.answer_field
        if name in row:
            return True, row[name]
        value: Any = row
        for part in (VERL_ANSWER if name == "answer" else name).split("."):
            if value is None:
                break
            if not isinstance(value, dict) or part not in value:
                return False, None
            value = value[part]
        return True, value

    def _match(self, place: str, row: Row) -> None:
        self._renames = {}
        for name in self.names:
            alike = [column for column in row if fold(column) == fold(name) and column not in self.names]
            if name not in row and len(alike) > 1:
                raise SetupError(f"{place}: the columns {alike} could each be {name!r}. Rename one.")
            if name not in row and alike:
                self._renames.setdefault(alike[0], name)
        renamed = {self._renames.get(name, name): value for name, value in row.items()}
        found = f"Its columns are: {', '.join(row) or 'none'}."
        if self.data.prompt_template is None:
            field, inputs = "prompt_field", [self.data.prompt_field]
        else:
            field, inputs = "prompt_template", [name for name in self.placeholders if name in renamed]
        if not inputs:
            raise SetupError(
                f"{place}: `prompt_template` names no column. {found} Put one in braces.",
                f"{self.key}.{field}",
            )
        if added := [name for name in inputs if self.inputs and name not in self.inputs]:
            raise SetupError(f"{place} has the column {added[0]!r}, which the first row lacks. Add it there.")
        absent = [(field, name) for name in self.inputs or inputs if name not in renamed]
        if self.needs_answer and not self._answer(renamed)[0]:
            absent.append(("answer_field", self.data.answer_field))
        for field, name in absent:
            raise SetupError(
                f"{place}: no column {name!r}. {found} Add it, or name one of these in `{field}`.",
                f"{self.key}.{field}",
            )
        if not self.inputs:
            self.inputs = inputs
            self._warn_of_slips(renamed)

    def _warn_of_slips(self, row: Row) -> None:
        data, key = self.data, self.key
        if data.answer_field != "answer" and not self._answer(row)[0]:
            log.warning("%s.answer_field: no column %r, so rewards see no answer", key, data.answer_field)
        if data.prompt_template is None:
            return
        if data.answer_field in self.inputs:
            log.warning("%s.prompt_template: {%s} shows the model the answer", key, data.answer_field)
        if data.prompt_field not in self.inputs and (data.prompt_field != "prompt" or "prompt" in row):
            log.warning("%s.prompt_template leaves out the prompt's column, {%s}", key, data.prompt_field)
        for name in self.placeholders:
            if name not in row and (close := difflib.get_close_matches(name, row, 1, 0.8)):
                log.warning("%s.prompt_template: {%s} is no column; did you mean {%s}?", key, name, close[0])

    def _conversation(self, place: str, value: Any) -> list[Message]:
        try:
            if isinstance(value, str) and _MESSAGES_AS_TEXT.match(value):
                value = _parse_messages(value)
            if not isinstance(value, list | dict | bytes) or value == []:
                return [{"role": "user", "content": "" if value == [] else _text(value)}]
            if not isinstance(value, list):
                raise ValueError("it is neither text nor a list")
            messages = [_message(message) for message in value]
            if not any(message["role"] == "user" for message in messages):
                raise ValueError("no message has the role `user`")
            if messages[-1]["role"] == "assistant":
                raise ValueError("it ends with the assistant's reply, which is the model's to write")
        except (ValueError, SyntaxError, TypeError) as error:
            raise SetupError(
                f"{place}: {self.data.prompt_field!r} is not a prompt: {error}. "
                'Give text, or messages such as [{"role": "user", "content": "..."}].',
                f"{self.key}.prompt_field",
            ) from error
        return messages


def _parse_messages(text: str) -> Any:
    """A table's cell holds messages as JSON or, from pandas, as a Python literal."""
    try:
        return json.loads(text)
    except ValueError:
        # NumPy prints an array, which is how pandas holds Parquet's lists, with line breaks for commas.
        return ast.literal_eval(re.sub(r"\}\n +\{", "}, {", text))


def _message(value: Any) -> Message:
    if not isinstance(value, dict) or not isinstance(value.get("role"), str):
        raise ValueError("a message has no `role`")
    # Parquet gives each message every key that any message has, as null.
    message = {name: item for name, item in value.items() if item is not None}
    if "content" not in value and "tool_calls" not in value:
        raise ValueError("a message has no `content`")
    content = message.get("content")
    if isinstance(content, list):
        if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in content):
            raise ValueError("a message holds more than text")
        content = "".join(part["text"] for part in content)
    return message | {"content": _text(content)}


def _text(value: Any) -> str:
    if isinstance(value, str):
        return value
    if value is None or value != value:  # NaN is how pandas writes an empty cell.
        return ""
    if isinstance(value, list | dict | bool):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)
