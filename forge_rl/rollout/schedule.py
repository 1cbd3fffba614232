"""Which batch is sampled when. Batch k is sampled by the weights of step max(0, k - 1 - max_staleness)."""

from forge_rl.components import Generator
from forge_rl.config import Config
from forge_rl.data import Prompts
from forge_rl.records import Group, Sampled


class Batches:
    def __init__(self, config: Config, prompts: Prompts, generator: Generator, sampled: Sampled) -> None:
        self._config, self._prompts, self._generator = config, prompts, generator
        self._in_flight: list[int] = []
        self._step = self._round = 0
        self._ready = {
            step: [Group(*pair) for pair in zip(prompts.batch(step), completions, strict=True)]
            for step, completions in sampled.items()
        }

    def sample(self, step: int) -> list[Group]:
        """The step's groups. The later batches that the current weights must sample are started too.

        Asked again for the same step, it samples other prompts, with the current weights.
        """
        rollout = self._config.rollout
        self._step, self._round = step, self._round + 1 if step == self._step else 0
        if self._round:
            name, prompts = f"step {step} round {self._round}", self._prompts.batch(step, self._round)
            self._generator.submit(name, prompts, rollout.group_size, rollout.temperature)
            return self._generator.collect(name)
        self._ready.pop(step - 1, None)
        for k in range(step, min(step + rollout.max_staleness, self._config.steps) + 1):
            if k not in self._ready:
                prompts = self._prompts.batch(k)
                self._generator.submit(f"step {k}", prompts, rollout.group_size, rollout.temperature)
                self._in_flight.append(k)
        # In this process a batch is finished once it is submitted, so a checkpoint can always hold it.
        self.wait(until=step if self._config.cluster else None)
        return self._ready[step]

    def wait(self, until: int | None = None) -> None:
        while self._in_flight and (until is None or self._in_flight[0] <= until):
            step = self._in_flight.pop(0)
            self._ready[step] = self._generator.collect(f"step {step}")

    def after(self, step: int) -> Sampled:
        """What a checkpoint must hold, because the weights that sampled it will be gone."""
        return {k: [group.completions for group in groups] for k, groups in self._ready.items() if k > step}
