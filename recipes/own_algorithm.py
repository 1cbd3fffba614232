"""The functions of own_algorithm.yaml."""

from statistics import median

from torch import Tensor


def above_median(rewards: list[list[float]]) -> list[list[float]]:
    return [[reward - median(group) for reward in group] for group in rewards]


def reinforce(logprobs: Tensor, advantages: Tensor) -> Tensor:
    return -advantages * logprobs
