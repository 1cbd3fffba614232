"""One YAML file to a tree. It works from the parser's events, so limits apply before anything expands."""

import copy
import re
from pathlib import Path
from typing import Any, NoReturn

import yaml

from forge_rl.config.origin import Key, Place, Problem, RecipeError
from forge_rl.config.tree import Node
from forge_rl.system.text import encoding_of

MAX_BYTES = 256 * 1024
MAX_VALUES = 5000
MAX_DEPTH = 20

_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "seq", "map")}
_LATEX_AS_ESCAPE = re.compile(r"(?<!\\)(?:\\\\)*(\\(?:[abefv][a-z]+|text|times|right))")
# libyaml accepts a tab after a colon or a value, as YAML does; the pure-Python parser does not.
_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)


def read_file(path: Path, problems: list[Problem], notes: list[str]) -> Node:
    """Adds to `problems` what leaves the rest readable, and raises what does not."""
    text = _decode(path, notes).removesuffix("\x1a")  # DOS editors end a file with Ctrl-Z
    text = re.sub(r"\r\n?", "\n", text)
    try:
        return _Builder(path, text, problems).document()
    except yaml.MarkedYAMLError as error:
        _refuse(*_explain_syntax(path, text, error))
    except yaml.YAMLError:
        found = yaml.reader.Reader.NON_PRINTABLE.search(text)
        line = text.count("\n", 0, found.start()) + 1 if found else None
        _refuse(Place(path, line), "holds a control character. Remove it, and save the file as UTF-8 text.")


def _refuse(place: Place, message: str) -> NoReturn:
    raise RecipeError([Problem(place, (), message)]) from None


def _decode(path: Path, notes: list[str]) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        _refuse(Place(path), f"cannot be read: {error.strerror}. Check the path and its permissions.")
    if len(data) > MAX_BYTES:
        _refuse(
            Place(path), f"is over {MAX_BYTES // 1024} KiB, the limit for a recipe. Put data in `data.path`."
        )
    encoding = encoding_of(data)
    if not encoding.startswith("utf"):
        notes.append(f"{path} is not UTF-8, and was read as {encoding}. If that is wrong, save it as UTF-8.")
    try:
        return data.decode(encoding)
    except UnicodeDecodeError:
        _refuse(Place(path), "is not text in a known encoding. Save it as UTF-8.")


def _explain_syntax(path: Path, text: str, error: yaml.MarkedYAMLError) -> tuple[Place, str]:
    lines = text.split("\n")
    marks = [min(mark.line, len(lines) - 1) for mark in (error.problem_mark, error.context_mark) if mark]
    place = Place(path, marks[0] + 1 if marks else None)
    if marks and re.match(r" *\t", lines[marks[0]]):
        return place, "is indented with a tab, which YAML forbids. Indent with spaces."
    for number, line in enumerate(lines[: place.line], start=1):
        if line.startswith("```"):
            return Place(path, number), "is a Markdown code fence, not YAML. Remove the ``` lines."
        if re.match(r"[ -]*\w+:\xa0", line):
            return Place(path, number), "has a non-breaking space after its key. Retype it as a plain space."
    context = f" ({error.context} from line {marks[-1] + 1})" if error.context and marks else ""
    return place, (
        f"is not valid YAML: {error.problem}{context}. Check the indentation, and put text that has "
        "`: `, brackets or backslashes in single quotes."
    )


class _Builder:
    def __init__(self, path: Path, text: str, problems: list[Problem]) -> None:
        self.path, self.text, self.problems = path, text, problems
        self.events = yaml.parse(text, Loader=_LOADER)
        self.anchors: dict[str, Node] = {}
        self.values = 0

    def document(self) -> Node:
        roots = []
        for event in self.events:
            if isinstance(event, yaml.NodeEvent) and not (root := self.node(event, ())).is_null:
                roots.append(root)
        if not roots:
            _refuse(Place(self.path, 1), "is empty. A recipe needs `compile`, `model`, `data` and `rewards`.")
        if len(roots) > 1:
            _refuse(roots[1].place, "starts a second YAML document. Keep one recipe in a file.")
        if not isinstance(roots[0].value, dict):
            _refuse(roots[0].place, "is not a recipe. Write `key: value` lines, such as `compile: true`.")
        return roots[0]

    def count(self, key: Key, place: Place) -> None:
        self.values += 1
        if self.values > MAX_VALUES:
            _refuse(place, f"holds over {MAX_VALUES} keys and values, with aliases expanded. Use fewer.")
        if len(key) > MAX_DEPTH:
            _refuse(place, f"is nested over {MAX_DEPTH} levels deep. Flatten it.")

    def node(self, event: Any, key: Key) -> Node:
        place = Place(self.path, event.start_mark.line + 1)
        if isinstance(event, yaml.AliasEvent):
            return self.alias(str(event.anchor), key, place)
        self.count(key, place)
        if event.tag and event.tag not in _TAGS:
            self.problems.append(
                Problem(place, key, f"has the tag {event.tag}. Remove it, or quote the text.")
            )
        if isinstance(event, yaml.ScalarEvent):
            node = self.scalar(event, key, place)
        elif isinstance(event, yaml.SequenceStartEvent):
            items: list[Node] = []
            while not isinstance(item := next(self.events), yaml.SequenceEndEvent):
                items.append(self.node(item, (*key, len(items))))
            node = Node(items, place)
        else:
            node = Node(self.mapping(key), place)
        if event.anchor:
            self.anchors[event.anchor] = node
        return node

    def alias(self, name: str, key: Key, place: Place) -> Node:
        if name not in self.anchors:
            _refuse(place, f"`*{name}` needs a complete `&{name}` above it. If it is text, quote it.")
        for inner, _ in self.anchors[name].walk(key):
            self.count(inner, place)
        return copy.deepcopy(self.anchors[name])

    def scalar(self, event: Any, key: Key, place: Place) -> Node:
        written = self.text[event.start_mark.index : event.end_mark.index]
        if event.style == '"' and (latex := _LATEX_AS_ESCAPE.search(written)):
            message = f"in double quotes, {latex[1]} begins with a control character. Use single quotes."
            self.problems.append(Problem(place, key, message))
        return Node(event.value, place, quoted=bool(event.style) or str(event.tag).endswith(":str"))

    def mapping(self, key: Key) -> dict[str, Node]:
        own: dict[str, Node] = {}
        merged: dict[str, Node] = {}
        while not isinstance(event := next(self.events), yaml.MappingEndEvent):
            label = self.node(event, (*key, "?"))
            name = label.value
            if not isinstance(name, str):
                _refuse(label.place, "has a list or mapping as a key. If it is text, quote it.")
            if name[:1].isspace() and not label.quoted:
                _refuse(label.place, "is indented with non-breaking spaces. Retype them as plain spaces.")
            child = self.node(next(self.events), (*key, name))
            child.place = label.place
            if name == "<<" and not label.quoted:
                for source in child.value if isinstance(child.value, list) else [child]:
                    if not isinstance(source.value, dict):
                        _refuse(label.place, "`<<` merges mappings only. Give it the alias of one.")
                    merged = source.entries | merged
            elif name in own:
                message = f"is given twice, first on line {own[name].place.line}. Keep one."
                self.problems.append(Problem(label.place, (*key, name), message))
            else:
                own[name] = child
        return merged | own
