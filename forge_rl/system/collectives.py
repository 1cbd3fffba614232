"""Checking that the workers of torch.distributed's default group exchange the right numbers."""

import torch
import torch.distributed as dist

from forge_rl.errors import SetupError

_NUMBERS = 2**18  # from each rank. NCCL chooses its algorithm by the size


def check_collectives(device: torch.device) -> None:
    """Add up a tensor over all ranks, and gather one. Every rank must call this.

    NCCL's NVLS gathers in the order of the GPUs and not of the ranks (NVIDIA/nccl#1906), which would
    silently shuffle the shards of every weight. This also waits for NCCL to connect.
    """
    ranks = list(range(dist.get_world_size()))
    own = torch.full((_NUMBERS,), float(dist.get_rank()), device=device)
    parts = [torch.empty_like(own) for _ in ranks]
    dist.all_gather(parts, own)
    dist.all_reduce(own)
    order = torch.stack(parts).double().mean(dim=1).tolist()
    if order != ranks:
        raise SetupError(
            f"An all-gather gave the ranks' parts in the order {order}, so sharded weights would be "
            "mixed up. Unset NCCL_ALGO, or set NCCL_NVLS_ENABLE=0."
        )
    if not (own == sum(ranks)).all():
        raise SetupError("An all-reduce gave a wrong sum. Try NCCL_P2P_DISABLE=1 and NCCL_NVLS_ENABLE=0.")
