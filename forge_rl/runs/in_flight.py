"""Stores a checkpoint's rollouts for later steps, and reads those of every run format.

The records' fields are stored under their own names. So none may be renamed, and a new one needs a default
that is right for the checkpoints that lack it. Tokens are stored apart, end to end in one safetensors file,
in the order in which this module reads them back. Routes are stored there too, and equal ones once.
"""

from array import array
from base64 import b64decode, b64encode
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file, save_file

from forge_rl.chat.thinking import split_thinking
from forge_rl.records import (
    Completion,
    ConstrainedSpan,
    EnvironmentCall,
    InFlight,
    PartialRollout,
    RenderedPrompt,
    RolloutState,
    SampleResult,
    Span,
    TokenArrays,
)

TOKENS = "in_flight.safetensors"

# Each run of tokens: its length, the version that sampled it if any, and under a grammar its mask.
Spans = list[tuple[Any, ...]]
# The tensors with the routes of a prompt and of the tokens after it, or None for each that has none.
RouteNames = Sequence[str | None]
_NO_ROUTES = (None, None)


def write_in_flight(folder: Path, in_flight: InFlight) -> dict[int, Any]:
    """Write the tokens, and return all the rest as JSON values."""
    writer = _Writer()
    stored = {
        step: [list(map(writer.rollout, group)) for group in groups] for step, groups in in_flight.items()
    }
    if writer.ids:
        arrays = {"ids": np.asarray(writer.ids), "logprobs": np.asarray(writer.logprobs)}
        arrays |= {name: np.frombuffer(routes, np.uint8) for routes, name in writer.route_names.items()}
        save_file(arrays, folder / TOKENS)
    return stored


def read_in_flight(folder: Path, stored: dict[str, Any]) -> InFlight:
    """Read back what `write_in_flight` wrote, in any run format."""
    reader = _Reader(load_file(folder / TOKENS) if (folder / TOKENS).exists() else {})
    return {
        int(step): [tuple(map(reader.rollout, group)) for group in groups] for step, groups in stored.items()
    }


class _Writer:
    def __init__(self) -> None:
        self.ids = array("i")
        self.logprobs = array("f")
        self.route_names: dict[bytes, str] = {}  # of their tensors in the file

    def rollout(self, state: RolloutState) -> dict[str, Any]:
        if isinstance(state, PartialRollout):
            calls = [
                (key, self._spans(tokens), stopped, top_logprobs, self._routes(prompt_routes, tokens))
                for key, (tokens, stopped, top_logprobs, prompt_routes) in state.calls.items()
            ]
            return vars(state) | {"calls": calls}
        fields = vars(state) | {"tokens": self._spans(state.tokens)}
        del fields["prompt_routes"]
        fields["routes"] = self._routes(state.prompt_routes, state.tokens)
        if state.opening is not None:
            ids, text, messages = state.opening
            fields["opening"] = (self._spans(TokenArrays.context(ids)), text, messages)
        return fields | {"branches": list(map(self.rollout, state.branches))}

    def _routes(self, prompt_routes: bytes, tokens: TokenArrays) -> RouteNames:
        names = self.route_names
        both = prompt_routes, tokens.routes
        return [names.setdefault(each, f"routes.{len(names)}") if each else None for each in both]

    def _spans(self, tokens: TokenArrays) -> Spans:
        self.ids.extend(tokens.ids)
        self.logprobs.extend(tokens.logprobs)
        return [
            (*span[:2], b64encode(span.mask).decode()) if isinstance(span, ConstrainedSpan) else span
            for span in tokens.spans
        ]


class _Reader:
    def __init__(self, arrays: dict[str, Any]) -> None:
        self._arrays = arrays
        self._used = 0  # tokens
        self._routes: dict[str | None, bytes] = {None: b""}
        for name in [name for name in arrays if name.startswith("routes.")]:
            self._routes[name] = arrays.pop(name).tobytes()

    def rollout(self, fields: dict[str, Any]) -> RolloutState:
        if "token_ids" in fields:
            return self._completion_of_format_1(**fields)
        if "turn" in fields:
            return self._partial_of_format_2(**fields)
        return self._partial(**fields) if "calls" in fields else self._completion(**fields)

    def _partial(self, calls: list[Any], history: list[Any], **rest: Any) -> PartialRollout:
        results = {key: self._result(*call) for key, *call in calls}
        return PartialRollout(results, [EnvironmentCall(*call) for call in history], **rest)

    def _result(
        self, spans: Spans, stopped: bool, top_logprobs: Sequence[Any] = (), routes: RouteNames = _NO_ROUTES
    ) -> SampleResult:
        of_prompt, of_tokens = (self._routes[name] for name in routes)
        top = tuple(tuple(map(tuple, pairs)) for pairs in top_logprobs)
        return SampleResult(replace(self._tokens(spans), routes=of_tokens), stopped, top, of_prompt)

    def _completion(self, routes: RouteNames = _NO_ROUTES, **fields: Any) -> Completion:
        fields["prompt_routes"], of_tokens = (self._routes[name] for name in routes)
        fields["tokens"] = replace(self._tokens(fields["tokens"]), routes=of_tokens)
        if fields.get("opening"):
            spans, text, messages = fields["opening"]
            fields["opening"] = RenderedPrompt(tuple(self._tokens(spans).ids), text, tuple(messages))
        fields["branches"] = tuple(self._completion(**branch) for branch in fields.get("branches", ()))
        for name in ("turns", "turn_rewards", "turn_times"):
            fields[name] = tuple(fields.get(name, ()))
        return Completion(**fields)

    def _tokens(self, spans: Spans) -> TokenArrays:
        if not spans:
            return TokenArrays()
        start = self._used
        self._used += sum(length for length, *_ in spans)
        ids = array("i", self._arrays["ids"][start : self._used].tobytes())
        logprobs = array("f", self._arrays["logprobs"][start : self._used].tobytes())
        read = (
            ConstrainedSpan(length, version, b64decode(*mask)) if mask else Span(length, version)
            for length, version, *mask in spans
        )
        return TokenArrays(ids, logprobs, tuple(read))

    def _partial_of_format_2(self, episode: Any, turn: Spans, **rest: Any) -> PartialRollout:
        """Format 2 kept the finished turns of our own loops as one completion, and the current turn apart."""
        earlier = self._completion(**episode) if episode else None
        current = self._tokens(turn)
        partial = self._partial(**rest)
        turns = []
        if earlier is not None:
            turns = [SampleResult(tokens, stopped=True) for tokens in _sampled_turns(earlier.tokens)]
            partial.tool_replies = [message for message in earlier.turns if message["role"] == "tool"]
            partial.tool_errors = earlier.errors
        if current:
            turns.append(SampleResult(current, stopped=False))
        partial.calls.update(enumerate(turns, 1))
        return partial

    def _completion_of_format_1(
        self, token_ids: list[int], logprobs: list[float], loss_mask: list[bool], version: int, **rest: Any
    ) -> Completion:
        """Format 1 kept the tokens in the JSON, with one version for all, and no parts of the text."""
        spans = (Span(len(list(run)), version if sampled else None) for sampled, run in groupby(loss_mask))
        completion = self._completion(tokens=[], **rest)
        if completion.turns and completion.environment_reward is None:
            completion = replace(completion, failure="the environment failed")
        parts = split_thinking(completion.text)
        tokens = TokenArrays(array("i", token_ids), array("f", logprobs), tuple(spans))
        return replace(completion, tokens=tokens, reasoning=parts.reasoning, response=parts.response)


def _sampled_turns(tokens: TokenArrays) -> Iterator[TokenArrays]:
    """Yield the model's turns, without the context between them."""
    start = 0
    for is_sampled, run in groupby(tokens.spans, key=lambda span: span.version is not None):
        spans = tuple(run)
        end = start + sum(span.length for span in spans)
        if is_sampled:
            yield TokenArrays(tokens.ids[start:end], tokens.logprobs[start:end], spans)
        start = end
