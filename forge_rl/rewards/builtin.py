"""The built-in rewards. They run in workers, like users' functions."""

import re

from forge_rl.records import Sample
from forge_rl.rewards.answers import without_thinking
from forge_rl.rewards.equality import latex_verdict, plain_verdict, read

NEED_ANSWER = frozenset({"math", "exact"})


def math(sample: Sample) -> bool:
    answers, gold = read(sample.completion, sample.answer)
    verdict = plain_verdict(answers, gold)
    return latex_verdict(answers, gold) if verdict is None else verdict


def exact(sample: Sample) -> bool:
    if not (gold := (sample.answer or "").strip()):
        raise ValueError("The gold answer is empty. Check `data.answer_field`, or remove this row.")
    return without_thinking(sample.completion) == gold


def regex(sample: Sample, pattern: str) -> bool:
    return re.search(pattern, sample.completion) is not None


def environment(sample: Sample) -> float:
    if sample.environment_reward is None:
        raise ValueError("The environment failed in this episode.")
    return sample.environment_reward
