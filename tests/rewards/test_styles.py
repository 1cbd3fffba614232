"""Functions written for TRL and for verl."""

import pytest

from forge_rl.config import RewardConfig
from forge_rl.errors import SetupError
from forge_rl.records import Completion, Group, Prompt
from forge_rl.rewards.scorer import Scorer

QUESTION = {"role": "user", "content": "Sum?"}


@pytest.fixture
def scores(tmp_path):
    def score(source, style, texts=("a", "bb"), args=None, **prompt):
        (tmp_path / "mine.py").write_text(source)
        completions = tuple(Completion((5, 6), (0, 0), (True, True), text, False, 3) for text in texts)
        group = Group(Prompt((1,), "Sum?", (QUESTION,), "57", **prompt), completions)
        config = RewardConfig(function=f"{tmp_path}/mine.py:f", style=style, args=args or {}, on_error=-9.0)
        with Scorer([config], steps=10) as scorer:
            return [each.total for each in scorer.score([group])[0].scores]

    return score


def test_trl_gets_the_batch_as_text_with_its_columns(scores):
    source = """
async def f(prompts, completions, completion_ids, level, trainer_state, log_metric, factor, **kwargs):
    assert (prompts, completion_ids, level) == (["Sum?"] * 3, [[5, 6]] * 3, [7] * 3)
    assert (trainer_state.global_step, trainer_state.max_steps) == (3, 10)
    log_metric("seen", 3)
    return [factor * len(completions[0]), None, float("nan")]
"""
    assert scores(source, "trl", ["ab", "c", "d"], {"factor": 2}, row={"level": 7}) == [4, None, None]


def test_trl_gets_messages_where_the_data_is_conversational(scores):
    source = f"""
import torch
def f(completions, **kwargs):
    assert kwargs["prompts"][0] == [{QUESTION}]
    return torch.tensor([len(c[0]["content"]) for c in completions if c[0]["role"] == "assistant"])
"""
    assert scores(source, "trl", conversational=True) == [1, 2]


def test_one_completion_that_fails_a_batch_costs_only_itself(scores, caplog):
    assert scores("def f(completions, **_): return [int(c) for c in completions]", "trl", "1x3") == [1, -9, 3]
    assert "one completion at a time" in caplog.text


def test_verl_gets_its_own_columns_and_may_return_a_dict(scores):
    source = """
def f(data_source, solution_str, ground_truth, extra_info=None, bonus=0):
    assert (data_source, ground_truth, extra_info) == ("openai/gsm8k", {"target": 7}, {"index": 4})
    return {"score": len(solution_str) + bonus, "acc": True}
"""
    row = {
        "data_source": "openai/gsm8k",
        "reward_model": {"ground_truth": {"target": 7}},
        "extra_info": {"index": 4},
    }
    assert scores(source, "verl", args={"bonus": 10}, row=row) == [11, 12]
    assert scores("def f(ground_truth, **_): return int(ground_truth)", "verl") == [57, 57]


@pytest.mark.parametrize(("style", "words"), [("forge_rl", "style: verl"), ("verl", "compute_score")])
def test_the_wrong_style_is_found_at_start_up(scores, style, words):
    with pytest.raises(SetupError, match=words):
        scores("def f(solution, truth): return 1", style)
