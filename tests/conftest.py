import functools
import gc
import logging
import os
import tempfile

import pytest

from tests import isolation

os.environ |= {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1", "WANDB_ERROR_REPORTING": "false"}
collect_ignore = ["cuda"]  # `make test-cuda` names it


@pytest.hookimpl(tryfirst=True)
def pytest_collection_finish(session):
    # Tracing allocates so much that the collector would keep walking all that torch has imported.
    gc.freeze()
    gc.set_threshold(50_000)
    config = session.config
    if not any(item.get_closest_marker("cluster") for item in session.items):
        return
    if hasattr(config, "workerinput"):
        raise pytest.UsageError("Tests that start Ray cannot run under xdist. Use `make test-cluster`.")
    if not isolation.is_isolated():
        if any(item.get_closest_marker("slow") for item in session.items):
            from huggingface_hub import snapshot_download

            files = ["*.json", "*.txt", "model.safetensors"]
            snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=files)
        with config.pluginmanager.getplugin("capturemanager").global_and_fixture_disabled():
            isolation.restart_isolated()
    home = tempfile.TemporaryDirectory()
    config.add_cleanup(home.cleanup)
    isolation.prepare(home.name)


@pytest.fixture(autouse=True)
def no_compiler_trace(monkeypatch):
    """pytest gives this logger a handler, upon which the compiler writes out every graph."""
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "handlers", [])
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "propagate", True)
    monkeypatch.setattr(logging.getLogger("torch.__trace"), "disabled", True)


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    """The folder of a tiny saved model, by kind and settings. Tests must not write to it."""
    from tests import tiny

    return functools.cache(lambda kind="qwen3", **s: tiny.save(tmp_path_factory.mktemp(kind), kind, **s))


@pytest.fixture
def aot_eager(monkeypatch):
    """Real tracing, guards and autograd graphs, without Inductor's seconds of code generation."""
    monkeypatch.setattr("forge_rl.compilation.flag.BACKEND", "aot_eager")
