"""Sends tokens to the ranks that hold their experts, and the results back.

    T tokens --> S rows --all-to-all--> R rows --> P pairs --experts--> and the same way back, adding up

A token makes one row for each rank that holds any of its experts, and there one pair with each of those. No
token is dropped, so S, R and P depend on the router. The host reads them once a layer, and the compiler takes
them as unknown sizes. Every sum is in a fixed order, so a run repeats bit for bit.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

_collectives = torch.ops._c10d_functional


class ExchangePlan(NamedTuple):
    tokens: Tensor  # [S] the token of each row that this rank sends, by receiver
    experts: Tensor  # [R, k] those of each row that it receives, counted from its own first
    pairs: Tensor  # [P] a spare, and then the places in `experts` that name one of its own
    sizes: Tensor  # [2, ranks] on the host: the rows that it sends to each rank, and receives from each


def dispatch(hidden: Tensor, weights: Tensor, plan: ExchangePlan, group: str) -> tuple[Tensor, ...]:
    """Return the hidden state [P, H], the expert and the weight [P, 1] of each of this rank's pairs.

    The spare has a weight of 0. With it, a rank for which no token comes runs as any other does.
    """
    sent = [_take_rows(each, plan.tokens) for each in (hidden, weights)]
    rows = plan.experts.shape[0]
    hidden, weights = _Dispatch.apply(*sent, plan.sizes, rows, group)  # type: ignore[no-untyped-call]
    experts, weights = (each.flatten()[plan.pairs][:, None] for each in (plan.experts, weights))
    is_spare = torch.arange(plan.pairs.shape[0], device=weights.device) == 0
    return _take_rows(hidden, _rows_of_pairs(plan)), experts, weights.masked_fill(is_spare[:, None], 0)


def combine(results: Tensor, weights: Tensor, plan: ExchangePlan, tokens: int, group: str) -> Tensor:
    """Return the sum of each token's results [T, H]. `weights` are those that `dispatch` has given."""
    by_row = _add_rows(results, _rows_of_pairs(plan), plan.experts.shape[0])
    returned = _Combine.apply(  # type: ignore[no-untyped-call]
        by_row, weights.detach(), plan.sizes, plan.tokens.shape[0], group
    )
    by_token: Tensor = _add_rows(returned, plan.tokens, tokens)
    return by_token


def _rows_of_pairs(plan: ExchangePlan) -> Tensor:
    return plan.pairs // plan.experts.shape[1]


@torch.library.custom_op("forge_rl::plan_exchange", mutates_args=())
def plan_exchange(
    indices: Tensor, is_real: Tensor, own_experts: int, rank: int, ranks: int, group: str
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the fields of an `ExchangePlan` for the router's indices [T, k]. Padding goes to no expert."""
    indices = indices.long().where(is_real[:, None], -1)
    receivers = torch.arange(ranks, device=indices.device)
    pair_counts = (indices // own_experts == receivers[:, None, None]).sum(2)  # [ranks, T]
    goes = pair_counts > 0
    goes[rank, :1].fill_(True)  # the spare pair needs a row
    counts = torch.stack([goes.sum(1), pair_counts.sum(1)], 1)
    sent, received = _on_host(torch.stack([counts, _all_to_all(counts, [1] * ranks, [1] * ranks, group)]))
    sizes = [[rows for rows, _ in each] for each in (sent, received)]
    tokens = _first_true(goes, sum(sizes[0])) % len(indices)
    experts = _all_to_all(indices[tokens], sizes[0], sizes[1], group) - rank * own_experts
    pairs = _first_true((experts >= 0) & (experts < own_experts), sum(count for _, count in received))
    return tokens, experts.clamp(0, own_experts - 1), pad(pairs, (1, 0)), torch.tensor(sizes, device="cpu")


@plan_exchange.register_fake
def _(
    indices: Tensor, is_real: Tensor, own_experts: int, rank: int, ranks: int, group: str
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    unknown = torch.library.get_ctx().new_dynamic_size
    shapes: list[Any] = [[unknown(min=1)], [unknown(min=1), indices.shape[1]], [unknown(min=1)]]
    tokens, experts, pairs = (indices.new_empty(shape, dtype=torch.long) for shape in shapes)
    return tokens, experts, pairs, torch.empty(2, ranks, dtype=torch.long, device="cpu")


PLAN_EXCHANGE = torch.ops.forge_rl.plan_exchange.default  # as a compiled graph names it


def _on_host(counts: Tensor) -> list[list[list[int]]]:
    """Wait for the device, and return the counts as [sent or received][rank][rows or pairs]."""
    return counts.tolist()


def _first_true(mask: Tensor, count: int) -> Tensor:
    """Return the flat offsets of a mask's `count` true entries. `nonzero` would wait for the device again."""
    return torch.nonzero_static(mask.flatten(), size=count).flatten()


def _all_to_all(rows: Tensor, sent: list[int], received: list[int], group: str) -> Tensor:
    arriving = _collectives.all_to_all_single(rows.contiguous(), received, sent, group)
    arrived: Tensor = _collectives.wait_tensor(arriving)
    return arrived


# Ranks whose rows differ in length run different graphs, and the compiler may order independent operations
# differently in each. So every exchange of a layer depends on the one before it: tensors that travel together
# share one operation, and `after` is a result of the previous one.
@torch.library.custom_op("forge_rl::exchange_rows", mutates_args=())
def _exchange_rows(
    tensors: list[Tensor], sizes: Tensor, back: bool, rows: int, group: str, after: Tensor | None
) -> list[Tensor]:
    """Send each tensor's rows by the plan's `sizes`, or the way `back`. Return the `rows` that arrive."""
    sent, received = (sizes.flip(0) if back else sizes).tolist()
    return [_all_to_all(tensor, sent, received, group) for tensor in tensors]


@_exchange_rows.register_fake
def _(
    tensors: list[Tensor], sizes: Tensor, back: bool, rows: int, group: str, after: Tensor | None
) -> list[Tensor]:
    return [tensor.new_empty(rows, tensor.shape[1]) for tensor in tensors]


class _Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weights: Tensor, sizes: Tensor, rows: int, group: str) -> Any:
        ctx.save_for_backward(sizes)
        ctx.rows = hidden.shape[0]
        ctx.group = group
        return tuple(_exchange_rows([hidden, weights], sizes, False, rows, group, None))

    @staticmethod
    def backward(ctx: Any, hidden: Tensor, weights: Tensor) -> tuple[Tensor | None, ...]:
        (sizes,) = ctx.saved_tensors
        return *_exchange_rows([hidden, weights], sizes, True, ctx.rows, ctx.group, None), None, None, None


class _Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, results: Tensor, dispatched: Tensor, sizes: Tensor, rows: int, group: str) -> Any:
        ctx.save_for_backward(sizes, dispatched)  # which backward recomputes, by an exchange
        ctx.rows = results.shape[0]
        ctx.group = group
        return _exchange_rows([results], sizes, True, rows, group, None)[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        sizes, dispatched = ctx.saved_tensors
        (received,) = _exchange_rows([gradient], sizes, False, ctx.rows, ctx.group, dispatched)
        return received, None, None, None, None


@torch.library.custom_op("forge_rl::add_rows", mutates_args=())
def _add_rows(rows: Tensor, places: Tensor, size: int) -> Tensor:
    """Return [size, H] sums, each of the rows with that place. On a GPU, `index_add` would not repeat."""
    ordered, order = places.sort(stable=True)
    starts = torch.searchsorted(ordered, torch.arange(size, device=places.device))
    return embedding_bag(order, rows.detach().contiguous(), starts, mode="sum")


_add_rows.register_fake(lambda rows, places, size: rows.new_empty(size, rows.shape[1]))
_add_rows.register_autograd(
    lambda ctx, gradient: (gradient[ctx.saved_tensors[0]], None, None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[1]),
)


class _TakeRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(places)
        ctx.size = rows.shape[0]
        return rows[places]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _add_rows(gradient, ctx.saved_tensors[0], ctx.size), None


def _take_rows(rows: Tensor, places: Tensor) -> Tensor:
    """Return `rows[places]`, with a gradient that adds up in a fixed order."""
    taken: Tensor = _TakeRows.apply(rows, places)  # type: ignore[no-untyped-call]
    return taken
