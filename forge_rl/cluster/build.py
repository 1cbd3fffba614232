"""Starting the actors that a recipe's `cluster` block describes, and building the models in them."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import ray
import torch

from forge_rl.blueprint import Blueprint
from forge_rl.cluster.actors import Actor, GeneratorActor, RewardActor
from forge_rl.cluster.generator import RemoteGenerator, Replica
from forge_rl.cluster.reservation import bundle_sizes, by_node, check_size, reserve
from forge_rl.cluster.runtime import ray_runtime
from forge_rl.cluster.trainer import RemoteTrainer, TrainerRanks
from forge_rl.cluster.trainer_actor import TrainerActor, actor_class
from forge_rl.cluster.waiting import Call, error_of, explanation, first_finished
from forge_rl.compilation import Compiler
from forge_rl.config import Config
from forge_rl.engines.build import engine_for
from forge_rl.engines.engine import Sampling
from forge_rl.placement import Placement, Report
from forge_rl.records import Metrics, Sample
from forge_rl.system.hardware import Hardware
from forge_rl.training.worker import TrainerWorker

log = logging.getLogger(__name__)


class Cluster(Placement):
    """The models as Ray actors. Construction starts the actors, which import torch while the data loads."""

    generator: RemoteGenerator | None

    def __init__(self, config: Config, compiler: Compiler, cleanup: ExitStack) -> None:
        assert config.cluster is not None
        self._cluster = config.cluster
        self._compiler = compiler
        self._cleanup = cleanup
        is_private = self._cluster.address is None
        if config.device == "cuda" and is_private:
            check_size(config, "GPU", [torch.cuda.device_count()])
        cleanup.enter_context(ray_runtime(self._cluster.address, sum(bundle_sizes(config))))
        gpus = config.device == "cuda" or (config.device == "auto" and any(by_node("GPU")))
        if is_private:  # Ray also counts cards that PyTorch cannot use
            gpus = gpus and torch.cuda.is_available()
        self._device = torch.device("cuda" if gpus else "cpu")
        self._reservation = cleanup.enter_context(reserve(config, gpus))
        self.engine = engine_for(config, self._device)
        trainers = [self._spawn(TrainerActor, options) for options in self._reservation.trainers]
        self._ranks = TrainerRanks(trainers, self._cluster.timeout)
        if gpus and self._cluster.colocate:  # each replica goes on the GPUs of certain ranks
            self._ranks.order()
        self._generators = [self._spawn_generator(index) for index in range(config.generator_replicas)]
        self._scorers = [self._spawn(RewardActor, options) for options in self._reservation.reward_models]

    def hardware(self) -> Hardware:
        devices = self._ranks.ask_all(TrainerActor.hardware)
        capacity = min(d.capacity_bytes for d in devices)
        main_memory = min(d.main_memory_bytes for d in devices)
        return Hardware(self._device, capacity, all(d.bf16 for d in devices), main_memory)

    def build(self, blueprint: Blueprint, sampling: Sampling | None) -> None:
        cluster = self._cluster
        compiler = self._compiler
        generating = f", generator {cluster.generator.replicas} x {cluster.generator.tensor_parallel}"
        log.info(f"loading and warming up: trainer {cluster.trainer}{generating if self._generators else ''}")
        self._ranks.connect()

        def build_replica(actor: Any) -> Call:
            return actor.build.remote(blueprint, sampling, compiler)

        scorers = list(zip(blueprint.reward_models, self._scorers, strict=True))
        scorers_building = [actor.build.remote(blueprint, spec, compiler) for spec, actor in scorers]
        if not cluster.colocate:
            trainer_building = self._ranks.start(TrainerActor.build, blueprint, compiler)
        report: Report = {}
        for index, call in enumerate([build_replica(actor) for actor in self._generators]):
            report = self._result(call, f"generator replica {index}")
        if cluster.colocate:  # vLLM has started on empty GPUs, and is asleep before the trainer takes memory
            trainer_building = self._ranks.start(TrainerActor.build, blueprint, compiler)
        trainer_report, manifest = self._ranks.results(trainer_building)[0]
        self.trainer = RemoteTrainer(self._ranks, blueprint)
        self.replays_routes = self._ranks.ask(0, TrainerActor.run, TrainerWorker.replays_routes)
        self.compile_report = report | trainer_report
        for call in scorers_building:
            self.compile_report |= self._result(call, "a reward model")
        self.reward_models = {spec.config.label: partial(self._score, actor) for spec, actor in scorers}
        replicas = [
            self._cleanup.enter_context(closing(Replica(index, actor, cluster.timeout)))
            for index, actor in enumerate(self._generators)
        ]
        if replicas:
            self.generator = RemoteGenerator(
                replicas,
                cluster,
                self._ranks,
                lambda: self.version,
                manifest,
                self._ranks.ask(0, TrainerActor.changed_weights),
                self._spawn_generator,
                build_replica,
                blueprint,
            )

    def send_weights(self) -> None:
        assert self.generator is not None
        self.generator.load_weights()

    def worker_stats(self) -> Metrics:
        workers = self._ranks.ask_all(TrainerActor.worker_stats)
        if self.generator is not None:
            workers += self.generator.ask("worker_stats")
        workers += [self._result(actor.worker_stats.remote(), "a reward model") for actor in self._scorers]
        return {
            "compile/new_graphs": sum(worker["compile/new_graphs"] for worker in workers),
            "memory/peak_gb": max(worker["memory/peak_gb"] for worker in workers),
        }

    @contextmanager
    def tracing(self) -> Iterator[dict[str, bytes]]:
        traces: dict[str, bytes] = {}
        self._ask_first_workers(Actor.start_tracing)
        yield traces  # after an error the workers are left alone, as they may never answer
        traces |= self._ask_first_workers(Actor.stop_tracing)

    def _ask_first_workers(self, method: Callable[..., Any]) -> dict[str, Any]:
        """Return the answers of rank 0 and of replica 0, if that is alive."""
        answers = {"trainer": self._ranks.ask(0, method)}
        if self.generator is not None:
            answers["generator"] = next(iter(self.generator.ask(method.__name__, first_only=True)), None)
        return {name: answer for name, answer in answers.items() if answer}

    def _score(self, actor: Any, samples: Sequence[Sample]) -> list[float]:
        call = actor.score.remote([replace(sample, row={}) for sample in samples])
        return list(self._result(call, "a reward model"))

    def _result(self, call: Call, whom: str) -> Any:
        """Wait for a call whose failure ends the run."""
        error = error_of(first_finished([call], whom, self._cluster.timeout, self._ranks.watch))
        if error:
            raise explanation(error, whom)
        return ray.get(call)

    def _spawn_generator(self, index: int) -> Any:
        if not self._cluster.colocate:
            return self._spawn(GeneratorActor, self._reservation.generators[index])
        size = self._cluster.generator.tensor_parallel
        ranks = range(index * size, (index + 1) * size)
        gpus = [self._ranks.ask(rank, TrainerActor.gpu) for rank in ranks if self._device.type == "cuda"]
        return self._spawn(GeneratorActor, self._reservation.beside(ranks[0], gpus))

    def _spawn(self, worker: type, options: dict[str, Any]) -> Any:
        return actor_class(worker).options(**options).remote(self._device)
