"""Which weights sample which batch. The clock is the version of the weights, so timing changes nothing.

With a staleness of S, batch k is sampled by version max(0, k - 1 - S). With `partial` it only begins there,
and each version up to k - 2 adds a slice of max_new_tokens / S tokens to its unfinished completions:

    S = 3     version 4   version 5   version 6   version 7
    batch 8   slice 1     slice 2     slice 3     (trained)
    batch 9               slice 1     slice 2     slice 3

So a step waits for one slice, and not for the longest completion.
"""

import itertools
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from math import ceil

from forge_rl.config import Config, RolloutConfig
from forge_rl.errors import in_task
from forge_rl.records import (
    Completion,
    GroupState,
    InFlight,
    Metrics,
    RolloutState,
    ScoredGroup,
    ScoringModel,
    TrainingGroup,
)
from forge_rl.rewards.scorer import Scorer
from forge_rl.rollout.metrics import step_metrics
from forge_rl.rollout.sampler import Batch, Sampler
from forge_rl.rollout.task import Task
from forge_rl.system.metric_names import of_task
from forge_rl.system.timers import Timers

ENOUGH_FAILED_GROUPS = 8  # in a row, to tell broken code from a few bad rows


def token_budget(config: RolloutConfig, step: int, version: int) -> int:
    """Return the length to which that version of the weights takes the completions of that step's batch."""
    if not config.partial:
        return config.max_new_tokens
    slices = version - (step - 1 - config.max_staleness) + 1
    return min(config.max_new_tokens, slices * ceil(config.max_new_tokens / config.max_staleness))


@dataclass
class _TaskBatch:
    """One task's part of a step."""

    task: Task
    batch: Batch
    states: list[GroupState]  # as the last slice to end left them
    scorer: Scorer
    running_slice: Future[list[GroupState]] | None = None


class Rollouts:
    """Gives the scored groups of each step. A group's scoring starts when its last completion ends."""

    def __init__(
        self,
        config: Config,
        tasks: Sequence[Task],
        sampler: Sampler,
        reward_models: Mapping[str, ScoringModel],
        timers: Timers,
        in_flight: InFlight,
        records_routes: bool = False,
    ) -> None:
        """`in_flight` comes from a checkpoint."""
        self._config = config
        self._tasks = tasks
        self._sampler = sampler
        self._reward_models = reward_models
        self._timers = timers
        self._records_routes = records_routes
        self._step = 0  # that is being trained
        self._busy_before = 0.0  # the sampler's busy seconds as the step began
        self._failed_groups = {task.name: 0 for task in tasks}  # in its latest steps that failed whole
        self._begun = {step: self._batches(step) for step in in_flight}
        for step, states in in_flight.items():
            for each in self._begun[step]:
                each.states = [states[index] for index in each.batch.prompts]

    def collect(self, step: int) -> list[ScoredGroup]:
        """Return the step's groups, and start all that the current weights must sample for later steps."""
        config = self._config
        self._step = step
        self._begun.pop(step - 1, None)
        self._busy_before = self._sampler.busy.seconds
        with self._timers.phase("generate"):
            for later in range(step, min(step + config.rollout.max_staleness, config.steps) + 1):
                self._start_slices(later, version=step - 1)
            # A generator on the trainer's device cannot run beside it, so it does all its work now.
            self._finish_slices([step] if config.overlaps else list(self._begun))
        return self._scored_groups(self._begun[step], must_score=True)

    def collect_more(self, task: Task, step: int, have: int, count: int) -> list[ScoredGroup]:
        """Return up to `count` further groups of a task by the current weights, for dynamic sampling.

        A step's spare prompts have one order, so how many are asked for at a time changes no group.
        """
        round_, start = divmod(have, task.config.batch_size)
        with self._timers.phase("generate"):
            more = self._batch(task, step, round_)
            wanted = dict(itertools.islice(more.batch.prompts.items(), start, start + count))
            self._sampler.sample(replace(more.batch, prompts=wanted), more.scorer.start)
        # So few groups may all fail by chance. A reward that is down ends the run at the next step.
        return self._scored_groups([more], must_score=False)

    def wait_for_generator(self) -> None:
        """Wait until the current weights have sampled their share of every later batch."""
        with self._timers.phase("generate"):
            self._finish_slices(list(self._begun))

    def in_flight(self, step: int) -> InFlight:
        """Return what a checkpoint after `step` must hold, as the weights that sampled it will be gone."""
        return {
            later: [group for each in batches for group in each.states]
            for later, batches in self._begun.items()
            if later > step
        }

    def record(self, groups: Sequence[TrainingGroup], step: int) -> Metrics:
        """Tell the curricula of a step that has been trained, and return the step's metrics."""
        metrics = step_metrics(groups, self._config, step)
        for task in self._tasks:
            own = [group for group in groups if group.prompt.task == task.name]
            metrics |= of_task(task.name, task.curriculum.record(own, step))
            failed = self._failed_groups[task.name] + len(own)
            self._failed_groups[task.name] = failed if all(map(_has_failed, own)) else 0
        if any(task.config.episodes for task in self._tasks):
            sampling = self._sampler.busy.seconds - self._busy_before
            metrics["time/tools"] = max(0.0, self._timers.metrics()["time/generate"] - sampling)
        return metrics

    def _batches(self, step: int) -> list[_TaskBatch]:
        return [self._batch(task, step) for task in self._tasks]

    def _batch(self, task: Task, step: int, round_: int = 0) -> _TaskBatch:
        """Return a task's unstarted part of a step. The indices of its prompts run on across the tasks."""
        rollout = task.config.rollout
        name = f"step {step} round {round_}" if round_ else f"step {step}"
        earlier = itertools.takewhile(lambda other: other is not task, self._tasks)
        first = sum(other.config.batch_size for other in earlier)
        rows = task.curriculum.batch(step, round_)
        prompts = {index: task.marked(prompt, step) for index, prompt in enumerate(rows, first)}
        batch = Batch(
            name,
            task.env,
            prompts,
            rollout.group_size,
            rollout.temperature,
            priority=step,
            max_new_tokens=rollout.max_new_tokens,
            records_routes=self._records_routes,
        )
        scorer = Scorer(task.rewards, self._reward_models, self._config.steps)
        return _TaskBatch(task, batch, batch.unstarted(), scorer)

    def _start_slices(self, step: int, version: int) -> None:
        if step not in self._begun:
            self._begun[step] = self._batches(step)
        for each in self._begun[step]:
            budget = token_budget(each.task.config.rollout, step, version)
            if len(each.scorer.started) < len(each.states):
                each.running_slice = self._sampler.start(each.batch, each.states, budget, each.scorer.start)

    def _finish_slices(self, steps: Sequence[int]) -> None:
        """Wait for those steps' slices, and keep their results.

        They count together or not at all, so that a resumed run gives the engine the same work again.
        """
        ended = []
        for each in (each for step in steps for each in self._begun[step]):
            running_slice = each.running_slice
            each.running_slice = None
            if running_slice is not None:
                ended.append((each, self._sampler.result(running_slice)))
        for task in self._tasks:
            slices = [(each.states, states) for each, states in ended if each.task is task]
            with in_task(task.name):
                _refuse_failures(task, slices, self._may_fail_by_chance(task))
        for each, states in ended:
            each.states = states

    def _scored_groups(self, batches: Sequence[_TaskBatch], must_score: bool) -> list[ScoredGroup]:
        groups = []
        with self._timers.phase("score"):
            for each in batches:
                with in_task(each.task.name):
                    groups += each.scorer.finish(must_score, self._may_fail_by_chance(each.task))
        return groups

    def _may_fail_by_chance(self, task: Task) -> bool:
        """Return whether a task has so few of a step's prompts that their failing would prove nothing.

        To stop for one bad row would end the run for good, as a resume draws that row again.
        """
        failed = self._failed_groups[task.name] + task.config.batch_size
        return self._step > 1 and failed < min(self._config.batch_size, ENOUGH_FAILED_GROUPS)


def _has_failed(group: ScoredGroup) -> bool:
    pairs = zip(group.completions, group.scores, strict=True)
    return all(completion.failure is not None or score.failed for completion, score in pairs)


def _refuse_failures(
    task: Task, slices: Sequence[tuple[list[GroupState], list[GroupState]]], only_outage: bool
) -> None:
    """End the run if a batch's episodes have all failed, or, with `partial`, those of one slice."""

    def refuse(episodes: Sequence[RolloutState]) -> None:
        if not only_outage or any(isinstance(each, Completion) and each.outage for each in episodes):
            task.env.refuse_total_failure(episodes)

    rollout = task.config.rollout
    reached: list[RolloutState] = []
    for before, after in slices:
        episodes = list(itertools.chain(*after))
        refuse(episodes)
        changes = zip(itertools.chain(*before), episodes, strict=True)
        reached += [now for then, now in changes if _has_reached_env(then, now)]
    if rollout.partial and len(reached) >= rollout.prompts_per_step * rollout.group_size / 2:
        refuse(reached)


def _has_reached_env(then: RolloutState, now: RolloutState) -> bool:
    """Return whether an episode is known to have called its environment, past `reset`, between two states."""
    if isinstance(then, Completion):
        return False
    if isinstance(now, Completion):
        return now.failure is not None or not now.truncated
    return len(now.history) > max(1, len(then.history))
