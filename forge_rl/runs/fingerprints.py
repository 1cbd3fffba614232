"""Telling whether the files that a recipe names are still those that a run began with."""

import json
import re
import sys
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.machinery import PathFinder
from pathlib import Path

from forge_rl.config import Config
from forge_rl.models.loading import commit_of, reading
from forge_rl.models.revision import pinned
from forge_rl.system import python_objects
from forge_rl.system.files import checksum

_IMPORT = re.compile(rb"^[ \t]*(?:from|import)[ \t]+([\w.]+)", re.MULTILINE)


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


def code(config: Config) -> dict[str, str]:
    """A fingerprint of each Python file, reward model and teacher that the recipe names."""
    specs = [reward.function for reward in config.rewards]
    specs += [config.algorithm.advantage_function, config.algorithm.loss_function]
    if config.episodes is not None:
        specs += [*config.episodes.tools, config.episodes.environment, config.episodes.agent]
    found = dict(python_objects.given.fingerprints)
    for spec in filter(None, specs):
        source = spec.rpartition(":")[0]
        if file := Path(source) if source.endswith(".py") else _file_of(source):
            found |= {str(path): str(checksum(path)) for path in _with_siblings(file, set())}
    for index, reward in enumerate(config.rewards):
        if reward.model:
            key = f"rewards.{index}.model"
            found[reward.model] = pinned(reward.model, key=key).commit or str(model_files(reward.model, key))
    if teacher := config.algorithm.teacher:
        found[teacher] = commit_of(teacher) or str(model_files(teacher, "algorithm.teacher"))
    return found


def _file_of(module: str) -> Path | None:
    """Without importing it, since users' code runs in workers."""
    folders, origin = [*sys.path, str(Path.cwd())], None
    for part in module.split("."):
        if (spec := PathFinder.find_spec(part, folders)) is None:
            return None
        folders, origin = list(spec.submodule_search_locations or ()), spec.origin
    return Path(origin) if origin else None


def _with_siblings(file: Path, seen: set[Path]) -> Iterator[Path]:
    """The file, and those in its folder that it imports."""
    with suppress(OSError):  # most imports are not files there
        imported = _IMPORT.findall(file.read_bytes())
        seen.add(file)
        yield file
        for name in imported:
            if (sibling := file.parent / f"{name.decode().replace('.', '/').strip('/')}.py") not in seen:
                yield from _with_siblings(sibling, seen)
