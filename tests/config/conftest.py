from pathlib import Path

import pytest

from forge_rl.config import load_config
from forge_rl.errors import SetupError

REQUIRED = {
    "compile": "true",
    "model": "org/model",
    "data": "{task: arithmetic}",
    "rewards": "[{builtin: math}]",
}


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes a file under a fresh working folder."""
    monkeypatch.chdir(tmp_path)

    def write(name, content=""):
        path = Path(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.fixture
def recipe(write):
    """Writes `text`, followed by the required keys that it lacks."""

    def recipe(text="", name="r.yaml"):
        rest = [f"{key}: {value}" for key, value in REQUIRED.items() if f"\n{key}:" not in f"\n{text}"]
        return write(name, "\n".join([text, *rest, ""]))

    return recipe


@pytest.fixture
def refusal():
    """The lines of the error that a recipe must raise."""

    def refusal(path, *overrides):
        with pytest.raises(SetupError) as caught:
            load_config(path, overrides)
        return str(caught.value).splitlines()

    return refusal
