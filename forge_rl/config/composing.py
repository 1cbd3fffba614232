"""Finding a recipe, merging it over its `defaults:`, and the rule on who states `compile`."""

import os
from collections.abc import Callable
from pathlib import Path
from types import NoneType

from forge_rl.config import keys
from forge_rl.config.origin import Key, Place, Problem, RecipeError
from forge_rl.config.reading import read_file
from forge_rl.config.sections import SOURCE_KEYS
from forge_rl.config.tree import Node
from forge_rl.config.values import BOOLEANS

MAX_FILES = 32
SUFFIXES = (".yaml", ".yml")


def bundled_recipes() -> dict[str, Path]:
    package = Path(__file__).parents[1]
    root = package / "bundled" if (package / "bundled").is_dir() else package.parent
    return {
        path.stem: path for name in ("configs", "recipes") for path in sorted((root / name).glob("*.yaml"))
    }


def is_fragment(path: Path) -> bool:
    return path.name.startswith("_")


def find_recipe(name: str, asker: Place | None = None) -> Path:
    """The file or bundled recipe called `name`, by a `defaults:` entry or else on the command line."""
    parent = asker.file if asker else None
    written = os.path.expanduser(name.replace("\\", "/") if asker else name)  # noqa: PTH111 (never raises)
    base = str((parent.parent if parent else Path()) / written)
    found = [Path(base + end) for end in ("", *SUFFIXES) if os.path.exists(base + end)]  # noqa: PTH110
    bundled = bundled_recipes()
    # A user's qwen3_8b.yaml may build on the bundled qwen3_8b.
    found = [path for path in found if not path.is_dir() and not (path == parent and name in bundled)]
    if found:
        short = Path(os.path.normpath(found[0]))  # another file, where `..` follows a link
        return short if short.resolve() == found[0].resolve() else found[0]
    if path := bundled.get(name.removesuffix(".yaml")):
        return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
    names = [stem for stem, path in bundled.items() if not is_fragment(path)]
    remedy = keys.suggest(Path(name).stem, names) or f" Bundled recipes: {', '.join(names)}."
    message = f"there is no recipe file {base}, and no bundled recipe of that name.{remedy}"
    raise RecipeError([Problem(asker or Place(Path(name)), ("defaults",) if asker else (), message)])


def compose(path: Path, problems: list[Problem], notes: list[str], root: Node | None = None) -> Node:
    """`path` over everything that it includes. A file that is reached twice is merged the first time only."""
    layers: dict[Path, Node] = {}

    def include(file: Path, chain: list[Path]) -> None:
        layer = root if root and len(chain) == 1 else read_file(file, problems, notes)
        if is_fragment(file) and (flag := layer.entries.pop("compile", None)):
            message = "a fragment may not set it. Move it to each recipe that includes this file."
            problems.append(Problem(flag.place, ("compile",), message))
        for entry in _defaults(layer):
            found = find_recipe(str(entry.value), entry.place)
            if found.resolve() in [parent.resolve() for parent in chain]:
                cycle = " -> ".join(parent.name for parent in [*chain, found])
                raise _bad_default(entry, f"these files form a cycle: {cycle}. Remove one entry.")
            if found.resolve() not in layers:
                if len(layers) + len(chain) >= MAX_FILES:
                    raise _bad_default(entry, f"a recipe may be made of {MAX_FILES} files. Merge some.")
                include(found, [*chain, found])
        layers[file.resolve()] = layer

    include(path, [path])
    if not is_fragment(path):
        problems += check_flag(layers[path.resolve()])
    tree = Node({}, Place(path, 1))
    for layer in layers.values():
        inherited = source_of(tree)
        written = {id(node) for _, node in layer.walk()}
        tree = merge(tree, layer)
        if inherited:
            notes += drop_inherited_source(tree, lambda node: id(node) in written)  # noqa: B023 (used at once)
    return tree


def _bad_default(entry: Node, message: str) -> RecipeError:
    return RecipeError([Problem(entry.place, ("defaults",), message)])


def _defaults(layer: Node) -> list[Node]:
    node = layer.entries.pop("defaults", None)
    if node is None or node.is_null:
        return []
    entries = node.value if isinstance(node.value, list) else [node]
    if entries and entries[-1].value == "_self_":  # Hydra's way to say what always holds here
        entries = entries[:-1]
    for entry in entries:
        if entry.value == "_self_":
            raise _bad_default(entry, "the including file always wins. Remove `_self_`.")
        if not isinstance(entry.value, str) or entry.is_null:
            raise _bad_default(entry, "there are no config groups. Make each entry a path or a bundled name.")
    return entries


def check_flag(root: Node) -> list[Problem]:
    flag = root.get("compile")
    if flag is None:
        message = (
            "is missing. Write `compile: true` or `compile: false` at the top level of this file; "
            "it has no default, and neither `defaults:` nor an override can supply it."
        )
        return [Problem(root.place, ("compile",), message)]
    if flag.quoted or str(flag.value).lower() not in BOOLEANS:
        return [Problem(flag.place, ("compile",), "must be `true` or `false`, without quotes.")]
    return []


def merge(base: Node | None, layer: Node, key: Key = ()) -> Node:
    """Mappings merge, and all else replaces. `{}` empties a free-form mapping, which merging never could."""
    if base is None or not isinstance(base.value, dict):
        return layer
    if layer.value == "" and layer.is_null and NoneType not in keys.expected(key):
        return base  # a heading whose keys are all commented out
    if not isinstance(layer.value, dict) or (not layer.value and keys.holds(key, dict)):
        return layer
    merged = {name: merge(base.value.get(name), child, (*key, name)) for name, child in layer.value.items()}
    return Node(base.value | merged, layer.place)


def source_of(tree: Node) -> list[Node]:
    return [node for name in ("path", "task") if (node := tree.get("data", name)) and not node.is_null]


def drop_inherited_source(tree: Node, is_new: Callable[[Node], bool]) -> list[str]:
    """Where a new value names the data, removes what described the old data, and returns a note on it."""
    source = next(filter(is_new, source_of(tree)), None)
    if source is None:
        return []
    dropped = []
    data = tree.entries["data"].entries
    for name in SOURCE_KEYS:
        if name in data and not is_new(data[name]) and not data.pop(name).is_null:
            dropped.append(f"data.{name}")
    for parent in keys.OVERLAYS:
        sets = tree.get(*parent)
        for name, overlay in list(sets.entries.items()) if sets else []:
            own_source = any(not node.is_null for key, node in overlay.children() if key in ("path", "task"))
            if sets and not own_source and not any(is_new(node) for _, node in overlay.walk()):
                del sets.entries[name]
                dropped.append(".".join([*parent, name]))
    if not dropped:
        return []
    return [f"{source.place} names other data, so these inherited keys are dropped: {', '.join(dropped)}."]
