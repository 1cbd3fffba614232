"""The environment of two_sums.yaml."""

import random
from collections.abc import Mapping
from typing import Any

from forge_rl.rewards import math_equal


class TwoSums:
    def reset(self, row: Mapping[str, Any], seed: int) -> None:
        self.answer, self.more, self.asked_twice = (
            int(row["answer"]),
            random.Random(seed).randint(2, 9),
            False,
        )

    def step(self, message: str) -> tuple[str | None, float]:
        reward = 0.5 * math_equal(message, str(self.answer))
        if self.asked_twice:
            return None, reward
        question = f"What is {self.answer} + {self.more}?"
        self.answer, self.asked_twice = self.answer + self.more, True
        return question, reward
