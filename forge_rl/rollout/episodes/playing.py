"""Playing episodes out. Each is one completion: the model's turns, with the replies masked between them."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import Any, Self

from forge_rl.config import Config
from forge_rl.errors import RunError
from forge_rl.models import loading
from forge_rl.plugins.process import CallError
from forge_rl.records import Completion, Member, Message, TokenArrays, Unfinished
from forge_rl.rollout.episodes.calls import ToolCall
from forge_rl.rollout.episodes.chats import Chats
from forge_rl.rollout.episodes.pool import EnvironmentPool, Session
from forge_rl.rollout.turns import Rollout, Turns
from forge_rl.system.seeds import seed_of

log = logging.getLogger(__name__)

MAX_CALLS = 16  # in one turn, as each may take its whole timeout
_UNPLAYED = Completion(TokenArrays(), "", False, environment_reward=0.0)


class Episodes:
    """Building it loads and checks the recipe's tools and environment."""

    def __init__(self, config: Config, tokenizer: Any, now: datetime | None = None) -> None:
        """`now` is the date that a chat template's `strftime_now` gives."""
        assert config.episodes is not None
        self._recipe, self._config, self._pool = config, config.episodes, EnvironmentPool(config.episodes)
        self._paused: dict[tuple[str, int, int], Session] = {}  # whose environments live on between slices
        self._failure: CallError | None = None  # the latest
        self._shown: set[str] = set()
        try:
            self.tools = self._pool.start()
            self._chats = Chats(config, loading.load_model_config(config.model), tokenizer, self.tools, now)
        except BaseException:
            self._pool.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.close()

    async def play(self, turns: Turns, rollout: Rollout, state: Unfinished) -> Member:
        """Sample, act, and sample again, until the episode ends or has used its allowance."""
        place = rollout.batch, rollout.group, rollout.number
        # A group's episodes share a seed, so that they are attempts at the same task.
        seed = seed_of(self._recipe.seed, rollout.batch, rollout.group) % 2**32
        own_seed = seed_of(self._recipe.seed, *place, "environment") % 2**32
        session = self._paused.pop(place, None) or Session(
            rollout.prompt.row, seed, own_seed, list(state.history)
        )
        episode, begun = _Episode(rollout, session, state.episode or _UNPLAYED), state.turn
        while True:
            number = 1 + sum(message["role"] == "assistant" for message in episode.so_far.turns)
            turn = await turns.sample(rollout, episode.so_far.tokens, begun, number)
            if not isinstance(turn, Completion):
                self._paused[place] = session
                return Unfinished(turn, episode.so_far, tuple(session.history))
            calls, last = self._add_turn(episode, turn), number == self._config.max_turns
            if turn.truncated:
                break
            replies = await self._pool.run(session, partial(self._answer, episode, calls, last))
            if last or not replies or not self._add_replies(episode, replies):
                break
            begun = TokenArrays()
        await self._pool.end(session)
        return episode.so_far

    def refuse_total_failure(self, episodes: Sequence[Member]) -> None:
        if self._failure and episodes and all(map(_has_failed, episodes)):
            raise RunError(
                f"The environment failed in all {len(episodes)} episodes. Correct it, or raise "
                f"episodes.timeout if it is slow. It {self._failure}"
            )

    def refuse_outage(self, before: Sequence[Member], after: Sequence[Member], least: int) -> None:
        """For one slice: `least` or more episodes have reached the environment, and it has answered none."""
        reached = [now for then, now in zip(before, after, strict=True) if _has_reached(then, now)]
        if len(reached) >= least:
            self.refuse_total_failure(reached)

    def _add_turn(self, episode: "_Episode", turn: Completion) -> list[ToolCall]:
        """Returns the calls that are to be made."""
        chat, before = self._chats.of(episode.prompt), (*episode.prompt.token_ids, *episode.so_far.tokens.ids)
        calls = [] if turn.truncated else chat.calls(before, turn.tokens.ids.tolist(), turn.prefix)
        message: Message = {"role": "assistant", "content": turn.text}
        if readable := [call.in_message() for call in calls if not call.fault]:
            message["tool_calls"] = readable
        episode.append(turn.tokens, [message])
        episode.update(text=turn.text, reasoning=turn.reasoning, response=turn.response, prefix=turn.prefix)
        episode.update(truncated=turn.truncated)
        if not self.tools:
            return []  # a row's own tools have no functions here, so it is the environment that answers
        refusal = ToolCall("", {}, f"a turn may hold {MAX_CALLS} calls, so the rest were not made")
        return calls if len(calls) <= MAX_CALLS else [*calls[:MAX_CALLS], refusal]

    def _answer(self, episode: "_Episode", calls: Sequence[ToolCall], last: bool) -> list[Message]:
        """No reply ends the episode. This runs in the thread of the episode's worker."""
        environment = self._config.environment
        try:
            if environment and len(episode.so_far.turns) == 1:
                self._pool.reset(episode.session)
            if calls and last:
                episode.update(truncated=True)
                return []
            if calls or not environment:
                return [self._use_tool(episode, call) for call in calls]
            _, reply, reward = self._pool.step(episode.session, episode.so_far.text)
        except CallError as error:
            self._note_failure(episode, error)
            return []
        episode.update(environment_reward=(episode.so_far.environment_reward or 0.0) + reward)
        return [] if reply is None else [{"role": "user", "content": reply}]

    def _use_tool(self, episode: "_Episode", call: ToolCall) -> Message:
        try:
            if call.fault:
                raise CallError(f"call cannot be read: {call.fault}")
            content = self._pool.use_tool(episode.session, call.name, call.arguments)
        except CallError as error:
            episode.update(errors=episode.so_far.errors + 1)
            tool = f"the tool {call.name}" if call.name else "the tool"
            content = f"Error: {tool} {error.summary}"
            if error.detail and "tool" not in self._shown:
                self._shown.add("tool")
                log.warning("A tool failed. The model is told, and episodes/errors counts it. It %s", error)
        return {"role": "tool", "name": call.name, "content": content}

    def _add_replies(self, episode: "_Episode", replies: Sequence[Message]) -> bool:
        """Says whether the replies leave room for another turn."""
        chat, limit = self._chats.of(episode.prompt), self._config.max_reply_tokens
        replies = [reply | {"content": chat.as_reply(reply["content"], limit)} for reply in replies]
        ids = chat.between(replies, episode.so_far.tokens.ids[-1])
        if len(episode.so_far.tokens) + len(ids) >= self._recipe.rollout.max_new_tokens:
            episode.update(truncated=True)
            return False
        episode.append(TokenArrays.context(ids), replies)
        return True

    def _note_failure(self, episode: "_Episode", failure: CallError) -> None:
        self._failure = failure
        episode.update(environment_reward=None, errors=episode.so_far.errors + 1)
        if failure.summary not in self._shown:
            self._shown.add(failure.summary)
            log.warning("The environment ended an episode, which episodes/errors counts. It %s", failure)


def _has_failed(episode: Member) -> bool:
    return isinstance(episode, Completion) and episode.environment_reward is None


def _has_reached(then: Member, now: Member) -> bool:
    """Whether the episode is known to have called its environment between these two states."""
    if isinstance(then, Completion):
        return False
    return not now.truncated if isinstance(now, Completion) else len(now.history) > len(then.history)


class _Episode:
    def __init__(self, rollout: Rollout, session: Session, so_far: Completion) -> None:
        self.prompt, self.session, self.so_far = rollout.prompt, session, so_far

    def append(self, tokens: TokenArrays, messages: Sequence[Message]) -> None:
        self.update(tokens=self.so_far.tokens + tokens, turns=(*self.so_far.turns, *messages))

    def update(self, **changes: Any) -> None:
        self.so_far = replace(self.so_far, **changes)
