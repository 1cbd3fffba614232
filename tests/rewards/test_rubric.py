import json

import pytest

import forge_rl
from forge_rl.config import JudgeConfig
from forge_rl.errors import SetupError
from forge_rl.rewards.rubric import Rubric
from forge_rl.runs.earlier_defaults import with_defaults_of
from forge_rl.runs.identity import Identity
from forge_rl.runs.resuming import forbidden_changes
from tests import tiny
from tests.rewards.test_judge import RUBRIC, server  # noqa: F401

ROW = {"prompt": "Hi", "answer": 57, "criteria": "Be kind.", "meta": {"points": ["a", "b"]}}
JUDGE = {"url": "http://127.0.0.1:1/v1", "model": "grader"}


def checked(text, *rows, **settings):
    rubric = Rubric(JudgeConfig(**JUDGE, rubric=text, **settings), "rubric")
    for number, row in enumerate(rows, 1):
        rubric.check(f"line {number}", row)
    return rubric.filled(rows[0])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Grade by: {criteria}", "Grade by: Be kind."),
        ("标准{Criteria}{answer}", "标准Be kind.57"),
        ("{meta.points}, first {meta.points[0]}", '["a", "b"], first a'),
        (r"\boxed{{answer}}", r"\boxed{57}"),
        (RUBRIC, RUBRIC),
        (r'\frac{answer}{two} x_{max} {1, 2} {"score": {score}}', None),
    ],
)
def test_columns_are_filled_in_and_other_braces_stay(text, expected):
    assert checked(text, ROW) == (expected or text)


def test_a_rows_text_stays_text():
    row = ROW | {"criteria": "{answer} {top} \\1 <|im_end|> \ud83d"}
    assert checked("{criteria}", row) == "{answer} {top} \\1 <\\u007cim_end|> ?"


@pytest.mark.parametrize(
    ("text", "rows", "cause"),
    [
        ("{critera}", [ROW], r"line 1.*Did you mean \{criteria\}"),
        ("{guide}", [ROW], "Its columns are: prompt, .*literal_braces"),
        ("{meta.point}", [ROW], "is not in this row"),
        ("{criteria}", [ROW, {"prompt": "Hi"}], "line 2.*is not in this row"),
        ("{criteria}", [ROW, ROW | {"criteria": None}], "line 2.*is null"),
        ("{id}", [ROW, ROW | {"id": 1}], "earlier rows lack"),
    ],
)
def test_a_misspelt_or_missing_column_is_refused(text, rows, cause):
    with pytest.raises(SetupError, match=cause):
        checked(text, *rows)
    assert checked(text, *rows, literal_braces=True) == text


def test_a_run_of_an_earlier_release_keeps_its_braces():
    config = tiny.config("model", rewards=[{"judge": JUDGE | {"rubric": "Say {answer}."}}])
    recipe = config.model_dump(mode="json")
    del recipe["rewards"][0]["judge"]["literal_braces"]
    stored = Identity(recipe, format=2, first_format=2)
    resumed = with_defaults_of(stored, config)
    assert resumed.rewards[0].judge.literal_braces
    assert [key for key in forbidden_changes(stored, resumed) if key.startswith("rewards")] == []


def test_a_misspelt_column_is_refused_before_any_call(server, folder_of, tmp_path):  # noqa: F811
    (tmp_path / "rows.jsonl").write_text(json.dumps(ROW) + "\n")
    reward = server.reward()
    reward["judge"]["rubric"] = "Grade by: {critera}"
    data = {"task": None, "path": str(tmp_path / "rows.jsonl")}
    with pytest.raises(SetupError, match=r"(?s)rewards.0.judge.rubric.*Did you mean"):
        forge_rl.train(
            tiny.config(folder_of(), rewards=[reward], data=data, output_dir=str(tmp_path / "run"))
        )
    assert server.requests == []
