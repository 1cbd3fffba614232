"""The `compile` flag: checking that it can be honoured, applying it, and observing what it did."""

from forge_rl.compilation.flag import Compiler
from forge_rl.compilation.role import Role

__all__ = ["Compiler", "Role"]
