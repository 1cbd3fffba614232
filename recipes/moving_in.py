"""The reward functions of moving_in.yaml."""

from typing import Any

from forge_rl.rewards import math_equal


def compute_score(data_source: str, solution_str: str, ground_truth: str, extra_info: Any = None) -> float:
    return float(math_equal(solution_str, ground_truth))


def boxed(completions: list[str], **kwargs: Any) -> list[float]:
    return [float("\\boxed{" in completion) for completion in completions]
