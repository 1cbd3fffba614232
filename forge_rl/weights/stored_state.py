"""A checkpoint's weights and optimiser state, of which a reader takes only the parts that it wants.

safetensors maps its files into memory, so slicing a tensor before any use reads that slice alone.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor

from forge_rl.errors import RunError
from forge_rl.models.loading import Pretrained, skeleton
from forge_rl.models.lora import load_adapter
from forge_rl.models.weights import Part, export_weights
from forge_rl.weights.saving import OPTIMIZER
from forge_rl.weights.state_dict_adapter import StateDictAdapter

# Where a file's metadata gives each shard's place in its whole tensor, as torch.distributed.checkpoint does.
SHARDING = "DCP_SHARDING_INFO"
OFFSETS = "saved_offsets"


class StoredTensor(NamedTuple):
    name: str
    shape: torch.Size
    read: Callable[[Part], Tensor]


class _Shard(NamedTuple):
    path: Path
    starts: list[int]
    stops: list[int]


def stored_state(folder: Path, source: Pretrained, has_adapter: bool) -> Iterator[StoredTensor]:
    """Yield the tensors of a checkpoint of the model `source`, whichever layout wrote it."""
    optimizer = stored_shards(
        [*folder.glob(f"{OPTIMIZER}*.safetensors"), *folder.glob(f"{OPTIMIZER}/*.safetensors")]
    )
    if has_adapter:
        adapters = load_adapter(folder, source.skeleton)
        yield from (StoredTensor(name, each.shape, each.__getitem__) for name, each in adapters.items())
        yield from optimizer
        return
    model = skeleton(source.config, source.tower)
    key_map = StateDictAdapter(Pretrained(str(folder)), model)
    weights = export_weights(model)
    for name, weight in weights.items():
        yield StoredTensor(name, weight.shape, partial(key_map.read, name))
    # Run format 1 has some multimodal models under the names of their text-only class.
    for each in optimizer:
        is_known = each.name.rpartition(".")[0] in weights
        yield each if is_known else each._replace(name=key_map.in_whole_model(each.name))


def stored_shards(paths: Iterable[Path]) -> list[StoredTensor]:
    """Return the tensors whose shards are in these files. A file that gives no places holds whole tensors."""
    shards = defaultdict(list)
    for path in sorted(paths):
        file: Any = safe_open(path, "pt")
        places = json.loads((file.metadata() or {}).get(SHARDING, "{}"))
        for name in file.keys():  # noqa: SIM118
            shape = file.get_slice(name).get_shape()
            starts = places[name][OFFSETS] if places else [0] * len(shape)
            stops = [start + size for start, size in zip(starts, shape, strict=True)]
            shards[name].append(_Shard(path, starts, stops))
    stored = []
    for name, each in shards.items():
        shape = torch.Size(max(stops) for stops in zip(*(shard.stops for shard in each), strict=True))
        stored.append(StoredTensor(name, shape, partial(_read, name, shape, each)))
    return stored


def _read(name: str, shape: torch.Size, shards: list[_Shard], part: Part) -> Tensor:
    """Put a part of a tensor together from the shards that overlap it."""
    part = part or tuple(slice(0, size) for size in shape)
    dtype = _mapped(shards[0].path, name).dtype
    tensor = torch.empty([axis.stop - axis.start for axis in part], dtype=dtype)
    filled = 0
    for shard in shards:
        starts = list(map(max, shard.starts, (axis.start for axis in part)))
        stops = list(map(min, shard.stops, (axis.stop for axis in part)))
        if all(start < stop for start, stop in zip(starts, stops, strict=True)):
            overlap = _mapped(shard.path, name)[_within(shard.starts, starts, stops)]
            tensor[_within([axis.start for axis in part], starts, stops)] = overlap
            filled += overlap.numel()
    if filled != tensor.numel():
        raise RunError(f"The shards of {name} in {shards[0].path.parent} do not add up to the whole tensor.")
    return tensor


def _within(origin: list[int], starts: list[int], stops: list[int]) -> Part:
    """Return the slices from `starts` to `stops`, in a tensor that begins at `origin`."""
    return tuple(slice(a - first, b - first) for first, a, b in zip(origin, starts, stops, strict=True))


def _mapped(path: Path, name: str) -> Tensor:
    # Opened anew, since all that was read through one mapping stays resident until it is closed.
    file: Any = safe_open(path, "pt")
    tensor: Tensor = file.get_tensor(name)
    return tensor
