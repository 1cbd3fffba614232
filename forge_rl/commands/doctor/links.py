"""Trials of the links between processes. On a CPU, two processes stand in for the GPUs."""

import os
from collections.abc import Callable
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import ProcessException, spawn

from forge_rl.errors import RunError
from forge_rl.system.env_vars import env_vars
from forge_rl.system.hardware import check_collectives
from forge_rl.weights import rendezvous, transfer

_PATIENCE = 120.0  # seconds for which one worker waits for another
_UPDATES = 2  # the first opens a link, and the second uses it again

Job = Callable[[torch.device], None]


def nccl(device: torch.device, folder: Path) -> str:
    """Try the collectives by which a trainer's ranks exchange shards, gradients and tokens."""
    gpus = _gpus(device)
    _run_workers(_try_collectives, gpus, device, folder)
    return f"{len(gpus)} workers added up a tensor, gathered one in the order of their ranks, and traded rows"


def weight_link(device: torch.device, folder: Path) -> str:
    """Try the broadcast by which a trainer's rank sends its weights to a generator on other GPUs."""
    gpus = _gpus(device)
    _run_workers(partial(_transfer_weights, shared=False), gpus, device, folder)
    return f"one of {len(gpus)} workers sent weights to the others, {_UPDATES} times"


def shared_gpu(device: torch.device, folder: Path) -> str:
    """Try the shared memory through which a colocated trainer sends its weights."""
    _run_workers(partial(_transfer_weights, shared=True), _gpus(device)[:1] * 2, device, folder)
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
    backend = "nccl" if device.type == "cuda" and job is _try_collectives else "gloo"
    dist.init_process_group(backend, (folder / "store").as_uri(), timedelta(seconds=_PATIENCE), ranks, rank)
    job(device)
    dist.destroy_process_group()


def _try_collectives(device: torch.device) -> None:
    """Also try an all-to-all, which connects every pair of GPUs, whereas a ring connects only neighbours."""
    check_collectives(device)
    rank = dist.get_rank()
    ranks = torch.arange(dist.get_world_size())
    sent = 256 * ranks  # rows by receiver. Rank 0 gets none, as when no token chooses its experts
    received = sent[rank].expand_as(sent)
    expected = ranks.repeat_interleave(received)[:, None].repeat(1, 1024).float().to(device)
    own = expected.new_full((int(sent.sum()), 1024), rank)
    arrived = torch.full_like(expected, -1)
    dist.all_to_all_single(arrived, own, received.tolist(), sent.tolist())
    if not torch.equal(arrived, expected):
        raise RunError(f"Worker {rank} received wrong rows in an all-to-all.")


def _transfer_weights(device: torch.device, shared: bool) -> None:
    """Send made-up weights from rank 0 to the other ranks, which check them."""
    rank = dist.get_rank()
    receivers = dist.get_world_size() - 1
    addresses: list[Any] = [None]
    if rank == 0:
        link = transfer.SharedLink("127.0.0.1") if shared else transfer.Link("127.0.0.1", receivers, device)
        addresses = [link.address]
    dist.broadcast_object_list(addresses)
    for update in range(_UPDATES):
        numbers = torch.arange(2**22, device=device) + update
        weights = {"narrow": numbers[:99].bfloat16(), "wide": numbers.float()}
        if rank == 0:
            transfer.send(weights.items(), [link])
            if link.error is not None:
                raise RunError(f"Sending weights failed: {link.error}")
            continue
        manifest = transfer.manifest_of(weights, {name: tensor.dtype for name, tensor in weights.items()})
        incoming = transfer.Incoming(addresses, shared, receivers, device.type, _PATIENCE, manifest, rank - 1)
        if not all(torch.equal(tensor, weights[name]) for name, tensor in incoming.items()):
            raise RunError(f"Worker {rank} received wrong numbers.")
    dist.barrier()  # the link must last until all have received
