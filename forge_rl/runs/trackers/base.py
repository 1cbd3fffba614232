"""What a run asks of a tracker."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from forge_rl.records import Metrics, ScoredGroup
from forge_rl.runs.journal import Redact

log = logging.getLogger(__name__)


class Tracker(ABC):
    """Only `start` creates anything, so that a set-up that fails leaves no empty run behind."""

    name: str
    _warned = False

    @abstractmethod
    def start(self, recipe: dict[str, Any], logged: Sequence[Metrics]) -> None:
        """`logged` holds the steps that a resumed run keeps. Any later one is about to be logged again."""

    @abstractmethod
    def log(self, step: int, metrics: Metrics, groups: Sequence[ScoredGroup], redact: Redact) -> None: ...

    @abstractmethod
    def finish(self, exit_code: int) -> None: ...

    @contextmanager
    def tolerating_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._warned:
                self._warned = True
                log.warning(
                    f"{self.name} failed ({type(error).__name__}: {error}). Training goes on, and "
                    f"metrics.jsonl has every step. Further errors from {self.name} are not shown."
                )
