"""What a run shows and leaves behind."""

from forge_rl.runs.console import console_logging
from forge_rl.runs.run import Run

__all__ = ["Run", "console_logging"]
