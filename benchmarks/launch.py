"""Running one job in a process of its own.

This process must not import torch: on Linux a child's peak memory starts from its parent's.
"""

import json
import os
import shutil
import subprocess
import time
from collections.abc import Mapping
from pathlib import Path

from benchmarks.plan import Job
from benchmarks.records import Record, write_whole

ROOT = Path(__file__).resolve().parent.parent

_QUIET = {
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "WANDB_MODE": "disabled",
}


def cache_variables(folder: str) -> dict[str, str]:
    """Inductor keeps its precompiled headers in the temporary folder, wherever its cache is."""
    names = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "VLLM_CACHE_ROOT")
    return {name: str(Path(folder, name.lower())) for name in names} | {"TMPDIR": folder}


def launch(job: Job, output: Path, variables: Mapping[str, str]) -> Record:
    """What the worker measured, or `error`: one contender's failure must not cost the others' figures."""
    folder, python = output / "jobs" / job.name, ROOT / job.environment / "bin" / "python"
    if not python.exists():
        return {"error": f"{job.environment} is not installed. `make bench` installs it."}
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    write_whole(folder / "task.json", job.task | {"folder": str(folder), "launched": time.time()})
    with (folder / "log.txt").open("w") as log:
        status = subprocess.run(
            [python, "-m", f"benchmarks.workers.{job.worker}", folder],
            cwd=ROOT,
            env={**os.environ, **_QUIET, **variables},
            stdout=log,
            stderr=subprocess.STDOUT,
        ).returncode
    if (folder / "result.json").exists():
        result: Record = json.loads((folder / "result.json").read_text())
        return result
    lines = (folder / "log.txt").read_text(errors="replace").strip().splitlines() or ["no output"]
    cause = next((line for line in reversed(lines) if "Error" in line), lines[-1])
    return {"error": f"exit status {status}: {cause.strip()[:300]} (jobs/{job.name}/log.txt)"}
