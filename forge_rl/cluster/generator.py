"""The generator as a set of replicas: routing requests, sending weights, and replacing a replica that fails.

The weights never pass through the driver. Every rank gathers each tensor, or split experts a share at a time,
so any rank can send them on. A replica with devices of its own gets them by broadcast, and a colocated one
through shared memory.
"""

import concurrent.futures
import itertools
import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayTaskError

from forge_rl.blueprint import Blueprint
from forge_rl.cluster.trainer import TrainerRanks
from forge_rl.cluster.trainer_actor import TrainerActor
from forge_rl.cluster.waiting import Call, NoAnswer, error_of, explanation, first_finished
from forge_rl.config import ClusterConfig
from forge_rl.engines.generator import OnProgress
from forge_rl.errors import RunError, SetupError
from forge_rl.records import SampleRequest, SampleResult
from forge_rl.weights.transfer import Incoming, Manifest

log = logging.getLogger(__name__)

MAX_RESTARTS = 3  # of one replica, without an answer in between


class Replica:
    """One replica, as the driver sees it: a thread carries requests to its actor, and answers back."""

    def __init__(self, index: int, actor: Any, timeout: float) -> None:
        self.index = index
        self.actor = actor
        self.name = f"generator replica {index}"
        self.links: list[str] = []  # the addresses from which it receives weights
        self.groups: set[tuple[str, int]] = set()  # whose prompts are in its prefix cache
        self.error: Exception | None = None  # once it is set, requests wait for `resume`
        self.restarts = 0  # since it last answered a request
        self._timeout = timeout
        self._closed = False
        self._keys = itertools.count()
        self._unanswered: dict[int, tuple[SampleRequest, Future[SampleResult]]] = {}
        self._listeners: dict[int, OnProgress] = {}
        self._streamed: dict[int, SampleResult] = {}  # what each listener was last told
        self._unsent: list[int] = []
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._serve, name=self.name, daemon=True)
        self._thread.start()

    @property
    def load(self) -> int:
        return len(self._unanswered)

    def submit(self, request: SampleRequest, on_progress: OnProgress | None = None) -> Future[SampleResult]:
        answer: Future[SampleResult] = Future()
        answer.set_running_or_notify_cancel()  # the replica will answer, so nobody may cancel it
        with self._changed:
            key = next(self._keys)
            self._unanswered[key] = (request, answer)
            if on_progress is not None:
                self._listeners[key] = on_progress
            self._unsent.append(key)
            self._changed.notify()
        return answer

    def resume(self) -> None:
        """Send a restarted actor every request that the old one left unanswered.

        Tokens that were streamed cannot be taken back, and the new actor might sample others. So they are
        the answer to their request, and its caller asks for the rest, as it does after a slice.
        """
        with self._changed:
            for key, streamed in list(self._streamed.items()):
                self._answer(key, streamed)
            self._unsent = list(self._unanswered)
            self.error = None
            self._changed.notify()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()
        self._thread.join()

    def _serve(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._closed or (self._unanswered and self.error is None))
                if self._closed:
                    return
                requests = {key: self._unanswered[key][0] for key in self._unsent}
                self._unsent = []
            try:
                answers = self._results(self.actor.exchange.remote(requests))
                progress = self._results(self.actor.progress.remote()) if self._listeners else {}
            except Exception as error:  # the loop's thread restarts the replica, or ends the run
                self.error = error
                continue
            for key, answer in answers.items():
                self.restarts = 0
                self._answer(key, answer)
            for key, streamed in progress.items():
                self._streamed[key] = streamed
                self._listeners[key](streamed)

    def _results(self, call: Any) -> dict[int, SampleResult]:
        first_finished([call], "the generator", self._timeout, self._check_open)
        results: dict[int, SampleResult] = ray.get(call)
        return results

    def _answer(self, key: int, answer: SampleResult) -> None:
        with self._changed:
            _, future = self._unanswered.pop(key)
            self._listeners.pop(key, None)
            self._streamed.pop(key, None)
        future.set_result(answer)

    def _check_open(self) -> None:
        if self._closed:
            raise ConnectionAbortedError("The run has ended.")


@dataclass
class RemoteGenerator:
    replicas: Sequence[Replica]
    cluster: ClusterConfig
    ranks: TrainerRanks  # of the trainer
    trainer_version: Callable[[], int]
    manifest: Manifest
    changed: set[str]  # the tensors that training changes
    spawn: Callable[[int], Any]  # starts a new actor for the replica of that index
    build: Callable[[Any], Call]  # has such an actor load its engine
    blueprint: Blueprint

    def submit(self, request: SampleRequest, on_progress: OnProgress | None = None) -> Future[SampleResult]:
        """Send a request to its group's replica, for the prefix cache. A new group gets the least loaded."""
        home = next((replica for replica in self.replicas if request.group in replica.groups), None)
        if home is None:
            home = min(self.replicas, key=lambda replica: replica.load)
            home.groups.add(request.group)
        return home.submit(request, on_progress)

    def wait(self, done: Future[Any]) -> None:
        """Wait for `done`. Restarting a failed replica needs the trainer, so this thread does that too."""
        while concurrent.futures.wait([done], timeout=1.0).not_done:
            self.ranks.watch()
            for replica in self.replicas:
                if replica.error is not None:
                    self._restart(replica, replica.error)

    def load_weights(self) -> None:
        """Give every replica what it lacks of the trainer's weights."""
        self._make_room()
        # This also finds a replica that is already dead, to which a transfer would wait out its deadline.
        asked = {replica.actor.lacking.remote(self.changed): replica for replica in self.replicas}
        dead = self._failures(dict(asked))
        alive = {call: replica for call, replica in asked.items() if replica.index not in dead}
        names = set().union(*ray.get(list(alive)))
        dead |= self._send_weights(list(alive.values()), [each for each in self.manifest if each[0] in names])
        for index, error in dead.items():
            self._restart(self.replicas[index], error)
        for replica in self.replicas:
            replica.groups.clear()

    def sleep(self) -> None:
        """Have colocated replicas free their memory. A dead one has too, and `load_weights` replaces it."""
        if not self.cluster.colocate:
            return
        failures = self._failures({replica.actor.sleep.remote(): replica for replica in self.replicas})
        for index, error in failures.items():
            if isinstance(error, RayTaskError):  # it would come again at every step
                raise explanation(error, self.replicas[index].name)

    def ask(self, method: str, first_only: bool = False) -> list[Any]:
        """Return the answers of those replicas that are alive. The next request will find any other."""
        replicas = self.replicas[:1] if first_only else self.replicas
        calls = [getattr(replica.actor, method).remote() for replica in replicas]
        return [ray.get(call) for call in calls if not error_of(self._first_finished([call]))]

    def _restart(self, replica: Replica, error: Exception | None) -> None:
        """Replace a replica's actor. That gets the trainer's present weights, which may be newer."""
        self._make_room()  # an evaluation may have run on the trainer since
        if isinstance(error, NoAnswer):
            raise error
        cause = getattr(error, "cause", None)
        if isinstance(cause, SetupError | RunError):
            raise cause  # it would only come again. A new actor's may pass, as the old one's memory is freed
        while error is not None:
            ray.kill(replica.actor)
            self.ranks.ask_all(TrainerActor.ping)  # raises if a rank's death is the real cause
            cause = explanation(error, replica.name)
            if replica.restarts == MAX_RESTARTS:
                raise RunError(f"Giving up after {MAX_RESTARTS} restarts in a row. {cause}")
            log.warning(f"{cause}\nRestarting it, and redoing its requests.")
            replica.actor = self.spawn(replica.index)
            replica.links = []
            replica.restarts += 1
            built = self.build(replica.actor)
            failures = self._failures({built: replica}) or self._send_weights([replica], self.manifest)
            error = failures.get(replica.index)
        replica.resume()

    def _make_room(self) -> None:
        if self.cluster.colocate:
            self.ranks.ask_all(TrainerActor.make_room, self.blueprint.plan.offload)

    def _send_weights(self, replicas: Sequence[Replica], manifest: Manifest) -> dict[int, Exception]:
        cluster = self.cluster
        receivers = cluster.generator.tensor_parallel
        device = self.blueprint.device.type
        calls = {}
        for replica in replicas:
            replica.links = replica.links or self._open_links(replica.index, receivers)
            incoming = Incoming(replica.links, cluster.colocate, receivers, device, cluster.timeout, manifest)
            calls[replica.actor.load_weights.remote(incoming, self.trainer_version())] = replica
        names = {name for name, *_ in manifest}
        sending = self.ranks.start(TrainerActor.send_weights, [replica.index for replica in replicas], names)
        return self._failures(calls, sending)

    def _open_links(self, replica: int, receivers: int) -> list[str]:
        """Return the addresses from which a replica will receive weights."""
        if self.cluster.colocate:  # each of its processes reads from the rank on its own device
            ranks = range(replica * receivers, (replica + 1) * receivers)
            return [self.ranks.ask(rank, TrainerActor.open_shared_link, replica) for rank in ranks]
        # The ranks take the replicas in turn, so that they all send at once.
        return [self.ranks.ask(replica % len(self.ranks.actors), TrainerActor.open_link, replica, receivers)]

    def _failures(self, calls: dict[Call, Replica], sending: Sequence[Call] = ()) -> dict[int, Exception]:
        """Wait for all the calls, and return the errors by replica.

        A replica is ended once either side of its transfer fails, so that the other does not wait on.
        """
        failures: dict[int, Exception] = {}
        unfinished = list(sending)
        while calls or unfinished:
            call = self._first_finished([*calls, *unfinished])
            if call in calls:
                replica = calls.pop(call)
                error = error_of(call)
                failed: dict[int, Exception] = {replica.index: error} if error else {}
            else:
                unfinished.remove(call)
                errors = self.ranks.result(call, among=sending)
                failed = {i: ConnectionError(f"sending it weights failed: {e}") for i, e in errors.items()}
            for index in failed:
                ray.kill(self.replicas[index].actor)
            failures = failed | failures
        return failures

    def _first_finished(self, calls: Sequence[Call]) -> Call:
        return first_finished(calls, "the generator", self.cluster.timeout, self.ranks.watch)
