"""Publishing weights within one process. A cluster's transports are in launch/cluster/sync.py."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from forge_rl.components import WeightSync
from forge_rl.models.weights import Weights
from forge_rl.system.timers import Timers


class Receiver(Protocol):
    def load_weights(self, weights: Weights, version: int) -> None: ...

    def sleep(self) -> None: ...


@dataclass
class LocalSync:
    """The trainer and the generator take turns on one device."""

    weights: Callable[[], Weights]
    generator: Receiver

    def publish(self, version: int) -> None:
        self.generator.load_weights(self.weights(), version)

    def sleep(self) -> None:
        self.generator.sleep()


@dataclass
class TimedSync:
    sync: WeightSync
    timers: Timers

    def publish(self, version: int) -> None:
        with self.timers.phase("sync"):
            self.sync.publish(version)

    def sleep(self) -> None:
        self.sync.sleep()


@dataclass
class SyncWhenNeeded:
    """For a method that samples only to evaluate, or never."""

    sync: WeightSync | None
    is_needed: Callable[[int], bool] = lambda version: False
    _is_awake: bool = False

    def publish(self, version: int) -> None:
        if self.sync is not None and self.is_needed(version):
            self.sync.publish(version)
            self._is_awake = True

    def sleep(self) -> None:
        if self.sync is not None and self._is_awake:
            self.sync.sleep()
        self._is_awake = False
