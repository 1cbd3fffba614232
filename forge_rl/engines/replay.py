"""Whether a run replays the sampler's experts: what `rollout.router_replay` comes to."""

import logging
from dataclasses import dataclass
from typing import Self

from transformers import PreTrainedModel

from forge_rl.config import Config
from forge_rl.engines.vllm_routes import why_vllm_cannot_record
from forge_rl.errors import SetupError
from forge_rl.models.architecture import Architecture
from forge_rl.models.experts import expert_layers
from forge_rl.models.routing import Routing

log = logging.getLogger(__name__)

_UNSTEERABLE = "this model's routers did not take given experts when they were probed"


@dataclass(frozen=True)
class RouterReplay:
    """What is known before the probe, which has the last word. By default, a run has no use for it."""

    is_wanted: bool = False
    is_demanded: bool = False  # so that it is refused, and not turned off, where it cannot work
    obstacle: str | None = None  # in the engine

    @classmethod
    def of(cls, config: Config, skeleton: PreTrainedModel, engine: str) -> Self:
        """Decide for a run that trains. Refuse `true` where the model or the engine rules it out."""
        setting = config.rollout.router_replay
        if setting is False or config.is_offline:
            return cls()
        is_mixture = bool(expert_layers(skeleton))
        obstacle = None if is_mixture else "the model is no mixture of experts"
        if is_mixture and engine == "vllm":
            obstacle = why_vllm_cannot_record(skeleton, config.rollout.vllm)
        if obstacle and setting is True:
            raise _refusal(obstacle)
        return cls(is_mixture, setting is True, obstacle)

    @property
    def records(self) -> bool:
        """Whether the engine must be able to record routes. vLLM starts before the model is probed."""
        return self.is_wanted and self.obstacle is None

    def routing(self, architecture: Architecture) -> Routing | None:
        """Return the shape of the routes that the run replays, or None if it replays none."""
        routing = architecture.routing
        if self.records and routing is not None and routing.can_replay:
            return routing
        if self.is_demanded:
            raise _refusal(_UNSTEERABLE)
        return None

    def announce(self, is_on: bool) -> None:
        if is_on:
            log.info("Router replay is on: each token is trained on the experts that sampled it.")
        elif self.is_wanted:
            log.warning(f"Router replay is off, because {self.obstacle or _UNSTEERABLE}.")


def _refusal(cause: str) -> SetupError:
    return SetupError(
        f"No experts can be replayed, because {cause}. Set this to auto.", "rollout.router_replay"
    )
