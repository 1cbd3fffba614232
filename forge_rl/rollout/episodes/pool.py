"""The worker processes in which tools and environments run, so that a call can be killed."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from forge_rl.config import EpisodesConfig
from forge_rl.plugins.pool import Pool
from forge_rl.plugins.process import CallError, Worker
from forge_rl.rollout.episodes.serving import Server

T = TypeVar("T")

Step = tuple[str | None, float]  # the environment's reply, and its reward


@dataclass
class Session:
    """One episode's dealings with its environment."""

    number: int
    row: Mapping[str, Any]
    seed: int
    history: list[tuple[str, Step]] = field(default_factory=list)


class EnvironmentPool:
    def __init__(self, config: EpisodesConfig) -> None:
        self._timeout = config.timeout
        self.pool = Pool([Worker("`episodes`", Server, config) for _ in range(config.concurrency)])

    def start(self) -> list[dict[str, Any]]:
        """Loads and checks the code. Returns the tools' JSON Schemas."""
        self.pool.start("episodes")
        return list(self.pool.workers[0].call(("schemas",), 60))

    def each(self, work: Callable[[int], T], numbers: Sequence[int]) -> list[T]:
        """Does the work of each episode. Those that share a worker take turns."""
        count = len(self.pool.workers)
        shares = [[n for n in numbers if n % count == index] for index in range(count)]
        results: dict[int, T] = {}
        for done in self.pool.threads.map(lambda share: {n: work(n) for n in share}, shares):
            results |= done
        return [results[n] for n in numbers]

    def use_tool(self, episode: int, name: str, arguments: Mapping[str, Any]) -> str:
        return str(self._call(episode, "use_tool", name, arguments))

    def reset(self, session: Session) -> None:
        self._call(session.number, "reset", session.number, session.row, session.seed)

    def step(self, session: Session, message: str) -> Step:
        number = session.number
        result: Step | None = self._call(number, "step", number, message)
        if result is None:  # another episode's timeout has killed the worker, so this one is played again
            self.reset(session)
            if any(self._call(number, "step", number, said) != step for said, step in session.history):
                raise CallError("answered differently when its episode was played again; use `seed`")
            result = self._call(number, "step", number, message)
        assert result is not None
        session.history.append((message, result))
        return result

    def forget(self) -> None:
        for index, worker in enumerate(self.pool.workers):
            try:
                self._call(index, "forget")
            except CallError:
                worker.stop()  # which forgets too

    def _call(self, episode: int, *message: Any) -> Any:
        return self.pool.workers[episode % len(self.pool.workers)].call(message, self._timeout)
