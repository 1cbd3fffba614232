"""A recipe's way in: compose, override, type, interpolate, validate. And its way back out."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import yaml

from forge_rl.config.composing import compose, find_recipe, is_fragment
from forge_rl.config.interpolation import interpolate
from forge_rl.config.origin import Origin, Place, Problem, RecipeError, dotted
from forge_rl.config.overrides import apply_overrides
from forge_rl.config.schema import Config
from forge_rl.config.secrets import Secrets
from forge_rl.config.tree import Node
from forge_rl.config.validation import validate
from forge_rl.config.values import escape, guess, to_values


def load_config(path: str | os.PathLike[str], overrides: Iterable[str] = ()) -> Config:
    """The recipe in a file, or the bundled one of that name. A `SetupError` lists all its problems."""
    file = find_recipe(os.fspath(path))
    if is_fragment(file):
        message = "is a fragment, as its name starts with `_`. Run a recipe that has it in `defaults:`."
        raise RecipeError([Problem(Place(file), (), message)])
    config = check_recipe(file, [overrides] if isinstance(overrides, str) else overrides)
    assert config is not None
    return config


def check_recipe(
    file: Path, overrides: Iterable[str] = (), need_environment: bool = True, root: Node | None = None
) -> Config | None:
    """Raises every problem. None is a sound recipe with values that an absent environment would give.

    `root` stands in for what the file holds.
    """
    problems: list[Problem] = []
    notes: list[str] = []
    config, secrets = None, Secrets()
    try:
        tree = compose(file, problems, notes, root)
        apply_overrides(tree, overrides, problems, notes)
        values = to_values(tree, problems)
        unknown = interpolate(values, tree, problems, secrets, need_environment)
        config = validate(values, tree, problems, unknown)
    except RecipeError as error:
        problems += error.problems
    if problems:
        raise RecipeError(replace(problem, message=secrets.redact(problem.message)) for problem in problems)
    if config is not None:
        places = {dotted(key): node.place for key, node in tree.walk()}
        config._origin = Origin(file.stem, tuple(notes), places, secrets)
    return config


class _Dumper(yaml.SafeDumper):
    # The reader takes "\b" and its like for LaTeX in the wrong quotes; without these they are written "\x08".
    ESCAPE_REPLACEMENTS: ClassVar[dict[str, str]] = {"\n": "n", '"': '"', "\\": "\\"}  # type: ignore[misc]

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        style = None
        if guess(text) is not text or text == "???" or Node(text, Place()).is_null:
            style = "'"
        if not text.isprintable():
            style = '"'
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


_Dumper.add_representer(str, _Dumper.represent_text)


def dump_config(config: Config) -> str:
    """The resolved recipe with every default, as YAML that loads back equal from any folder.

    A secret stays the expression that gave it.
    """
    values = config.origin.secrets.conceal(config.model_dump(), literal=escape)
    return yaml.dump(values, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=2**30)


def stored_recipe(config: Config) -> dict[str, Any]:
    """The same for JSON: what a run stores, compares and sends to a tracker."""
    return config.origin.secrets.conceal(config.model_dump(mode="json"))
