"""The embedded engine: a fixed pool of slots, decoded together and refilled as sequences finish."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedModel

from forge_rl.compilation import CompileScope
from forge_rl.models.architecture import blocks_of
from forge_rl.models.logits import Projection
from forge_rl.models.weights import Weights, sharing_weights
from forge_rl.rollout.embedded.base import Embedded
from forge_rl.rollout.embedded.kv_cache import CacheSpan, KVCache, PromptKV, prefill
from forge_rl.rollout.embedded.packed import PackedWeights
from forge_rl.rollout.embedded.sampler import sample
from forge_rl.rollout.engine import Output, Request, Sampling
from forge_rl.sizing.memory import MemoryPlan
from forge_rl.system.hardware import upload

# Tokens decoded between two looks at the results. A look makes a GPU wait for the host, and costs a CPU
# nothing; a sequence that has ended keeps its slot until the next.
BURST = {"cpu": 1, "cuda": 16}


@dataclass
class _Sequence:
    output: Output
    random: random.Random
    prompt: tuple[int, ...]
    limit: int
    token: int  # the next input, at `position`
    position: int


class TorchEngine(Embedded):
    def __init__(
        self,
        model: PreTrainedModel,
        sampling: Sampling,
        plan: MemoryPlan,
        scope: CompileScope,
    ) -> None:
        super().__init__(model)
        self._sampling, self._slots, self._prefill_tokens = sampling, plan.sequences, plan.row_tokens
        self._last_position = plan.sequence_tokens - 1
        # Prompts come in every shape, so they run eager, on `model`. Decoding has one shape.
        self._decoder = sharing_weights(model)
        self._lane = math.gcd(plan.sequences, sampling.group_size)
        self._cache = KVCache(self._decoder, plan.sequences, plan.sequence_tokens, self._lane, scope)
        # The compiler tunes its kernels for the first sizes that it sees.
        self._span = CacheSpan(plan.sequence_tokens // 3, plan.sequence_tokens // 2 + 1)
        self._packed = PackedWeights(self._decoder, plan.sequences)
        self._inputs = torch.zeros(2, plan.sequences, dtype=torch.long, device=model.device)
        self._uniforms = torch.zeros(plan.sequences, device=model.device)
        self._temperature = torch.ones((), device=model.device)
        scope.name_engine("torch")
        scope.modules(list(blocks_of(self._decoder)), "decode blocks")
        self._next_tokens = scope.function(_next_tokens, "sampler")
        with scope.warm_up(), torch.no_grad():
            self._decode()
            self._step = scope.capture(self._decode, model.device)

    def load_weights(self, weights: Weights) -> None:
        super().load_weights(weights)
        self._packed.refresh()

    def sleep(self) -> None:
        """The cache stays, because the CUDA graph holds its addresses."""
        self._packed.release()

    @torch.no_grad()
    def generate(self, requests: Sequence[Request], temperature: float) -> list[Output]:
        self._temperature.fill_(temperature)
        outputs: list[Output] = []
        waiting = self._prefilled(requests, outputs)
        running: dict[int, _Sequence] = {}
        held = [_Sequence(Output(), random.Random(), (), 0, 0, 0)] * self._slots  # each slot's latest
        while self._admit(waiting, running):
            held = [running.get(slot, sequence) for slot, sequence in enumerate(held)]
            tokens, logprobs = (tensor.T.tolist() for tensor in self._burst(running, held))
            for slot, sequence in list(running.items()):
                pairs = zip(tokens[slot], logprobs[slot], strict=True)
                if any(sequence.output.add(*pair, self._sampling, sequence.limit) for pair in pairs):
                    del running[slot]
                else:
                    sequence.token = tokens[slot][-1]
                    sequence.position += len(tokens[slot])
        return outputs

    def _prefilled(
        self, requests: Sequence[Request], outputs: list[Output]
    ) -> Iterator[tuple[_Sequence, PromptKV]]:
        """Each prompt is computed once for all its sequences, about a row's worth of prompts at a time."""
        count = max(1, self._prefill_tokens // max((len(r.prompt) for r in requests), default=1))
        for start in range(0, len(requests), count):
            batch = requests[start : start + count]
            for request, kv in zip(batch, prefill(self._model, [r.prompt for r in batch]), strict=True):
                for seed in request.seeds:
                    outputs.append(Output())
                    # Decoding starts from the prompt's last token, so every token is sampled in one place.
                    prompt, draws = request.prompt, random.Random(seed)
                    yield (
                        _Sequence(outputs[-1], draws, prompt, request.limit, prompt[-1], len(prompt) - 1),
                        kv,
                    )

    def _admit(self, waiting: Iterator[tuple[_Sequence, PromptKV]], running: dict[int, _Sequence]) -> bool:
        """Fill the free slots, and say whether anything is left to decode."""
        free = [slot for slot in range(self._slots) if slot not in running]
        siblings: dict[int, tuple[list[int], PromptKV]] = {}
        for slot, (sequence, kv) in zip(free, waiting, strict=False):
            running[slot] = sequence
            siblings.setdefault(id(kv), ([], kv))[0].append(slot)
        for slots, kv in siblings.values():
            self._cache.write(slots, kv)
        return bool(running)

    def _burst(self, running: dict[int, _Sequence], held: list[_Sequence]) -> tuple[Tensor, Tensor]:
        """Tokens and log-probs [steps, slots].

        On a CPU a free slot repeats its last step, which spares the prompt that its lane still reads. On a
        GPU it starts again from position 0, so that it reads next to nothing.
        """
        left = max(s.limit - len(s.output.token_ids) for s in running.values())
        steps, device = min(left, BURST[self._inputs.device.type]), self._inputs.device
        uniforms = [[0.0] * steps] * self._slots
        for slot, sequence in running.items():
            uniforms[slot] = [sequence.random.random() for _ in range(steps)]
        inputs = [(s.token, s.position) for s in held]
        if device.type == "cuda":
            inputs = [pair if slot in running else (0, 0) for slot, pair in enumerate(inputs)]
        else:
            pairs = ((s.prompt, held[slot - slot % self._lane].prompt) for slot, s in running.items())
            shared = min(len(prompt) - 1 if prompt is first else 0 for prompt, first in pairs)
            self._span = CacheSpan(
                shared, min(max(s.position for s in held) + steps, self._last_position + 1)
            )
        self._inputs.copy_(upload(torch.tensor(inputs), device).T)
        results = []
        for draws in upload(torch.tensor(uniforms), device).T:
            self._uniforms.copy_(draws)
            results.append([tensor.clone() for tensor in self._step()])  # a replay overwrites its results
        tokens, logprobs = map(torch.stack, zip(*results, strict=True))
        return tokens, logprobs

    def _decode(self) -> tuple[Tensor, Tensor]:
        """One token for each slot. It leaves the inputs of the next call behind."""
        tokens, positions = self._inputs
        hidden = self._decoder.base_model(
            input_ids=tokens[:, None],
            position_ids=positions[:, None],
            use_cache=False,
            attend=self._cache.attend_at(positions, self._span),
        )[0][:, 0]
        head = self._packed.projection(), self._packed.product
        results = self._next_tokens(hidden, *head, self._uniforms, self._temperature, self._sampling.top_p)
        tokens.copy_(results[0])
        positions.add_(1).clamp_(max=self._last_position)  # only a sequence that has ended gets that far
        return results


def _next_tokens(
    hidden: Tensor,
    projection: Projection,
    product: Callable[..., Tensor],
    uniforms: Tensor,
    temperature: Tensor,
    top_p: float,
) -> tuple[Tensor, Tensor]:
    return sample(projection.logits(hidden, product), uniforms, temperature, top_p)
