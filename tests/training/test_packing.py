from hypothesis import given, settings
from hypothesis import strategies as st

from forge_rl.training.packing import PROMPT, Tree, pack
from tests.tiny import completion


def test_hand_worked_row():
    tree = Tree((7, 8), {0: completion([1, 2, 3]), 1: completion([4, 5], loss_mask=[False, True])})
    (row,) = pack([tree], 7)
    assert row.tokens.tolist() == [7, 8, 1, 2, 4, 0, 0]
    assert row.positions.tolist() == [0, 1, 2, 3, 2, 0, 0]
    assert row.tree.tolist() == [0, 0, 0, 0, 0, 5, 6]
    assert row.branch.tolist() == [PROMPT, PROMPT, 0, 0, 1, PROMPT, PROMPT]
    assert row.sources.tolist() == [1, 2, 3, 4]
    assert row.targets.tolist() == [1, 2, 3, 5]
    assert row.samples.tolist() == [0, 0, 0, 1]


def test_a_large_group_continues_with_its_prompt_repeated():
    rows = pack([Tree((9,) * 4, {i: completion([i + 1] * 4) for i in range(3)})], 10)
    assert [row.tokens.tolist() for row in rows] == [
        [9, 9, 9, 9, 1, 1, 1, 2, 2, 2],
        [9, 9, 9, 9, 3, 3, 3, 0, 0, 0],
    ]


tokens = st.lists(st.integers(0, 5), min_size=1, max_size=16)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(tokens, st.lists(tokens, min_size=1, max_size=6)), max_size=6), st.booleans())
def test_every_token_is_predicted_once_from_its_own_history(groups, share_rows):
    trees, expected = [], []
    for g, (prompt, completions) in enumerate(groups):
        trees.append(Tree(tuple(prompt), {10 * g + i: completion(c) for i, c in enumerate(completions)}))
        expected += [
            (10 * g + i, prompt + c[: n + 1]) for i, c in enumerate(completions) for n in range(len(c))
        ]
    found = []
    for row in pack(trees, 32, share_rows):
        assert len(row.tokens) == 32
        assert share_rows or len(set(row.samples.tolist())) == 1
        for source, target, sample in zip(row.sources, row.targets, row.samples, strict=True):
            own = (row.tree == row.tree[source]) & ((row.branch == PROMPT) | (row.branch == sample))
            own[source + 1 :] = False
            assert row.positions[own].tolist() == list(range(own.sum()))
            found.append((sample.item(), [*row.tokens[own].tolist(), target.item()]))
    assert sorted(found) == sorted(expected)
