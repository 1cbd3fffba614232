"""Giving a run's memory back to the program that called it."""

import ctypes
import gc
import platform
from collections.abc import Callable
from typing import TypeVar

import torch

from forge_rl.errors import RunError, SetupError

T = TypeVar("T")


def releasing_memory(work: Callable[[], T]) -> T:
    """Call `work`, and then free the models and tensors that it has left behind."""
    try:
        return work()
    except (RunError, SetupError, KeyboardInterrupt) as error:
        # A notebook keeps the last error, and through its frames the models. A bug keeps them, for debugging.
        _drop_tracebacks(error)
        raise
    finally:
        # A module whose `forward` was replaced or compiled refers to itself, so only the collector frees it.
        # That runs by the count of objects and not by their size, so many runs could pass before it does.
        gc.collect()
        torch.cuda.empty_cache()
        if platform.libc_ver()[0] == "glibc":
            ctypes.CDLL(None).malloc_trim(0)  # `tune_allocator` has told it to keep what is freed


def _drop_tracebacks(error: BaseException) -> None:
    """Of an error and of its causes. Clearing their frames would leave the closures that those ran."""
    errors = [error]
    for each in errors:  # which grows meanwhile
        each.__traceback__ = None
        errors += [link for link in {each.__cause__, each.__context__} if link and link not in errors]
