"""The torch engine: a fixed pool of slots, decoded together and refilled as sequences finish."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedModel

from forge_rl.compilation import CompileScope, CudaGraph
from forge_rl.engines.drawing import random_numbers, revise_draws, sample
from forge_rl.engines.engine import Output, Sampling
from forge_rl.engines.expert_tiles import use_tiles
from forge_rl.engines.invariance import use_whole_vectors
from forge_rl.engines.kv_cache import FREE, KVCache, run_one_token
from forge_rl.engines.packed_weights import PackedWeights
from forge_rl.engines.prefill import prefill
from forge_rl.engines.route_recorder import RouteRecorder
from forge_rl.engines.slots import ActiveRequest, Slots
from forge_rl.engines.transformers_engine import TransformersEngine
from forge_rl.models.lora import adapted_layers
from forge_rl.models.routing import Routing
from forge_rl.models.structure import Projection, blocks_of, decoder_of
from forge_rl.models.tower import Tower
from forge_rl.models.weights import Weights, sharing_weights
from forge_rl.records import SampleRequest
from forge_rl.sizing.memory import MemoryPlan
from forge_rl.system.hardware import upload

# Tokens decoded between two looks at the results. A look makes a GPU wait for the host, and costs a CPU
# nothing; a sequence that has ended keeps its slot until the next.
BURST = {"cpu": 1, "cuda": 16}
WIDTH_STEP = 4  # a CPU decodes a multiple of this many slots


class TorchEngine(TransformersEngine):
    def __init__(
        self,
        model: PreTrainedModel,
        sampling: Sampling,
        plan: MemoryPlan,
        scope: CompileScope,
        tower: Tower | None = None,
        recorded: Routing | None = None,
    ) -> None:
        super().__init__(model, sampling, plan)
        self._tower = tower
        slots = self._batch_size
        # Prompts run eager, on `model`. Decoding runs on a copy of its modules, which is compiled.
        self._decoder = sharing_weights(model)
        self._cache = KVCache(self._decoder, slots, plan.sequence_tokens, scope, recorded)
        self._packed = PackedWeights(self._decoder, slots, self._invariant)
        if self._invariant:
            use_tiles(self._decoder)
            use_whole_vectors(self._decoder, run_one_token)
        self._recorder = RouteRecorder(self._decoder, recorded) if recorded else None
        recorder = RouteRecorder(model, recorded) if recorded else None
        fill = partial(prefill, model, tower, self._cache, row_tokens=plan.prefill_tokens, recorder=recorder)
        self._slots = Slots(self._cache, slots, fill, self._invariant)
        # A CPU pays for each slot that it decodes, so it leaves free ones out. But a product may round by its
        # number of rows, and a CUDA graph has one size.
        narrows = model.device.type == "cpu" and not self._invariant
        self._widths = [*range(WIDTH_STEP, slots, WIDTH_STEP), slots] if narrows else [slots]
        self._width = slots  # the first so many slots are decoded
        self._shared = self._slots.shared_prompts(slots)
        # Each slot's token, its position, and what M-RoPE adds to that after the prompt's images.
        self._inputs = torch.zeros(3, slots, dtype=torch.long, device=model.device)
        self._uniforms = torch.zeros(slots, device=model.device)
        self._temperature = torch.ones(slots, 1, device=model.device)
        scope.name_engine("torch")
        blocks = blocks_of(self._decoder)
        has_adapters = bool(adapted_layers(model))
        forward = scope.function(_forward, f"{len(blocks)} decode blocks", has_adapters)
        for block in blocks:
            block.__dict__["eager_forward"] = block.forward
            block.forward = MethodType(forward, block)
        self._next_tokens = scope.function(_next_tokens, "sampler")
        # Attention is mostly sums of products. But the compiler may fuse them for some rows, and not others.
        with scope.warm_up(), scope.fused_multiply_add(not self._invariant), torch.no_grad():
            self._warm_up()
            self._step = scope.capture(self._decode, model.device)
        self.sleep()

    def load_weights(self, weights: Weights) -> None:
        super().load_weights(weights)
        self._packed.refresh()
        self._slots.forget()
        if self._tower is not None:
            self._tower.forget()

    def sleep(self) -> None:
        """Free the packed weights, the KV cache, and the CUDA graph, which holds the cache's addresses."""
        self._slots.forget()
        self._packed.release()
        self._cache.release()
        if isinstance(self._step, CudaGraph):
            self._step.release()
        if self._inputs.is_cuda:  # the trainer may be another process
            torch.cuda.empty_cache()

    def add(self, key: int, request: SampleRequest) -> None:
        sampling = self._sampling.with_stops(request.stop)
        output = Output.of(request, self._sampling)
        self._slots.enqueue(ActiveRequest(key, request, sampling, output, random_numbers(request)))

    @torch.no_grad()
    def step(self) -> dict[int, Output]:
        running = self._slots.running
        self._cache.restore()
        self._slots.admit()
        self._narrow(next(width for width in self._widths if width >= len(running)))
        tokens, logprobs = (tensor.T.tolist() for tensor in self._burst())
        ended = {}  # by slot
        for slot, active in list(running.items()):
            for token, logprob in zip(tokens[slot], logprobs[slot], strict=True):
                if active.output.add(token, logprob, active.sampling, active.request.limit):
                    ended[slot] = running.pop(slot)
                    break
        self._read_routes(ended)
        if not (running or self._slots.waiting or self._invariant):
            self._slots.forget()  # so that the next batch owes no bit to this one
        return {active.key: active.output for active in ended.values()}

    def progress(self) -> dict[int, Output]:
        return {each.key: each.output for each in self._slots.running.values() if each.request.streams}

    def _read_routes(self, ended: dict[int, ActiveRequest]) -> None:
        """Give the ended requests that want routes those which their slots hold, in one download."""
        wanted = [
            (active.output, self._cache.routes[slot, :, active.request.routes_from - 1 : active.position])
            for slot, active in ended.items()
            if active.request.routes_from
        ]
        if wanted:
            joined = torch.cat([routes.transpose(0, 1) for _, routes in wanted]).cpu()
            parts = joined.split([routes.shape[1] for _, routes in wanted])
            for (output, _), part in zip(wanted, parts, strict=True):
                output.set_routes(part.numpy())

    def _warm_up(self) -> None:
        """Decode once at each width. One graph serves them all, unless the model's code fixes the size."""
        with ExitStack() as hooks:
            for block in blocks_of(self._decoder):
                hook = block.register_forward_pre_hook(self._mark_width, with_kwargs=True)
                hooks.enter_context(hook)
            for width in reversed(self._widths):
                self._narrow(width)
                # The compiler tunes its kernels for the first sizes that it sees, so these are typical.
                self._inputs[1] = min(self._plan.sequence_tokens // 2, 256)
                self._decode()

    def _mark_width(self, *inputs: Any) -> None:
        """Tell the compiler that the first dimension of the slots' tensors among `inputs` will vary."""
        for tensor in tree_leaves(inputs) if len(self._widths) > 1 else ():
            if isinstance(tensor, Tensor) and tensor.shape[:1] == (self._width,):
                torch._dynamo.maybe_mark_dynamic(tensor, 0)

    def _narrow(self, width: int) -> None:
        self._width = width
        self._slots.compact(width)
        self._shared = self._slots.shared_prompts(width)

    def _burst(self) -> tuple[Tensor, Tensor]:
        """Decode a few tokens in each slot, and return them and their log-probs [steps, width]."""
        device = self._inputs.device
        running = self._slots.running
        tokens_left = max(each.request.limit - len(each.output.token_ids) for each in running.values())
        # A grammar must read each token before the next is drawn.
        revised = {slot: each.output for slot, each in running.items() if each.output.needs_logits}
        steps = 1 if revised else min(tokens_left, BURST[device.type])
        inputs = [(0, FREE, 0)] * len(self._uniforms)
        temperatures = [[1.0]] * len(self._uniforms)
        uniforms = [[0.0] * steps] * len(self._uniforms)
        for slot, active in running.items():
            inputs[slot] = (active.token, active.position, self._slots.shifts[slot])
            temperatures[slot] = [float(active.request.temperature)]
            uniforms[slot] = [active.random.random() for _ in range(steps)]
        self._inputs.copy_(upload(torch.tensor(inputs), device).T)
        self._temperature.copy_(upload(torch.tensor(temperatures), device))
        results = []
        for draws in upload(torch.tensor(uniforms), device).T:
            self._uniforms.copy_(draws)
            tokens, logprobs, hidden = self._step()
            results.append((tokens.clone(), logprobs.clone()))  # a replay overwrites its results
        if revised:
            logits = self._packed.projection().logits(hidden, self._packed.product)
            revise_draws(results[0], revised, logits, self._uniforms, self._temperature, self._sampling.top_p)
        tokens, logprobs = map(torch.stack, zip(*results, strict=True))
        return tokens, logprobs

    def _decode(self) -> tuple[Tensor, Tensor, Tensor]:
        """Sample one token for each slot, and leave it in `_inputs` for the next call.

        Return the tokens, their log-probs, and the hidden states from which they were drawn.
        """
        tokens, positions, shifts = self._inputs[:, : self._width]
        shifted = positions if self._tower is None else positions + shifts
        hidden = decoder_of(self._decoder)(
            input_ids=tokens[:, None],
            position_ids=shifted[:, None].clamp(min=0),
            use_cache=False,
            attend=self._cache.attend_at(positions, self._shared),
            **self._cache.states.for_decoding(self._width),
        )[0][:, 0]
        if self._recorder is not None:
            self._cache.write_routes(positions, self._recorder.take())
        inputs = [each[: self._width].detach() for each in (hidden, self._uniforms, self._temperature)]
        self._mark_width(inputs)
        head = self._packed.projection(), self._packed.product
        results = self._next_tokens(*head, self._sampling.top_p, *inputs)
        tokens.copy_(results[0])
        # Only a sequence that has ended gets as far as the last column.
        positions.add_(positions != FREE).clamp_(max=self._plan.sequence_tokens - 1)
        return *results, hidden


def _forward(block: Any, *args: Any, **kwargs: Any) -> Any:
    return block.eager_forward(*args, **kwargs)


def _next_tokens(
    projection: Projection,
    product: Callable[..., Tensor],
    top_p: float,
    hidden: Tensor,
    uniforms: Tensor,
    temperature: Tensor,
) -> tuple[Tensor, Tensor]:
    return sample(projection.logits(hidden, product), uniforms, temperature, top_p)
