"""The checks behind the findings. Each looks at a run's latest steps, and yields any symptom.

docs/not-learning.md has a section for each check.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

import numpy as np

from forge_rl.config import Config, Goal
from forge_rl.errors import LEAVE_FP16
from forge_rl.records import Metrics
from forge_rl.runs.journal import finite_values
from forge_rl.system.metric_names import as_own_run


class Symptom(NamedTuple):
    steps: int
    evidence: str
    advice: str
    subject: str = ""  # the reward that it is about


@dataclass
class History:
    """The metrics of the steps so far, without the values that were not finite."""

    config: Config
    evaluated_prompts: int
    length: int  # of the whole run, in steps
    comparable_from: int = 0  # the step since which rewards and evaluations have been the same
    steps: list[Metrics] = field(default_factory=list)
    # Kept up as steps are added, since a resume replays the checks at every step:
    best: Metrics | None = None  # the step with the best evaluation
    deviation_since_best: float = 0.0  # the largest `reward/std`
    tasks: dict[str, "History"] = field(default_factory=dict)  # each as if it had run alone

    @classmethod
    def of(cls, config: Config, evaluated: Mapping[str, int], comparable_from: int = 0) -> "History":
        """Return a run's empty history. `evaluated` has the number of evaluated prompts of each task."""
        tasks = {
            name: cls(task, evaluated.get(name, 1), config.steps, comparable_from)
            for name, task in config.by_task().items()
        }
        return tasks.get("") or cls(config, 0, config.steps, comparable_from, tasks=tasks)

    def add(self, metrics: Metrics) -> None:
        for name, task in self.tasks.items():
            task.add(as_own_run(name, metrics))
        known = finite_values(metrics)
        if metrics["step"]:
            self.steps.append(known)
        self.deviation_since_best = max(self.deviation_since_best, known.get("reward/std", 0))
        goal = Goal("eval/loss", True) if self.config.is_offline else Goal("eval/reward", False)
        if goal.metric not in known or metrics["step"] < self.comparable_from:
            return
        if goal.improves(known[goal.metric], self.best[goal.metric] if self.best else None):
            self.best = known
            self.deviation_since_best = 0.0

    def first(self, metric: str, count: int, after: int = 0) -> list[float]:
        """Return a metric's values in `count` steps, or nothing unless each of those steps has one."""
        values = [row[metric] for row in self.steps[after : after + count] if metric in row]
        return values if len(values) == count else []

    def last(self, metric: str, count: int) -> list[float]:
        return self.first(metric, count, after=max(0, len(self.steps) - count))

    def steps_with(self, groups: int) -> int:
        """Return the number of steps that hold so many groups, or all the steps of a shorter run."""
        return min(max(3, math.ceil(groups / self.config.batch_size)), self.length)


def no_signal(history: History) -> Iterator[Symptom]:
    count = history.steps_with(groups=20)
    if history.config.algorithm.teacher or set(history.last("reward/equal_groups", count)) != {1}:
        return
    means = history.last("reward/mean", count)
    level = f"The mean reward was {fmean(means):.3g}" if means else "A step had no scored completion"
    yield Symptom(
        count,
        f"No group's rewards differed, so no completion was better than another. {level}.",
        "Read some completions in the report. If they deserve different rewards, correct the reward "
        "function. If all are wrong, use easier prompts, partial credit, a larger rollout.group_size, or a "
        "cold start with SFT. If all are right, use harder prompts.",
    )


def solved(history: History) -> Iterator[Symptom]:
    count = history.steps_with(groups=20)
    equal = history.last("reward/equal_groups", count)
    labels = [reward.label for reward in history.config.rewards if reward.weight > 0]
    terms = [history.last(f"reward/{label}", count) for label in labels]
    # Every built-in reward has a maximum of 1, and so do most of users' own.
    is_full = bool(terms) and all(values and fmean(values) >= 0.97 and max(values) <= 1 for values in terms)
    if is_full and equal and fmean(equal) >= 0.9:
        yield Symptom(
            count,
            f"Nearly all the reward was earned, and {fmean(equal):.0%} of the groups had nothing to teach.",
            "The task is solved, or the reward is too easy to get: read some completions. Then use harder "
            "prompts or a stricter reward, or end such runs early with eval.patience.",
        )


def weak_signal(history: History) -> Iterator[Symptom]:
    count = history.steps_with(groups=100)
    equal = history.last("reward/equal_groups", count)
    is_weak = equal and 0.9 <= fmean(equal) < 1
    if is_weak and not history.config.algorithm.teacher and not any(solved(history)):
        yield Symptom(
            count,
            f"{fmean(equal):.0%} of the groups had equal rewards, so most of the sampling taught nothing.",
            "Most prompts are too easy or too hard. Choose prompts that the model sometimes solves, raise "
            "rollout.group_size, or fill each step with useful groups by algorithm.dynamic_rounds.",
        )


def cut_off(history: History) -> Iterator[Symptom]:
    # Where some completions end in time, the policy often learns to be brief, so it is given longer.
    # Samples can lag the policy by `max_staleness` steps, so the wait grows by as much.
    for steps, least in (5, 0.9), (10 + history.config.rollout.max_staleness, 0.5):
        count = min(steps, history.length)
        shares = history.last("rollout/truncated", count)
        half = max(1, count // 2)
        if shares and min(shares) > least and fmean(shares[-half:]) > fmean(shares[:half]) - 0.05:
            limit = history.config.rollout.max_new_tokens
            yield Symptom(
                count,
                f"{fmean(shares):.0%} of the completions were cut off, at the limit of {limit:,} tokens.",
                "If the reward needs a whole answer, raise rollout.max_new_tokens, ask for brevity in the "
                "prompt, or turn the model's thinking off. A base model may need rollout.stop.",
            )
            return


def entropy_collapse(history: History) -> Iterator[Symptom]:
    # A policy that learns grows more certain, so it takes a very deep fall or a lasting one.
    for count, share in (5, 0.02), (20, 0.1):
        start = history.first("rollout/entropy", 2)
        now = history.last("rollout/entropy", count)
        if start and now and fmean(now) < share * fmean(start):
            yield Symptom(
                count,
                f"Entropy has fallen from {fmean(start):.2g} to {fmean(now):.2g} nats a token, so the "
                "completions of a prompt are nearly alike.",
                "If the reward has stopped rising, lower trainer.lr, or raise rollout.temperature, "
                "algorithm.entropy_coef or algorithm.kl_coef.",
            )
            return


def kl_growing(history: History) -> Iterator[Symptom]:
    # Stale samples hold tokens that the policy has just given up, which inflate the estimate until they pass.
    now = history.last("kl", 3 + history.config.rollout.max_staleness)
    if now and min(now) > 1:
        yield Symptom(
            len(now),
            f"The KL divergence from the reference model has grown to {fmean(now):.3g} nats a token.",
            "Check that the completions still read well, as the policy may be exploiting the reward. Raise "
            "algorithm.kl_coef, or lower trainer.lr.",
        )


def sampler_gap(history: History) -> Iterator[Symptom]:
    start = history.first("rollout/logprob_gap", 1)
    now = history.last("rollout/logprob_gap", 3)
    if start and now and min(now) > max(2 * start[0], start[0] + 0.15):
        lag = history.config.rollout.max_staleness
        yield Symptom(
            len(now),
            f"The gap between the sampler's and the trainer's log-probs has grown from {start[0]:.2g} to "
            f"{fmean(now):.2g} a token, so the samples are off-policy.",
            "Lower rollout.max_staleness or trainer.lr."
            if lag
            else "Lower trainer.lr, or try a higher trainer.precision, or rollout.engine=torch.",
        )


def updates_skipped(history: History) -> Iterator[Symptom]:
    count = min(10, history.length)
    trainer = history.config.trainer
    share = sum(history.last("skipped_updates", count)) / (count * trainer.minibatches * trainer.epochs)
    if share > 0.3:
        yield Symptom(
            count,
            f"{share:.0%} of the updates were skipped, as their gradients overflowed fp16.",
            f"Each skip halves the loss scale. If they go on, look for huge rewards, or {LEAVE_FP16}.",
        )


def router_collapse(history: History) -> Iterator[Symptom]:
    # Narrow data favour a few experts from the start, so it takes nearly all tokens, or a steep rise.
    count = min(3, history.length)
    start = history.first("moe/top_share", 1)
    now = history.last("moe/top_share", count)
    if start and now and min(now) > min(0.95, max(0.75, start[0] + 0.25)):
        imbalance = fmean(history.last("moe/imbalance", count))
        yield Symptom(
            count,
            f"In one layer, the same few experts got {fmean(now):.0%} of the router's choices, against "
            f"{start[0]:.0%} at first. The busiest had {imbalance:.1f} times the mean load.",
            "The other experts hardly learn. Raise trainer.router_aux_loss_coef, as to 0.01, lower "
            "trainer.lr, or use more varied data. LoRA leaves the routers' weights as they are.",
        )


def _influences(history: History, count: int) -> dict[str, float]:
    """Return each reward's share of the differences within a group, in the steps in which it had any."""
    columns = {each.label: history.last(f"influence/{each.label}", count) for each in history.config.rewards}
    return {name: fmean(list(filter(None, values)) or [0]) for name, values in columns.items() if values}


def constant_reward(history: History) -> Iterator[Symptom]:
    count = history.steps_with(groups=40)
    influences = _influences(history, count)
    for name, influence in influences.items():
        if influence == 0 and any(influences.values()):
            values = history.last(f"reward/{name}", count)
            level = f" Its mean was {fmean(values):.3g}." if values else ""
            yield Symptom(
                count,
                f"The reward `{name}` never differed within a group, so it taught nothing.{level}",
                "That is harmless if the model has mastered it. Otherwise try the reward on a completion "
                "that should earn it, or give partial credit.",
                name,
            )


def dominant_reward(history: History) -> Iterator[Symptom]:
    count = history.steps_with(groups=40)
    influences = _influences(history, count)
    for name, influence in influences.items():
        if 0 < influence < 0.03:
            largest = max(influences, key=influences.__getitem__)
            yield Symptom(
                count,
                f"The reward `{largest}` drowns `{name}`, which made {influence:.1%} of the differences even "
                "in the groups where it differed.",
                f"Lower the `weight` of `{largest}`, or bring the two into one range.",
                largest,
            )


def dominant_task(history: History) -> Iterator[Symptom]:
    count = history.steps_with(groups=40)
    sums_tokens = history.config.algorithm.aggregation == "sum"
    sizes = {}
    for name, task in history.tasks.items():
        advantages = list(filter(None, task.last("advantage", count)))
        if advantages:
            sizes[name] = fmean(advantages) * (
                fmean(task.last("rollout/length", count)) if sums_tokens else 1
            )
    ranked = sorted(sizes, key=sizes.__getitem__)
    if ranked and sizes[ranked[-1]] > 10 * sizes[ranked[0]]:
        yield Symptom(
            count,
            f"A completion of the task `{ranked[-1]}` pulled {sizes[ranked[-1]] / sizes[ranked[0]]:,.0f} "
            f"times as hard on the weights as one of `{ranked[0]}`, before the tasks' weights.",
            "Bring the tasks' rewards into one range, or set algorithm.scale to group or batch. If one "
            "task's completions are much longer, set algorithm.aggregation to token.",
            ranked[-1],
        )


def watched_reward_falls(history: History) -> Iterator[Symptom]:
    count = max(8, history.steps_with(groups=40))
    since = (
        sum(row["step"] < history.comparable_from for row in history.steps) if history.comparable_from else 0
    )
    if len(history.steps) - since < 2 * count:
        return

    def change(metric: str) -> tuple[float, float, bool]:
        """Return the early and the late mean, and whether they are over four standard errors apart."""
        early = history.first(metric, count, after=since)
        late = history.last(metric, count)
        if not early or not late:
            return 0, 0, False
        error = math.sqrt((np.var(early, ddof=1) + np.var(late, ddof=1)) / count)
        return fmean(early), fmean(late), abs(fmean(late) - fmean(early)) > 4 * error

    before, after, has_moved = change("reward/mean")
    has_risen = has_moved and after > before
    # Ranks have the same mean however well the policy pleases their judge.
    if not (has_risen or any(reward.is_rank and reward.weight for reward in history.config.rewards)):
        return
    trend = f"The reward rose from {before:.3g} to {after:.3g}" if has_risen else "A judge ranked the groups"
    for name in (reward.label for reward in history.config.rewards if not reward.weight):
        high, low, has_fallen = change(f"reward/{name}")
        if has_fallen and low < high:
            yield Symptom(
                len(history.steps) - since,
                f"{trend}, while `{name}`, which is only watched, fell from {high:.3g} to {low:.3g}.",
                "Unless it was meant to fall, the policy may be exploiting the reward. Read late completions "
                f"with `forge-rl rollouts`, and correct the reward or give `{name}` a weight.",
                name,
            )


def overfitting(history: History) -> Iterator[Symptom]:
    config = history.config
    count = history.steps_with(groups=20)
    metric, sign = ("loss", -1) if config.is_offline else ("reward", 1)
    best = history.best
    now = history.steps[-1]
    if best is None or f"eval/{metric}" not in now:
        return
    trained = "loss" if config.is_offline else "reward/mean"
    # Earlier steps would count the gain that led to the best evaluation.
    start = int(best["step"])
    before = history.first(trained, count, after=start)
    after = history.last(trained, count)
    if not before or not after:
        return
    if config.is_offline:
        least_fall = 0.1 * best["eval/loss"] + 0.02
        least_gain = 0.1 * fmean(before)
    else:  # about two standard errors of each mean
        deviation = 2 * history.deviation_since_best
        least_fall = deviation * max(0.05, max(1, history.evaluated_prompts) ** -0.5)
        least_gain = deviation * max(0.05, (count * config.batch_size) ** -0.5)
    fall = sign * (best[f"eval/{metric}"] - now[f"eval/{metric}"])
    if fall > least_fall and sign * (fmean(after) - fmean(before)) > least_gain:
        yield Symptom(
            len(history.steps) - start,
            f"The training {metric} improved from {fmean(before):.3g} to {fmean(after):.3g}, while "
            f"eval/{metric} worsened from {best[f'eval/{metric}']:.3g} to {now[f'eval/{metric}']:.3g}.",
            "The model learns something that does not carry over to unseen prompts. Use more varied data or "
            "fewer steps, or stop early with eval.patience. By default, best/ holds the best model.",
        )


def _failing_share(history: History, metric: str, count: int) -> float:
    config = history.config
    rounds = history.last("rollout/rounds", count) or [1] * count
    return sum(history.last(metric, count)) / (sum(rounds) * config.batch_size * config.rollout.group_size)


def reward_errors(history: History) -> Iterator[Symptom]:
    count = min(3, history.length)
    share = _failing_share(history, "reward/errors", count)
    if share > 0.1:
        yield Symptom(
            count,
            f"For every 100 completions, {100 * share:.0f} calls of a reward failed.",
            "The warning about the first failure says why. Correct the function, or raise its `timeout` or "
            "`retries`.",
        )


def episodes_failing(history: History) -> Iterator[Symptom]:
    count = min(3, history.length)
    share = _failing_share(history, "episodes/failed", count)
    if share > 0.1:
        yield Symptom(
            count,
            f"{share:.0%} of the episodes ended because their environment or agent failed.",
            "Each of their rollouts has the cause, under `failure`. Correct it, or raise episodes.timeout.",
        )


_WAITS = {
    "time/score": ("rewards", "Raise the reward's `concurrency`, or make its function `async`."),
    "time/tools": ("tools, environments or agents", "Raise episodes.concurrency, or make the calls `async`."),
    "time/sync": ("new weights to reach the generator", "Take larger steps, or set cluster.colocate=true."),
}


def waiting(history: History) -> Iterator[Symptom]:
    count = min(3, history.length)
    steps = history.last("time/step", count)
    for metric, (cause, advice) in _WAITS.items():
        waits = history.last(metric, count)
        are_long = [wait > max(0.25, step / 2) for wait, step in zip(waits, steps, strict=False)]
        if are_long and all(are_long):
            share = sum(waits) / sum(steps)
            yield Symptom(
                count, f"{share:.0%} of each step, {fmean(waits):.1f} s, went on waiting for {cause}.", advice
            )


CHECKS = (
    *(no_signal, solved, weak_signal, cut_off, entropy_collapse, kl_growing, sampler_gap, updates_skipped),
    router_collapse,
    *(constant_reward, dominant_reward, dominant_task, watched_reward_falls, overfitting),
    *(reward_errors, episodes_failing, waiting),
)
# The others look at each task.
OF_WHOLE_RUN = (kl_growing, sampler_gap, updates_skipped, router_collapse, dominant_task, waiting)
