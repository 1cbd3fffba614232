"""Prefill: computing prompts' keys and values, straight into their slots of the KV cache.

Prompts are packed into rows with no padding. One that does not fit goes on in the next row, and attends to
what its slot holds by then. So a long prompt needs no more memory than a short one, beside its slot.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from forge_rl.engines.kv_cache import KVCache
from forge_rl.engines.route_recorder import RouteRecorder
from forge_rl.images import Image
from forge_rl.models.attention import AttentionParams, causal_mask, masked_attention
from forge_rl.models.structure import decoder_of
from forge_rl.models.tower import Placed, Tower, run_starts
from forge_rl.system.hardware import upload

MASK_ENTRIES = 2**25  # the most in one call of attention: of its mask, or of its scores where it keeps those


class Piece(NamedTuple):
    """Consecutive tokens of one slot's prompt."""

    slot: int
    prompt: Sequence[int]
    images: Sequence[Image]  # of the whole prompt
    start: int = 0  # the position of the first token
    end: int | None = None
    source: int | None = None  # the slot of an earlier piece, from which the tokens before `start` are copied

    @property
    def tokens(self) -> Sequence[int]:
        return self.prompt[self.start : self.end]


@torch.no_grad()
def prefill(
    model: PreTrainedModel,
    tower: Tower | None,
    cache: KVCache,
    pieces: Sequence[Piece],
    row_tokens: int,
    recorder: RouteRecorder | None,
) -> dict[int, int]:
    """Compute the pieces in order. They come in every shape, so the model runs eager.

    Return, by slot, how far a prompt's images shift the positions of the tokens after it.
    """
    shifts: dict[int, int] = {}
    seen: dict[int, Placed] = {}  # by slot. Only one row's are held, as features take much memory
    for row in _rows(pieces, row_tokens, keeps_images_whole=bool(tower and tower.both_ways)):
        if tower is not None:
            seen = {
                each.slot: seen.get(each.slot) or tower.see(model, each.prompt, each.images) for each in row
            }
            shifts |= {slot: placed.after for slot, placed in seen.items()}
        _run_row(model, tower, cache, row, seen)
        if recorder is not None:
            routes = recorder.take().transpose(0, 1)[None].split([len(piece.tokens) for piece in row], 2)
            for piece, own in zip(row, routes, strict=True):
                _extend(cache.routes, piece, own)
    return shifts


def _rows(pieces: Iterable[Piece], size: int, keeps_images_whole: bool) -> Iterator[list[Piece]]:
    """Cut the pieces into rows of `size` tokens. The last may be shorter, and a whole image may overhang."""
    row: list[Piece] = []
    room = size
    for piece in pieces:
        prompt = piece.prompt
        while piece.start < len(prompt):
            end = min(piece.start + room, len(prompt))
            while keeps_images_whole and end < len(prompt) and max(prompt[end - 1], prompt[end]) < 0:
                end += 1
            row.append(piece._replace(end=end))
            room -= end - piece.start
            piece = piece._replace(start=end, source=None)
            if room <= 0:
                yield row
                row = []
                room = size
    if row:
        yield row


def _run_row(
    model: PreTrainedModel, tower: Tower | None, cache: KVCache, row: Sequence[Piece], seen: dict[int, Placed]
) -> None:
    layers = iter(cache.layers)
    lengths = [len(piece.tokens) for piece in row]
    both_ways = tower.both_ways if tower else frozenset()
    starts = {
        piece.slot: upload(torch.from_numpy(run_starts(piece.prompt[: piece.end])), model.device)
        for piece in row
        if both_ways and min(piece.tokens) < 0
    }

    def attend(_: Any, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams) -> Tensor:
        keys, values = next(layers)
        outputs = []
        parts = (each.split(lengths, 2) for each in (query, key, value))
        for piece, own_query, own_key, own_value in zip(row, *parts, strict=True):
            held = _extend(keys, piece, own_key), _extend(values, piece, own_value)
            own_starts = starts.get(piece.slot) if params.window in both_ways else None
            outputs += _attend_from_end(own_query, *held, params, own_starts)
        return torch.cat(outputs, 2)

    pairs = [pair for piece in row for pair in enumerate(piece.tokens, piece.start)]
    positions, tokens = upload(torch.tensor(pairs).T.contiguous(), model.device)
    keywords = {"attend": attend, **cache.states.for_prefill([piece.slot for piece in row], lengths)}
    if tower is None:
        decoder_of(model)(input_ids=tokens[None], position_ids=positions[None], use_cache=False, **keywords)
    else:
        placed = Placed.join([seen[piece.slot].part(slice(piece.start, piece.end)) for piece in row])
        tower.decode(model, tokens, positions, placed, **keywords)


def _extend(cache: Tensor, piece: Piece, new: Tensor) -> Tensor:
    """Write a piece's keys, values or routes into its slot, and return all that the slot then holds."""
    held = cache[piece.slot, None, :, : piece.start + new.shape[2]]
    if piece.source is not None:
        held[:, :, : piece.start] = cache[piece.source, :, : piece.start]
    held[:, :, piece.start :] = new
    return held


def _attend_from_end(
    query: Tensor, keys: Tensor, values: Tensor, params: AttentionParams, starts: Tensor | None
) -> list[Tensor]:
    """Attend causally from the last tokens of one sequence. Return the output in consecutive parts.

    With the sequence's `run_starts`, an image's tokens also see its later ones.
    """
    length = keys.shape[2]
    window = params.window or length
    start = length - query.shape[2]
    is_fused = params.softcap is None and params.sinks is None
    heads = query.shape[1]
    if is_fused:  # most of a GPU's kernels take no grouped heads, so each key head is an entry of a batch
        query = query[0].unflatten(0, (keys.shape[1], -1))
        keys, values = (each[0, :, None].expand(-1, query.shape[1], -1, -1) for each in (keys, values))
    if is_fused and not start and window >= length and starts is None:
        return [masked_attention(query, keys, values, None, params).reshape(1, heads, length, -1)]
    outputs = []
    columns = torch.arange(length, device=query.device)
    for part in query.split(max(1, MASK_ENTRIES // (length if is_fused else length * heads)), 2):
        end = start + part.shape[2]
        seen = slice(max(0, start + 1 - window), end if starts is None else length)
        mask = causal_mask(columns[start:end], columns[seen], params.window)
        if starts is not None:
            positions = columns[start:end, None]
            mask |= (starts[seen] <= positions) & (positions < columns[seen])
        output = masked_attention(part, keys[:, :, seen], values[:, :, seen], mask, params)
        outputs.append(output.reshape(1, heads, end - start, -1))
        start = end
    return outputs
