"""The generator as a set of replicas. One that fails is restarted, and its prompts are redone."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import ray

from forge_rl.compilation import Compiler
from forge_rl.errors import RunError, SetupError
from forge_rl.launch.blueprint import Blueprint
from forge_rl.launch.cluster.trainer import RemoteTrainer
from forge_rl.launch.cluster.waiting import Call, error_of, explanation, first_finished
from forge_rl.launch.cluster.workers import Report
from forge_rl.records import Completion, Group, Metrics, Prompt
from forge_rl.weights.transfer import Incoming, Manifest

log = logging.getLogger(__name__)

MAX_RESTARTS = 3  # of one replica, without a finished batch in between


@dataclass
class _Replica:
    index: int
    actor: Any
    link: str | None = None
    restarts: int = 0
    shares: dict[str, tuple[tuple[Any, ...], Call]] = field(default_factory=dict)  # unfinished, by batch

    @property
    def name(self) -> str:
        return f"generator replica {self.index}"


class RemoteGenerator:
    def __init__(
        self,
        actors: Sequence[Any],
        respawn: Callable[[int], Any],
        trainer: RemoteTrainer,
        blueprint: Blueprint,
        compiler: Compiler,
    ) -> None:
        assert blueprint.config.cluster is not None
        self.replicas = [_Replica(index, actor) for index, actor in enumerate(actors)]
        self._respawn, self._trainer, self._blueprint, self._compiler = respawn, trainer, blueprint, compiler
        self._cluster = blueprint.config.cluster
        self.manifest: Manifest = []
        self._batches: dict[str, tuple[Sequence[Prompt], dict[int, tuple[Completion, ...]]]] = {}

    def build(self) -> Report:
        calls = {r.actor.build.remote(self._blueprint, self._compiler): r for r in self.replicas}
        for call, replica in calls.items():
            if error := error_of(self._first_finished([call])):
                raise explanation(error, replica.name)
        report: Report = ray.get(next(iter(calls)))
        return report

    def submit(self, batch: str, prompts: Sequence[Prompt], samples: int, temperature: float) -> None:
        self._batches[batch] = prompts, {}
        for replica in self.replicas[: len(prompts)]:
            places = range(replica.index, len(prompts), len(self.replicas))
            share = {i: prompts[i].for_sampling() for i in places}
            _start(replica, (batch, share, samples, temperature))

    def collect(self, batch: str) -> list[Group]:
        self._finish(batch)
        prompts, completions = self._batches.pop(batch)
        return [Group(prompt, completions[i]) for i, prompt in enumerate(prompts)]

    def sleep(self) -> None:
        """Replicas have devices of their own."""

    def load_weights(self, weights: RemoteTrainer, version: int) -> None:
        assert (weights, version) == (self._trainer, self._trainer.version)
        # A transfer to a replica that is already dead would wait out its deadline.
        dead = self._failures({replica.actor.__ray_ready__.remote(): replica for replica in self.replicas})
        dead |= self._send_weights([replica for replica in self.replicas if replica.index not in dead])
        for index, error in dead.items():
            self._restart(self.replicas[index], error)

    def worker_stats(self) -> list[Metrics]:
        """Of the replicas that are alive. The next batch will find any other."""
        calls = [replica.actor.worker_stats.remote() for replica in self.replicas]
        return [ray.get(call) for call in calls if not error_of(self._first_finished([call]))]

    def ask_first(self, method: str) -> Any:
        """None if that replica has failed, which the next batch will find."""
        call = getattr(self.replicas[0].actor, method).remote()
        return None if error_of(self._first_finished([call])) else ray.get(call)

    def _finish(self, batch: str) -> None:
        while calls := {r.shares[batch][1]: r for r in self.replicas if batch in r.shares}:
            replica = calls[call := self._first_finished(list(calls))]
            if error := error_of(call):
                self._restart(replica, error)
            else:
                self._batches[batch][1].update(ray.get(call))
                del replica.shares[batch]
                replica.restarts = 0

    def _send_weights(self, replicas: Sequence[_Replica]) -> dict[int, Exception]:
        receivers, calls = self._cluster.generator.tensor_parallel, {}
        for replica in replicas:
            replica.link = replica.link or self._trainer.ask_first("open_link", replica.index, receivers)
            device, timeout = self._blueprint.device.type, self._cluster.timeout
            incoming = Incoming(replica.link, receivers, device, timeout, self.manifest)
            calls[replica.actor.load_weights.remote(incoming, self._trainer.version)] = replica
        sending = self._trainer.start("send_weights", [replica.index for replica in replicas])
        return self._failures(calls, sending)

    def _restart(self, replica: _Replica, error: Exception | None) -> None:
        """It gets the trainer's current weights, so what it redoes is never staler than planned."""
        if isinstance(own := getattr(error, "cause", None), SetupError | RunError):
            raise own  # it would only come again. Those of a rebuild may pass, as the GPU's memory is freed
        while error is not None:
            ray.kill(replica.actor)
            self._trainer.results(self._trainer.start("__ray_ready__"))  # or that is the real cause
            cause = explanation(error, replica.name)
            if replica.restarts == MAX_RESTARTS:
                raise RunError(f"Giving up after {MAX_RESTARTS} restarts in a row. {cause}")
            log.warning(f"{cause}\nRestarting it, and redoing its prompts.")
            replica.actor, replica.link = self._respawn(replica.index), None
            replica.restarts += 1
            built = replica.actor.build.remote(self._blueprint, self._compiler)
            error = (self._failures({built: replica}) or self._send_weights([replica])).get(replica.index)
        for arguments, _ in list(replica.shares.values()):
            _start(replica, arguments)

    def _failures(self, calls: dict[Call, _Replica], sending: Sequence[Call] = ()) -> dict[int, Exception]:
        """Wait for all the calls. A replica is ended once either side fails, so that neither waits on."""
        failures: dict[int, Exception] = {}
        while calls or sending:
            call = self._first_finished([*calls, *sending[:1]])
            if call in calls:
                replica, error = calls.pop(call), error_of(call)
                failed: dict[int, Exception] = {replica.index: error} if error else {}
            else:
                errors, sending = self._trainer.results(sending)[0], ()
                failed = {i: ConnectionError(f"sending it weights failed: {e}") for i, e in errors.items()}
            for index in failed:
                ray.kill(self.replicas[index].actor)
            failures = failed | failures
        return failures

    def _first_finished(self, calls: Sequence[Call]) -> Call:
        return first_finished(calls, "the generator", self._cluster.timeout, self._trainer.watch)


def _start(replica: _Replica, arguments: tuple[Any, ...]) -> None:
    replica.shares[arguments[0]] = arguments, replica.actor.complete.remote(*arguments)
