"""Recipes: the schema, loading and lint. Nothing here imports torch or users' code."""

from forge_rl.config.loading import dump_config, load_config, stored_recipe
from forge_rl.config.origin import Origin
from forge_rl.config.schema import Config
from forge_rl.config.sections import (
    AlgorithmConfig,
    CheckpointConfig,
    ClusterConfig,
    DataConfig,
    EpisodesConfig,
    EvalConfig,
    LoggingConfig,
    LoraConfig,
    RewardConfig,
    RolloutConfig,
    TrainerConfig,
    TrainerLayout,
    WandbConfig,
)

__all__ = [
    "AlgorithmConfig",
    "CheckpointConfig",
    "ClusterConfig",
    "Config",
    "DataConfig",
    "EpisodesConfig",
    "EvalConfig",
    "LoggingConfig",
    "LoraConfig",
    "Origin",
    "RewardConfig",
    "RolloutConfig",
    "TrainerConfig",
    "TrainerLayout",
    "WandbConfig",
    "dump_config",
    "load_config",
    "stored_recipe",
]
