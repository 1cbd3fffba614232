"""Playing episodes out. Each is one completion: the model's turns, with the replies masked between them."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any, Self

from forge_rl.components import Generator
from forge_rl.config import Config
from forge_rl.errors import RunError
from forge_rl.models import loading
from forge_rl.plugins.process import CallError
from forge_rl.records import Completion, Group, Message, Prompt
from forge_rl.rollout.episodes.chat import ToolCall
from forge_rl.rollout.episodes.chats import Chats
from forge_rl.rollout.episodes.pool import EnvironmentPool, Session
from forge_rl.system.seeds import seed_of

log = logging.getLogger(__name__)

MAX_CALLS = 16  # in one turn, as each may take its whole timeout


class Episodes:
    """Building it loads and checks the recipe's tools and environment. It then wraps a generator."""

    _generator: Generator

    def __init__(self, config: Config, tokenizer: Any, now: datetime | None = None) -> None:
        """`now` is the date that a chat template's `strftime_now` gives."""
        self.tools: list[dict[str, Any]] = []
        self._recipe, self._hosts = (
            config,
            None if config.episodes is None else EnvironmentPool(config.episodes),
        )
        self._temperatures: dict[str, float] = {}
        self._shown: set[str] = set()
        if self._hosts is None or config.episodes is None:
            return
        self._config = config.episodes
        try:
            self.tools = self._hosts.start()
            ends = loading.end_token_ids(config.model, loading.load_model_config(config.model), tokenizer)
            self._chats = Chats(config, tokenizer, ends, self.tools, now)
        except BaseException:
            self._hosts.pool.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._hosts is not None:
            self._hosts.pool.close()

    def around(self, generator: Generator) -> Generator:
        self._generator = generator
        return generator if self._hosts is None else self

    def submit(self, batch: str, prompts: Sequence[Prompt], samples: int, temperature: float) -> None:
        self._temperatures[batch] = temperature
        self._generator.submit(batch, prompts, samples, temperature)

    def collect(self, batch: str) -> list[Group]:
        """The later turns are sampled here, before the generator gets new weights."""
        assert self._hosts is not None
        groups, temperature = self._generator.collect(batch), self._temperatures.pop(batch)
        places = [(g, group.prompt) for g, group in enumerate(groups) for _ in group.completions]
        # A group's episodes share a seed, so that they are attempts at the same task.
        episodes = [
            _Episode(prompt, Session(n, prompt.row, seed_of(self._recipe.seed, batch, g) % 2**32))
            for n, (g, prompt) in enumerate(places)
        ]
        turns = dict(enumerate(completion for group in groups for completion in group.completions))
        for number in range(1, self._config.max_turns + 1):
            last = number == self._config.max_turns
            calls = {n: self._add_turn(episodes[n], turn) for n, turn in turns.items()}
            live = [n for n, turn in turns.items() if not turn.truncated]
            replies = self._hosts.each(lambda n: self._answer(episodes[n], calls[n], last), live)  # noqa: B023
            live = [
                n for n, r in zip(live, replies, strict=True) if r and not last and self._add(episodes[n], r)
            ]
            if not live:
                break
            name = f"{batch} turn {number + 1}"
            self._generator.submit(name, [episodes[n].next_prompt() for n in live], 1, temperature)
            turns = {n: g.completions[0] for n, g in zip(live, self._generator.collect(name), strict=True)}
        self._hosts.forget()
        self._report([episode.failure for episode in episodes], training=not batch.startswith("eval "))
        played = (episode.so_far for episode in episodes)
        return [replace(g, completions=tuple(next(played) for _ in g.completions)) for g in groups]

    def sleep(self) -> None:
        self._generator.sleep()

    def load_weights(self, weights: Any, version: int) -> None:
        self._generator.load_weights(weights, version)

    def _add_turn(self, episode: "_Episode", turn: Completion) -> list[ToolCall]:
        """Returns the calls that are to be made."""
        chat, before = self._chats.of(episode.prompt), episode.next_prompt().token_ids
        calls = [] if turn.truncated else chat.calls(before, turn.token_ids, turn.prefix)
        message: Message = {"role": "assistant", "content": turn.text}
        if readable := [call.in_message() for call in calls if not call.fault]:
            message["tool_calls"] = readable
        episode.append(turn.token_ids, turn.logprobs, True, [message])
        episode.update(text=turn.text, reasoning=turn.reasoning, response=turn.response, prefix=turn.prefix)
        episode.update(truncated=turn.truncated, version=turn.version)
        if not self.tools:
            return []  # a row's own tools have no functions here, so it is the environment that answers
        refusal = ToolCall("", {}, f"a turn may hold {MAX_CALLS} calls, so the rest were not made")
        return calls if len(calls) <= MAX_CALLS else [*calls[:MAX_CALLS], refusal]

    def _answer(self, episode: "_Episode", calls: Sequence[ToolCall], last: bool) -> list[Message]:
        """No reply ends the episode. This runs in the thread of the episode's worker."""
        assert self._hosts is not None
        environment = self._config.environment
        try:
            if environment and len(episode.so_far.turns) == 1:
                self._hosts.reset(episode.session)
            if calls and last:
                episode.update(truncated=True)
                return []
            if calls or not environment:
                return [self._use_tool(episode, call) for call in calls]
            reply, reward = self._hosts.step(episode.session, episode.so_far.text)
        except CallError as error:
            episode.failure = error
            episode.update(environment_reward=None, errors=episode.so_far.errors + 1)
            return []
        episode.update(environment_reward=(episode.so_far.environment_reward or 0.0) + reward)
        return [] if reply is None else [{"role": "user", "content": reply}]

    def _use_tool(self, episode: "_Episode", call: ToolCall) -> Message:
        assert self._hosts is not None
        try:
            if call.fault:
                raise CallError(f"call cannot be read: {call.fault}")
            content = self._hosts.use_tool(episode.session.number, call.name, call.arguments)
        except CallError as error:
            episode.update(errors=episode.so_far.errors + 1)
            content = f"Error: the tool {call.name + ' ' * bool(call.name)}{error.summary}"
            if error.detail and "tool" not in self._shown:
                self._shown.add("tool")
                log.warning("A tool failed. The model is told, and episodes/errors counts it. It %s", error)
        return {"role": "tool", "name": call.name, "content": content}

    def _add(self, episode: "_Episode", replies: Sequence[Message]) -> bool:
        """Says whether the replies leave room for another turn."""
        chat, limit = self._chats.of(episode.prompt), self._config.max_reply_tokens
        replies = [reply | {"content": chat.as_reply(reply["content"], limit)} for reply in replies]
        ids = chat.between(replies, episode.so_far.token_ids[-1])
        if len(episode.so_far.token_ids) + len(ids) >= self._recipe.rollout.max_new_tokens:
            episode.update(truncated=True)
            return False
        episode.append(ids, [0.0] * len(ids), False, replies)
        return True

    def _report(self, failures: Sequence[CallError | None], training: bool) -> None:
        """An evaluation may be a single episode, and nothing is learnt from it, so it never ends the run."""
        if training and failures and all(failures):
            raise RunError(
                f"The environment failed in all {len(failures)} episodes. Correct it, or raise "
                f"episodes.timeout if it is slow. It {failures[0]}"
            )
        for failure in filter(None, failures):
            if failure.summary not in self._shown:
                self._shown.add(failure.summary)
                log.warning("The environment ended an episode, which episodes/errors counts. It %s", failure)


class _Episode:
    def __init__(self, prompt: Prompt, session: Session) -> None:
        self.prompt, self.session = prompt, session
        self.so_far = Completion((), (), (), "", False, 0, environment_reward=0.0)
        self.failure: CallError | None = None

    def append(
        self, ids: Sequence[int], logprobs: Sequence[float], sampled: bool, turns: Sequence[Message]
    ) -> None:
        old = self.so_far
        self.update(
            token_ids=(*old.token_ids, *ids),
            logprobs=(*old.logprobs, *logprobs),
            loss_mask=old.loss_mask + (sampled,) * len(ids),
            turns=(*old.turns, *turns),
        )

    def update(self, **changes: Any) -> None:
        self.so_far = replace(self.so_far, **changes)

    def next_prompt(self) -> Prompt:
        played, template = self.so_far.token_ids, self.prompt.chat_template
        return Prompt(self.prompt.token_ids + played, "", spent=len(played), chat_template=template)
