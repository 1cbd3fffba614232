"""Starting a command, waiting on it, and leaving none of its processes behind."""

import os
import secrets
import subprocess
import time
from contextlib import contextmanager, suppress

import psutil


def own_processes(mark):
    """All that inherited our mark, even those that have lost their parent."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("TEST_MARK") == mark and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def until(condition, seconds=120, pause=0.1):
    deadline = time.monotonic() + seconds
    while not (result := condition()) and time.monotonic() < deadline:
        time.sleep(pause)
    return result


@contextmanager
def started(command, folder, **environment):
    """A process in `folder`, with `log` and `family`. Whatever is left of that family is killed."""
    folder.mkdir(exist_ok=True)
    mark, log = secrets.token_hex(8), folder / "log"
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("RAY_AUTH")}
    # Ray's workers overwrite their environment with their title, unless told not to.
    environment = inherited | {"TEST_MARK": mark, "SPT_NOENV": "1"} | environment
    with log.open("w") as file:
        process = subprocess.Popen(command, cwd=folder, env=environment, stdout=file, stderr=file)
    process.log, process.family = log.read_text, lambda: own_processes(mark)
    try:
        yield process
    finally:
        for member in process.family():
            with suppress(psutil.Error):
                member.kill()
        process.wait()
