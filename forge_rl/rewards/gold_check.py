"""Refusing, as the data loads, the gold answers that a recipe's rewards cannot grade."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from forge_rl.config.sections import RewardConfig
from forge_rl.errors import SetupError
from forge_rl.rewards.answers import looks_like_proof
from forge_rl.rewards.gold import alternatives


def gold_check(rewards: Sequence[RewardConfig]) -> Callable[[str, str, Mapping[str, Any]], None] | None:
    """Returns what refuses a gold answer that these rewards cannot grade, given its place, text and row."""

    def check(place: str, answer: str, row: Mapping[str, Any]) -> None:
        golds = alternatives(answer, row)
        if golds and all(map(looks_like_proof, golds)):
            raise SetupError(
                f"{place}: the gold answer {golds[0][:80]!r} looks like a proof with no final answer, which "
                "`math` cannot grade. Remove such rows, or set `answer_field` to a column of final answers."
            )

    return check if any(reward.builtin == "math" for reward in rewards) else None
