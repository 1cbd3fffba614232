"""The worker processes in which tools and environments run, so that a call can be killed."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

from forge_rl.config import EpisodesConfig
from forge_rl.episodes.serving import Server
from forge_rl.errors import SetupError
from forge_rl.plugins.process import CallError, LoadError, Worker

T = TypeVar("T")

Step = tuple[str | None, float]  # the environment's reply, and its reward


@dataclass
class Session:
    """One episode's dealings with its environment."""

    number: int
    row: Mapping[str, Any]
    seed: int
    history: list[tuple[str, Step]] = field(default_factory=list)


class Hosts:
    def __init__(self, config: EpisodesConfig) -> None:
        self._timeout = config.timeout
        self._workers = [Worker("`episodes`", Server, config) for _ in range(config.concurrency)]
        self._threads = ThreadPoolExecutor(config.concurrency, thread_name_prefix="episodes")

    def start(self) -> list[dict[str, Any]]:
        """Loads and checks the code. Returns the tools' JSON Schemas."""
        try:
            for workers in (self._workers[:1], self._workers[1:]):
                list(self._threads.map(Worker.start, workers))
        except LoadError as error:
            raise SetupError(str(error), key="episodes") from None
        return list(self._workers[0].call(("schemas",), 60))

    def each(self, work: Callable[[int], T], numbers: Sequence[int]) -> list[T]:
        """Does the work of each episode. Those that share a worker take turns."""
        count = len(self._workers)
        shares = [[n for n in numbers if n % count == index] for index in range(count)]
        results: dict[int, T] = {}
        for done in self._threads.map(lambda share: {n: work(n) for n in share}, shares):
            results |= done
        return [results[n] for n in numbers]

    def use_tool(self, episode: int, name: str, arguments: Mapping[str, Any]) -> str:
        return str(self._call(episode, "use_tool", name, arguments))

    def step(self, session: Session, message: str) -> Step:
        number = session.number
        result: Step | None = self._call(number, "step", number, message) if session.history else None
        if result is None:
            # It is new, or another episode's timeout has killed the worker. Then it is played again.
            self._call(number, "reset", number, session.row, session.seed)
            if any(self._call(number, "step", number, said) != step for said, step in session.history):
                raise CallError("answered differently when its episode was played again; use `seed`")
            result = self._call(number, "step", number, message)
        assert result is not None
        session.history.append((message, result))
        return result

    def forget(self) -> None:
        for index, worker in enumerate(self._workers):
            try:
                self._call(index, "forget")
            except CallError:
                worker.stop()  # which forgets too

    def close(self) -> None:
        for worker in self._workers:
            worker.cancel()
        self._threads.shutdown(cancel_futures=True)
        for worker in self._workers:
            worker.stop()

    def _call(self, episode: int, *message: Any) -> Any:
        return self._workers[episode % len(self._workers)].call(message, self._timeout)
