"""Which keys apply to which method. A recipe may not set the others, and a stored recipe leaves them out."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from forge_rl.config.origin import Key
from forge_rl.config.rules import Faults

if TYPE_CHECKING:
    from forge_rl.config.schema import Config

OFFLINE = ("sft", "dpo")  # whose sequences come from the data, and are not sampled
WITHOUT_REWARDS = (*OFFLINE, "distill")

_ONLY_FOR = {
    "algorithm.beta": ("dpo",),
    "algorithm.teacher": ("distill",),
    "algorithm.teacher_coef": ("distill",),
    "data.completion_field": ("sft",),
    "data.min_reward": ("sft",),
    "data.chosen_field": ("dpo",),
    "data.rejected_field": ("dpo",),
    "data.max_tokens": OFFLINE,
    "trainer.batch_size": OFFLINE,
}
_FOR_EVALUATION = ("engine", "max_new_tokens", "top_p", "stop", "vllm")  # of `rollout`
_SHAPE_REWARDS = (
    *("baseline", "scale", "std_epsilon", "advantage_function"),
    *("dynamic_rounds", "overlong_fraction", "overlong_penalty"),
)
_INSTEAD = {
    "trainer.batch_size": "rollout.prompts_per_step",
    "trainer.epochs": "data.epochs",
    "rollout.prompts_per_step": "trainer.batch_size",
    "data.max_tokens": "data.max_prompt_tokens",
    "data.max_prompt_tokens": "data.max_tokens",
}


def idle_keys(config: "Config") -> Iterator[tuple[str, str]]:
    """The keys and sections that the recipe's method has no use for, each with the reason."""
    name = config.algorithm.name
    for key, owners in _ONLY_FOR.items():
        if name not in owners:
            yield key, f"is for {' and '.join(owners)}, and algorithm.name is {name}"
    if name == "distill":
        for key in ("kl_coef", "kl_estimator", "kl_in"):
            yield f"algorithm.{key}", "does not apply to distill, whose teacher takes the reference's place"
        for key in () if config.rewards else _SHAPE_REWARDS:
            yield f"algorithm.{key}", "acts on rewards, and this recipe has none"
    if name not in OFFLINE:
        return
    sampling = [
        *(f"algorithm.{key}" for key in type(config.algorithm).model_fields if key != "name"),
        *(f"rollout.{key}" for key in type(config.rollout).model_fields if key not in _FOR_EVALUATION),
        *("trainer.minibatches", "trainer.epochs", "episodes", "logging.rollouts_every"),
        *("data.prefill", "data.last_assistant_message", "data.max_prompt_tokens"),
    ]
    for key in sampling:
        if key not in _ONLY_FOR:
            yield key, f"does not apply to {name}, which trains on the data's own replies"
    if not config.rewards:
        for key in (
            *(f"rollout.{key}" for key in _FOR_EVALUATION),
            "eval.samples",
            "eval.temperature",
            "cluster.generator",
            "cluster.colocate",
        ):
            yield key, f"has no effect, as {name} samples only for an evaluation with `rewards`"


def faults(config: "Config") -> Faults:
    algorithm = config.algorithm
    overlays = {("data", "mix"): config.data.mix, ("eval", "sets"): config.eval.sets}
    for key, reason in idle_keys(config):
        instead = f", and use {_INSTEAD[key]}" if key in _INSTEAD else ""
        message, path = f"{reason}. Remove it{instead}.", tuple(key.split("."))
        if _is_set(config, path):
            yield path, message
        for parent, sets in overlays.items() if path[0] == "data" else ():
            yield from (((*parent, name, path[1]), message) for name in sets if path[1] in sets[name])
    if algorithm.name == "distill" and algorithm.teacher is None:
        yield ("algorithm", "name"), "`distill` needs `algorithm.teacher`, a hub name or a folder. Add it."
    if config.is_offline and config.rewards and not config.evaluates:
        yield ("rewards",), f"in {algorithm.name} they only score evaluations. Add eval.sets or eval.holdout."
    if config.rollout.group_size == 1 and any(reward.weight for reward in config.rewards):
        yield ("rollout", "group_size"), "must be at least 2, as a group's rewards are compared."
    layout = config.cluster.trainer if config.cluster else None
    if config.trainer.optimizer.name == "muon" and layout and layout.workers > layout.replicas:
        yield (
            ("trainer", "optimizer", "name"),
            "`muon` works on whole matrices, which shards and tensor or context parallelism split. "
            "Use `adamw`, or cluster.trainer.replicas alone.",
        )


def without_idle_keys(config: "Config", values: dict[str, Any]) -> dict[str, Any]:
    """`values` is the recipe as plain data."""
    for key, _ in idle_keys(config):
        section, _, name = key.rpartition(".")
        ((values.get(section) or {}) if section else values).pop(name, None)
    return values


def _is_set(section: Any, path: Key) -> bool:
    for name in path:
        if section is None or name not in section.model_fields_set:
            return False
        section = getattr(section, str(name))
    return section is not None
