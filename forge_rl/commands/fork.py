"""`forge-rl fork`: a run's own recipe with overrides, trained on from one of its checkpoints."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from forge_rl.commands.explaining import explained
from forge_rl.commands.train import train
from forge_rl.config import AlgorithmConfig, load_config
from forge_rl.config.sections.algorithm import PRESETS
from forge_rl.errors import SetupError
from forge_rl.runs import identity
from forge_rl.runs.earlier_defaults import with_defaults_of
from forge_rl.runs.forking import create_fork


def fork(run: str, step: int, overrides: Sequence[str]) -> None:
    parent = Path(run)
    stored = identity.read(parent)
    removals = [f"~algorithm.{key}" for key in _from_preset(stored.recipe["algorithm"])]
    config = with_defaults_of(stored, load_config(parent / "config.yaml", [*removals, *overrides]))
    place = config.origin.places.get("output_dir")
    if place is None or place.override is None or config.output_dir is None:
        raise SetupError("A fork needs a folder of its own. Add output_dir=..., naming a new one.")
    with explained(config):
        create_fork(parent, step, config)
    train(config)


def _from_preset(algorithm: dict[str, Any]) -> list[str]:
    """Return the keys that a stored recipe has from its method. Another `algorithm.name` brings its own."""
    preset = AlgorithmConfig.model_construct(**PRESETS.get(algorithm["name"], {}))
    keys = algorithm.keys() & {key for each in PRESETS.values() for key in each}
    return sorted(key for key in keys if algorithm[key] == getattr(preset, key))
