"""The `compile` flag: checking that it can be honoured, applying it, and observing what it did."""

from forge_rl.compilation.flag import Compiler
from forge_rl.compilation.scope import CompileScope

__all__ = ["CompileScope", "Compiler"]
