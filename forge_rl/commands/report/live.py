"""Keeping a run's report fresh while it trains."""

import logging
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from forge_rl.commands.report.writing import write_report
from forge_rl.system.signals import interrupted

log = logging.getLogger(__name__)

REFRESH_SECONDS = 60
# Its input is a pipe that closes if the run is killed. It then ends too, and writes no outdated page later.
_WRITE = """
import os, sys, threading

def end_with_the_run():
    os.read(0, 1)
    os._exit(1)

threading.Thread(target=end_with_the_run, daemon=True).start()
os.nice(19)
sys.path[:] = sys.argv[2:]
from forge_rl.commands.report import write_report
write_report(sys.argv[1:2])
"""


class _Refresher:
    """Drawing takes seconds, so another process does it, and training does not wait."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._due = folder, 0.0
        self._process: subprocess.Popen[bytes] | None = None

    def refresh(self) -> None:
        if time.monotonic() < self._due or (self._process and self._process.poll() is None):
            return
        self.stop()
        self._due = time.monotonic() + REFRESH_SECONDS
        command = [sys.executable, "-c", _WRITE, str(self._folder), *map(str, sys.path)]
        with suppress(OSError):  # the last report, which this process writes, says what is wrong
            self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.DEVNULL)

    def stop(self) -> None:
        if self._process is not None:
            with self._process:  # leaving closes the pipe and waits
                self._process.kill()


@contextmanager
def live_report(folder: Path) -> Iterator[Callable[[], None]]:
    """Gives what to call after each step. The report is also written as the run ends, unless in a hurry."""
    refresher, hurried = _Refresher(folder), False
    try:
        yield refresher.refresh
    except BaseException as error:
        hurried = interrupted() or not isinstance(error, Exception)
        raise
    finally:
        refresher.stop()
        try:
            if not hurried:
                log.info("report: %s", write_report([folder]))
        except Exception as error:  # the training is saved, whatever went wrong here
            log.warning("The run has ended, but `forge-rl report` failed on it: %s", error)
