"""Many calls of one `async` function, in flight on one worker's event loop.

A worker answers one request at a time. So each request brings the calls that are to start, lets the loop run
for a moment, and takes back the results that there are.
"""

import asyncio
import itertools
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from typing import Any, NamedTuple

from forge_rl.plugins.functions import own_traceback
from forge_rl.plugins.process import CallError, Worker

_MOMENT = 0.02  # seconds


class Exchange(NamedTuple):
    starting: dict[int, Any]  # messages, by the numbers of their calls
    timeout: float


class Failure(NamedTuple):
    summary: str
    detail: str = ""


class Tasks:
    """The worker's end."""

    def __init__(self, answer: Callable[[Any], Awaitable[Any]]) -> None:
        self._answer = answer
        self._running: dict[int, tuple[asyncio.Task[Any], float]] = {}  # each with its deadline

    async def exchange(self, request: Exchange) -> dict[int, Any]:
        for number, message in request.starting.items():
            task = asyncio.create_task(self._result(message))
            self._running[number] = task, time.monotonic() + request.timeout
        tasks = [task for task, _ in self._running.values()]
        await asyncio.wait(tasks, timeout=_MOMENT, return_when=asyncio.FIRST_COMPLETED)
        ended = {}
        for number, (task, deadline) in self._running.items():
            if task.done():
                ended[number] = task.result()
            elif time.monotonic() > deadline:
                task.cancel()
                ended[number] = Failure(f"was cancelled at its timeout of {request.timeout:g} s")
        for number in ended:
            del self._running[number]
        return ended

    async def _result(self, message: Any) -> Any:
        try:
            return await self._answer(message)
        except CallError as error:
            return Failure(error.summary, error.detail)
        except BaseException as error:  # sys.exit() would end the loop, and with it every other call
            return Failure(f"raised {type(error).__name__}", own_traceback(error))


class _Call(NamedTuple):
    message: Any
    result: Future[Any]
    alone: bool = False


class Overlapped:
    """The caller's end. A future gives the call's result, or else its `CallError`."""

    def __init__(self, worker: Worker, limit: int, timeout: float) -> None:
        self._worker, self._limit, self._timeout = worker, limit, timeout
        self._waiting, self._running = deque[_Call](), dict[int, _Call]()
        self._numbers, self._changed, self._closed = itertools.count(), threading.Condition(), False
        self._thread = threading.Thread(target=self._serve, name="overlapped calls", daemon=True)
        self._thread.start()

    def submit(self, message: Any) -> Future[Any]:
        with self._changed:
            if self._closed:
                raise RuntimeError("A call was made after its worker was closed.")
            self._waiting.append(call := _Call(message, Future()))
            self._changed.notify()
        return call.result

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._worker.cancel()
        self._thread.join()
        for call in (*self._running.values(), *self._waiting):
            call.result.cancel()

    def _serve(self) -> None:
        while (starting := self._admit()) is not None:
            try:
                ended = self._worker.call(Exchange(starting, self._timeout), self._timeout)
            except CallError as error:
                self._after_crash(error)
            except Exception as error:  # such as a LoadError, for whoever waits to raise
                while self._running:
                    self._running.popitem()[1].result.set_exception(error)
            else:
                for number, value in ended.items():
                    outcome = CallError(*value) if isinstance(value, Failure) else value
                    self._running.pop(number).result.set_result(outcome)

    def _admit(self) -> dict[int, Any] | None:
        """Waits for work, and returns the calls that may start now. None once it is closed."""
        with self._changed:
            self._changed.wait_for(lambda: self._closed or self._running or self._waiting)
            starting = {}
            while self._waiting and len(self._running) < self._limit:
                if self._running and (self._waiting[0].alone or next(iter(self._running.values())).alone):
                    break
                call = self._running[number := next(self._numbers)] = self._waiting.popleft()
                starting[number] = call.message
            return None if self._closed else starting

    def _after_crash(self, error: CallError) -> None:
        """A call has blocked the loop or ended the process. To fail no other, each is made again alone."""
        calls, self._running = list(self._running.values()), {}
        if len(calls) == 1:
            calls[0].result.set_result(error)
            return
        with self._changed:
            self._waiting.extendleft(call._replace(alone=True) for call in reversed(calls))
