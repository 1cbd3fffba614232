"""These tests run on a simulated GPU, each in a fork of this process: `make test-cuda`."""

from importlib import import_module

import pytest

# The simulation has to come first. The others are here so that no fork imports them again.
for name in ("tests.cuda.simulation", "tests.cuda.jobs", "transformers.models.qwen3.modeling_qwen3"):
    import_module(name)


@pytest.fixture(autouse=True)
def main_memory_of_a_gpu_node(monkeypatch):
    """So that no plan depends on the machine that runs the tests."""
    monkeypatch.setattr("forge_rl.system.hardware.main_memory_bytes", lambda: 2**40)


def pytest_collection_modifyitems(config, items):
    for item in items:
        item.add_marker(pytest.mark.forked)
