"""Reserving devices for all workers at once, or refusing a cluster that has too few."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup, placement_group, placement_group_table
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from forge_rl.config import ClusterConfig, Config
from forge_rl.errors import SetupError

_PATIENCE = 60.0  # seconds for devices that exist but are in use


def bundle_sizes(config: Config) -> list[int]:
    return [size for _, size in config.bundles()]


def check_size(config: Config, resource: str, nodes: list[int]) -> None:
    """`nodes` holds the number of `resource` (GPU or CPU) on each node."""
    assert config.cluster is not None
    sizes, free = bundle_sizes(config), list(nodes)
    training, scoring = config.cluster.trainer.workers, sum(bool(reward.model) for reward in config.rewards)
    for size in sorted(sizes, reverse=True):
        roomy = [i for i, count in enumerate(free) if count >= size]
        if not roomy:
            together = f", up to {max(sizes)} of them on one node" if max(sizes) > 1 else ""
            rewards = f", and {scoring} for reward models" if scoring else ""
            raise SetupError(
                f"This recipe needs {sum(sizes)} {resource}s ({training} to train and "
                f"{sum(sizes) - training - scoring} to generate{rewards}){together}. The cluster has "
                f"{sum(nodes)}, by node {nodes}. Add nodes, or lower the sizes under cluster.",
                key="cluster",
            )
        free[min(roomy, key=free.__getitem__)] -= size


def by_node(resource: str) -> list[int]:
    return [int(node["Resources"].get(resource, 0)) for node in ray.nodes() if node["Alive"]]


class Placement:
    """Ray's options for each actor."""

    def __init__(self, group: PlacementGroup, config: ClusterConfig, replicas: int, gpus: bool) -> None:
        """`replicas` are the generator's, of which there may be none."""
        self._group, self._gpus = group, gpus
        trainer, generator = config.trainer, config.generator
        nodes, count = placement_group_table(group)["bundles_to_node_id"], trainer.replicas * trainer.shards
        # Neighbouring ranks talk most, so they go on one node.
        in_order = sorted(range(count), key=nodes.__getitem__)
        self.trainers = [self._options(b, 1) for b in in_order for _ in range(trainer.tensor_parallel)]
        self.generators = [self._options(count + i, generator.tensor_parallel) for i in range(replicas)]
        self.reward_models = [self._options(b, 1) for b in range(count + replicas, len(nodes))]

    def _options(self, bundle: int, devices: int) -> dict[str, Any]:
        strategy = PlacementGroupSchedulingStrategy(self._group, bundle)
        return {"num_cpus": devices, "num_gpus": devices * self._gpus, "scheduling_strategy": strategy}


@contextmanager
def reserve(config: Config, gpus: bool) -> Iterator[Placement]:
    assert config.cluster is not None
    resources = ["GPU", "CPU"] if gpus else ["CPU"]
    for resource in resources:
        check_size(config, resource, by_node(resource))
    group = placement_group([dict.fromkeys(resources, size) for size in bundle_sizes(config)], "PACK")
    try:
        if not group.wait(min(_PATIENCE, config.cluster.timeout)):
            free = ray.available_resources().get(resources[0], 0)
            raise SetupError(
                f"This recipe needs {sum(bundle_sizes(config))} {resources[0]}s, and only {free:g} are free. "
                "Wait for the cluster's other jobs, or lower the sizes under cluster.",
                key="cluster",
            )
        yield Placement(group, config.cluster, config.generator_replicas, gpus)
    finally:
        ray.util.remove_placement_group(group)  # which ends every actor in it
