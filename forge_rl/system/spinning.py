"""Letting OpenMP's idle threads spin on a quiet machine, and sleep on a busy one.

Waking a sleeping thread can take longer than a decode step's operation does. But beside another program, a
spinning thread takes the core from the thread that it waits for. GNU's OpenMP reads its policy only once. It
also stops spinning while it has more threads than cores, so spare teams of threads serve as the switch.
"""

import functools
import os
import threading
import time
from contextlib import suppress
from math import ceil
from pathlib import Path

import psutil
import torch

_INTERVAL = 0.25  # seconds
_BUSY_SHARE = 0.15  # of the time, for which our threads have waited for a core, and other programs have run
_CALM_INTERVALS = 8  # in a row, after which the machine counts as quiet again


@functools.cache
def spin_only_while_quiet(device: torch.device) -> None:
    """For the rest of the process. It changes no result, as the work is divided as before."""
    has_team = device.type == "cpu" and torch.get_num_threads() > 1
    if has_team and "OMP_WAIT_POLICY" not in os.environ and _seconds_waited():
        threading.Thread(target=_watch, name="spinning", daemon=True).start()


def _watch() -> None:
    # Each team adds all but one of its threads to OpenMP's count.
    teams = max(1, ceil(len(os.sched_getaffinity(0)) / (torch.get_num_threads() - 1)) - 1)
    while True:
        if _is_busy():
            calm = threading.Event()
            for _ in range(teams):
                threading.Thread(target=_hold_a_team, args=(calm,), name="spare team", daemon=True).start()
            while any(_is_busy() for _ in range(_CALM_INTERVALS)):
                pass
            calm.set()


def _hold_a_team(until: threading.Event) -> None:
    torch.ones(2**16).neg_()  # large enough to start this thread's team, which lives as long as it does
    until.wait()


def _is_busy() -> bool:
    """Our threads also wait for each other, as when rewards are scored. Then spinning is still quicker."""
    waited, others = _seconds_waited(), _seconds_of_others()
    time.sleep(_INTERVAL)
    return min(_seconds_waited() - waited, _seconds_of_others() - others) > _BUSY_SHARE * _INTERVAL


def _seconds_of_others() -> float:
    """The CPU time of all other processes."""
    machine = psutil.cpu_times()
    return float(machine.user + machine.nice + machine.system) - time.process_time()


def _seconds_waited() -> float:
    """By all of this process's threads, while they were ready to run. Only Linux tells."""
    total = 0
    for path in Path("/proc/self/task").glob("*/schedstat"):
        with suppress(OSError):  # the thread has ended
            total += int(path.read_text().split()[1])
    return total / 1e9
