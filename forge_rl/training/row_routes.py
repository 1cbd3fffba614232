"""The routes of a packed row, for router replay: the experts of each position, or -1 where none are known.

A position that several sequences share has one route. It is that of the first prompt, in sorted order, that
holds the position, and for a prompt's last position that of its first completion. All of an update's data
count for this, and not only those in the row, so the length of rows changes no route.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from forge_rl.algorithms.datum import Datum
from forge_rl.models.routing import Routing
from forge_rl.records import TokenArrays, route_type

Routes = NDArray[np.int16]  # [positions, expert layers, k]
UNKNOWN = -1


def without_partial_routes(data: Sequence[Datum], routing: Routing) -> list[Datum]:
    """Drop routes that some of their tokens lack, as when a rollout began in a run that recorded none."""

    def whole(routes: bytes, tokens: int) -> bytes:
        return routes if len(_read(routes, routing)) == tokens else b""

    return [
        replace(
            datum,
            prompt_routes=whole(datum.prompt_routes, len(datum.prompt) - 1),
            tokens=replace(datum.tokens, routes=whole(datum.tokens.routes, len(datum.tokens))),
        )
        for datum in data
    ]


class RowRoutes:
    """Gives the routes of the positions that read a prompt's or a completion's tokens."""

    def __init__(self, routing: Routing, prompts: Sequence[tuple[int, bytes, TokenArrays]]) -> None:
        """`prompts` has the length, the routes and the first completion of each, in sorted order."""
        self._routing = routing
        self._prompts = prompts

    def unknown(self, count: int) -> Routes:
        return np.full((count, self._routing.layers, self._routing.k), UNKNOWN, np.int16)

    def of_prompt(self, shared: NDArray[np.int64]) -> Routes:
        """Return a prompt's routes. `shared` is its common start with each prompt up to and with itself."""
        routes = self.unknown(shared[-1])
        start = 0
        for end, owner in zip(*np.unique(shared, return_index=True), strict=True):
            length, of_prompt, first = self._prompts[owner]
            known = _read(of_prompt, self._routing)[start:end]
            routes[start : start + len(known)] = known
            if end == length and first.routes:
                routes[end - 1] = _read(first.routes, self._routing)[0]
            start = end
        return routes

    def of_completion(self, tokens: TokenArrays) -> Routes:
        """Return the routes of the positions that read a completion. None reads its last token."""
        routes = self.unknown(len(tokens) - 1)
        known = _read(tokens.routes, self._routing)[1:]
        routes[: len(known)] = known
        return routes


def _read(routes: bytes, routing: Routing) -> NDArray[np.integer]:
    return np.frombuffer(routes, route_type(routing.experts)).reshape(-1, routing.layers, routing.k)
