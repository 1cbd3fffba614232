"""Sampling from a transformers model: what the torch engine builds on, and an engine on `generate`."""

import sys
from array import array
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel

from forge_rl.compilation import CompileScope
from forge_rl.engines.drawing import random_numbers, revise_draws, sample
from forge_rl.engines.engine import Output, Sampling
from forge_rl.engines.expert_tiles import use_tiles
from forge_rl.engines.invariance import slots_that_round_alike, use_whole_vectors
from forge_rl.engines.route_recorder import RouteRecorder
from forge_rl.models.loading import context_of
from forge_rl.models.lora import adapted_layers
from forge_rl.models.routing import Routing
from forge_rl.models.structure import blocks_of
from forge_rl.models.weights import Weights, export_weights
from forge_rl.records import SampleRequest
from forge_rl.sizing.memory import MemoryPlan

STREAM_SECONDS = 0.05  # between two reports of a batch that is under way


class TransformersEngine:
    """An engine on a transformers model. Given the trainer's own parameters, it has nothing to copy."""

    def __init__(self, model: PreTrainedModel, sampling: Sampling, plan: MemoryPlan) -> None:
        self._model = model
        self._plan = plan
        self._sampling = sampling
        self._invariant = sampling.batch_invariant and model.device.type == "cpu"
        self._has_adapters = bool(adapted_layers(model))
        self._batch_size = (
            slots_that_round_alike(model, plan.sequences) if self._invariant else plan.sequences
        )

    def lacking(self, changed: set[str]) -> set[str] | None:
        return changed

    def load_weights(self, weights: Weights) -> None:
        if self._has_adapters:
            return  # it runs the trainer's own adapters. Merged weights would overwrite their base
        own = export_weights(self._model)
        for name, tensor in weights.items():
            if own[name].data_ptr() != tensor.data_ptr():
                own[name].copy_(tensor)

    def sleep(self) -> None:
        """Do nothing, as there is no memory to give back."""


class GenerateEngine(TransformersEngine):
    """The engine for a model that the probe rejects, which keeps its own attention and cache.

    transformers' `generate` runs the model, in batches of one size; the sampling is ours. Its cache changes
    shape at every token, so only the layers that never touch it are compiled.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        sampling: Sampling,
        plan: MemoryPlan,
        scope: CompileScope,
        recorded: Routing | None = None,
    ) -> None:
        super().__init__(model, sampling, plan)
        self._context = context_of(model.config) or sys.maxsize
        self._waiting: dict[int, SampleRequest] = {}
        self._streaming: Future[dict[int, Output]] | None = None  # a batch that another thread generates
        self._progress: dict[int, Output] = {}
        self._recorder = RouteRecorder(model, recorded) if recorded else None
        model.generation_config = GenerationConfig()
        if self._invariant:
            use_tiles(model)
            use_whole_vectors(model, lambda each: each(torch.zeros(1, 1, dtype=torch.long), use_cache=False))
        scope.name_engine("torch")
        scope.without_cuda_graph("its own cache changes shape at every token", model.device)
        layers = [layer for block in blocks_of(model) for layer in block.children()]
        layers = [each for each in layers if type(each).__name__.endswith(("MLP", "FeedForward", "MoeBlock"))]
        scope.modules(layers, "feed-forward layers")
        self._sample = scope.function(sample, "sampler")
        with scope.warm_up():
            self._generate_batch({0: SampleRequest(array("i", [0]), seed=0, limit=1)}, min_tokens=2)

    def add(self, key: int, request: SampleRequest) -> None:
        self._waiting[key] = request

    def step(self) -> dict[int, Output]:
        """Generate a whole batch, as no sequence can join one that is under way.

        `generate` cannot pause, so a batch with a request that streams runs in a thread, over several steps.
        """
        if self._streaming is None:
            batch = self._next_batch()
            if not any(request.streams for request in batch.values()):
                return self._generate_batch(batch)
            thread = ThreadPoolExecutor(1, thread_name_prefix="generate")
            self._streaming = thread.submit(self._generate_batch, batch)
            thread.shutdown(wait=False)
        if wait([self._streaming], STREAM_SECONDS).not_done:
            return {}
        finished = self._streaming
        self._streaming = None
        return finished.result()

    def progress(self) -> dict[int, Output]:
        return self._progress

    def _next_batch(self) -> dict[int, SampleRequest]:
        keys = sorted(self._waiting, key=lambda key: self._waiting[key].priority)
        if self._invariant:
            width = self._width([self._waiting[keys[0]]])
            keys = [key for key in keys if self._width([self._waiting[key]]) == width]
        return {key: self._waiting.pop(key) for key in keys[: self._batch_size]}

    def _width(self, requests: Sequence[SampleRequest]) -> int:
        """Return the padded length. Padding changes rounding, so for invariance it is the next power of two.

        That leaves every prompt some padding: for a batch with none, transformers takes another kernel.
        """
        longest = max(len(request.prompt) for request in requests)
        if not self._invariant:
            return longest
        # Padding counts towards the context. The last token that is sampled does not.
        return min(1 << longest.bit_length(), self._context + 1 - max(r.limit for r in requests))

    def _generate_batch(self, batch: dict[int, SampleRequest], min_tokens: int = 1) -> dict[int, Output]:
        device = self._model.device
        top_p = self._sampling.top_p
        outputs = {key: Output.of(request, self._sampling) for key, request in batch.items()}
        running = dict(enumerate(outputs.values()))
        streams = {slot: key for slot, key in enumerate(batch) if batch[key].streams}
        requests = list(batch.values())
        requests += requests[:1] * (self._batch_size - len(requests))
        randoms = [random_numbers(request) for request in requests]
        width = self._width(requests)
        padded = torch.tensor(
            [[-1] * (width - len(r.prompt)) + list(r.prompt) for r in requests], device=device
        )
        temperatures = torch.tensor([[float(request.temperature)] for request in requests], device=device)
        samplings = [self._sampling.with_stops(request.stop) for request in requests]
        eager_prefill = ExitStack()
        recorder = self._recorder if any(request.routes_from for request in requests) else None
        routes: list[Tensor] = []  # [B, positions, layers, k] of each pass

        def choose(_: Tensor, logits: Tensor) -> Tensor:
            eager_prefill.close()
            if recorder is not None:
                routes.append(recorder.take().unflatten(0, (len(requests), -1)))
            uniforms = torch.tensor([r.random() for r in randoms], device=device)
            tokens, logprobs = self._sample(logits, uniforms, temperatures, top_p)
            revise_draws((tokens, logprobs), running, logits, uniforms, temperatures, top_p)
            drawn = list(zip(tokens.tolist(), logprobs.tolist(), strict=True))
            for slot, output in list(running.items()):
                if output.add(*drawn[slot], samplings[slot], requests[slot].limit):
                    del running[slot]
            self._progress = {key: running[slot].copy() for slot, key in streams.items() if slot in running}
            return torch.zeros_like(logits).scatter_(1, tokens[:, None], 1.0)  # `generate` takes the largest

        def finished(tokens: Tensor, *_: Any, **__: Any) -> Tensor:
            done = not running and tokens.shape[1] >= width + min_tokens
            return torch.full((len(requests),), done, device=device)

        with eager_prefill:
            # Prompts come in every shape, so the model runs eager until the first token is chosen.
            eager_prefill.enter_context(torch.compiler.set_stance("force_eager"))
            self._model.generate(  # type: ignore[operator]
                input_ids=padded.clamp(min=0),
                attention_mask=(padded >= 0).long(),
                max_new_tokens=max(min_tokens, *(request.limit for request in requests)),
                do_sample=False,
                use_cache=True,
                logits_processor=[choose],
                stopping_criteria=[finished],
            )
        if routes:
            by_slot = torch.cat(routes, 1).cpu().numpy()
            for own, request, output in zip(by_slot, requests, outputs.values(), strict=False):
                if request.routes_from:
                    first = width - len(request.prompt) + request.routes_from
                    output.set_routes(own[first - 1 : width + len(output.token_ids) - 1])
        return outputs
