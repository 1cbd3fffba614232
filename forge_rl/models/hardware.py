"""Which device and number format a recipe gets on this machine."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import psutil
import torch

from forge_rl.errors import RunError, SetupError

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4  # from malloc.h


def select_device(requested: str) -> torch.device:
    if requested == "cuda" and not torch.cuda.is_available():
        raise SetupError(
            "This recipe needs a CUDA GPU, and PyTorch finds none. For a run that fits a laptop, use the "
            "quick start: python -m forge_rl.main --config smollm2_135m",
            key="device",
        )
    return torch.device("cuda" if requested != "cpu" and torch.cuda.is_available() else "cpu")


class Hardware(NamedTuple):
    device: torch.device
    capacity_bytes: int
    bf16: bool  # natively: emulated, it is slower than fp32

    @classmethod
    def of(cls, device: torch.device) -> "Hardware":
        if device.type == "cuda":
            memory = torch.cuda.get_device_properties(device).total_memory
            return cls(device, memory, torch.cuda.is_bf16_supported(including_emulation=False))
        bf16 = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
        return cls(device, psutil.virtual_memory().total, bf16)

    def compute_dtype(self, precision: str) -> torch.dtype:
        """Around the FP8 matrix products, all else is as with `auto`."""
        bf16 = precision == "bf16" or (precision != "fp32" and self.bf16)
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
        if isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error):
            raise RunError(
                f"Out of memory. {str(error).partition(chr(10))[0]}\nLower trainer.row_tokens or "
                "rollout.vllm.gpu_memory_utilization, set trainer.activation_checkpointing=true, or raise "
                "cluster.trainer.shards: the run resumes with any of these. A lower rollout.max_new_tokens "
                "or data.max_prompt_tokens needs a new run."
            ) from error
        raise


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """From ordinary memory, a copy to a GPU would wait for all the work queued there."""
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def peak_bytes(device: torch.device) -> int:
    """The most that torch has held on the GPU, or that the process has held in main memory."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if psutil.MACOS else 1024)
