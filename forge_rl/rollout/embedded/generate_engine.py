"""The embedded engine for a model that keeps its own attention and cache, such as a recurrent one."""

import random
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedModel

from forge_rl.compilation import CompileScope
from forge_rl.models.architecture import blocks_of
from forge_rl.rollout.embedded.base import Embedded
from forge_rl.rollout.embedded.sampler import sample
from forge_rl.rollout.engine import Output, Request, Sampling
from forge_rl.sizing.memory import MemoryPlan


class GenerateEngine(Embedded):
    """transformers' `generate` runs the model, in batches of one size; the sampling is ours.

    Its cache changes shape at every token, so only the layers that never touch it are compiled.
    """

    def __init__(
        self, model: PreTrainedModel, sampling: Sampling, plan: MemoryPlan, scope: CompileScope
    ) -> None:
        super().__init__(model)
        self._sampling, self._slots = sampling, plan.sequences
        model.generation_config = GenerationConfig()
        scope.name_engine("torch")
        scope.without_cuda_graph("its own cache changes shape at every token", model.device)
        layers = [
            layer for block in blocks_of(model) for layer in block.children() if _is_feed_forward(layer)
        ]
        scope.modules(layers, "feed-forward layers")
        self._sample = scope.function(sample, "sampler")
        with scope.warm_up():
            self._generate_batch([((0,), 0, 1)], temperature=1.0, min_tokens=2)

    def generate(self, requests: Sequence[Request], temperature: float) -> list[Output]:
        sequences = [(request.prompt, seed, request.limit) for request in requests for seed in request.seeds]
        starts = range(0, len(sequences), self._slots)
        return [o for i in starts for o in self._generate_batch(sequences[i : i + self._slots], temperature)]

    def _generate_batch(
        self, sequences: list[tuple[tuple[int, ...], int, int]], temperature: float, min_tokens: int = 1
    ) -> list[Output]:
        device, outputs = self._model.device, [Output() for _ in sequences]
        running = dict(enumerate(outputs))
        sequences = sequences + sequences[:1] * (self._slots - len(sequences))
        randoms = [random.Random(seed) for _, seed, _ in sequences]
        longest = max(len(prompt) for prompt, *_ in sequences)
        padded = torch.tensor([[-1] * (longest - len(p)) + list(p) for p, *_ in sequences], device=device)
        temperature_ = torch.tensor(float(temperature), device=device)
        prefill = ExitStack()

        def choose(_: Tensor, logits: Tensor) -> Tensor:
            prefill.close()
            uniforms = torch.tensor([r.random() for r in randoms], device=device)
            tokens, logprobs = self._sample(logits, uniforms, temperature_, self._sampling.top_p)
            for slot, (token, logprob) in enumerate(zip(tokens.tolist(), logprobs.tolist(), strict=True)):
                if slot in running and running[slot].add(token, logprob, self._sampling, sequences[slot][2]):
                    del running[slot]
            return torch.zeros_like(logits).scatter_(1, tokens[:, None], 1.0)  # `generate` takes the largest

        def finished(tokens: Tensor, *_: Any, **__: Any) -> Tensor:
            done = not running and tokens.shape[1] >= longest + min_tokens
            return torch.full((self._slots,), done, device=device)

        with prefill:
            # Prompts come in every shape, so the model runs eager until the first token is chosen.
            prefill.enter_context(torch.compiler.set_stance("force_eager"))
            self._model.generate(  # type: ignore[operator]
                input_ids=padded.clamp(min=0),
                attention_mask=(padded >= 0).long(),
                max_new_tokens=max(min_tokens, *(limit for *_, limit in sequences)),
                do_sample=False,
                use_cache=True,
                logits_processor=[choose],
                stopping_criteria=[finished],
            )
        return outputs


def _is_feed_forward(layer: nn.Module) -> bool:
    return type(layer).__name__.endswith(("MLP", "FeedForward", "MoeBlock"))
