"""Values from `${oc.env:...}` that may be credentials. They are stored and shown as that expression."""

import copy
import json
import os
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from typing import Any
from urllib.parse import quote

from forge_rl.config.nested import Key, at, map_texts, texts_in

# Keys, at any depth, below which all is free-form or names a service.
_PLACES = {"args", "task_args", "vllm", "chat_template_kwargs", "api_key", "url", "mlflow"}
_VARIABLE = re.compile(r"oc\.env\s*:\s*['\"]?(\w+)")
_CREDENTIAL_NAME = re.compile(r"(^|[_-]|api)key$|token$|secret|password|credential|authorization", re.I)
_SHORTEST = 6  # characters. A shorter value would also be found inside ordinary words and numbers
HIDDEN = "(hidden)"


def is_free_form(key: Key) -> bool:
    return not _PLACES.isdisjoint(key)


def is_secret(key: Key, expression: str, value: object) -> bool:
    """Whether `expression`, which is written at `key` and gave `value`, makes a secret."""
    if "oc.env" not in expression:
        return False
    return is_free_form(key) or isinstance(value, dict | list) or "://" in str(value)


class Secrets:
    """Those of one recipe."""

    def __init__(self) -> None:
        self._by_key: dict[Key, tuple[str, Any]] = {}  # the expression, and its value
        self._by_text: dict[str, str] = {}  # each spelling of a value, and what is shown in its place

    def __iter__(self) -> Iterator[Key]:
        return iter(self._by_key)

    def add(self, key: Key, expression: str, value: Any) -> None:
        self._by_key[key] = expression, copy.deepcopy(value)
        if "oc.env" in expression and isinstance(value, dict | list):
            for _, text in texts_in(value):
                self._add_text(text, expression)
        # A message may quote the variable without the text around it, as in `Bearer ${oc.env:KEY}`.
        for name in _VARIABLE.findall(expression):
            self._add_text(os.environ.get(name, ""), f"${{oc.env:{name}}}")

    def _add_text(self, text: str, shown: str) -> None:
        text = text.strip()
        if len(text) >= _SHORTEST:
            in_url = quote(text, safe="", errors="surrogateescape")
            cut_short = repr(text)[1:80]  # as the schema's errors quote a value of the wrong type
            spellings = text, repr(text)[1:-1], json.dumps(text)[1:-1], in_url, cut_short.rstrip("'\"")
            self._by_text |= dict.fromkeys(spellings, shown)

    def conceal(self, recipe: dict[str, Any], literal: Callable[[str], str] = str) -> dict[str, Any]:
        """A copy of `recipe` with each secret's expression. All other text goes through `literal`."""
        concealed: dict[str, Any] = map_texts(recipe, literal)
        for key, (expression, value) in self._by_key.items():
            with suppress(LookupError, TypeError):  # a copy of a config may have lost the key
                # The schema adds defaults to a mapping, so only a plain value can be told to have changed.
                if at(recipe, key) == value or isinstance(at(recipe, key), dict | list):
                    at(concealed, key[:-1])[key[-1]] = expression
        return concealed

    def reveal(self, recipe: Any) -> Any:
        """A stored recipe, with the value of each expression that this recipe has too."""
        values = dict(self._by_key.values())
        return map_texts(recipe, lambda text: values.get(text, text))

    def redact(self, value: Any) -> Any:
        """Text, or lists and mappings of it, with an expression wherever a secret's value is quoted."""
        if not self._by_text:
            return value
        longest_first = re.compile("|".join(map(re.escape, sorted(self._by_text, key=len, reverse=True))))
        return map_texts(value, lambda text: longest_first.sub(lambda found: self._by_text[found[0]], text))

    def redact_error(self, error: BaseException) -> None:
        """In place, and with its causes, since a traceback prints those too."""
        seen: list[BaseException] = []
        link: BaseException | None = error
        while link is not None and link not in seen:
            seen.append(link)
            link.args = tuple(self.redact(part) if isinstance(part, str) else part for part in link.args)
            link = link.__cause__ or link.__context__


def written_out(recipe: dict[str, Any]) -> Iterator[Key]:
    """The keys of a stored recipe that look like credentials, and hold no expression."""
    for key, text in texts_in(recipe):
        looks_secret = _CREDENTIAL_NAME.search(str(key[-1])) and re.fullmatch(r"[\w-]{16,}", text)
        if is_free_form(key) and "${" not in text and (looks_secret or re.search(r"://[^/@]+:[^/@]+@", text)):
            yield key


def hide_suspects(recipe: dict[str, Any], secret_names: Collection[str | int]) -> dict[str, Any]:
    """For showing a recipe of format 1, which holds values and does not say where they came from.

    Free-form text is hidden if it is the value of an environment variable, or if its key has the name
    of a credential or one of `secret_names`.
    """
    hidden, environment = copy.deepcopy(recipe), set(os.environ.values())
    for key, text in texts_in(recipe):
        named = key[-1] in secret_names or _CREDENTIAL_NAME.search(str(key[-1]))
        if is_free_form(key) and (named or (len(text) >= _SHORTEST and text in environment)):
            at(hidden, key[:-1])[key[-1]] = HIDDEN
    return hidden
