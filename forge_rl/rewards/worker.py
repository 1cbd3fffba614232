"""What runs in a reward function's process. The other end is process.py."""

import contextlib
import functools
import importlib
import importlib.util
import inspect
import math
import os
import reprlib
import select
import signal
import sys
import traceback
from collections.abc import Awaitable, Callable
from multiprocessing.connection import Connection
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import psutil

from forge_rl.errors import SetupError
from forge_rl.records import Sample
from forge_rl.rewards import process

if TYPE_CHECKING:
    import asyncio


def main() -> None:
    """Splits into a server and its guard. A thread could not guard a call that never releases the GIL."""
    line, parent = Connection(int(sys.argv[1])), int(sys.argv[2])
    del sys.argv[1:]
    os.set_inheritable(line.fileno(), False)
    if server := os.fork():
        line.close()
        _guard(server, parent)
    os.setpgid(0, 0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    process.caller = line
    with contextlib.suppress(EOFError, ConnectionError):
        _serve(line)


def _guard(server: int, parent: int) -> None:
    """Kills the server and its children once the parent writes to stdin or dies."""
    # A fork of the parent can hold the pipe open after its death.
    while os.getppid() == parent and not select.select([0], [], [], 0.5)[0]:
        pass
    # The tree has children that left the process group; the group has those whose own parent is gone.
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            child.kill()
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(server, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(server, 0)[1])
    os._exit(status if status >= 0 else 128 - status)


def _serve(line: Connection) -> None:
    spec, args = line.recv()
    try:
        function = _load(spec, args)
    except SetupError as error:
        line.send(("done", str(error)))
        return
    line.send(("done", None))
    while True:
        sample = line.recv()
        try:
            line.send(("done", _score(function, sample)))
        except process.CallError as error:
            line.send(("error", (error.summary, error.detail)))


def _load(spec: str, args: dict[str, Any]) -> Callable[[Sample], object]:
    source, _, name = spec.rpartition(":")
    if not source or not name:
        raise SetupError(f"{spec!r} names no function. Write `file.py:name` or `package.module:name`.")
    if source.endswith(".py") and not Path(source).is_file():
        raise SetupError(
            f"There is no file {Path(source).absolute()}. A relative path starts at the recipe that gives "
            "it, or at the working folder in an override."
        )
    try:
        module = _import(source)
    except (Exception, SystemExit) as error:
        raise SetupError(
            f"Importing {source} failed. Correct it, or install what it needs.\n{_traceback(error)}"
        ) from None
    function = getattr(module, name, None)
    if not callable(function):
        own = [
            key
            for key, value in vars(module).items()
            if inspect.isfunction(value) and value.__module__ == module.__name__
        ]
        raise SetupError(f"{source} has no function {name!r}. It defines: {', '.join(own) or 'none'}.")
    try:
        inspect.signature(function).bind(None, **args)
    except TypeError as error:
        call = ", ".join(["sample", *(f"{key}=..." for key in args)])
        raise SetupError(
            f"{spec} cannot be called as {name}({call}): {error}. A reward function takes one sample, "
            "and the entries of `args` as keyword arguments."
        ) from None
    except ValueError:
        pass  # a compiled function may have no signature to check
    return functools.partial(function, **args)


def _import(source: str) -> ModuleType:
    if not source.endswith(".py"):
        sys.path.append(str(Path.cwd()))  # `forge-rl` then finds what `python -m forge_rl.main` does
        return importlib.import_module(source)
    path = Path(source).absolute()
    sys.path.insert(0, str(path.parent))
    # Under its own name, siblings and pickle find it; but a file called math.py must not replace math.
    name = f"{path.stem}_reward" if path.stem in sys.modules else path.stem
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _score(function: Callable[[Sample], object], sample: Sample) -> float | None:
    try:
        result: Any = function(sample)
        if inspect.isawaitable(result):
            result = _await(result)
    except BaseException as error:  # sys.exit() and a cancelled task are failures like any other
        raise process.CallError(f"raised {type(error).__name__}", _traceback(error)) from None
    if result is None:
        return None
    with contextlib.suppress(Exception):
        # __float__ admits numpy's and torch's scalars; numpy's strings have it too.
        if hasattr(result, "__float__") and not isinstance(result, str | bytes) and math.isfinite(result):
            return float(result)
    raise process.CallError("returned neither a finite number nor None", reprlib.repr(result))


def _await(result: Awaitable[object]) -> object:
    return _event_loop().run_until_complete(result)


@functools.cache
def _event_loop() -> "asyncio.AbstractEventLoop":
    """One for all calls, because a client kept in a global is tied to the loop that first used it."""
    with process.off_the_clock():
        import asyncio

    return asyncio.new_event_loop()


def _traceback(error: BaseException) -> str:
    """Starts at the user's code."""
    report = traceback.TracebackException.from_exception(error)
    ours = (__file__, importlib.__file__, "<frozen importlib")
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(ours)]
    return "".join(report.format()).rstrip()
