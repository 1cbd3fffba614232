"""The defaults that a stored run began with, where those of today differ."""

from typing import Any, TypeVar

from forge_rl.config import Config
from forge_rl.config.sections.base import Section
from forge_rl.config.sections.rollout import FORMER_MAX_REPLY_TOKENS
from forge_rl.runs.identity import Identity

S = TypeVar("S", bound=Section)

# Defaults of run formats 1 and 2 that have changed since.
_CHANGED_DEFAULTS: dict[str, object] = {
    "trainer.lr": 1e-6,
    "data.epochs": None,
    "data.max_tokens": 2048,
    "data.max_prompt_tokens": 1024,
    "episodes.max_reply_tokens": FORMER_MAX_REPLY_TOKENS,
}
# Keys that those formats lacked, with the value that says what their runs did.
ADDED_KEYS: dict[str, object] = {"rollout.router_replay": False, "trainer.router_aux_loss_coef": 0.0}


def with_defaults_of(identity: Identity, config: Config) -> Config:
    """Return the recipe with the defaults that a run began with, for the keys that it leaves out."""
    config = _with_first_experts(identity, config)
    if identity.first_format >= 3:
        return config
    for key, default in (_CHANGED_DEFAULTS | ADDED_KEYS).items():
        config = _with_default(config, identity.recipe, key, default)
    # A rubric named no columns then.
    rubrics = [each["judge"]["rubric"] for each in identity.recipe.get("rewards", ()) if each.get("judge")]
    rewards = list(config.rewards)
    for index, reward in enumerate(rewards):
        if reward.judge and any(each == reward.judge.rubric or "${" in each for each in rubrics):
            judge = reward.judge.with_default("literal_braces", True)
            rewards[index] = reward.model_copy(update={"judge": judge})
    return config.model_copy(update={"rewards": rewards}) if rubrics else config


def _with_default(section: S, stored: dict[str, Any], key: str, default: object) -> S:
    """Return the section with a default for a dotted key, unless the run has stored another value."""
    name, _, rest = key.partition(".")
    if not rest:
        return section.with_default(name, default) if stored.get(name, default) == default else section
    inner = getattr(section, name)
    if inner is None:
        return section
    return section.model_copy(update={name: _with_default(inner, stored.get(name) or {}, rest, default)})


def _with_first_experts(identity: Identity, config: Config) -> Config:
    """Adapt experts as the run did. Earlier releases adapted none, and a starting adapter may have chosen."""
    stored = stored_lora(identity)
    lora = config.trainer.lora
    if lora is None or stored is None:
        return config
    if not stored["experts"]:
        lora = lora.with_default("experts", False)
    elif lora.expert_rank is None:
        lora = lora.model_copy(update={"expert_rank": stored.get("expert_rank")})
    return config.model_copy(update={"trainer": config.trainer.model_copy(update={"lora": lora})})


def stored_lora(identity: Identity) -> dict[str, Any] | None:
    """Return a run's `trainer.lora`, if it has one, with `experts` spelt out."""
    stored = (identity.recipe.get("trainer") or {}).get("lora")
    return None if stored is None else {"experts": False} | stored
