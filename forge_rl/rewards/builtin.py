"""The built-in rewards. They run in workers, like users' functions."""

import re

from forge_rl.records import Sample
from forge_rl.rewards.equality import latex_verdict, plain_verdict, read
from forge_rl.rewards.gold import alternatives

NEED_ANSWER = frozenset({"math", "exact"})


def math(sample: Sample) -> bool:
    comparisons = read(sample.response, alternatives(sample.answer, sample.row))
    verdict = plain_verdict(comparisons)
    return latex_verdict(comparisons) if verdict is None else verdict


def exact(sample: Sample) -> bool:
    if not (golds := alternatives(sample.answer, sample.row)):
        raise ValueError("The gold answer is empty. Check `data.answer_field`, or remove this row.")
    accepted = {*golds, str(sample.answer).strip()}  # a task may ask for the list itself
    tagged = re.fullmatch(r"<answer>(.*)</answer>", sample.response, re.DOTALL)
    return sample.response in accepted or (tagged is not None and tagged[1].strip() in accepted)


def regex(sample: Sample, pattern: str) -> bool:
    return re.search(pattern, sample.completion) is not None


def environment(sample: Sample) -> float:
    if sample.environment_reward is None:
        raise ValueError("The environment failed in this episode.")
    return sample.environment_reward
