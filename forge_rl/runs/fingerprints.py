"""Telling whether the files that a recipe names are still those that a run began with."""

import ast
import json
import os
import sys
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib.machinery import PathFinder
from pathlib import Path

from forge_rl.config import Config
from forge_rl.models.loading import commit_of, reading
from forge_rl.models.revision import pinned
from forge_rl.system import python_objects
from forge_rl.system.files import checksum


def model_files(name: str, key: str = "model") -> dict[str, int] | None:
    """The checksums of a model's config and weights, by file. A model on the hub has a commit instead."""
    if not (folder := Path(name)).is_dir():
        return None
    files = sorted(folder.glob("*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))
    with reading(name, key), ThreadPoolExecutor(8) as threads:
        settings = json.loads((folder / "config.json").read_bytes())
        settings.pop("transformers_version", None)  # saving the same model again changes it
        sums = dict(zip((file.name for file in files), threads.map(checksum, files), strict=True))
    return {"config.json": zlib.crc32(json.dumps(settings, sort_keys=True).encode())} | sums


def scoring(config: Config) -> dict[str, str]:
    """A fingerprint of each file, function and model on which a score depends."""
    found = _of_code(_scoring_specs(config))
    for index, reward in enumerate(config.rewards):
        if reward.model:
            key = f"rewards.{index}.model"
            found[reward.model] = pinned(reward.model, key=key).commit or str(model_files(reward.model, key))
    if teacher := config.algorithm.teacher:
        found[teacher] = commit_of(teacher) or str(model_files(teacher, "algorithm.teacher"))
    return found


def learning(config: Config) -> dict[str, str]:
    """The same for the user's own advantage and loss."""
    return _of_code([config.algorithm.advantage_function, config.algorithm.loss_function])


def code(config: Config) -> dict[str, str]:
    """The same for all of the user's code, without reading any model."""
    return _of_code(_scoring_specs(config)) | learning(config)


def _scoring_specs(config: Config) -> list[str | None]:
    specs = [reward.function for reward in config.rewards]
    if config.episodes is not None:
        specs += [*config.episodes.tools, config.episodes.environment, config.episodes.agent]
    return specs


def _of_code(specs: list[str | None]) -> dict[str, str]:
    found: dict[str, str] = {}
    for spec in filter(None, specs):
        source = spec.rpartition(":")[0]
        if spec.startswith(python_objects.FUNCTION):
            found |= python_objects.given.fingerprints.get(spec, {})
        elif file := Path(source) if source.endswith(".py") else _file_of(source):
            depth = 0 if source.endswith(".py") else source.count(".") + (file.name == "__init__.py")
            found |= {str(path): str(checksum(path)) for path in _with_imports(file, file.parents[depth])}
    return found


def _file_of(module: str) -> Path | None:
    """Without importing it, since users' code runs in workers."""
    folders, origin = [*sys.path, str(Path.cwd())], None
    for part in module.split("."):
        if (spec := PathFinder.find_spec(part, folders)) is None:
            return None
        folders, origin = list(spec.submodule_search_locations or ()), spec.origin
    return Path(origin) if origin else None


def _with_imports(file: Path, root: Path) -> list[Path]:
    """The file, and those under `root` that it imports, directly or not. A library's are left out."""
    files = [file] if file.is_file() else []
    if {"site-packages", "dist-packages"}.isdisjoint(root.parts):
        for each in files:  # which grows meanwhile
            files += [path for path in dict.fromkeys(_imported(each, root)) if path not in files]
    return files


def _imported(file: Path, root: Path) -> Iterator[Path]:
    """The files of the modules and packages that `file` names in its imports."""
    try:
        tree = ast.parse(file.read_bytes())
    except (OSError, SyntaxError, ValueError):  # importing it reports that
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            folder = root
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            folder = Path(os.path.normpath(file / ("../" * node.level))) if node.level else root
            names = [f"{node.module or ''}.{alias.name}".lstrip(".") for alias in node.names]
        else:
            continue
        for parts in (name.split(".") for name in names if not name.startswith("forge_rl")):
            for module in (folder.joinpath(*parts[: end + 1]) for end in range(len(parts))):
                yield from filter(Path.is_file, [module.with_suffix(".py"), module / "__init__.py"])
