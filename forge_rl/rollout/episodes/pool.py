"""The worker processes in which tools and environments run, so that a call can be killed."""

import asyncio
import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from forge_rl.config import EpisodesConfig
from forge_rl.plugins.pool import Pool
from forge_rl.plugins.process import CallError, Worker
from forge_rl.records import EnvironmentStep
from forge_rl.rollout.episodes.serving import Server

T = TypeVar("T")


@dataclass
class Session:
    """One episode's dealings with its environment."""

    row: Mapping[str, Any]
    seed: int
    own_seed: int  # for the global generators, should the environment use them unseeded
    history: list[EnvironmentStep]
    number: int = field(default_factory=itertools.count().__next__)
    worker: int | None = None


class EnvironmentPool:
    """`use_tool`, `reset` and `step` block, so they are called from the work that is given to `run`."""

    def __init__(self, config: EpisodesConfig) -> None:
        self._timeout, self._has_environment = config.timeout, config.environment is not None
        self._pool = Pool([Worker("`episodes`", Server, config) for _ in range(config.concurrency)])
        self._locks = [asyncio.Lock() for _ in range(config.concurrency)]
        self._vacancies = asyncio.Semaphore(config.concurrency)
        self._sessions = [0] * config.concurrency  # that each worker holds

    def start(self) -> list[dict[str, Any]]:
        """Loads and checks the code. Returns the tools' JSON Schemas."""
        self._pool.start("episodes", self._pool.workers)
        return list(self._pool.workers[0].call(("schemas",), 60))

    def close(self) -> None:
        self._pool.close()

    async def run(self, session: Session, work: Callable[[], T]) -> T:
        """An environment lives in one worker until its episode ends. Tools alone take any that is free."""
        if self._has_environment:
            return await self._in_worker(session, work)
        async with self._vacancies:
            try:
                return await self._in_worker(session, work)
            finally:
                self._leave(session)

    async def end(self, session: Session) -> None:
        if session.worker is not None:
            await self._in_worker(session, lambda: self._forget(session))
            self._leave(session)

    def use_tool(self, session: Session, name: str, arguments: Mapping[str, Any]) -> str:
        return str(self._call(session, "use_tool", name, arguments))

    def reset(self, session: Session) -> None:
        self._call(session, "reset", session.number, session.row, session.seed, session.own_seed)

    def step(self, session: Session, message: str) -> EnvironmentStep:
        result = self._call(session, "step", session.number, message)
        if result is None:  # the run was resumed, or another episode's timeout has killed the worker
            self.reset(session)
            for said, *answer in session.history:
                if list(self._call(session, "step", session.number, said)) != answer:
                    raise CallError("answered differently when its episode was played again; use `seed`")
            result = self._call(session, "step", session.number, message)
        session.history.append(EnvironmentStep(message, *result))
        return session.history[-1]

    async def _in_worker(self, session: Session, work: Callable[[], T]) -> T:
        if session.worker is None:
            session.worker = self._sessions.index(min(self._sessions))
            self._sessions[session.worker] += 1
        async with self._locks[session.worker]:
            return await asyncio.wrap_future(self._pool.threads.submit(work))

    def _leave(self, session: Session) -> None:
        assert session.worker is not None
        self._sessions[session.worker] -= 1
        session.worker = None

    def _forget(self, session: Session) -> None:
        try:
            self._call(session, "forget", session.number)
        except CallError:
            self._worker(session).stop()  # which forgets too

    def _call(self, session: Session, *message: Any) -> Any:
        return self._worker(session).call(message, self._timeout)

    def _worker(self, session: Session) -> Worker:
        assert session.worker is not None
        return self._pool.workers[session.worker]
