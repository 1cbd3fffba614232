"""From prompts to groups of completions. Each rollout is a coroutine, and waits for no other.

The coroutines run on an event loop in a thread of its own, so they go on while a cluster trains.
"""

import asyncio
from array import array
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial

from forge_rl.engines.engine import Sampling
from forge_rl.engines.generator import Generator, OnProgress
from forge_rl.envs.env import Env
from forge_rl.envs.policy import GroupSetup, Policy
from forge_rl.records import (
    Completion,
    Group,
    GroupState,
    PartialRollout,
    Prompt,
    RolloutState,
    SampleRequest,
    SampleResult,
)
from forge_rl.system.seeds import seed_of
from forge_rl.system.timers import Occupancy
from forge_rl.workers.event_loop import EventLoopThread

OnGroup = Callable[[int, Group], object]  # gets a finished group's index in its batch, and the group


@dataclass(frozen=True)
class Batch:
    """Prompts to sample groups for. Its name and a prompt's index seed that prompt's samples."""

    name: str
    env: Env
    prompts: Mapping[int, Prompt]  # by index, so a part of a batch has the samples that the whole would
    group_size: int
    temperature: float
    priority: int = 0  # the lowest is served first
    max_new_tokens: int | None = None  # if its task has a lower limit than the engine
    records_routes: bool = False  # for router replay

    def unstarted(self) -> list[GroupState]:
        return [(PartialRollout(),) * self.group_size] * len(self.prompts)


class Sampler(AbstractContextManager["Sampler"]):
    """Runs the rollouts of batches. Leaving it cancels those that have not ended."""

    def __init__(self, generator: Generator, sampling: Sampling, seed: int, loop: EventLoopThread) -> None:
        self._generator = generator
        self._sampling = sampling
        self._seed = seed
        self._loop = loop
        self._running: dict[tuple[str, int, int], Policy] = {}  # by batch, group and index in the group
        self.busy = Occupancy()  # the time for which the generator has had a request to work on

    def __exit__(self, *_: object) -> None:
        self._loop.run(self._cancel_all())

    def sample(self, batch: Batch, on_group: OnGroup = lambda index, group: None) -> list[Group]:
        """Return whole groups, all sampled by the current weights."""
        states = self.result(self.start(batch, batch.unstarted(), self._limit(batch), on_group))
        groups = map(_finished_group, batch.prompts.values(), states)
        return [group for group in groups if group is not None]

    def start(
        self, batch: Batch, states: Sequence[GroupState], token_budget: int, on_group: OnGroup
    ) -> Future[list[GroupState]]:
        """Start a slice, which takes each unfinished rollout to its end or to `token_budget` tokens.

        When this returns, the generator has the request of each single-turn rollout, in order. So an engine
        in this process has the same schedule in every run.
        """
        self._loop.run(self._begin_slice(batch, states, token_budget))
        return self._loop.submit(self._await_slice(batch, states, on_group))

    def result(self, slice_: Future[list[GroupState]]) -> list[GroupState]:
        """Keep the generator working until the slice has ended, and return its groups' states."""
        self._generator.wait(slice_)
        return slice_.result()

    def _limit(self, batch: Batch) -> int:
        return batch.max_new_tokens or self._sampling.max_new_tokens

    async def _begin_slice(self, batch: Batch, states: Sequence[GroupState], token_budget: int) -> None:
        sampling = replace(self._sampling, max_new_tokens=self._limit(batch))
        for (group_index, prompt), group in zip(batch.prompts.items(), states, strict=True):
            setup = GroupSetup(
                generate=self._generate,
                sampling=sampling,
                prompt_ids=array("i", prompt.token_ids),
                run_seed=self._seed,
                place=(batch.name, group_index),
                temperature=batch.temperature,
                priority=batch.priority,
                records_routes=batch.records_routes,
            )
            problem_seed = seed_of(self._seed, batch.name, group_index) % 2**32
            for index, state in enumerate(group):
                place = (batch.name, group_index, index)
                if isinstance(state, Completion):
                    continue
                if place not in self._running:
                    policy = self._running[place] = Policy(setup, index, state.copy())
                    policy.start(batch.env.run(prompt, policy, problem_seed))
                self._running[place].begin_slice(token_budget)
        await asyncio.sleep(0)  # for the first step of each rollout

    async def _await_slice(
        self, batch: Batch, states: Sequence[GroupState], on_group: OnGroup
    ) -> list[GroupState]:
        async def await_group(group_index: int, before: GroupState) -> GroupState:
            after = list(before)
            for index, state in enumerate(before):
                place = (batch.name, group_index, index)
                if isinstance(state, PartialRollout):
                    after[index] = await self._running[place].state_after_slice()
                    if isinstance(after[index], Completion):
                        del self._running[place]
            group = _finished_group(batch.prompts[group_index], after)
            if group is None:
                return tuple(after)
            on_group(group_index, group)
            return group.completions

        return await asyncio.gather(*map(await_group, batch.prompts, states))

    async def _generate(self, request: SampleRequest, on_progress: OnProgress | None) -> SampleResult:
        # The generator reports from a thread of its own.
        call_on_loop: Callable[..., object] = asyncio.get_running_loop().call_soon_threadsafe
        listener = None if on_progress is None else partial(call_on_loop, on_progress)
        with self.busy.occupied():
            return await asyncio.wrap_future(self._generator.submit(request, listener))

    async def _cancel_all(self) -> None:
        tasks = [policy.task for policy in self._running.values()]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def _finished_group(prompt: Prompt, states: Sequence[RolloutState]) -> Group | None:
    """Return the group, or None while any of its rollouts is unfinished."""
    completions = tuple(state for state in states if isinstance(state, Completion))
    if len(completions) < len(states):
        return None
    return Group(prompt, _sharing_prompt_routes(prompt, completions))


def _sharing_prompt_routes(prompt: Prompt, completions: tuple[Completion, ...]) -> tuple[Completion, ...]:
    """Give all conversations with one prompt the routes of the first, which are then held once."""
    routes: dict[tuple[int, ...], bytes] = {}
    for completion in completions:
        for each in completion.conversations(prompt):
            if each.prompt_routes:
                routes.setdefault(each.effective_prompt(prompt).token_ids, each.prompt_routes)

    def shared(each: Completion) -> Completion:
        first = routes.get(each.effective_prompt(prompt).token_ids, b"")
        return replace(each, prompt_routes=first, branches=tuple(map(shared, each.branches)))

    return tuple(map(shared, completions)) if routes else completions
