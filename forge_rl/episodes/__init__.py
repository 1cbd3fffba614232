"""Episodes of several turns, with tools or an environment, on any generator."""

from forge_rl.episodes.generator import Episodes

__all__ = ["Episodes"]
