"""What the loop asks of a generator and a trainer, be they objects in this process or Ray actors."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch

from forge_rl.models.weights import Tensors
from forge_rl.records import Group, Metrics, Prompt, Sample

ScoringModel = Callable[[Sequence[Sample]], list[float]]


class Generator(Protocol):
    def submit(self, batch: str, prompts: Sequence[Prompt], samples: int, temperature: float) -> None:
        """Start sampling with the weights last loaded. The name `batch` seeds the samples."""

    def collect(self, batch: str) -> list[Group]: ...

    def sleep(self) -> None:
        """Leave a shared device to the trainer until the next `load_weights`."""

    def load_weights(self, weights: Any, version: int) -> None: ...


class Trainer(Protocol):
    def with_log_ratios(self, groups: Sequence[Group]) -> list[Group]: ...

    def step(self, groups: Sequence[Group], step: int) -> Metrics: ...

    def weights(self) -> Any:
        """What the generator that was built with this trainer takes in `load_weights`."""

    def policy_weights(self) -> Tensors: ...

    def master_weights(self) -> Tensors: ...

    def optimizer_state(self) -> Tensors: ...

    def restore(self, step: int, tensors: Tensors) -> None:
        """Take back what `master_weights` and `optimizer_state` gave after `step`, under any layout."""


class Models(NamedTuple):
    generator: Generator
    trainer: Trainer
    dtype: torch.dtype  # that the policy computes in
    compile_report: dict[str, dict[str, Any]]
    worker_stats: Callable[[], Metrics]  # the graphs compiled since the last call, and peak memory
    start_tracing: Callable[[], Callable[[], dict[str, bytes]]]  # its result stops it, and gives named traces
    reward_models: dict[str, ScoringModel]  # by label
