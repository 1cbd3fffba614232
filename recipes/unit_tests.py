"""The reward function of code.yaml. It limits time and memory, and nothing else: it is no sandbox."""

import contextlib
import ctypes
import re
import secrets
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

import forge_rl

_PR_SET_CHILD_SUBREAPER = 36
_LIMITS = """\
import resource
for kind, limit in (resource.RLIMIT_AS, {memory}), (resource.RLIMIT_FSIZE, 2**24), (resource.RLIMIT_CORE, 0):
    resource.setrlimit(kind, (limit, limit))
open("started", "x")
"""


def unit_tests(sample: forge_rl.Sample, seconds: float = 5, megabytes: int = 1024) -> bool:
    """Whether the response's last block of code passes every test in the row's `test_list`."""
    answer = sample.response
    blocks = re.findall(r"```(\w*)[ \t]*\n(.*?)```", answer, re.DOTALL)
    code = [answer, *(text for kind, text in blocks if kind.lower() in ("", "py", "python", "python3"))][-1]
    if not (isinstance(listed := sample.row["test_list"], list) and listed):
        raise ValueError("`test_list` must be a list of tests. Keep the data in JSONL or Parquet.")
    tests = "\n".join([sample.row.get("test_setup_code") or "", *listed])
    # An exit status of 0 proves nothing, as the code may exit before the tests.
    proof = secrets.token_hex(8)
    program = _LIMITS.format(memory=megabytes * 2**20) + (
        f"names = {{'__name__': 'solution'}}\nexec({code!r}, names)\nexec({tests!r}, names)\n"
        f"open('{proof}', 'x')"
    )
    if psutil.LINUX:  # so that a process stays ours when its parent ends
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    others = set(psutil.Process().children(recursive=True))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                subprocess.run(
                    [sys.executable, "-I", "-"],
                    input=program.encode(),
                    cwd=folder,
                    env={"OMP_NUM_THREADS": "1"},  # none of your tokens and keys
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    timeout=seconds,
                    start_new_session=True,
                )
        finally:
            while left := set(psutil.Process().children(recursive=True)) - others:
                for process in left:
                    with contextlib.suppress(psutil.Error):
                        process.kill()
                psutil.wait_procs(list(left), timeout=1)
        if not Path(folder, "started").exists():
            raise RuntimeError("Python did not start within the limits. Raise `seconds` or `megabytes`.")
        return Path(folder, proof).exists()
