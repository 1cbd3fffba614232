"""These tests run on a simulated GPU, each in a fork of this process: `make test-cuda`."""

from importlib import import_module

import pytest

# The simulation has to come first. The others are here so that no fork imports them again.
for name in ("tests.cuda.simulation", "tests.cuda.jobs", "transformers.models.qwen3.modeling_qwen3"):
    import_module(name)


def pytest_collection_modifyitems(config, items):
    for item in items:
        item.add_marker(pytest.mark.forked)
