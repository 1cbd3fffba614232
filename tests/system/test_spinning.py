import subprocess
import sys

import pytest

# The times that threads have waited are made up. The threads that are counted are OpenMP's own.
SCRIPT = """
import itertools, os, time, psutil, torch
from forge_rl.system import spinning

def await_threads(count):
    while psutil.Process().num_threads() != count:
        time.sleep(0.01)

torch.set_num_threads(2)
os.sched_getaffinity = lambda _: range(4)  # so three more teams are needed to outnumber the cores
torch.ones(2**16).neg_()
spinning._INTERVAL, spinning._seconds_waited = 0.01, lambda: 1.0
spinning.spin_only_while_quiet(torch.device("cpu"))
quiet = psutil.Process().num_threads()
spinning._seconds_waited = itertools.count().__next__
await_threads(quiet + 6)
spinning._seconds_waited = lambda: 1.0
await_threads(quiet)
print("back")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it counts the threads of GNU's OpenMP")
def test_spare_teams_live_as_long_as_threads_wait_for_a_core(monkeypatch):
    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
    assert subprocess.check_output([sys.executable, "-c", SCRIPT], text=True, timeout=120) == "back\n"
