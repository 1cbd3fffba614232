"""Watching and steering a mixture's routers, without changing the model's code.

A router projects each token to a logit for each expert, and takes the `topk` of scores made from those. We
answer these two calls, and the router does the rest in its own way. So a token can be sent to given experts,
with weights that come from the live scores and keep their gradient.

Here T counts tokens, E the experts of a layer, and k those that one token passes.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_tensor, nn
from torch._dynamo.utils import _disable_side_effect_safety_checks_for_current_subtracer
from torch.nn.functional import linear
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from forge_rl.models.experts import expert_count, expert_layers, experts_per_token, routers_of, takes_indices
from forge_rl.models.nf4 import NF4Linear
from forge_rl.models.structure import decoder_of

_PROBE_TOKENS = 16


@dataclass(frozen=True)
class Routing:
    """What the probe has found out about a mixture of experts."""

    layers: int
    k: int
    experts: int
    shows_logits: bool = False  # which the balancing loss and the metrics of load need
    can_replay: bool = False


class Tally(NamedTuple):
    """A router's sums over some tokens, each of which counts as often as `Steering.counts` says."""

    loads: Tensor  # [E] the tokens that each expert got
    preferences: Tensor  # [E] the tokens that have it among their k highest logits
    probabilities: Tensor  # [E] the softmax of the logits
    replays: Tensor  # [2] the tokens that were given experts, and those that would have chosen others


class Steering:
    """What one router is told for the next row, and its tally of the last.

    A compiled or checkpointed block reads these tensors and writes the tally in place, so that it has no
    further arguments or results. Writing the tally again, in a recomputation, changes nothing.
    """

    def __init__(self, router: nn.Module, routing: Routing, device: torch.device) -> None:
        self.k = routing.k
        self.experts = routing.experts
        self.counts = torch.ones(0, device=device)  # [T]
        self.routes: Tensor | None = None  # [T, k], with -1 where the router may choose
        self.slopes: Tensor | None = None  # [E] of the balancing loss, by the tally's `probabilities`
        sizes = (routing.experts, routing.experts, routing.experts, 2)
        self.tally = Tally(*(torch.zeros(size, device=device) for size in sizes))
        # With an adapter or in NF4, a layer's result is not that of a call to `linear`, so a hook reads it.
        layers = [each for each in router.modules() if hasattr(each, "lora_A") or isinstance(each, NF4Linear)]
        projection = next((each for each in layers if each.out_features == routing.experts), None)
        self.reads_linear = projection is None
        if projection is not None:
            vars(projection)["steering"] = self
            projection.register_forward_hook(_pass_logits)
        if projection is not router:
            vars(router).update(steering=self, forward=MethodType(_steered_forward, router))

    def on_logits(self, logits: Tensor) -> Tensor:
        """Tally the logits, and return them with the balancing loss attached."""
        by_token = logits.reshape(-1, self.experts).float()
        highest = torch.ops.aten.topk(by_token.detach(), self.k)[1]  # not to be taken for the router's choice
        preferences = self._count(highest)
        self.tally.preferences.copy_(preferences)
        self.tally.loads.copy_(preferences)  # for a router that chooses without `topk`
        if self.slopes is None:
            return logits
        probabilities = (by_token.softmax(-1) * self.counts[:, None]).sum(0)
        self.tally.probabilities.copy_(probabilities.detach())
        loss = (probabilities * self.slopes).sum()
        attached: Tensor = _AttachLoss.apply(logits, loss)  # type: ignore[no-untyped-call]
        return attached

    def on_choice(self, own: Tensor) -> Tensor:
        """Return the experts that the tokens are sent to, given those that the router would choose."""
        chosen = by_token = own.reshape(-1, self.k)
        if self.routes is not None:
            is_given = self.routes[:, 0] >= 0
            chosen = torch.where(is_given[:, None], self.routes.long(), by_token)
            differs = (chosen[:, :, None] != by_token[:, None]).all(2).any(1)
            self.tally.replays.copy_((torch.stack([is_given, differs]) * self.counts).sum(1))
        self.tally.loads.copy_(self._count(chosen))
        return chosen.view_as(own)

    def _count(self, indices: Tensor) -> Tensor:
        """Return each expert's tokens. Sums of whole numbers are exact, so their order does not matter."""
        counts = self.counts[:, None].expand_as(indices)
        return self.counts.new_zeros(self.experts).scatter_add(0, indices.flatten(), counts.flatten())


class _TopK(NamedTuple):
    values: Tensor
    indices: Tensor


class _Intercept(TorchFunctionMode):
    """Passes a router's projection and its choice through a `Steering`."""

    def __init__(self, steering: Steering) -> None:
        super().__init__()
        self.steering = steering

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        steering = self.steering
        if function is Tensor.__getitem__ and args[0].shape == (steering.experts,) and is_tensor(args[1]):
            # Gemma 4 scales by expert. Threads would add the gradients of a repeated index in any order.
            return args[0].expand(*args[1].shape[:-1], -1).gather(-1, args[1])
        result = function(*args, **(kwargs or {}))
        if function is linear and steering.reads_linear and result.shape[-1] == steering.experts:
            return steering.on_logits(result)
        if function in (torch.topk, Tensor.topk):
            scores = args[0]
            # A router may first choose among groups of experts, by another `topk`.
            if scores.shape[-1] == steering.experts and result[1].shape[-1] == steering.k:
                indices = steering.on_choice(result[1])
                return _TopK(scores.gather(-1, indices), indices)
        return result


class _AttachLoss(torch.autograd.Function):
    """Returns the logits. A backward pass through them also takes the gradient of `loss`."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, loss: Tensor) -> Tensor:
        return logits.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, gradient.new_ones((), dtype=torch.float32)


def _pass_logits(projection: Any, _inputs: object, logits: Tensor) -> Tensor:
    steering: Steering = projection.steering
    return steering.on_logits(logits)


def _steered_forward(router: Any, *args: Any, **kwargs: Any) -> Any:
    def forward() -> Any:
        with _Intercept(router.steering):
            return type(router).forward(router, *args, **kwargs)

    # Dynamo allows a checkpointed block no side effect, and counts entering a mode as one.
    return _disable_side_effect_safety_checks_for_current_subtracer(forward)


@torch.no_grad()
def probe_routing(model: PreTrainedModel) -> Routing | None:
    """Find out, by running a model, whether its routers can be steered. Return None for a dense one."""
    layers = expert_layers(model)
    if not layers:
        return None
    k = experts_per_token(model.config.get_text_config())
    calls: list[tuple[Tensor, Tensor]] = []  # the indices and the weights that each layer gets
    tokens = torch.arange(_PROBE_TOKENS, device=model.device)[None]

    def run() -> Tensor:
        calls.clear()
        hidden: Tensor = decoder_of(model)(input_ids=tokens, use_cache=False)[0]
        return hidden

    hooks = [
        each.register_forward_pre_hook(lambda _, args: calls.append(args[1:3]))
        for each in filter(takes_indices, layers)
    ]
    plain = run()
    own = [call[0] for call in calls if call]
    routing = Routing(len(layers), own[0].shape[-1] if own else k, expert_count(layers[0]))
    routers = routers_of(model) if len(set(map(expert_count, layers))) == 1 else []
    steerings = [Steering(router, routing, model.device) for router in routers]

    def run_with(routes: Sequence[Tensor | None]) -> Tensor:
        for steering, each in zip(steerings, routes, strict=True):
            steering.counts = torch.ones(_PROBE_TOKENS, device=model.device)
            steering.routes = each
        return run()

    def follows_routes() -> bool:
        if [each.shape for each in own] != [(_PROBE_TOKENS, routing.k)] * len(layers):
            return False
        if not torch.equal(run_with(own), plain):
            return False
        generator = torch.Generator().manual_seed(0)
        order = torch.rand(_PROBE_TOKENS, routing.experts, generator=generator).argsort()
        given = order[:, : routing.k].to(model.device)
        run_with([given] * len(layers))
        # A router that zeroes the scores outside its own groups would give such an expert no weight.
        return all(torch.equal(ids, given) and weights.abs().gt(0).all() for ids, weights in calls)

    run_with([None] * len(steerings))
    seen = [each.tally.preferences.sum() == _PROBE_TOKENS * routing.k for each in steerings]
    shows_logits = bool(seen) and all(seen)
    can_replay = shows_logits and follows_routes()
    for hook in hooks:
        hook.remove()
    for router in routers:
        del router.steering, router.forward
    return Routing(routing.layers, routing.k, routing.experts, shows_logits, can_replay)
