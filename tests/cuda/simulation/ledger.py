"""What the simulated card has been asked to do."""

import traceback
import weakref
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple


class Launch(NamedTuple):
    name: str
    flops: int = 0  # of a matrix product
    wire_bytes: int = 0  # that this rank receives in a gather, or sends in any other collective


@dataclass
class Ledger:
    live_bytes: int = 0
    peak_bytes: int = 0
    launches: list = field(default_factory=list)
    waits: Counter = field(default_factory=Counter)  # of the host for the card, by kind and place
    cubins: list = field(default_factory=list)
    capturing: bool = False
    waits_are_errors: bool = False  # torch.cuda.set_sync_debug_mode
    storages: dict = field(default_factory=dict)
    pinned: weakref.WeakSet = field(default_factory=weakref.WeakSet)  # storages in main memory

    def restart(self):
        self.peak_bytes = self.live_bytes
        self.launches.clear()
        self.waits.clear()

    def total(self, what):
        return sum(getattr(launch, what) for launch in self.launches)

    def count(self, name):
        return sum(launch.name == name for launch in self.launches)

    def wait(self, kind):
        """With the errors that CUDA raises."""
        if self.capturing:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        if self.waits_are_errors:
            raise RuntimeError("called a synchronizing CUDA operation")
        ours = [frame for frame in traceback.extract_stack() if "/forge_rl/" in frame.filename]
        place = f"{ours[-1].filename.rpartition('/forge_rl/')[2]}:{ours[-1].name}" if ours else "a test"
        self.waits[f"{kind} in {place}"] += 1

    def track(self, storage):
        key = storage._cdata
        if key not in self.storages:
            self.storages[key] = 0
            weakref.finalize(storage, self._free, key)
            self.resize(key, storage.nbytes())

    def resize(self, key, size):
        size = -(-size // 512) * 512  # as torch's allocator rounds
        self.live_bytes += size - self.storages[key]
        self.storages[key] = size
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)

    def _free(self, key):
        self.live_bytes -= self.storages.pop(key)


ledger = Ledger()
