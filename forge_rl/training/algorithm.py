"""Builds a recipe's estimator and loss, with the user's own functions loaded and their results checked."""

import functools
import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from forge_rl.algorithms.estimator import Estimator, Rewards
from forge_rl.algorithms.loss import Loss
from forge_rl.algorithms.policy_gradient import DistillationLoss, PolicyGradientLoss, Tokens
from forge_rl.algorithms.supervised import DpoLoss, SftLoss
from forge_rl.config import Config
from forge_rl.errors import RunError
from forge_rl.workers.failures import brief
from forge_rl.workers.user_code import by_keywords


def estimator_for(config: Config) -> Estimator:
    algorithm = config.algorithm
    spec = algorithm.advantage_function
    functions = config.origin.objects.functions
    own = by_keywords(spec, ("rewards", "lengths"), "algorithm.advantage_function", functions)
    return Estimator(
        algorithm,
        config.rollout.prompts_per_step,
        config.rollout.max_new_tokens,
        limit_is_per_call=config.episodes is not None and config.episodes.agent is not None,
        own_advantages=own and functools.partial(_checked_advantages, own),
    )


def loss_for(config: Config) -> Loss:
    loss = _named_loss(config)
    # The data's columns, the plan of memory and the models that are loaded go by the config alone.
    advice = f"Make config/sections/algorithm.py agree with {type(loss).__name__}."
    assert loss.compares_pairs == config.algorithm.trains_on_pairs, advice
    assert loss.reference != "reference" or config.algorithm.has_reference, advice
    return loss


def _named_loss(config: Config) -> Loss:
    algorithm = config.algorithm
    if algorithm.name == "sft":
        return SftLoss()
    if algorithm.name == "dpo":
        return DpoLoss(algorithm.beta)
    own = None
    spec = algorithm.loss_function
    if spec is not None:
        # A loss goes through Ray with each update, so it leaves the recipe's other functions behind.
        functions = {name: code for name, code in config.origin.objects.functions.items() if name == spec}
        own = _OwnPolicyLoss(spec, functions)
        _ = own.function  # loaded, so that a mistake shows now
    kind = DistillationLoss if algorithm.name == "distill" else PolicyGradientLoss
    tasks = {}
    for name, task in config.by_task().items():
        tasks[name] = kind(algorithm, task.rollout.max_new_tokens, own)
        tasks[name].task_weight = config.task_weights[name]
        if task.algorithm.teacher:
            tasks[name].reference = config.teachers()[task.algorithm.teacher]
    loss = kind(algorithm, config.rollout.max_new_tokens, own, tasks)
    if config.trainer.router_aux_loss_coef not in ("auto", 0):  # which has a gradient on every token
        loss.is_zero_without_advantage = False
    return loss


def _checked_advantages(function: Callable[..., Any], rewards: Rewards, lengths: list[list[int]]) -> Rewards:
    result = function(rewards=rewards, lengths=lengths)
    with suppress(TypeError, ValueError):
        values = [[float(value) for value in group] for group in result]
        is_finite = all(math.isfinite(value) for group in values for value in group)
        if is_finite and list(map(len, values)) == list(map(len, lengths)):
            return values
    raise RunError(
        f"algorithm.advantage_function returned {brief(result)}. Return a finite number for each of "
        "`rewards`, in a list for each group."
    )


@dataclass
class _OwnPolicyLoss:
    """The recipe's `loss_function`. It is pickled by name, as a Ray worker has to import it itself."""

    spec: str
    functions: Mapping[str, bytes]

    @functools.cached_property
    def function(self) -> Any:
        return by_keywords(self.spec, Tokens._fields, "algorithm.loss_function", self.functions)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.spec, self.functions)

    def __call__(self, tokens: Tokens) -> Tensor:
        loss = self.function(**tokens._asdict())
        if not (isinstance(loss, Tensor) and loss.shape == tokens.logprobs.shape and loss.requires_grad):
            raise RunError(
                "algorithm.loss_function must return a tensor with the shape of `logprobs`, that depends on "
                f"them: one loss for each token, not their mean. It returned {brief(loss)}"
            )
        return loss
