"""Telling credentials from settings, by their names and shapes, and taking them out of text."""

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from urllib.parse import quote, quote_plus, unquote

HIDDEN = "(hidden credential)"

Span = tuple[int, int]

# These match a name as `_words` spells it, such as `x_api_key`.
_SURE_NAME = re.compile(
    r"api_?(key|token)|pass(word|wd|phrase)|authorization|(^|_)(cookie|credential|jwt|bearer)$"
    r"|(secret|access|private|subscription|license|account|auth)_?key"
    r"|(access|auth|bearer|refresh|session|security|hf|hub)_?token|(api|app|client)_?secret"
)
_LIKELY_NAME = re.compile(r"(key|token|secret|credential)s?$|(^|_)(auth|pass|pat|(?<=_)pwd|sig|signature)$")
_POSSIBLE_NAME = re.compile(r"(^|_)(key|token|secret|auth|headers?|cookies)(_|$)")
_OTHER_NAME = re.compile(
    r"_(path|file|dir|name|url|uri|mode|type|sock|field|column|env|var|length|pattern|prompt)$"
    r"|(answer|gold|label|prompt|question|reward|score|sort|cache|primary|column|field|row|data)_keys?$"
    r"|(^|_)(eos|bos|pad|unk|sep|stop|start|end|special|think|max|min|new)_tokens?$"
)

_PLACEHOLDERS = {"", "none", "null", "empty", "dummy", "unused", "not-needed", "true", "false"}
_WORD = re.compile(r"[A-Z]?[a-z]{1,12}|[A-Z]{1,12}|[-+]?\d{1,12}(\.\d+)?(e[-+]?\d+)?")
_MARK = re.compile(r"\$\{[^{}]*\}|" + re.escape(HIDDEN))
_SHORTEST = 6  # characters. A shorter value would also be found inside other text

_URL_USER = re.compile(r"://(?P<user>[^\s/?#:]*)(?::(?P<password>[^\s/]+))?@")
_URL_PARAMETER = re.compile(r"[?&;](?P<name>[\w.-]+)=(?P<value>[^\s&#'\"]+)")
_ASSIGNMENT = re.compile(
    r"""(?<![\w-])(?=(?P<name>[\w-]+)['"]?\s*[:=]\s*(?P<quote>['"])?(?:(?:Bearer|Basic|Token) )?"""
    r"""(?P<value>(?(quote)[^'"]+|[^\s&;,`'"\\()\[\]{}]+)))"""
)
_SCHEME = re.compile(r"\A(?:Bearer|Basic|Token) +(?P<value>\S+)\s*\Z")
_ISSUED = re.compile(
    r"(?<![\w-])(?P<value>(?:sk-|hf_|gh[pousr]_|github_pat_|glpat-|xox[abp]-|AKIA|AIza)[\w-]{16,}"
    r"|eyJ[\w-]+\.[\w-]+\.[\w-]+)"
)
_WEBHOOK = re.compile(r"https://(?:hooks\.[\w.]+|[\w.]+/api/webhooks)/(?P<value>[\w/-]{16,})")


def is_credential(name: str, value: str) -> bool:
    """Whether a value is a credential as a whole. `name` is its key, header, parameter or variable."""
    words = _words(name)
    if value.lower() in _PLACEHOLDERS or _MARK.search(value) or _OTHER_NAME.search(words):
        return False
    if _SURE_NAME.search(words):
        return True
    if _LIKELY_NAME.search(words):
        return not _is_setting(value)
    return bool(_POSSIBLE_NAME.search(words)) and looks_random(value)


def names_credential(name: str) -> bool:
    """Whether the name alone says that its value is a credential."""
    words = _words(name)
    return bool(_SURE_NAME.search(words)) and not _OTHER_NAME.search(words)


def looks_random(text: str) -> bool:
    """Whether the text is one token, with a long run of mixed letters and digits."""
    runs = re.findall(r"[A-Za-z0-9]{16,}", text) if re.fullmatch(r"\w[\w+=:-]*", text) else []
    return any(not run.isalpha() and not run.isdigit() for run in runs)


def spans_in_text(text: str) -> list[Span]:
    """Where any text holds credentials: in URLs, and keys with the prefix of a known service."""
    spans = [found.span("value") for shape in (_ISSUED, _WEBHOOK) for found in shape.finditer(text)]
    for found in _URL_USER.finditer(text):
        if found["password"]:
            spans.append(found.span("password"))
        if looks_random(found["user"]):
            spans.append(found.span("user"))
    for found in _URL_PARAMETER.finditer(text):
        if is_credential(found["name"], found["value"]):
            spans.append(found.span("value"))
    return _tidied(spans, text)


def spans_in_value(name: str, text: str) -> list[Span]:
    """Where a named value holds credentials. It may be a header, JSON or a connection string."""
    if scheme := _SCHEME.match(text):
        if is_credential(name, scheme["value"]) or not _WORD.fullmatch(scheme["value"]):
            return _tidied([scheme.span("value")], text)
    elif is_credential(name, text.strip()):
        return [(len(text) - len(text.lstrip()), len(text.rstrip()))]
    assigned = (found for found in _ASSIGNMENT.finditer(text) if is_credential(found["name"], found["value"]))
    return _tidied([*spans_in_text(text), *(found.span("value") for found in assigned)], text)


def replaced(text: str, spans: list[Span], shown: Callable[[str], str] = lambda _: HIDDEN) -> str:
    """The text, with what `shown` gives for each span in that span's place."""
    for start, end in reversed(spans):
        text = text[:start] + shown(text[start:end]) + text[end:]
    return text


def hide_in_argument(argument: str) -> str:
    """An override or an option, such as `judge.api_key=...`, without its credentials."""
    key, equals, value = argument.partition("=")
    if not equals:
        return replaced(argument, spans_in_value("", argument))
    return f"{key}={replaced(value, spans_in_value(key.rpartition('.')[2], value))}"


def in_environment() -> dict[str, str]:
    """The credentials in this process's environment variables, each with what is shown in its place."""
    found = {}
    for name, value in os.environ.copy().items():
        for start, end in spans_in_value(name, value):
            if (start, end) == (0, len(value)):
                found[value] = f"${{oc.env:{name}}}"
            else:
                found.setdefault(value[start:end], HIDDEN)
    return found


class Redactor:
    """Replaces known credentials in text, however they are quoted."""

    def __init__(self, shown: Mapping[str, str]) -> None:
        self._shown = dict(pair for text, mark in shown.items() for pair in _spellings(text, mark))
        self._longest_first = sorted(self._shown, key=len, reverse=True)

    def __call__(self, text: str) -> str:
        # Substring search is several times faster than a regular expression, and most text holds none.
        if not (present := [each for each in self._longest_first if each in text]):
            return text
        return re.sub("|".join(map(re.escape, present)), lambda found: self._shown[found[0]], text)


def hide_in_error(text: str) -> str:
    """An error's text without the credentials of this process's environment, or any that show as such."""
    text = Redactor(in_environment())(text)
    return replaced(text, spans_in_text(text))


def _words(name: str) -> str:
    """`X-ApiKey-2` becomes `x_api_key`."""
    split = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)
    return re.sub(r"[\W_]+", "_", split).lower().rstrip("0123456789_").lstrip("_")


def _is_setting(value: str) -> bool:
    """Whether a value under a name such as `key` or `token` is a word, a column, a marker or a path."""
    if len(value) < _SHORTEST or re.fullmatch(r"<.*>|\[\w+\]|[~.]?/[\w./-]*|[\w.-]+/[\w.-]+|.*://.*", value):
        return not any(map(looks_random, value.split("/")))
    return all(_WORD.fullmatch(part) for part in re.split(r"[_.]", value))


def _tidied(spans: list[Span], text: str) -> list[Span]:
    """In order, with overlaps joined, and without what already stands for a credential."""
    marks = [found.span() for found in _MARK.finditer(text)]
    joined: list[Span] = []
    for start, end in sorted(spans):
        if any(first < end and start < last for first, last in marks):
            continue
        if joined and start < joined[-1][1]:
            joined[-1] = joined[-1][0], max(end, joined[-1][1])
        else:
            joined.append((start, end))
    return joined


def _spellings(text: str, shown: str) -> Iterator[tuple[str, str]]:
    """Each way in which a message may quote a credential, and what takes its place."""
    if len(text) < _SHORTEST or _WORD.fullmatch(text):
        # A password such as `postgres` is also a word, so it is only replaced where it is used as one.
        yield f":{text}@", f":{shown}@"
        if len(text) >= _SHORTEST:
            for lead in ("key=", "token=", "password=", "Bearer "):
                yield lead + text, lead + shown
        return
    in_urls = [encode(text, safe="", errors="surrogateescape") for encode in (quote, quote_plus)]
    cut_short = repr(text)[1:80].rstrip("'\"")  # as the schema's errors quote a value of the wrong type
    for spelling in (text, repr(text)[1:-1], json.dumps(text)[1:-1], unquote(text), cut_short, *in_urls):
        yield spelling, shown
