"""Which `Chat` carries on from a prompt. Sets of data, and even rows, have template settings of their own."""

import contextlib
import copy
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from typing import Any

from forge_rl.config import Config
from forge_rl.data.chat_templates import with_fixed_date
from forge_rl.episodes.chat import Chat
from forge_rl.errors import SetupError
from forge_rl.records import Prompt

MAX_KEPT = 1024  # as every row may list other tools


class Chats:
    def __init__(
        self,
        config: Config,
        tokenizer: Any,
        ends: Collection[int],
        tools: Sequence[Any],
        now: datetime | None,
    ) -> None:
        """Checks the template with the settings of each set. `tools` are the schemas of `episodes.tools`."""
        self._tokenizer, self._ends, self._tools = copy.copy(tokenizer), ends, tools
        if now is not None and tokenizer.chat_template:
            template = tokenizer.get_chat_template(tools=list(tools) or None)
            self._tokenizer.chat_template = with_fixed_date(template, now)
        self._kept: dict[str, Chat] = {}
        for data in [*config.data.training_sets().values(), *config.eval_sets().values()]:
            self._build(tools, data.chat_template_kwargs)

    def of(self, prompt: Prompt) -> Chat:
        key = repr((prompt.source, prompt.chat_template_kwargs, prompt.tools))
        if key not in self._kept:
            if len(self._kept) == MAX_KEPT:
                self._kept.clear()
            self._kept[key] = self._for_row(prompt)
        return self._kept[key]

    def _for_row(self, prompt: Prompt) -> Chat:
        if prompt.tools and not self._tools:
            # Calls of a row's tools go to the environment as text, so a model's form of them may be unknown.
            with contextlib.suppress(SetupError):
                return self._build(prompt.tools, prompt.chat_template_kwargs)
        return self._build(self._tools, prompt.chat_template_kwargs)

    def _build(self, tools: Sequence[Any], variables: Mapping[str, Any]) -> Chat:
        return Chat(self._tokenizer, self._ends, tools, variables)
