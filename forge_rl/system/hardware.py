"""Which device and number format a recipe gets on this machine."""

import ctypes
import os
import platform
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from forge_rl.errors import RunError, SetupError

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4  # from malloc.h
_OWN_CGROUPS, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_NVIDIA_DEVICE = Path("/dev/nvidiactl")
# How CUDA fails on a machine without a GPU, or with all of them hidden.
_NO_GPU = ("Found no NVIDIA driver", "No CUDA GPUs are available", "stub library")


def select_device(requested: str) -> torch.device:
    if requested == "cpu":
        return torch.device("cpu")
    with warnings.catch_warnings(action="ignore"):  # `driver_fault` says it better
        if torch.cuda.is_available():
            return torch.device("cuda")
    if fault := driver_fault():
        raise SetupError(f"{fault}\nTo run on the CPU, which is far slower, set device=cpu.", key="device")
    if requested == "cuda":
        raise SetupError(
            "This recipe needs a CUDA GPU, and PyTorch finds none. For a run that fits a laptop, use the "
            "quick start: python -m forge_rl.main --config smollm2_135m",
            key="device",
        )
    return torch.device("cpu")


def driver_fault() -> str | None:
    """Why PyTorch cannot use the NVIDIA GPU, if the machine seems to have one, and the remedy."""
    if not torch.backends.cuda.is_built():
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
        if _NVIDIA_DEVICE.exists() and not hidden:
            return "This machine has an NVIDIA GPU, but this PyTorch is built for CPUs. Install a CUDA build."
        return None
    try:
        torch.cuda.init()
    except RuntimeError as error:
        cause = str(error).strip().splitlines()[0].partition(" Please ")[0]
        if not any(words in cause for words in _NO_GPU):
            return (
                f"PyTorch, which is built for CUDA {torch.version.cuda}, cannot use the NVIDIA driver: "
                f"{cause} Install a driver for that CUDA (CUDA 13 needs 580 or later), or a PyTorch for the "
                "CUDA that nvidia-smi shows. After updating a driver, reboot."
            )
    return None


def check_card(device: torch.device) -> None:
    card = torch.cuda.get_device_properties(device)
    described = f"The {card.name} has compute capability {card.major}.{card.minor}"
    if card.major < 8:
        raise SetupError(
            f"{described}, and the attention kernels need 8.0 or later: an A100, an RTX 30 or a newer card. "
            "Use one, or set device=cpu.",
            key="device",
        )
    # Machine code (sm) runs on later cards of its own generation, and PTX (compute) on every later card.
    built = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    if built and not any(
        (int(major), int(minor)) <= (card.major, card.minor)
        and (kind == "compute" or int(major) == card.major)
        for kind, major, minor in built
    ):
        raise SetupError(
            f"{described}, for which PyTorch {torch.__version__} has no kernels. Install a build that "
            "has them, or set device=cpu.",
            key="device",
        )


def _memory_limits() -> Iterator[tuple[Path, int]]:
    """The control groups by which a container or a Slurm job limits this process, with their limits."""
    for line in _OWN_CGROUPS.read_text().splitlines() if _OWN_CGROUPS.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers in ("", "memory"):  # of version 2, and of version 1
            name, group = "memory.limit_in_bytes" if controllers else "memory.max", Path(path.lstrip("/"))
            for file in (_CGROUP_ROOT / controllers / folder / name for folder in (group, *group.parents)):
                if os.access(file, os.R_OK) and (text := file.read_text().strip()).isdecimal():
                    yield file.parent, int(text)


def main_memory_bytes() -> int:
    """The machine's, or less where a control group sets a limit."""
    return min([psutil.virtual_memory().total, *(limit for _, limit in _memory_limits())])


def free_memory_bytes() -> int:
    """What this process could still take. Cached files give way, so they count as free."""
    free = [psutil.virtual_memory().available]
    for group, limit in _memory_limits():
        with suppress(OSError):
            usage = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
            names = ("total_rss", "total_shmem") if "total_rss" in usage else ("anon", "shmem")
            free.append(limit - sum(int(usage.get(name, 0)) for name in names))
    return min(free)


def has_room(needed: int, free: int) -> bool:
    return needed <= 0.7 * free


class Hardware(NamedTuple):
    device: torch.device
    capacity_bytes: int
    bf16: bool  # natively: emulated, it is slower than fp32

    @classmethod
    def of(cls, device: torch.device) -> "Hardware":
        if device.type == "cuda":
            check_card(device)
            memory = torch.cuda.get_device_properties(device).total_memory
            return cls(device, memory, torch.cuda.is_bf16_supported(including_emulation=False))
        bf16 = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
        return cls(device, main_memory_bytes(), bf16)

    def compute_dtype(self, precision: str) -> torch.dtype:
        """With `fp8` that is bf16, even on a CPU that has to emulate it.

        One in 16 of a bf16 checkpoint's weights lies halfway between two FP8 values. Rounded from fp32,
        half of those would jump a whole FP8 step at the smallest update, all in the direction of that update.
        """
        bf16 = self.bf16 if precision == "auto" else precision != "fp32"
        return torch.bfloat16 if bf16 else torch.float32


def tune_allocator(device: torch.device, sharded: bool = False) -> None:
    """Have glibc reuse large blocks, as torch does on a GPU. It would map and zero each one afresh.

    A sharded trainer gives them back: kept, FSDP's buffers leave gaps that raise the peak unpredictably.
    """
    if device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        if sharded:
            mallopt(_M_MMAP_THRESHOLD, 2**20)
        else:
            mallopt(_M_MMAP_MAX, 0)
            mallopt(_M_TRIM_THRESHOLD, -1)


@contextmanager
def explain_out_of_memory() -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        # The CPU's allocator, NCCL and vLLM's allocator all raise a plain RuntimeError.
        says_so = re.search("can't allocate memory|out of memory", str(error), re.IGNORECASE)
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or says_so:
            raise RunError(
                f"Out of memory. {str(error).partition(chr(10))[0]}\nSet trainer.row_tokens, "
                "cluster.trainer.gathered_blocks or rollout.vllm.kv_cache_memory_bytes below what "
                "`forge-rl plan --format json` shows, set trainer.activation_checkpointing=true, or raise "
                "cluster.trainer.shards: the run resumes with any of these. A lower rollout.max_new_tokens "
                "or data.max_prompt_tokens needs a new run."
            ) from error
        raise


def release_cached_memory(device: torch.device) -> None:
    """So that another process can have it."""
    if device.type == "cuda":
        torch.cuda.synchronize()
        torch.cuda.ipc_collect()
        torch.cuda.empty_cache()


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """From ordinary memory, a copy to a GPU would wait for all the work queued there."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def peak_bytes(device: torch.device) -> int:
    """The most that torch has held on the GPU, or that the process has held in main memory."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if psutil.MACOS else 1024)
