"""A checkpoint's completions for later steps. Their tokens go into one safetensors file, end to end."""

from array import array
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file, save_file

from forge_rl.records import Completion, EnvironmentStep, InFlight, Span, TokenArrays, Unfinished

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
            return vars(member) | {"tokens": spans(member.tokens)}
        episode = None if member.episode is None else fields(member.episode)
        return {"episode": episode, "turn": spans(member.turn), "history": member.history}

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
        return Completion(tokens(fields.pop("tokens")), turns=tuple(fields.pop("turns")), **fields)

    def member(fields: dict[str, Any]) -> Completion | Unfinished:
        if "turn" not in fields:
            return completion(fields)
        episode = None if fields["episode"] is None else completion(fields["episode"])
        return Unfinished(
            tokens(fields["turn"]), episode, tuple(EnvironmentStep(*s) for s in fields["history"])
        )

    return {int(step): [tuple(map(member, group)) for group in groups] for step, groups in stored.items()}


def _of_format_1(
    token_ids: list[int], logprobs: list[float], loss_mask: list[bool], version: int, **rest: Any
) -> Completion:
    """Format 1 kept the tokens in the JSON, with one version for a whole completion."""
    spans = tuple(Span(len(list(run)), version if sampled else None) for sampled, run in groupby(loss_mask))
    rest["turns"] = tuple(rest.get("turns", ()))
    return Completion(TokenArrays(array("i", token_ids), array("f", logprobs), spans), **rest)
