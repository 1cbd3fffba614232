"""`Policy`: the model in training as one rollout calls it, with that rollout's seeds, record and pauses.

With `rollout.partial`, a call of the model that reaches the token budget of a slice stays suspended until the
next slice. So the code that awaits it needs to know nothing of slices.

All that is sampled goes into a `PartialRollout`. After a crash or a resume, an `Env` runs again from its
start, and the calls that it repeats are answered from that record.
"""

import asyncio
from array import array
from collections.abc import Awaitable, Callable, Collection, Coroutine, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from forge_rl.chat.grammar import reply_grammar, with_captured_answer
from forge_rl.chat.renderer import Renderer
from forge_rl.chat.schemas import Schema
from forge_rl.engines.engine import Sampling
from forge_rl.engines.generator import OnProgress
from forge_rl.envs.call_tree import CallInput, ModelCall
from forge_rl.records import Completion, PartialRollout, Prompt, SampleRequest, SampleResult, TokenArrays
from forge_rl.system.seeds import seed_of

_NOTHING_YET = SampleResult(TokenArrays(), stopped=False)


@dataclass(frozen=True)
class GroupSetup:
    """What the rollouts of one group share."""

    generate: Callable[[SampleRequest, OnProgress | None], Awaitable[SampleResult]]
    sampling: Sampling
    prompt_ids: "array[int]"
    run_seed: int
    place: tuple[str, int]  # the name of the batch, and the group's index in it
    temperature: float
    priority: int
    records_routes: bool = False


class Policy:
    """Samples the calls of one rollout, a slice at a time."""

    task: asyncio.Task[Completion]  # from `start` on

    def __init__(self, group: GroupSetup, index: int, record: PartialRollout) -> None:
        self.group = group
        self.record = record
        self._index = index  # in the group
        self._open_calls = 0
        self._paused: set[Any] = set()  # the asyncio tasks that wait for the next slice
        self._next_slice = asyncio.Event()
        self._is_dropping = False

    def first_input(self, prompt: Prompt, renderer: Renderer) -> CallInput:
        """Return the input of a first turn that answers the group's prompt as it is."""
        return CallInput(renderer, self.group.prompt_ids, prompt.messages, prefill=prompt.prefill)

    async def take_turn(self, call_input: CallInput, is_shared: bool = False) -> ModelCall:
        """Sample a conversation's next turn. Its turns and the replies to them share `max_new_tokens`.

        `is_shared` says that every rollout of the group samples from this very input.
        """
        number = 1 + len(call_input.earlier_calls())
        seed = self.seed() if number == 1 else self.seed(number)
        limit = self.group.sampling.max_new_tokens - call_input.tokens_used()
        return await self.sample(call_input, number, seed, limit, is_shared=is_shared)

    def grammar_for(
        self,
        call_input: CallInput,
        schema: Schema | None = None,
        tools: Sequence[Schema] = (),
        parallel_calls: bool = True,
    ) -> str:
        """Return the grammar of a reply that fits `schema`, or calls one of `tools`. Raise `ValueError`."""
        compiler = self.group.sampling.grammars
        assert compiler is not None
        return reply_grammar(compiler, call_input.renderer, call_input.ids(), schema, tools, parallel_calls)

    async def sample(
        self,
        call_input: CallInput,
        key: int,
        seed: int,
        limit: int,
        stop: tuple[str, ...] = (),
        *,
        is_trained: bool = True,
        is_shared: bool = False,
        temperature: float | None = None,
        grammar: str | None = None,
        top_logprobs: int = 0,
        on_tokens: OnProgress | None = None,
    ) -> ModelCall:
        """Sample a reply of up to `limit` tokens, going on from what the record holds under `key`.

        A reply at a `temperature` of its own must not be trained on.
        `on_tokens` is called on the event loop with all of the reply so far, which only ever grows.
        """
        request = SampleRequest(
            prompt=call_input.ids(),
            seed=seed,
            limit=limit,
            temperature=self.group.temperature if temperature is None else temperature,
            priority=self.group.priority,
            group=self.group.place,
            stop=stop,
            grammar=grammar,
            top_logprobs=top_logprobs,
            streams=on_tokens is not None,
            images=call_input.images(),
            routes_from=self._routes_from(call_input, is_shared) if is_trained else None,
        )
        result = self.record.calls.get(key, _NOTHING_YET)
        self._open_calls += 1
        try:
            while not result.stopped and len(result.tokens) < limit:
                if on_tokens is not None and result.tokens:
                    on_tokens(result)
                end = min(limit, self._token_budget - call_input.tokens_used()) if self.may_pause else limit
                if end > len(result.tokens) and not self.slice_end.done():
                    result = await self._extend(request._replace(limit=end), result, on_tokens)
                    self.record.calls[key] = result
                else:
                    await self.pause()
        finally:
            self._open_calls -= 1
            self._end_slice_if_all_paused()
        return self._read(call_input, request, result)

    def seed(self, *parts: object) -> int:
        """Return a seed that follows from the rollout's place in the run and `parts`, never from timing."""
        return seed_of(self.group.run_seed, *self.group.place, self._index, *parts)

    def start(self, run: Coroutine[Any, Any, Completion]) -> None:
        """Run the rollout's coroutine. `begin_slice` must follow before the event loop's next turn."""
        self.task = asyncio.create_task(run)
        self.task.add_done_callback(lambda _: self._end_slice())

    @property
    def may_pause(self) -> bool:
        """Whether this slice may end before the rollout does."""
        return self._token_budget < self.group.sampling.max_new_tokens

    def begin_slice(self, token_budget: int) -> None:
        """Wake the paused calls, and let each conversation grow to `token_budget` tokens after its prompt."""
        self._token_budget = token_budget
        # Done once the rollout has ended, or all of its calls are paused.
        self.slice_end: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._paused.clear()
        self._next_slice.set()
        self._next_slice.clear()

    async def state_after_slice(self) -> Completion | PartialRollout:
        """Wait for the slice to end. Returns the completion, or a copy of the record if it is unfinished."""
        if not self.task.done():
            await self.slice_end
        return self.task.result() if self.task.done() else self.record.copy()

    async def pause(self) -> None:
        """Wait for the next slice."""
        if self._is_dropping:
            raise asyncio.CancelledError
        self._paused.add(asyncio.current_task())
        self._end_slice_if_all_paused()
        await self._next_slice.wait()

    async def drain(self, calls: Collection[asyncio.Task[Any]]) -> None:
        """Wait for calls that nobody awaits any more, and cancel those that are paused or would pause."""
        self._is_dropping = True
        while self._paused:
            self._paused.pop().cancel()
        await asyncio.gather(*calls, return_exceptions=True)
        self._is_dropping = False

    def _routes_from(self, call_input: CallInput, is_shared: bool) -> int | None:
        """Return the first token whose route a call must bring: no earlier call, or rollout, brings it."""
        if not self.group.records_routes:
            return None
        length = len(call_input.ids())
        return length if is_shared and self._index else max(1, length - len(call_input.added_ids))

    async def _extend(
        self, request: SampleRequest, begun: SampleResult, on_tokens: OnProgress | None
    ) -> SampleResult:
        """Continue the reply that has `begun`, until it stops or reaches the request's limit."""
        if not begun.tokens:
            return await self.group.generate(request, on_tokens)
        count = len(begun.tokens)
        rest = request._replace(
            prompt=request.prompt + begun.tokens.ids, limit=request.limit - count, already_sampled=count
        )
        if begun.tokens.routes:  # newer weights read these tokens again, and may route them otherwise
            rest = rest._replace(routes_from=len(rest.prompt))
        join = partial(_join_slices, self.group.sampling.with_stops(request.stop), begun)
        on_progress = None if on_tokens is None else lambda new: on_tokens(join(new))
        return join(await self.group.generate(rest, on_progress))

    def _read(self, call_input: CallInput, request: SampleRequest, result: SampleResult) -> ModelCall:
        """Parse a finished reply. One that has ended before its grammar was met counts as cut off."""
        tokens = result.tokens
        turn = call_input.renderer.parse(request.prompt, tokens.ids, call_input.prefill)
        stopped = result.stopped
        if stopped and request.grammar:
            compiler = self.group.sampling.grammars
            assert compiler is not None
            captures = compiler.matcher(request.grammar, tokens.ids).captures_at_end()
            stopped = captures is not None
            turn = with_captured_answer(turn, captures or {})
        if not stopped:
            turn = turn._replace(tool_calls=())  # a turn that was cut off calls no tool
        return ModelCall(
            call_input,
            request.seed,
            tokens,
            turn,
            stopped,
            truncated=not stopped,
            top_logprobs=result.top_logprobs,
            added_routes=result.prompt_routes,
        )

    def _end_slice_if_all_paused(self) -> None:
        if self._paused and len(self._paused) >= self._open_calls:
            self._end_slice()

    def _end_slice(self) -> None:
        """Sample no more until `begin_slice`, as the weights are about to change."""
        if not self.slice_end.done():
            self.slice_end.set_result(None)


def _join_slices(sampling: Sampling, begun: SampleResult, new: SampleResult) -> SampleResult:
    """Join two slices of a reply, and cut it at a stop text that spans both, which an engine cannot see."""
    if new.tokens.routes and not begun.tokens.routes:  # it was streamed by a replica that then failed
        cut = len(new.prompt_routes) - len(begun.tokens) * new.tokens.route_bytes
        tokens = replace(begun.tokens, routes=new.prompt_routes[cut:])
        begun = begun._replace(tokens=tokens, prompt_routes=new.prompt_routes[:cut])
    longest = max((len(stop.encode()) for stop in sampling.stop), default=0)
    for count in range(1, min(longest, len(new.tokens)) + 1):
        if sampling.ends(begun.tokens.ids[-longest:] + new.tokens.ids[:count]):
            new = SampleResult(new.tokens.first(count), True, new.top_logprobs[:count])
            break
    top_logprobs = begun.top_logprobs + new.top_logprobs
    return SampleResult(begun.tokens + new.tokens, new.stopped, top_logprobs, begun.prompt_routes)
