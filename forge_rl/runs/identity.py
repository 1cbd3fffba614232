"""`run.json`: what makes a folder a run's, and whether a recipe may go on with that run."""

import json
import secrets
import shlex
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from forge_rl.config import Config
from forge_rl.errors import SetupError
from forge_rl.runs.checkpoints import newest_first
from forge_rl.runs.storage import FORMAT_VERSION, write_json

FILE = "run.json"

# A key, or a section, that changes how a run is carried out or watched, and not what it learns.
MAY_CHANGE = (
    *("steps", "compile", "cluster", "checkpoint", "logging", "profile", "output_dir"),
    *(f"eval.{name}" for name in ("every", "limit", "sets", "samples", "temperature")),
    "episodes.concurrency",
    *("trainer.row_tokens", "trainer.activation_checkpointing", "rollout.max_logprob_gap"),
    *(f"rollout.vllm.{name}" for name in ("gpu_memory_utilization", "kv_cache_memory_bytes")),
    *(f"rollout.vllm.{name}" for name in ("max_num_seqs", "max_num_batched_tokens")),
)


@dataclass
class Identity:
    recipe: dict[str, Any]
    data: str | None = None  # a digest of the training prompts
    precision: str = "auto"  # what the run computes in
    finished: int | None = None  # the last step, once all of it is written
    wandb_id: str = field(default_factory=lambda: secrets.token_hex(8))
    release: str | None = None  # of forge_rl, at the latest start
    format: int = FORMAT_VERSION

    def write(self, folder: Path) -> None:
        write_json(folder / FILE, asdict(self))


def read(folder: Path, key: str) -> Identity:
    """`key` is where the recipe names the folder."""
    path = folder / FILE
    try:
        stored = json.loads(path.read_text(encoding="utf-8"))
        if stored["format"] > FORMAT_VERSION:
            raise SetupError(f"{path} is of format {stored['format']}. Upgrade forge_rl.", key)
        # Through the schema, so that a key that is newer than the run takes its default.
        return Identity(
            **stored | {"recipe": Config.model_validate(stored["recipe"]).model_dump(mode="json")}
        )
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise SetupError(
            f"{path} does not describe a run of forge_rl ({type(error).__name__}). Set {key} to another "
            "folder.",
            key,
        ) from error


def earlier_run(config: Config) -> Identity | None:
    """The run in `output_dir`, if there is one. Refuses a recipe that would not continue it."""
    if config.output_dir is None or not (path := Path(config.output_dir, FILE)).is_file():
        return None
    identity = read(path.parent, "output_dir")
    if changes := list(_changes(identity.recipe, config.model_dump(mode="json"))):
        listing = "".join(f"\n  {key}: {json.dumps(old)} -> {json.dumps(new)}" for key, old, new in changes)
        raise refusal(path.parent, f"was begun with another recipe:{listing}\nPut these back to resume it.")
    return identity


def refusal(folder: Path, cause: str) -> SetupError:
    remedy = "To start again, set output_dir to a new folder."
    if saved := [
        path for path in (folder / "model", *newest_first(folder)) if (path / "config.json").is_file()
    ]:
        newest = max(saved, key=lambda path: path.stat().st_mtime)
        override = shlex.quote(f"model={newest}")
        remedy = f"To start a new run from its weights, pass {override} and a new output_dir."
    return SetupError(f"The run in {folder} {cause} {remedy}", key="output_dir")


def _changes(old: Any, new: Any, key: str = "") -> Iterator[tuple[str, Any, Any]]:
    if old == new or key in MAY_CHANGE:
        return
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if isinstance(old, dict) and isinstance(new, dict):
        for name in old | new:
            yield from _changes(old.get(name), new.get(name), f"{key}.{name}".lstrip("."))
    else:
        yield key, old, new
