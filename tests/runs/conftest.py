import pytest

from forge_rl.records import Prompt, Score, TrainingGroup
from tests import tiny


@pytest.fixture
def scored_group():
    """Makes a group from a mapping of completions to their rewards."""

    def make(rewards):
        return TrainingGroup(
            prompt=Prompt(token_ids=(1,), text="What is 2 + 2?", answer="4"),
            completions=tuple(tiny.completion((5, 6), text=text, version=3) for text in rewards),
            scores=tuple(Score(reward, {"math": reward}) for reward in rewards.values()),
            advantages=tuple(None if reward is None else reward - 0.5 for reward in rewards.values()),
        )

    return make
