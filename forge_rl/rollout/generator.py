"""From prompts to groups of completions, with any engine."""

import itertools
from collections.abc import Collection, Mapping, Sequence

from forge_rl.errors import RunError
from forge_rl.models.weights import Weights
from forge_rl.records import Completion, Group, Prompt
from forge_rl.rollout.engine import Engine, Output, Request, Sampling
from forge_rl.rollout.replies import Reply
from forge_rl.system.seeds import seed_of


class Generator:
    def __init__(self, engine: Engine, sampling: Sampling, weight_names: Collection[str], seed: int) -> None:
        self._engine, self._sampling, self._weight_names, self._seed = engine, sampling, weight_names, seed
        self._version: int | None = None  # None while the engine holds no whole set of weights
        self._batches: dict[str, list[Group]] = {}

    def submit(self, batch: str, prompts: Sequence[Prompt], samples: int, temperature: float) -> None:
        """Sample with the current weights. The name `batch` seeds the samples, and collects them."""
        found = self.complete(batch, dict(enumerate(prompts)), samples, temperature)
        self._batches[batch] = [Group(prompt, found[i]) for i, prompt in enumerate(prompts)]

    def collect(self, batch: str) -> list[Group]:
        return self._batches.pop(batch)

    def complete(
        self, batch: str, prompts: Mapping[int, Prompt], samples: int, temperature: float
    ) -> dict[int, tuple[Completion, ...]]:
        """Any part of a batch, by place in it. How a batch is divided does not change its seeds."""
        version = self._version
        if version is None:
            raise RunError("The generator was asked for samples while it held no known weights.")
        requests = [
            Request(
                prompt.token_ids,
                tuple(seed_of(self._seed, batch, i, n) for n in range(samples)),
                self._sampling.max_new_tokens - prompt.spent,
            )
            for i, prompt in prompts.items()
        ]
        outputs = iter(self._engine.generate(requests, temperature))
        return {
            i: tuple(self._completion(prompt, o, version) for o in itertools.islice(outputs, samples))
            for i, prompt in prompts.items()
        }

    def load_weights(self, weights: Weights, version: int) -> None:
        self._version = None
        if odd := set(self._weight_names) ^ set(weights.keys()):
            raise RunError(f"A weight update lacks or adds {len(odd)} tensors, such as {min(odd)}.")
        self._engine.load_weights(weights)
        self._version = version

    def sleep(self) -> None:
        """Leave the device to the trainer until the next `load_weights`."""
        self._version = None
        self._engine.sleep()

    def _completion(self, prompt: Prompt, output: Output, version: int) -> Completion:
        if self._sampling.reader is None:
            reply = Reply(self._sampling.decode(output.token_ids))
        else:
            reply = self._sampling.reader.read(prompt, output.token_ids)
        return Completion(
            token_ids=tuple(output.token_ids),
            logprobs=tuple(output.logprobs),
            loss_mask=(True,) * len(output.token_ids),
            text=reply.text,
            truncated=not output.stopped,
            version=version,
            reasoning=reply.reasoning,
            response=reply.response,
            prefix=reply.prefix,
        )
