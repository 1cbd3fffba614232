"""`Env`: the code that makes one rollout by calling a `Policy`.

`SingleTurn` calls it once. In an `EpisodeEnv`, users' code runs in workers, where it may crash or fail.
"""

import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from forge_rl.chat.renderers import Renderers
from forge_rl.config import Config
from forge_rl.envs.policy import Policy
from forge_rl.errors import RunError, SetupError
from forge_rl.records import Completion, Message, Prompt, RolloutState
from forge_rl.sizing.row_length import ADDED_BY_EPISODES, prompt_room
from forge_rl.system.warn_once import WarnOnce
from forge_rl.workers.event_loop import EventLoopThread
from forge_rl.workers.failures import Backoff, CallError, Outage, ServiceError
from forge_rl.workers.pool import MAX_RESTARTS, WorkerLease, WorkerPool
from forge_rl.workers.sources import Source
from forge_rl.workers.worker import WorkerCrashed

log = logging.getLogger(__name__)

# One run of an episode from its start: the episode as far as it got, and any error that ended it.
Attempt = tuple[Completion, CallError | WorkerCrashed | None]


class Env(ABC):
    """Makes the rollouts of one task. One instance serves them all, so `run` keeps each one's state."""

    tools: Sequence[Message] = ()  # the JSON Schemas that every prompt lists
    longest_prompt = 0  # that it may make itself, in tokens

    @abstractmethod
    async def run(self, prompt: Prompt, policy: Policy, seed: int) -> Completion:
        """Make one rollout. A group's rollouts share `prompt` and `seed`, so they attempt one problem."""

    def make_room(self, longest_row: int) -> None:  # noqa: B027
        """Allow for prompts that begin with a row of this many tokens. The data is read after the `Env`."""

    def sources(self) -> list[Source]:
        """Return the user's files that have been imported so far."""
        return []

    def refuse_total_failure(self, rollouts: Sequence[RolloutState]) -> None:  # noqa: B027
        """Raise `RunError` if the user's code has failed in every one of these rollouts."""


@dataclass(eq=False)
class SingleTurn(Env):
    """Samples one reply to the prompt."""

    renderers: Renderers

    async def run(self, prompt: Prompt, policy: Policy, seed: int) -> Completion:
        call = await policy.take_turn(policy.first_input(prompt, self.renderers.of(prompt)), is_shared=True)
        return call.completion()


class EpisodeEnv(Env):
    """Runs each episode until an attempt at it counts. Building it loads and checks the user's code."""

    def __init__(
        self, config: Config, renderers: Renderers, loop: EventLoopThread, cleanup: ExitStack
    ) -> None:
        """`cleanup` ends the workers."""
        self._renderers = renderers
        assert config.episodes is not None
        self._config = config.episodes
        self._timeout = config.episodes.timeout
        self._subject = "agent" if self._config.agent else "environment"
        # What users' code says reaches the model, the judge and the checkpoints.
        self._redact = config.origin.secrets.redact
        self._warn_once = WarnOnce(log)
        self._last_failure: CallError | None = None
        self._pool = WorkerPool(
            "`episodes`",
            *self._server(),
            concurrency=self._config.concurrency,
            functions=config.origin.objects.functions,
            for_episodes=True,
            # An agent's call is its whole episode, and `AgentEnv` bounds those.
            max_calls=2**31 if self._config.agent else None,
        )
        cleanup.callback(lambda: loop.run(self._pool.close()))
        self._description = loop.run(self._pool.start("episodes"))
        if "problem" in self._description:
            raise SetupError(self._description["problem"], "episodes")
        self.tools = self._description.get("tools", ())
        renderers.check_episodes(self.tools)
        self._prompt_room = partial(prompt_room, config, renderers.model.config)
        if self._config.makes_prompts:
            self.longest_prompt = self._prompt_room(ADDED_BY_EPISODES)

    def make_room(self, longest_row: int) -> None:
        if self._config.makes_prompts:
            self.longest_prompt = self._prompt_room(longest_row + ADDED_BY_EPISODES)

    def sources(self) -> list[Source]:
        return self._pool.sources()

    async def run(self, prompt: Prompt, policy: Policy, seed: int) -> Completion:
        """Run the episode, and again after a crash of its worker or an outage, with the same samples."""
        backoff = Backoff(self._config.outage_timeout)
        furthest = 0
        with self._pool.lease() as worker:
            for _ in self._pool.attempts():
                episode, error = await self._attempt(prompt, policy, seed, worker)
                if policy.slice_end.done():  # an agent gave up on a paused call, and that wait is no outage
                    await policy.pause()
                    backoff.note_progress()
                turns = sum(len(branch.turns) for branch in (episode, *episode.branches))
                progress = turns + len(policy.record.history)
                if progress > furthest:
                    furthest = progress
                    backoff.note_progress()
                if isinstance(error, Outage) and backoff.allows(error):
                    self._warn_once(
                        f"The {self._subject} {error.message}. Its episode is tried again, for at most "
                        f"{self._config.outage_timeout:g} s.",
                        kind=f"outage {error.summary}",
                    )
                    await backoff.wait(error)
                elif not isinstance(error, WorkerCrashed):
                    return episode if error is None else self._failed(episode, error)
        return self._failed(episode, ServiceError(f"lost its worker {MAX_RESTARTS} times in one episode"))

    def refuse_total_failure(self, rollouts: Sequence[RolloutState]) -> None:
        failed = [isinstance(each, Completion) and each.failure is not None for each in rollouts]
        if self._last_failure and failed and all(failed):
            remedy = "Correct it, or raise episodes.timeout if it is slow."
            if isinstance(self._last_failure, Outage):
                remedy = "Resume once its service is back. To wait longer, raise episodes.outage_timeout."
            raise RunError(
                f"The {self._subject} failed in all {len(failed)} episodes. {remedy} It {self._last_failure}"
            )

    @abstractmethod
    def _server(self) -> tuple[Any, ...]:
        """Return the class that runs the user's code in a worker, and its arguments.

        They are plain values, as importing the config's classes would take most of a worker's start.
        """

    @abstractmethod
    async def _attempt(self, prompt: Prompt, policy: Policy, seed: int, worker: WorkerLease) -> Attempt:
        """Run the episode once from its start."""

    def _failed(self, episode: Completion, failure: CallError) -> Completion:
        """Report the failure, and return the episode marked with it."""
        self._last_failure = failure
        self._warn_once(
            f"The {self._subject} ended an episode, which episodes/failed counts. It {failure}",
            kind=failure.summary,
        )
        return replace(
            episode,
            environment_reward=None,
            errors=episode.errors + 1,
            failure=self._redact(f"the {self._subject} {failure.message}"),
            outage=isinstance(failure, ServiceError),
        )


def without_blank_prompt(messages: Sequence[Message]) -> list[Message]:
    """Drop the empty user message that stands in for a row without a prompt."""
    return [message for message in messages if message["content"] or message["role"] != "user"]
