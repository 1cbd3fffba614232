"""Trials of the links between processes. On a CPU, two processes stand in for the GPUs."""

import os
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.multiprocessing.spawn import ProcessException, spawn

from forge_rl.errors import RunError
from forge_rl.system.collectives import check_collectives
from forge_rl.system.env_vars import env_vars
from forge_rl.weights import rendezvous, transfer

_PATIENCE = 120.0  # seconds for which one worker waits for another
_UPDATES = 2  # the first opens a link, and the second uses it again

Job = Callable[[torch.device], None]


def nccl(device: torch.device, folder: Path) -> str:
    """As a trainer's ranks exchange shards and gradients."""
    gpus = _gpus(device)
    _run_workers(check_collectives, gpus, device, folder)
    return f"{len(gpus)} workers added up a tensor, and gathered one in the order of their ranks"


def weight_link(device: torch.device, folder: Path) -> str:
    """As a trainer's rank sends its weights to a generator on other GPUs."""
    gpus = _gpus(device)
    _run_workers(_broadcast_weights, gpus, device, folder)
    return f"one of {len(gpus)} workers sent weights to the others, {_UPDATES} times"


def shared_gpu(device: torch.device, folder: Path) -> str:
    """As a colocated trainer sends its weights."""
    _run_workers(_share_weights, _gpus(device)[:1] * 2, device, folder)
    return f"a second process read weights from the first one's memory, {_UPDATES} times"


def _gpus(device: torch.device) -> list[str]:
    """Return the id of each GPU, as CUDA_VISIBLE_DEVICES takes it."""
    if device.type != "cuda":
        return ["", ""]
    count = torch.cuda.device_count()
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return visible.split(",")[:count]
    return [str(index) for index in range(count)]


def _run_workers(job: Job, gpus: list[str], device: torch.device, folder: Path) -> None:
    """Run `job` in a process for each of `gpus`. Like a Ray actor, each sees only its own."""
    workers = []
    for rank, gpu in enumerate(gpus):
        with env_vars({"CUDA_VISIBLE_DEVICES": gpu, rendezvous.FOLDER_VARIABLE: str(folder)}):
            arguments = (job, rank, len(gpus), device, folder)
            workers.append(spawn(_work, arguments, join=False, daemon=True))
    try:
        while workers:
            workers = [worker for worker in workers if not worker.join(0.1)]
    except ProcessException as error:
        raise RunError("\n".join(str(error).strip().splitlines()[-6:])) from error


def _work(_index: int, job: Job, rank: int, ranks: int, device: torch.device, folder: Path) -> None:
    # A run's trainer and generator share no default group, so here that only carries a link's address.
    backend = "nccl" if device.type == "cuda" and job is check_collectives else "gloo"
    dist.init_process_group(backend, (folder / "store").as_uri(), timedelta(seconds=_PATIENCE), ranks, rank)
    job(device)
    dist.destroy_process_group()


def _broadcast_weights(device: torch.device) -> None:
    if dist.get_rank() == 0:
        _send(transfer.Link("127.0.0.1", dist.get_world_size() - 1, device), device)
    else:
        _receive(device, shared=False)


def _share_weights(device: torch.device) -> None:
    if dist.get_rank() == 0:
        _send(transfer.SharedLink("127.0.0.1"), device)
    else:
        _receive(device, shared=True)


def _weights(update: int, device: torch.device) -> dict[str, Tensor]:
    numbers = torch.arange(2**22, device=device) + update
    return {"narrow": numbers[:99].bfloat16(), "wide": numbers.float()}


def _send(link: transfer.Link, device: torch.device) -> None:
    dist.broadcast_object_list([link.address])
    for update in range(_UPDATES):
        transfer.send(_weights(update, device).items(), [link])
        if link.error is not None:
            raise RunError(f"Sending weights failed: {link.error}")
    dist.barrier()  # the link must last until all have received


def _receive(device: torch.device, shared: bool) -> None:
    addresses: list[Any] = [None]
    dist.broadcast_object_list(addresses)
    receiver = dist.get_rank() - 1
    receivers = dist.get_world_size() - 1
    for update in range(_UPDATES):
        expected = _weights(update, device)
        manifest = transfer.manifest_of(expected, {name: tensor.dtype for name, tensor in expected.items()})
        incoming = transfer.Incoming(addresses, shared, receivers, device.type, _PATIENCE, manifest, receiver)
        for name, tensor in incoming.items():
            if not torch.equal(tensor, expected[name]):
                raise RunError(f"Worker {dist.get_rank()} received wrong numbers.")
    dist.barrier()
