"""Scoring completions: the built-in rewards and users' functions."""

from forge_rl.rewards.equality import math_equal

__all__ = ["math_equal"]
