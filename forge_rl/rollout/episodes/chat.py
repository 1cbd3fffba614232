"""What the model's chat template puts between two of its turns, and how it writes a tool call.

A template may rewrite earlier turns, as Qwen3's drops their thinking. So the real conversation is never
rendered again: replies are rendered after a stand-in turn, and only what follows that turn is used.
"""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from forge_rl.errors import SetupError
from forge_rl.models.thinking import split_thinking
from forge_rl.records import Message
from forge_rl.rollout.replies import thought_formats

_MARK, _NAME, _ID = "9f3aMARK", "stand_in_tool", "call00001"
_QUESTION = {"role": "user", "content": "Hello."}
_ANSWER = {"role": "assistant", "content": _MARK}
_CALL = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"type": "function", "id": _ID, "function": {"name": _NAME, "arguments": {"x": _MARK}}}],
}


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]
    fault: str | None = None  # why it cannot be read

    def in_message(self) -> dict[str, Any]:
        """As an entry of a message's `tool_calls`, in the form that chat templates take."""
        return {"type": "function", "function": {"name": self.name, "arguments": self.arguments}}


class Chat:
    def __init__(
        self, tokenizer: Any, ends: Collection[int], tools: Sequence[Any], variables: Mapping[str, Any]
    ) -> None:
        self._tokenizer, self._ends, self._tools, self._variables = tokenizer, ends, list(tools), variables
        special = sorted((t.content for t in tokenizer.added_tokens_decoder.values() if t.special), key=len)
        self._special = re.compile("|".join(map(re.escape, reversed(special))) or r"(?!)")
        self._end = re.compile("|".join(re.escape(tokenizer.decode([end])) for end in ends) or r"(?!)")
        self._parses = bool(getattr(tokenizer, "response_template", None))
        self._thought_formats = thought_formats(tokenizer)
        self._opener, self._arguments_key = "", "arguments"
        try:
            if tools:
                self._learn_calls()
            self.between([{"role": "tool" if tools else "user", "content": "1", "name": _NAME}], 0)
        except Exception as error:  # A template is the model's own code, and may raise anything.
            raise SetupError(
                f"The model's chat template cannot be used for {'tools' if tools else 'several turns'}: "
                f"{error}. Name a model that was made for them.",
                "episodes",
            ) from error

    def as_reply(self, text: str, limit: int) -> str:
        """At most `limit` tokens, none of which is special: a reply must not be able to end its turn."""
        text = self._special.sub(lambda token: f"{token[0][0]} {token[0][1:]}", text[: 100 * limit])
        text = text.encode(errors="replace").decode()
        ids = self._encode(text)
        return text if len(ids) <= limit else self._tokenizer.decode(ids[:limit]) + "..."

    def between(self, replies: Sequence[Message], last_token: int) -> list[int]:
        """The tokens from the end of the model's turn to the start of its next."""
        if not self._tokenizer.chat_template:
            return self._encode("".join(f"\n\n{reply['content']}" for reply in replies) + "\n\n")
        to_tools = replies[0]["role"] == "tool"
        replies = [reply | {"tool_call_id": _ID} for reply in replies] if to_tools else replies
        messages = [_QUESTION, _CALL if to_tools else _ANSWER, *replies]
        listed = {"tools": self._tools} if self._tools else {}
        _, mark, text = self._render(messages, True, **listed).partition(_MARK)
        end = self._end.search(text)
        if not mark or (to_tools and not end):
            raise ValueError("it does not show where a turn ends")
        ids = self._encode(text[end.start() :] if to_tools and end else text)
        # The model has written its own end, unless a stop text ended its turn.
        own = next((i + 1 for i, token in enumerate(ids[:2]) if token in self._ends), 0)
        return ids[own:] if last_token in self._ends else ids

    def calls(self, prompt: Sequence[int], turn: Sequence[int], prefix: str = "") -> list[ToolCall]:
        """`prefix` is the start of the turn that the prompt holds."""
        if not self._tools:
            return []
        if self._parses:
            try:
                message = self._tokenizer.parse_response(list(turn), prefix=list(prompt), tools=self._tools)
                return [self._read(call.get("function", call)) for call in message.get("tool_calls") or ()]
            except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
                return [ToolCall("", {}, str(error).partition("\n")[0])]
        # A call that the model only thinks of is not made.
        text = split_thinking(prefix + self._tokenizer.decode(list(turn)), self._thought_formats).response
        if self._opener:
            pieces = text.split(self._opener)[1:]
        else:
            pieces = [text] if (text := self._special.sub("", text).strip()).startswith("{") else []
        return [call for piece in pieces for call in self._parse(piece)]

    def _parse(self, text: str) -> list[ToolCall]:
        try:
            value = json.JSONDecoder().raw_decode(text.lstrip())[0]
        except (ValueError, RecursionError) as error:
            return [ToolCall("", {}, f"it is not valid JSON ({getattr(error, 'msg', 'too deep')})")]
        return [self._read(each) for each in (value if isinstance(value, list) and value else [value])]

    def _read(self, value: Any) -> ToolCall:
        if isinstance(value, dict) and isinstance(value.get("name"), str):
            arguments = value.get(self._arguments_key, value.get("arguments", {}))
            if isinstance(arguments, dict):
                return ToolCall(value["name"], arguments)
        return ToolCall(
            "", {}, f'it must be an object with a "name", and an object of "{self._arguments_key}"'
        )

    def _learn_calls(self) -> None:
        """From how the template writes a call of its own."""
        if not self._tokenizer.chat_template:
            raise ValueError("there is none")
        listed = self._render([_QUESTION], True, tools=self._tools)
        if any(tool.get("function", tool)["name"] not in listed for tool in self._tools):
            raise ValueError("it does not list them")
        text = self._render([_QUESTION, _CALL], False)
        if self._parses:
            return
        if not (call := re.search(rf'\{{\s*"name":\s*"{_NAME}",\s*"(\w+)":\s*\{{', text)):
            raise ValueError("it does not write calls as JSON, and the tokenizer has no `response_template`")
        tag = re.search(r"(<[^<>\s]+>|\[[A-Z_]+\])\s*\[?\s*$", text[: call.start()])
        self._arguments_key = call[1]
        if tag and tag[1] not in self._render([_QUESTION, _ANSWER], False):
            self._opener = tag[1]

    def _render(self, messages: Sequence[Message], prompt: bool, **extra: Any) -> str:
        arguments = {"tokenize": False, "add_generation_prompt": prompt, **self._variables, **extra}
        return str(self._tokenizer.apply_chat_template(list(messages), **arguments))

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])
