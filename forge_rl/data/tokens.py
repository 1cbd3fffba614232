"""Turns conversations into token ids, with the beginning-of-sequence token exactly once."""

import logging
import re
from collections.abc import Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any

from forge_rl.data.chat_templates import with_fixed_date
from forge_rl.data.columns import Example
from forge_rl.data.table import Table
from forge_rl.errors import SetupError
from forge_rl.records import Prompt

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

log = logging.getLogger(__name__)

_OURS = ("messages", "tools", "add_generation_prompt")


class Encoder:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase", tools: Sequence[Any], now: datetime) -> None:
        """`tools` are JSON Schemas, for the chat template to list."""
        self._tokenizer: Any = tokenizer
        self._tools = list(tools) or None
        self._template = None
        if tokenizer.chat_template:
            self._template = with_fixed_date(tokenizer.get_chat_template(tools=self._tools), now)
        self._bos = self._tokenizer.bos_token_id
        # Many tokenizers name such a token although their models never start with it.
        self._adds_bos = self._tokenizer("a")["input_ids"][:1] == [self._bos]
        self._warned = False

    def __call__(self, table: Table, indices: list[int]) -> list[Prompt]:
        self._check_variables(table)
        examples = [table[index] for index in indices]
        texts = [self._render(example, table) for example in examples]
        # The tokenizer's own special tokens would repeat the template's, or end the prompt with EOS.
        encoded = self._tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"]
        return [
            Prompt(
                self._one_bos(ids),
                example.text,
                tuple(example.messages),
                example.answer,
                example.row,
                table.name,
                example.conversational,
                table.data.chat_template_kwargs,
            )
            for ids, example in zip(encoded, examples, strict=True)
        ]

    def _check_variables(self, table: Table) -> None:
        for name in table.data.chat_template_kwargs:
            if name in _OURS or not re.search(rf"\b{re.escape(name)}\b", str(self._tokenizer.chat_template)):
                cause = (
                    "forge-rl sets this"
                    if name in _OURS
                    else "The model has no chat template that reads this"
                )
                raise SetupError(f"{cause}. Remove it.", f"{table.key}.chat_template_kwargs.{name}")

    def _one_bos(self, ids: list[int]) -> tuple[int, ...]:
        start = next((index for index, token in enumerate(ids) if token != self._bos), len(ids))
        return (self._bos, *ids[start:]) if start or self._adds_bos else tuple(ids)

    def _render(self, example: Example, table: Table) -> str:
        messages = example.messages
        if not self._tokenizer.chat_template:
            if len(messages) > 1 and not self._warned:
                log.warning("The tokenizer has no chat template: messages are joined by blank lines")
                self._warned = True
            return "\n\n".join(message["content"] for message in messages)
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages,
                self._tools,
                chat_template=self._template,
                tokenize=False,
                add_generation_prompt=True,
                **table.data.chat_template_kwargs,
            )
            system = messages[0]["content"].strip() if messages[0]["role"] == "system" else ""
            # Some templates take switches such as /no_think out of it, so one word stands for the whole.
            words = [word for word in system.split() if not word.startswith("/")]
            if words and max(words, key=len) not in text:
                raise ValueError("it leaves out the system message")
        except Exception as error:  # A template is the model's own code, and may raise anything.
            roles = ", ".join(message["role"] for message in messages)
            raise SetupError(
                f"The model's chat template cannot take the prompt {example.text[:60]!r} ({roles}): {error}. "
                "Change the messages; a system prompt can move into `prompt_template`.",
                f"{table.key}.system_prompt" if table.data.system_prompt else table.source_key,
            ) from error
        return text
