"""An agent's calls of the `Policy`. Each brings a whole conversation, whose place in a call tree is found."""

import asyncio
import hashlib
import itertools
from collections.abc import AsyncGenerator, Coroutine, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

from forge_rl.envs.agent_inputs import AgentInputs
from forge_rl.envs.agent_reply import Delta, Reply, ReplyPieces
from forge_rl.envs.agent_request import ChatRefusal, ChatRequest
from forge_rl.envs.call_tree import CallInput, CallTree, ModelCall
from forge_rl.envs.policy import Policy
from forge_rl.errors import RunError
from forge_rl.records import Completion, Prompt, SampleResult, TokenArrays

_AT_A_LIMIT = {"context_length_exceeded", "too_many_calls"}  # refusals that make an episode truncated


class Started(NamedTuple):
    """Says that a request has been accepted."""

    call_id: str
    prompt_tokens: int


class _Sampled:
    """One reply. It is sampled to its end even if the client hangs up."""

    def __init__(self, sample: Coroutine[Any, Any, ModelCall]) -> None:
        self.so_far = SampleResult(TokenArrays(), stopped=False)
        self.changed = asyncio.Event()  # the request that waits for it puts its own here
        self.task = asyncio.create_task(sample)
        self.task.add_done_callback(lambda _: self.changed.set())

    def update(self, so_far: SampleResult) -> None:
        self.so_far = so_far
        self.changed.set()


class AgentCalls:
    """Answers the calls that one attempt at an agent's episode makes with one key."""

    def __init__(self, inputs: AgentInputs, prompt: Prompt, policy: Policy, is_trained: bool) -> None:
        self._inputs = inputs
        self._prompt = prompt
        self._policy = policy
        self._is_trained = is_trained
        self._tree = CallTree()
        self._sampled: dict[int, _Sampled] = {}  # by seed
        self._claimed: set[int] = set()  # the seeds whose replies the agent has got, or is waiting for
        self._last: ModelCall | None = None  # whose reply it got last
        self._time = 0  # the greatest `ModelCall.time` of the replies that it has got
        self._has_called = False
        self._refusals: list[str] = []  # their codes
        self._malformed_tool_calls = 0
        self.run_error: RunError | None = None  # which a call has met, and which is to end the run

    @property
    def tasks(self) -> list[asyncio.Task[ModelCall]]:
        return [each.task for each in self._sampled.values()]

    async def chat(self, request: ChatRequest) -> AsyncGenerator[Started | Delta | list[Reply], None]:
        """Yield `Started`, the pieces of the request's `n` replies, and then the whole replies.

        A `ChatRefusal` is raised before anything is yielded.
        """
        request, call_input = self._prepare(request)
        self._inputs.warn_of_unheeded(request, self._is_trained)
        seeds = self._start(request, call_input)
        sampled = [self._sampled[seed] for seed in seeds]
        grammars = self._policy.group.sampling.grammars
        assert grammars is not None
        pieces = [ReplyPieces(index, request, call_input, grammars.token_bytes) for index in range(request.n)]
        self._claimed.update(seeds)
        try:
            yield Started(f"{seeds[0]:x}", len(call_input.ids()))
            async for _ in _changes(sampled):
                for each, growing in zip(pieces, sampled, strict=True):
                    delta = each.next(growing.so_far) if request.stream else None
                    if delta is not None:
                        yield delta
        except BaseException:
            self._claimed -= set(seeds)  # a client that has hung up gets the same reply when it tries again
            raise
        # A client may make its next call as soon as it has the last piece, so the calls are noted first.
        calls = [each.task.result() for each in sampled]
        endings = [each.finish(call) for each, call in zip(pieces, calls, strict=True)]
        for call, (_, reply) in zip(calls, endings, strict=True):
            sent = {"content": request.prefill + reply.content, "reasoning_content": reply.reasoning}
            self._tree.note_reply(call, request.messages, call.message | sent)
        self._last = calls[0]
        self._time = max(self._time, calls[0].time)
        for delta, _ in endings:
            yield delta
        yield [reply for _, reply in endings]

    def count_tokens(self, request: ChatRequest) -> int:
        """Return the number of tokens that the model would read for this request. Raise `ChatRefusal`."""
        _, call_input = self._prepare(request)
        return len(call_input.ids())

    @contextmanager
    def noting_refusals(self) -> Iterator[None]:
        """Count and log a `ChatRefusal` that the block raises, as an agent may hide it."""
        try:
            yield
        except ChatRefusal as refusal:
            self._refusals.append(refusal.code)
            self._inputs.warn_once(f"An agent's call was refused: {refusal}", kind=refusal.code)
            raise

    def is_in_use(self) -> bool:
        """Return whether a `chat` is under way, or has begun since this was last asked."""
        has_called = self._has_called
        self._has_called = False
        return has_called or not all(task.done() for task in self.tasks)

    def completion(self) -> Completion:
        """Return the call tree as a completion, once every task has ended."""
        episode = self._tree.completion(self._last, self._prompt.text)
        truncated = episode.truncated or not _AT_A_LIMIT.isdisjoint(self._refusals)
        return replace(episode, errors=self._malformed_tool_calls + len(self._refusals), truncated=truncated)

    def _prepare(self, request: ChatRequest) -> tuple[ChatRequest, CallInput]:
        try:
            return self._inputs.prepare(request, self._prompt, self._tree)
        except RunError as error:
            self.run_error = error
            raise ChatRefusal("invalid_request", str(error), "messages") from None

    def _start(self, request: ChatRequest, call_input: CallInput) -> list[int]:
        """Start to sample each reply that an earlier try has not started, and return the replies' seeds."""
        grammar = self._grammar_for(request, call_input)
        seeds = self._seeds_for(request, call_input, grammar)
        new_seeds = [seed for seed in seeds if seed not in self._sampled]
        self._inputs.refuse_at_a_limit(len(call_input.ids()), len(self._sampled), len(new_seeds))
        time = 1 + max(self._time, call_input.parent.time if call_input.parent else 0)
        for seed in new_seeds:
            self._sampled[seed] = _Sampled(self._reply(request, call_input, grammar, seed, time))
        self._has_called = True  # not for a refusal, or an agent that retries one would never time out
        return seeds

    def _grammar_for(self, request: ChatRequest, call_input: CallInput) -> str | None:
        """Return the grammar that holds the reply to its schema, or to a call, if it needs one."""
        if not request.needs_grammar:
            return None
        choice = request.tool_choice
        schema = None if choice.required else request.schema
        if request.prefill:
            message = "A reply that must fit a schema or call a tool cannot be begun for the model."
            raise ChatRefusal("invalid_request", f"{message} End with the user's message.", "messages")
        try:
            return self._policy.grammar_for(call_input, schema, request.callable_tools(), choice.parallel)
        except ValueError as error:
            subject = "a call of these tools" if choice.required else "this schema"
            raise ChatRefusal("invalid_schema", f"The reply cannot be held to {subject}: {error}") from None

    def _seeds_for(self, request: ChatRequest, call_input: CallInput, grammar: str | None) -> list[int]:
        """Return a seed for each reply, from the call's content and from how often it has been made.

        Two ways to ask for the same reply give the same seed, as each API has its own way.
        """
        is_limited = self._limit(request, call_input) < self._recipe_limit(call_input)
        content: tuple[object, ...] = (
            hashlib.sha256(call_input.ids()).hexdigest(),
            request.max_tokens if is_limited else None,
            list(request.stop) or None,
            request.seed,
            request.tool_choice.names == [],
            None if request.tool_choice.parallel else False,
        )
        if grammar:
            content += (grammar,)
        if not self._is_trained:
            content += ("untrained", request.temperature)
        seeds = (self._policy.seed(content, repeat) for repeat in itertools.count())
        return list(itertools.islice((seed for seed in seeds if seed not in self._claimed), request.n))

    def _recipe_limit(self, call_input: CallInput) -> int:
        room = self._inputs.context_length - len(call_input.ids())
        return min(self._policy.group.sampling.max_new_tokens, room)

    def _limit(self, request: ChatRequest, call_input: CallInput) -> int:
        recipe_limit = self._recipe_limit(call_input)
        return min(recipe_limit, request.max_tokens or recipe_limit)

    async def _reply(
        self, request: ChatRequest, call_input: CallInput, grammar: str | None, seed: int, time: int
    ) -> ModelCall:
        """Sample one reply, and add it to the call tree."""
        call = await self._policy.sample(
            call_input,
            key=seed,
            seed=seed,
            limit=self._limit(request, call_input),
            stop=tuple(request.stop),
            is_trained=self._is_trained,
            temperature=None if self._is_trained else request.temperature,
            grammar=grammar,
            top_logprobs=request.top_logprobs or 0,
            on_tokens=self._sampled[seed].update if request.stream else None,
        )
        choice = request.tool_choice
        written = [each for each in call.turn.tool_calls if choice.names is None or each.name in choice.names]
        readable = tuple(each for each in written if not each.fault)
        self._malformed_tool_calls += len(written) - len(readable)
        turn = call.turn._replace(tool_calls=readable if choice.parallel else readable[:1])
        truncated = call.truncated and len(call.tokens) == self._recipe_limit(call_input)
        call = replace(call, turn=turn, truncated=truncated, time=time)
        self._tree.add(call)
        return call


async def _changes(sampled: Sequence[_Sampled]) -> AsyncGenerator[None, None]:
    """Yield now, and whenever one of these replies has grown, until all have ended."""
    changed = asyncio.Event()
    for each in sampled:
        each.changed = changed
    while not all(each.task.done() for each in sampled):
        yield
        await changed.wait()
        changed.clear()
