"""A checkpoint's completions for later steps. Their tokens go into one safetensors file, end to end."""

from array import array
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file, save_file

from forge_rl.records import (
    Completion,
    EnvironmentCall,
    InFlight,
    Opening,
    Slice,
    Span,
    TokenArrays,
    Unfinished,
)

TOKENS = "in_flight.safetensors"


def write_in_flight(folder: Path, in_flight: InFlight) -> dict[int, Any]:
    """Writes the tokens, and returns all the rest as JSON values."""
    ids, logprobs = array("i"), array("f")

    def spans(tokens: TokenArrays) -> tuple[Span, ...]:
        ids.extend(tokens.ids)
        logprobs.extend(tokens.logprobs)
        return tokens.spans

    def fields(member: Completion | Unfinished) -> dict[str, Any]:
        if isinstance(member, Completion):
            own = vars(member) | {"tokens": spans(member.tokens)}
            if opening := member.opening:
                own["opening"] = spans(TokenArrays.context(opening.token_ids)), opening.text, opening.messages
            return own | {"branches": list(map(fields, member.branches))}
        return {
            "episode": None if member.episode is None else fields(member.episode),
            "turn": spans(member.turn),
            "history": member.history,
            "calls": [(seed, spans(call.tokens), call.stopped) for seed, call in member.calls.items()],
        }

    rest = {step: [list(map(fields, group)) for group in groups] for step, groups in in_flight.items()}
    if ids:
        save_file({"ids": np.asarray(ids), "logprobs": np.asarray(logprobs)}, folder / TOKENS)
    return rest


def read_in_flight(folder: Path, stored: dict[str, Any]) -> InFlight:
    arrays = load_file(folder / TOKENS) if (folder / TOKENS).exists() else {}
    used = 0

    def tokens(spans: list[Any]) -> TokenArrays:
        nonlocal used
        if not spans:
            return TokenArrays()
        part = slice(used, used := used + sum(length for length, _ in spans))
        ids, logprobs = arrays["ids"][part].tobytes(), arrays["logprobs"][part].tobytes()
        return TokenArrays(array("i", ids), array("f", logprobs), tuple(Span(*span) for span in spans))

    def completion(fields: dict[str, Any]) -> Completion:
        if "token_ids" in fields:
            return _of_format_1(**fields)
        fields["tokens"] = tokens(fields["tokens"])
        if fields["opening"]:
            spans, text, messages = fields["opening"]
            fields["opening"] = Opening(tuple(tokens(spans).ids), text, tuple(messages))
        fields["branches"] = tuple(map(completion, fields["branches"]))
        fields["turns"], fields["turn_rewards"] = tuple(fields["turns"]), tuple(fields["turn_rewards"])
        return Completion(**fields)

    def member(fields: dict[str, Any]) -> Completion | Unfinished:
        if "turn" not in fields:
            return completion(fields)
        episode = None if fields["episode"] is None else completion(fields["episode"])
        turn, history = tokens(fields["turn"]), tuple(EnvironmentCall(*call) for call in fields["history"])
        calls = {seed: Slice(tokens(spans), stopped) for seed, spans, stopped in fields["calls"]}
        return Unfinished(turn, episode, history, calls)

    return {int(step): [tuple(map(member, group)) for group in groups] for step, groups in stored.items()}


def _of_format_1(
    token_ids: list[int], logprobs: list[float], loss_mask: list[bool], version: int, **rest: Any
) -> Completion:
    """Format 1 kept the tokens in the JSON, with one version for a whole completion."""
    spans = tuple(Span(len(list(run)), version if sampled else None) for sampled, run in groupby(loss_mask))
    rest["turns"] = tuple(rest.get("turns", ()))
    if rest["turns"] and rest.get("environment_reward") is None:
        rest["failure"] = "the environment failed"
    return Completion(TokenArrays(array("i", token_ids), array("f", logprobs), spans), **rest)
