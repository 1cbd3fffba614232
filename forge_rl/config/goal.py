"""The metric by which one model of a run is better than another."""

from typing import TYPE_CHECKING, NamedTuple

from forge_rl.config.rules import Faults

if TYPE_CHECKING:
    from forge_rl.config.schema import Config


class Goal(NamedTuple):
    metric: str
    lowest_wins: bool

    def improves(self, value: float, best: float | None) -> bool:
        """A tie does not, so the earlier model stays."""
        return best is None or (value < best if self.lowest_wins else value > best)


def checkpoint_goal(config: "Config") -> Goal | None:
    """Returns the goal that chooses the model in `best/`, or None if the run keeps none."""
    if config.checkpoint.best != "auto":
        return _named_goal(config)
    if not config.evaluates:
        return None
    if goal := evaluation_goal(config):
        return goal
    # No reward has a weight, as in a distillation that only watches its accuracy.
    first_set = next(iter(config.eval.sets), "holdout")
    return Goal(f"eval/{first_set}/{config.rewards[0].label}", lowest_wins=False)


def _named_goal(config: "Config") -> Goal | None:
    metric, best_is = config.checkpoint.best, config.checkpoint.best_is
    if metric is None or metric == "auto":
        return None
    is_cost = metric.rpartition("/")[2] in ("loss", "kl")
    return Goal(metric, is_cost if best_is == "auto" else best_is == "lowest")


def evaluation_goal(config: "Config") -> Goal | None:
    """Returns the goal of `checkpoint.best` if evaluations give it, or else the method's own."""
    if (goal := _named_goal(config)) and goal.metric.startswith("eval/"):
        return goal
    if any(reward.weight for reward in config.rewards):
        return Goal("eval/reward", lowest_wins=False)
    if config.is_offline:
        return Goal("eval/loss", lowest_wins=True)
    return None if config.rewards else Goal("eval/distill/kl", lowest_wins=True)


def faults(config: "Config") -> Faults:
    best, remedy = config.checkpoint.best, "Add eval.sets or eval.holdout."
    if best in (None, "auto") and config.checkpoint.best_is != "auto":
        yield ("checkpoint", "best_is"), "is for `checkpoint.best`. Name a metric there, or remove this."
    if best is not None and best.startswith("eval/") and not config.evaluates:
        yield ("checkpoint", "best"), f"is a metric of evaluations, and there are none. {remedy}"
    if config.eval.patience is None:
        return
    if not config.evaluates:
        yield ("eval", "patience"), f"counts evaluations, and there are none. {remedy}"
    elif config.eval.every is None:
        yield ("eval", "patience"), "needs evaluations during the run. Set eval.every."
    elif evaluation_goal(config) is None:
        yield (
            ("eval", "patience"),
            "has nothing to watch, as every reward has a weight of 0. Name a metric in checkpoint.best.",
        )
