import pytest

from forge_rl.config import RewardConfig
from forge_rl.errors import SetupError
from forge_rl.rewards.gold_check import gold_check
from tests.rewards.test_equality import rows

MATH = [RewardConfig(builtin="math")]
PROOF = "Proof. Since n is even, n squared is divisible by 4, as required."


@pytest.mark.parametrize(
    ("answer", "fault"),
    [
        (PROOF, "looks like a proof"),
        ("proof", "looks like a proof"),
        ("证明\uff1a因为n是偶数\uff0c所以能被4整除。", "looks like a proof"),
        ("Take 2 points. " + "They lie on a line, and so on. " * 8, "looks like a proof"),
        ("3 apples and 5 oranges", "has several parts"),
        ("NaN", "stands for a missing value"),
        ("N/A", "stands for a missing value"),
        ('{"x": 1, "y": 2}', "is a mapping"),
        (r"\boxed{}", "is empty"),
        ('["", " "]', "is empty"),
        ("<think>It is 4", "is empty"),
        (r"So it is \boxed{72", "is cut off inside a box"),
    ],
)
def test_gold_that_math_cannot_grade_is_refused_with_its_place_and_cause(answer, fault):
    with pytest.raises(SetupError, match=f"rows.csv:7: the gold answer .* {fault}.*`answer_field`"):
        gold_check(MATH)("rows.csv:7", answer, {})


@pytest.mark.parametrize(
    "answer",
    [
        "7",
        "east",
        "no solution",
        "3 and 5 make 8 eggs",
        "2 hours and 5 minutes",
        r"We prove it is \boxed{4}.",
    ],
)
def test_other_gold_is_accepted(answer):
    assert gold_check(MATH)("rows.csv:7", answer, {}) is None


def test_only_the_rewards_of_the_recipe_count():
    assert gold_check([RewardConfig(function="mine.py:grade")]) is None
    exact = gold_check([RewardConfig(builtin="exact")])
    assert exact("rows.csv:7", PROOF, {}) is None
    with pytest.raises(SetupError, match="is empty, so `exact` cannot"):
        exact("rows.csv:7", '[""]', {})


def test_no_public_answer_is_refused():
    answers = [row["answer"] for row in rows("gsm8k/train.jsonl") + rows("gsm8k/test.jsonl")]
    answers += [row["ground_truth"] for row in rows("gsm8k/example_model_solutions.jsonl")]
    answers += [row[name] for row in rows("math500/test.jsonl") for name in ("answer", "solution")]
    check = gold_check(MATH)
    assert {check("a row", answer, {}) for answer in answers} == {None}
