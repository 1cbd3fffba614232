"""Optional dependencies, and the command that installs each."""

import importlib.util

from forge_rl.errors import SetupError


def is_installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def install_command(extra: str) -> str:
    return f'pip install ".[{extra}]" in the forge_rl checkout'


def require_extra(extra: str, module: str, key: str, otherwise: str) -> None:
    if not is_installed(module):
        remedy = f"Run {install_command(extra)}, or set {key}={otherwise}."
        raise SetupError(f"This needs {module}, which is not installed. {remedy}", key)
