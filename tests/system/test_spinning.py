import itertools
import subprocess
import sys
from importlib.util import module_from_spec
from types import SimpleNamespace

import pytest

from forge_rl.system import spinning

# The times are made up. The threads that are counted are OpenMP's own.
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
spinning._seconds_of_others = itertools.count().__next__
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


@pytest.mark.parametrize(
    ("waited", "machine", "own", "busy"),
    [(1, 3, 2, True), (1, 2, 2, False), (0, 3, 2, False)],
    ids=["beside another program", "waiting for its own threads", "with cores to spare"],
)
def test_a_machine_is_busy_only_if_another_program_takes_our_cores(waited, machine, own, busy):
    # A copy of the module, since an earlier test's run may have left a thread that reads these clocks.
    copy = module_from_spec(spinning.__spec__)
    spinning.__spec__.loader.exec_module(copy)
    times = (SimpleNamespace(user=seconds, nice=0, system=0) for seconds in itertools.count(0, machine))
    copy.psutil = SimpleNamespace(cpu_times=times.__next__)
    copy.time = SimpleNamespace(sleep=lambda _: None, process_time=itertools.count(0, own).__next__)
    copy._seconds_waited = itertools.count(0, waited).__next__
    assert copy._is_busy() == busy
