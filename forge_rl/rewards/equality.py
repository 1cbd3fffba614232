"""Whether a completion's final answer has the value of the gold answer."""

import contextlib
import functools
import logging
import os
import re
import resource
import threading
from collections.abc import Callable, Sequence
from fractions import Fraction

from forge_rl.models.thinking import split_thinking
from forge_rl.plugins.functions import brief
from forge_rl.plugins.process import CallError, Worker, off_the_clock
from forge_rl.plugins.worker import call
from forge_rl.rewards.answers import final_answers, gold_answer
from forge_rl.rewards.gold import alternatives
from forge_rl.rewards.notation import LONGEST, choice, plain_number, time_of_day

log = logging.getLogger(__name__)

_TIMEOUT = 5.0
_SPARE_BYTES = 2**31
_SECOND_VALUE = re.compile(r"\bor\b|\d.*\\(?:text|mbox|mathrm)\w* ?\{(?:[^}^]*\d|[^}]*\}[^=^_]*\d[^=]*$)")
_DATE = re.compile(r"\d{4}-\d\d-\d\d")
# By process id, because a forked child must share neither its parent's worker nor a held lock.
_workers: dict[int, tuple[threading.Lock, Worker]] = {}

Comparison = tuple[list[str], str]  # the answers of a completion, and a gold answer


def math_equal(completion: str, answer: str | Sequence[str]) -> bool:
    """The check of the built-in `math` reward. Safe in any thread or process.

    A list of gold answers means any of them. LaTeX is compared in another process; a comparison that takes
    over 5 seconds is logged and is False.
    """
    comparisons = read(split_thinking(completion).response, alternatives(answer))
    verdict = plain_verdict(comparisons)
    if verdict is not None:
        return verdict
    fresh = (threading.Lock(), Worker("math", _serve_latex))
    lock, worker = _workers.setdefault(os.getpid(), fresh)
    with lock:
        try:
            return bool(worker.call(comparisons, _TIMEOUT))
        except CallError as error:
            log.warning("math_equal counts %s as wrong: the check %s", brief(comparisons[0][0]), error)
            return False


def read(response: str, answers: Sequence[str]) -> list[Comparison]:
    """One comparison for each gold answer."""
    golds = list(filter(None, map(gold_answer, answers)))
    if not golds:
        raise ValueError("The gold answer is empty. Check `data.answer_field`, or remove this row.")
    return [_comparison(response, gold) for gold in golds]


def plain_verdict(comparisons: Sequence[Comparison]) -> bool | None:
    """Whether the completion has one of the gold answers, or None where that takes sympy."""
    verdicts = {_all_plain_equal(*comparison) for comparison in comparisons}
    if True in verdicts:
        return True
    return None if None in verdicts else False


def latex_verdict(comparisons: Sequence[Comparison]) -> bool:
    """Can run for ever and limits the process's memory: call it only in a worker."""
    return any(_all_latex_equal(*each) for each in comparisons if _all_plain_equal(*each) is not False)


def _serve_latex() -> Callable[[Sequence[Comparison]], bool]:
    return functools.partial(call, latex_verdict)


def _comparison(response: str, gold: str) -> Comparison:
    """An option such as "(B) 42" is compared by what both sides give: the letter, the value or both."""
    gold_letter, gold_value = choice(gold)
    target = gold_answer(gold_value) if gold_letter and gold_value else gold
    answers = final_answers(response, numeric=False) if gold_letter else []
    if not any(choice(answer).letter for answer in answers):
        numeric = plain_number(target) is not None and not time_of_day(target)
        answers = final_answers(response, numeric)
    values = []
    for answer in answers:
        letter, value = choice(answer)
        if not (letter and gold_letter):
            values.append(value or answer)
        elif letter != gold_letter:
            return [], target
        else:
            values.append(value if value and gold_value else target)
    return values, target


def _all_plain_equal(answers: list[str], gold: str) -> bool | None:
    if not answers or sum(map(len, answers)) > LONGEST:
        return answers == [gold]
    verdicts = {_plain_equal(answer, gold) for answer in answers}
    if verdicts == {True}:
        return True
    return False if False in verdicts else None


def _all_latex_equal(answers: list[str], gold: str) -> bool:
    equal = _latex_check()
    if all(_plain_equal(answer, gold) or equal(answer, gold) for answer in answers):
        return True
    # The two roots of "1, -2" may have a box each.
    is_list = "," in gold and plain_number(gold) is None
    return is_list and len(answers) > 1 and equal(", ".join(answers), gold)


def _plain_equal(answer: str, gold: str) -> bool | None:
    if answer == gold or (len(gold) > 2 and gold.isalpha() and answer.casefold() == gold.casefold()):
        return True
    if _DATE.fullmatch(answer) and _DATE.fullmatch(gold):
        return False  # math-verify would subtract the month and the day from the year
    if (time := time_of_day(answer)) and (gold_time := time_of_day(gold)):
        return time.equals(gold_time)  # math-verify would divide 4 by 30, and drop "p.m." as a unit
    value, target = plain_number(answer), plain_number(gold)
    if target is not None and value is None and _SECOND_VALUE.search(answer):
        return False  # math-verify would drop the end of "72 \text{ or 73}" as a unit
    if target is not None and _is_no_solution(answer, target):
        return False
    if value is None or target is None:
        return None
    pairs = [(value, target)]
    if answer.endswith("%") != gold.endswith("%"):
        pairs.append((value / 100, target) if answer.endswith("%") else (value, target / 100))
    # 0.333333 is 1/3, but 0.0000001 is not 0.
    return any(round(a, 6) == round(b, 6) and abs(a - b) * 10_000 <= abs(b) for a, b in pairs)


def _is_no_solution(answer: str, target: Fraction) -> bool:
    """math-verify takes an equation for its right side, which suits "x + y = 5" but not these."""
    for side in answer.split("=")[:-1]:
        if re.fullmatch(r"\s*-?\d+\s*", side) and int(side) != target:
            return True  # 71 = 72
        if re.search(r"(?<![A-Za-z\\])[a-z](?:\^\d)? ?[-+] ?\d+\s*$", side):
            return True  # 5x - 7y + 4 = 0
    return False


@functools.cache
def _latex_check() -> Callable[[str, str], bool]:
    with off_the_clock():
        import math_verify
        import psutil

        # It warns that its own timeouts are off. They are signals, which a long power never yields to.
        logging.getLogger("math_verify").setLevel(logging.ERROR)
        # Its other extractor hands text to sympy's parse_expr, which is `eval`.
        latex_only = [math_verify.LatexExtractionConfig(boxed_match_priority=0)]

        def parse(text: str) -> object:
            if re.search(r"\de", text, re.IGNORECASE) and (number := plain_number(text)) is not None:
                text = rf"\frac{{{number.numerator}}}{{{number.denominator}}}"  # in LaTeX, 1e-5 is e minus 5
            boxed = "\\boxed{" + re.sub(r"(?<!\\)%", r"\\%", text.replace("$", "")) + "}"
            return math_verify.parse(boxed, latex_only, extraction_mode="first_match", parsing_timeout=None)

        def equal(answer: str, gold: str) -> bool:
            return bool(math_verify.verify(parse(gold), parse(answer), timeout_seconds=None))

        equal(r"\sqrt{x} + 1", r"\frac{x}{2}")  # the parser and sympy load much of themselves at first use
        limit = psutil.Process().memory_info().vms + _SPARE_BYTES
        with contextlib.suppress(ValueError, OSError):  # a lower limit is set already, or this is macOS
            resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    return equal
