import subprocess
import sys

from benchmarks.__main__ import parse
from benchmarks.launch import ROOT
from benchmarks.plan import plan


def test_the_cold_start_leads_and_the_main_comparisons_follow():
    names = [job.name for job in plan(parse([]), "cpu")]
    assert names[:3] == ["warm-up/cold", "warm-up/warm", "steps/gsm8k/torch"]
    assert names.index("steps/long-completion/trl") < names.index("steps/long-prompt/torch-eager")
    assert [name for name in names if "fp32" in name] == ["steps/gsm8k/trl-fp32"]


def test_vllm_has_its_own_environment_only_on_a_cpu():
    options = parse(["--parts", "steps", "--workloads", "gsm8k", "--contenders", "vllm"])
    assert [job.environment for d in ("cpu", "cuda") for job in plan(options, d)] == [".venv-vllm", ".venv"]


def test_the_launcher_stays_small_because_workers_inherit_its_peak_memory():
    code = "import sys, benchmarks.__main__; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)
