"""One rank of the trainer, as a Ray actor."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import ray
import safetensors.torch
import torch.distributed as dist
from torch import Tensor

from forge_rl.algorithms.datum import Datum
from forge_rl.algorithms.loss import Loss
from forge_rl.blueprint import Blueprint
from forge_rl.cluster import gloo
from forge_rl.cluster.actors import Actor
from forge_rl.cluster.reservation import own_place
from forge_rl.compilation import Compiler
from forge_rl.models.lora import changed_by_training
from forge_rl.models.split_experts import expert_weights, in_shares, is_split
from forge_rl.models.weights import (
    Tensors,
    buffer_names,
    export_weights,
    full_tensor,
    in_buckets,
    local_tensor,
)
from forge_rl.placement import Report
from forge_rl.system.files import checksum, explain_write_errors
from forge_rl.system.hardware import check_collectives
from forge_rl.system.memory import explain_out_of_memory, free_memory_bytes, release_cached_memory
from forge_rl.training.mesh import MeshLayout
from forge_rl.training.worker import TrainerWorker
from forge_rl.weights import rendezvous, transfer
from forge_rl.weights.saving import FILE_BYTES, Export, SavedFile, save_in_turn
from forge_rl.weights.shards import ShardWriter

ASIDE = "files"  # the concurrency group in which a rank writes, beside its other calls


def actor_class(worker: type) -> Any:
    if issubclass(worker, TrainerActor):
        return ray.remote(concurrency_groups={ASIDE: 1})(worker)  # type: ignore[call-overload]
    return ray.remote(worker)


class TrainerActor(Actor):
    """A `TrainerWorker`, with its connections to the other ranks, to the generator and to the run folder.

    Except where a method says otherwise, all ranks are called together.
    """

    _buckets: Iterator[dict[str, Tensor]]  # what is left of a load or an export

    def ping(self) -> None:
        """Answer if this rank is alive."""

    def gpu(self) -> str:
        """Return the id of the GPU that Ray has given this rank. Any rank may be called alone."""
        return os.environ["CUDA_VISIBLE_DEVICES"]

    def place(self) -> tuple[str, list[str]]:
        return own_place()

    def serve_rendezvous(self, timeout: float) -> str:
        """Return the address at which the ranks are to `join`. Rank 0 is called alone."""
        self._store, address = rendezvous.serve(ray.util.get_node_ip_address(), timeout)
        return address

    def join(self, address: str, rank: int, size: int, timeout: float) -> None:
        limit = timedelta(seconds=timeout)
        backend = "nccl" if self._device.type == "cuda" else "gloo"
        store = rendezvous.connect(address, timeout)
        gloo.use_one_thread()
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=limit)
        check_collectives(self._device)
        self._links: dict[int, transfer.Link] = {}

    def build(self, blueprint: Blueprint, compiler: Compiler) -> tuple[Report, transfer.Manifest]:
        assert blueprint.config.cluster is not None
        self._prepare(blueprint.model.name, compiler, sharded=True)
        weights = export_weights(blueprint.model.skeleton)
        buffers = buffer_names(blueprint.model.skeleton)
        self._dtypes = {name: t.dtype if name in buffers else blueprint.dtype for name, t in weights.items()}
        model, architecture, files = blueprint.policy()
        assert files is not None
        layout = MeshLayout(blueprint.config.cluster, files, self._device, blueprint.dtype)
        self.trainer = blueprint.trainer(model, architecture, layout, compiler)
        self._shards = ShardWriter(files.key_map, dist.get_rank(), dist.get_world_size(), buffers)
        degree = blueprint.config.cluster.trainer.expert_parallel
        shares = dict.fromkeys(expert_weights(blueprint.model.skeleton), degree)
        return compiler.report(), transfer.manifest_of(weights, self._dtypes, shares)

    def run(self, primitive: Callable[..., Any], *args: Any) -> Any:
        """Call a method of `TrainerWorker`. Only rank 0 returns the result, which all ranks have."""
        with self._compiler.explain_failures(), explain_out_of_memory():
            result = primitive(self.trainer, *args)
        return None if dist.get_rank() else result

    def forward_backward(self, data: Sequence[Datum], loss: Loss) -> Any:
        # The recipe's own loss function stays as it was loaded at the start, whatever happens to its file.
        loaded = self.trainer.loss if loss == self.trainer.loss else loss
        return self.run(TrainerWorker.forward_backward, data, loaded)

    def open_link(self, replica: int, receivers: int) -> str:
        """Open a new link to that replica, and return its address. Any rank may be called alone."""
        self._links[replica] = transfer.Link(ray.util.get_node_ip_address(), receivers, self._device)
        return self._links[replica].address

    def open_shared_link(self, replica: int) -> str:
        """Like `open_link`, for the process of that replica which is on this rank's device."""
        self._links[replica] = transfer.SharedLink(ray.util.get_node_ip_address())
        return self._links[replica].address

    def make_room(self, offload: bool) -> None:
        """Free memory for a generator on this device, which cannot use what this process has cached."""
        if offload:
            self.trainer.optimizer.offload()
        release_cached_memory(self._device)

    def changed_weights(self) -> set[str]:
        """Return the tensors that training changes. Any rank may be called alone."""
        return changed_by_training(self.trainer.weights())

    def send_weights(self, replicas: Sequence[int], names: set[str]) -> dict[int, str]:
        """Cast each named tensor, gather it, and send it on over this rank's links. Return their errors."""
        weights = self.trainer.weights()
        # In the manifest's order, as no names are sent. The trainer's own differs where NF4 replaces weights.
        cast = (weights[name].to(dtype) for name, dtype in self._dtypes.items() if name in names)
        pieces = (p for each in cast for p in (in_shares(each) if is_split(each) else [full_tensor(each)]))
        links = {replica: link for replica, link in self._links.items() if replica in replicas}
        transfer.send(transfer.numbered(pieces), list(links.values()))
        return {replica: link.error for replica, link in links.items() if link.error is not None}

    def restore(self, bucket: bytes) -> None:
        # safetensors gives each process another order. The optimiser's state would keep that, and the ranks
        # would later gather one's first moment with another's second.
        self.trainer.restore(sorted(safetensors.torch.load(bucket).items()))

    def begin_export(self, tensors: Callable[[TrainerWorker], Tensors]) -> None:
        self._buckets = in_buckets(tensors(self.trainer), transfer.BUCKET_BYTES)

    def export_next(self) -> bytes | None:
        """Gather the next bucket. Rank 0 returns it, or None after the last."""
        bucket = next(self._buckets, None)
        if bucket is None or dist.get_rank():
            return None
        return safetensors.torch.save({name: tensor.cpu().contiguous() for name, tensor in bucket.items()})

    def sees(self, folder: Path, checksums: Mapping[str, int]) -> bool:
        """Whether this node can write to the folder, and finds those files in it."""
        return os.access(folder, os.W_OK) and all(
            os.access(folder / name, os.R_OK) and checksum(folder / name) == crc
            for name, crc in checksums.items()
        )

    def begin_load(self, folder: Path) -> None:
        self._buckets = in_buckets(self.trainer.read_state(folder), transfer.BUCKET_BYTES)

    def load_next(self) -> bool:
        """Restore the next bucket. Return False once there is none."""
        bucket = next(self._buckets, {})
        self.trainer.restore(bucket.items())
        return bool(bucket)

    def begin_save_model(self, folder: Path) -> None:
        export = Export(self._shards.key_map, self._shards.buffers)
        tensors = export.tensors(self.trainer.policy_weights(), self.trainer.layout.dtype)
        self._files = save_in_turn(folder, "model", tensors, dist.get_rank(), dist.get_world_size())

    def save_next(self, folder: Path) -> SavedFile | None:
        """Gather the model's next file, which one of the ranks writes. Return None after the last."""
        with explain_write_errors(folder), explain_out_of_memory():
            return next(self._files, None)

    def host_memory(self) -> tuple[str, int, int]:
        """Return this rank's node, the bytes that it needs to write from a copy, and those free there."""
        weights, optimizer = self.trainer.own_shards()
        copy = sum(local_tensor(tensor).nbytes for tensor in (*weights.values(), *optimizer.values()))
        # The ranks join the model's files in turn, so in a small model not all of them get one.
        unjoined = sum(tensor.nbytes for tensor in weights.values()) - dist.get_rank() * FILE_BYTES
        joined = min(FILE_BYTES, max(0, unjoined))
        return ray.get_runtime_context().get_node_id(), copy + joined, free_memory_bytes()

    def hold_shards(self, copy: bool) -> None:
        weights, optimizer = self.trainer.own_shards()
        self._shards.hold(weights, optimizer, copy)

    def write_shards(self, folder: Path, stage: Callable[..., Any], *args: object) -> Any:
        """Run one stage of `ShardWriter`."""
        with explain_write_errors(folder):
            return stage(self._shards, folder, *args)
