"""An environment that only waits."""

import random
import time


class Uneven:
    """Its seed chooses the one turn that takes all of `seconds`."""

    def __init__(self, turns: int, seconds: float) -> None:
        self._waits = [seconds] + [0.0] * (turns - 1)

    def reset(self, row: object, seed: int) -> None:
        random.Random(seed).shuffle(self._waits)

    def step(self, message: str) -> tuple[str, float]:
        time.sleep(self._waits.pop())
        return "Go on.", 0.0
