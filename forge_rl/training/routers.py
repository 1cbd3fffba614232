"""The trainer's side of a mixture's routers: replaying the sampler's routes, and balancing the experts' load.

The balancing loss is that of Switch Transformers (Fedus et al., 2022), as transformers computes it:

    E sum_e f_e P_e

f_e is the share of the tokens that have expert e among their k highest logits, and P_e their mean probability
of it. Both are means over all layers, and over every token of the update's sequences. f has no gradient, but
must be known before the first row's backward pass, so it costs a forward pass of its own.
"""

import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor
from transformers import PreTrainedModel

from forge_rl.config import Config
from forge_rl.errors import SetupError
from forge_rl.models.experts import expert_layers, routers_of
from forge_rl.models.loading import Pretrained
from forge_rl.models.routing import Routing, Steering, Tally
from forge_rl.records import Metrics
from forge_rl.training.layout import Layout
from forge_rl.training.packing import PackedRow

log = logging.getLogger(__name__)

T = TypeVar("T")

_KEY = "trainer.router_aux_loss_coef"
# Above this weight the balancing loss can outweigh the data's. gpt-oss states 0.9, with the loss turned off.
_HEAVY_COEFFICIENT = 0.1


def stated_coefficient(config: Config, model: Pretrained) -> float:
    """Return the weight that a mixture's own config states, for SFT and DPO. Otherwise return 0."""
    own = getattr(model.config.get_text_config(), "router_aux_loss_coef", None)
    return float(own or 0) if config.is_offline and expert_layers(model.skeleton) else 0.0


def balancing_coefficient(config: Config, model: Pretrained) -> float:
    """Return the weight of the balancing loss."""
    asked = config.trainer.router_aux_loss_coef
    if asked == "auto":
        own = stated_coefficient(config, model)
        is_switched_on = getattr(model.config.get_text_config(), "output_router_logits", False)
        return own if own <= _HEAVY_COEFFICIENT or is_switched_on else 0.0
    if asked and not expert_layers(model.skeleton):
        raise SetupError("This model has no experts to balance. Remove this setting.", _KEY)
    return asked


def announce_balancing(config: Config, model: Pretrained) -> None:
    """Log what `auto` makes of the weight that the model states."""
    stated = stated_coefficient(config, model)
    if not stated or config.trainer.router_aux_loss_coef != "auto":
        return
    if balancing_coefficient(config, model):
        log.info(
            f"The routers' balancing loss is added with the model's own weight, {stated:g}. "
            f"{_KEY}=0 leaves it out, which saves a forward pass in each update."
        )
    else:
        log.info(
            f"The routers' balancing loss is left out. The model's config turns it off, and its weight of "
            f"{stated:g} could outweigh the data. {_KEY}=0.001 adds it with a usual weight."
        )


def routers_for(
    model: PreTrainedModel, routing: Routing | None, layout: Layout, coefficient: float
) -> "Routers | None":
    """Take over the policy's routers, if it has any that the probe could read."""
    if routing is not None and routing.shows_logits:
        return Routers(model, routing, layout, coefficient)
    if coefficient:
        cause = f"The routers of a {model.config.model_type} model do not show their logits"
        raise SetupError(f"{cause}, so a balancing loss of {coefficient:g} cannot be had. Set it to 0.", _KEY)
    return None


class Routers:
    """Steers the policy's routers through each row, and adds up their tallies: [layers, ...]."""

    def __init__(self, model: PreTrainedModel, routing: Routing, layout: Layout, coefficient: float) -> None:
        """`coefficient` is the weight of the balancing loss."""
        self.coefficient = coefficient
        self._routing = routing
        self._layout = layout
        self._steerings = [Steering(router, routing, layout.device) for router in routers_of(model)]
        self._slopes = torch.zeros(routing.experts, device=layout.device)
        for steering in self._steerings:
            steering.slopes = self._slopes if coefficient else None
        self._sums = [torch.zeros_like(each) for each in self._last_tallies()]

    def steer(self, row: PackedRow, part: slice) -> None:
        """Prepare the routers for this part of a row. It holds until the row's backward pass is over."""
        counts = row.counts[part]
        routes: Sequence[Tensor | None] = [None] * len(self._steerings)
        if row.routes is not None:
            routes = row.routes[part].transpose(0, 1).contiguous().unbind()
        for steering, of_layer in zip(self._steerings, routes, strict=True):
            steering.counts = counts
            steering.routes = of_layer

    def tallying(self, rows: Iterable[T]) -> Iterator[T]:
        """Begin the sums afresh, and add each row to them once the caller has run it."""
        self._sums = [torch.zeros_like(each) for each in self._sums]
        for row in rows:
            yield row
            for total, tally in zip(self._sums, self._last_tallies(), strict=True):
                total += tally

    def balance(self, loss_scale: float) -> None:
        """Have backward passes over the rows that were just tallied add the balancing loss's gradient."""
        self._slopes.copy_(self.coefficient * loss_scale * self._slopes_of(self._over_all_ranks()))

    def metrics(self) -> Metrics:
        """Return the metrics of the tallied rows. Those of the load are of the layer where it is worst."""
        tally = self._over_all_ranks()
        shares = tally.loads / tally.loads.sum(1, keepdim=True)
        metrics = {"moe/imbalance": shares.max().item() * self._routing.experts}
        if self._routing.k < self._routing.experts:
            metrics["moe/top_share"] = shares.topk(self._routing.k).values.sum(1).max().item()
        if self.coefficient:
            metrics["moe/balancing_loss"] = (self._slopes_of(tally) * tally.probabilities).sum().item()
        given, rerouted = tally.replays.sum(0).tolist()
        if given:
            metrics["moe/rerouted"] = rerouted / given
        return metrics

    def _slopes_of(self, tally: Tally) -> Tensor:
        """Return E f_e / tokens, by which one token's probability of each expert adds to the loss."""
        tokens = tally.preferences.sum() / self._routing.k  # each counts once in each layer
        return self._routing.experts * (tally.preferences.sum(0) / tokens) / tokens

    def _last_tallies(self) -> list[Tensor]:
        return [torch.stack(each) for each in zip(*(each.tally for each in self._steerings), strict=True)]

    def _over_all_ranks(self) -> Tally:
        layout = self._layout
        total = layout.sum(torch.cat(self._sums, 1))
        if layout.context is not None:
            total = layout.context.sum(total)
        return Tally(*total.split([each.shape[1] for each in self._sums], 1))
