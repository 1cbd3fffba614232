"""RL post-training of language models from one YAML recipe."""

from forge_rl.records import Sample

__all__ = ["Sample"]
