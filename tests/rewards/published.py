"""TRL's wheel, for its reward functions and for the chat templates that it collects."""

import os
from pathlib import Path

import pytest

_INSTALLED = next((Path(__file__).parents[2] / ".venv-trl").glob("lib/*/site-packages/trl"), None)
# The variable names a folder into which `pip install --no-deps --target` has unpacked the wheel.
TRL = Path(folder, "trl") if (folder := os.environ.get("FORGE_RL_TEST_TRL")) else _INSTALLED
needs_trl = pytest.mark.skipif(TRL is None, reason="make test-trl installs TRL")
