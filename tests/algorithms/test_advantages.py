import pytest

from forge_rl.algorithms.advantages import group_advantages


def test_hand_worked():
    # The mean is 0.25 and the sample standard deviation 0.5.
    assert group_advantages([1, 0, 0, 0]) == pytest.approx([1.5, -0.5, -0.5, -0.5], abs=1e-5)


@pytest.mark.parametrize("reward", [0.95, 0.1, 1 / 3, -1e9 / 7])
@pytest.mark.parametrize("size", [3, 7, 8])
def test_equal_rewards_give_exact_zeros(reward, size):
    assert group_advantages([reward] * size) == (0.0,) * size


def test_unscored_completions_leave_the_baseline():
    first, last = group_advantages([1, 0])
    assert group_advantages([1, None, 0]) == (first, None, last)
    assert first == pytest.approx(0.5**0.5, abs=1e-5)


def test_one_or_none_scored():
    assert group_advantages([None, 3.0]) == (None, 0.0)
    assert group_advantages([None, None]) == (None, None)
