"""Command-line overrides: Hydra's grammar, applied against the schema and not against the file."""

import re
from collections.abc import Iterable
from typing import Any

from antlr4 import CommonTokenStream, InputStream  # type: ignore[import-untyped]
from hydra._internal.grammar.functions import Functions
from hydra.core.override_parser.overrides_visitor import HydraErrorListener, HydraOverrideVisitor
from hydra.core.override_parser.types import QuotedString
from hydra.errors import HydraException
from hydra.grammar.gen import OverrideLexer, OverrideParser

from forge_rl.config import keys
from forge_rl.config.composing import check_flag, drop_inherited_source, merge, source_of
from forge_rl.config.origin import Key, Place, Problem, RecipeError, dotted
from forge_rl.config.reading import MAX_DEPTH
from forge_rl.config.tree import Node


class _TextVisitor(HydraOverrideVisitor):
    """Leaves `1.10` and `true` as they were typed, for the schema to decide what they are."""

    def visitPrimitive(self, ctx: Any) -> Any:
        value = super().visitPrimitive(ctx)
        return value if isinstance(value, str | QuotedString) else ctx.getText().strip()


def apply_overrides(tree: Node, overrides: Iterable[str], problems: list[Problem], notes: list[str]) -> None:
    inherited = source_of(tree)
    for override in overrides:
        try:
            _apply(tree, override)
        except RecipeError as error:
            problems += error.problems
    if (flag := tree.get("compile")) and flag.place.override:
        problems += check_flag(tree)
    # All overrides count as one layer, so `data.split=dev data.path=x` keeps its split.
    if inherited:
        notes += drop_inherited_source(tree, lambda node: node.place.override is not None)


def _refusal(place: Place, key: Key, message: str) -> RecipeError:
    return RecipeError([Problem(place, key, message)])


def _apply(tree: Node, override: str) -> None:
    place = Place(override=override)
    match = re.fullmatch(r"(~|\+{0,2})([^\s=.]+(?:\.[^\s=.]+)*)(?:=(.*))?", override, re.DOTALL)
    if not match or (match[3] is None and match[1] != "~"):
        raise _refusal(place, (), "is not `key=value` or `~key`. Quote a value that has spaces.")
    key = _parse_key(match[2], tree, place)
    value = None if match[3] is None else _parse_value(match[3], key, place)
    if value is not None and match[1] != "~":
        _set(tree, key, value)
    else:
        _delete(tree, key, value, place)


def _parse_key(text: str, tree: Node, place: Place) -> Key:
    if text.count(".") > MAX_DEPTH:
        raise _refusal(place, (), f"is nested over {MAX_DEPTH} levels deep. Flatten it.")
    key: Key = ()
    for name in text.split("."):
        parent = tree.get(*key)
        items = parent.value if parent and isinstance(parent.value, list) else None
        if keys.holds(key, list) or (items is not None and keys.expected(key) == [Any]):
            size = len(items or ())
            if name not in map(str, range(size + 1)):
                raise _refusal(place, key, f"is a list of {size}. Index it from 0; {size} adds an entry.")
            key = (*key, int(name))
        else:
            key = (*key, name)
        # A wrong key in the file can still be deleted.
        if not keys.expected(key) and not (str(place.override).startswith("~") and tree.get(*key)):
            raise _refusal(place, key, keys.unknown(key))
    return key


def parse_as_typed(text: str) -> Any:
    """Hydra's `Override` for a value."""
    lexer = OverrideLexer.OverrideLexer(InputStream(f"key={text}"))
    parser: Any = OverrideParser.OverrideParser(CommonTokenStream(lexer))
    for stage in (lexer, parser):
        stage.removeErrorListeners()
        stage.addErrorListener(HydraErrorListener())
    return _TextVisitor(Functions()).visit(parser.override())


def _parse_value(text: str, key: Key, place: Place) -> Node:
    if not text.strip():
        return Node(text, place, quoted=True)
    try:
        parsed = parse_as_typed(text)
        node = None if parsed.is_sweep_override() else _to_node(parsed._value, place)
    except (HydraException, RecursionError):
        node = None
    # Hydra's grammar has no bare `=`, comma, brace or accent, all of which paths and prompts do have.
    if str in keys.expected(key) and (node is None or not isinstance(node.value, str)):
        return Node(text, place, quoted=True)
    if node is None and not re.search(r"^\s*[\[{'\"]|,", text):
        return Node(text, place, quoted=True)
    if node is None or any(len(inner) > MAX_DEPTH for inner, _ in node.walk(key)):
        remedy = """Give one value, `[a,b]` or `{k:v}`, with text in quotes: "rollout.stop=['</a>']"."""
        raise _refusal(
            place, key, f"cannot be parsed as one value. {remedy} For a sweep over several, add -m."
        )
    return node


def _to_node(value: object, place: Place) -> Node:
    if isinstance(value, dict):
        return Node({str(name): _to_node(item, place) for name, item in value.items()}, place)
    if isinstance(value, list):
        return Node([_to_node(item, place) for item in value], place)
    if isinstance(value, QuotedString):
        return Node(value.text, place, quoted=True)
    return Node(str(value), place)


def _set(tree: Node, key: Key, value: Node) -> None:
    node = tree
    for depth, name in enumerate(key):
        container = list if isinstance(name, int) else dict
        if not isinstance(node.value, container):
            if not node.is_null:
                message = f"`{dotted(key[:depth])}` has no keys to set at {node.place}. Override it whole."
                raise _refusal(value.place, key, message)
            node.value = container()
        child = node.get(name)
        child = merge(child, value, key) if depth == len(key) - 1 else child or Node("", value.place)
        if isinstance(node.value, list):
            node.value[int(name) : int(name) + 1] = [child]
        else:
            node.entries[str(name)] = child
        node = child


def _delete(tree: Node, key: Key, value: Node | None, place: Place) -> None:
    def texts(root: Node) -> dict[Key, str]:
        return {inner: node.value for inner, node in root.walk() if isinstance(node.value, str)}

    parent, node = tree.get(*key[:-1]), tree.get(*key)
    if key == ("compile",):
        raise _refusal(place, key, "cannot be removed. Use `compile=true` or `compile=false`.")
    if parent is None or node is None:
        if keys.section_at(key[:-1]) and value is None:
            return  # it has its default already
        raise _refusal(place, key, "is not in the recipe, so it cannot be removed. Check its name.")
    if value is not None and texts(value) != texts(node):
        raise _refusal(place, key, f"has another value at {node.place}. Use '~{dotted(key)}' alone.")
    if isinstance(parent.value, list):
        del parent.value[int(key[-1])]
    else:
        del parent.entries[str(key[-1])]
