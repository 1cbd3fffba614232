"""Which device and number format a recipe gets on this machine."""

import psutil
import torch

from forge_rl.errors import SetupError


def select_device(requested: str) -> torch.device:
    if requested == "cuda" and not torch.cuda.is_available():
        raise SetupError(
            "This recipe needs a CUDA GPU, and PyTorch finds none. For a run that fits a laptop, use the "
            "quick start: python -m forge_rl.main --config smollm2_135m",
            key="device",
        )
    return torch.device("cuda" if requested != "cpu" and torch.cuda.is_available() else "cpu")


def compute_dtype(precision: str, device: torch.device) -> torch.dtype:
    """`auto` is bf16 only where the hardware has it: emulated, it is slower than fp32."""
    if precision == "auto":
        if device.type == "cuda":
            native = torch.cuda.is_bf16_supported(including_emulation=False)
        else:
            native = torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
        precision = "bf16" if native else "fp32"
    return torch.bfloat16 if precision == "bf16" else torch.float32


def capacity_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return int(psutil.virtual_memory().total)


def peak_bytes(device: torch.device) -> int:
    """The most that torch has held on the GPU, or that the process has held in main memory."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if psutil.MACOS else 1024)
