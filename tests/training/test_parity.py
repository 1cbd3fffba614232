"""Packed rows, compiled or not, against plain transformers run one sequence at a time."""

from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils import parameters_to_vector

from forge_rl.errors import SetupError
from forge_rl.records import Prompt
from tests import tiny

UNSHARED = {"bloom"}
CHECKPOINTED = {"gemma2", "gpt2"}  # activation checkpointing must change nothing


def solo(folder, groups, temperature=1.0):
    """Log-probs, and the on-policy gradient: the mean over completions of -A mean(log pi)."""
    model = tiny.plain(folder)
    pairs = [(g.prompt, c, a) for g in groups for c, a in zip(g.completions, g.advantages, strict=True)]
    logprobs = [tiny.solo_logprobs(model, prompt, c, temperature) for prompt, c, _ in pairs]
    torch.stack([-a * lp.mean() for lp, (_, _, a) in zip(logprobs, pairs, strict=True)]).mean().backward()
    return torch.cat(logprobs).detach(), {name: p.grad for name, p in model.named_parameters()}


def packed(folder, groups, compile, **sections):
    algorithm = {"max_importance_weight": None}
    _, trainer, compiler = tiny.build(folder, compile, algorithm=algorithm, **sections)
    results = torch.cat(tiny.packed_logprobs(trainer, groups)), tiny.gradients(trainer, groups)
    assert compiler.report()["trainer"]["compiled"] is compile
    assert (trainer.policy.attention is None) == (trainer.policy.model.config.model_type in UNSHARED)
    return results


def assert_same(found, expected):
    assert (found[0] - expected[0]).abs().max() < 1e-4
    assert tiny.worst_relative_error(found[1], expected[1]) < 1e-4


def quick_for(quick):
    """Every kind, of which all the others are slow."""
    return [kind if kind in quick else pytest.param(kind, marks=pytest.mark.slow) for kind in tiny.KINDS]


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_packed_equals_solo(kind, folder_of):
    tiny.skip_unless_it_packs(kind)
    folder, groups = folder_of(kind), tiny.groups()
    sections = {"trainer": {"activation_checkpointing": kind in CHECKPOINTED}}
    assert_same(packed(folder, groups, False, **sections), solo(folder, groups))


# Between them: soft caps and windows, experts and sinks, a recurrent layer, and a model's own attention.
# The quick tests of features compile a mixture.
@pytest.mark.parametrize("kind", quick_for(["gemma2", "lfm2", "bloom"]))
def test_compiled_equals_eager_and_solo(kind, folder_of, aot_eager):
    tiny.skip_unless_it_packs(kind)
    folder, groups = folder_of(kind), tiny.groups()
    if kind in ("qwen3_moe", "gpt_oss") and not tiny.has_transformers("5.23"):
        with pytest.raises(SetupError, match=r"needs transformers 5\.23"):
            packed(folder, groups, True)
        return
    compiled = packed(folder, groups, True, trainer={"activation_checkpointing": kind in CHECKPOINTED})
    assert_same(compiled, solo(folder, groups))
    assert_same(compiled, packed(folder, groups, False))


@pytest.mark.parametrize("kind", quick_for(["qwen3"]))
def test_inductor_equals_eager_and_solo(kind, folder_of):
    folder, groups = folder_of(kind), tiny.groups()
    compiled = packed(folder, groups, True)
    assert_same(compiled, packed(folder, groups, False))
    assert_same(compiled, solo(folder, groups))


@pytest.mark.parametrize("temperature", [0.6, 1.4])
def test_temperature_and_tied_head(temperature, folder_of):
    folder, groups = folder_of(tie_word_embeddings=True), tiny.groups()
    found = packed(folder, groups, False, rollout={"temperature": temperature})
    assert_same(found, solo(folder, groups, temperature))


@pytest.mark.parametrize("row_tokens", [128, 256, 1024, "auto"])
def test_row_length_never_changes_the_gradient(row_tokens, folder_of):
    folder, groups = folder_of(), tiny.groups(count=4, size=12)
    assert_same(packed(folder, groups, False, trainer={"row_tokens": row_tokens}), solo(folder, groups))


@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("kind", "tied"), [("qwen3", False), ("qwen3", True), ("gpt2", True), ("phi", False)]
)
def test_bf16_gradients_reach_the_master_weights(kind, tied, compile, folder_of, aot_eager):
    """Those of the head and of the embeddings each take a way of their own."""
    folder, groups = folder_of(kind, tie_word_embeddings=tied), tiny.groups(count=5)
    _, found = packed(folder, groups, compile, trainer={"precision": "bf16"})
    assert (
        tiny.worst_relative_error(
            *({n: g for n, g in each.items() if g.ndim == 2} for each in (found, solo(folder, groups)[1]))
        )
        < 0.1
    )


@pytest.mark.parametrize("kind", ["qwen3", "gemma2"])
def test_tree_rows_and_flat_rows_give_the_same_gradients(kind, folder_of):
    _, trainer, _ = tiny.build(folder_of(kind))
    # Prompts of few, common pieces share their starts at every depth, and some are the start of others.
    prompts = st.lists(st.sampled_from([(1,), (1, 2, 3), (4,) * 9]), min_size=1, max_size=4)
    completions = st.lists(st.lists(st.integers(0, 9), min_size=1, max_size=12), min_size=2, max_size=3)

    @settings(derandomize=True, deadline=None, max_examples=8)
    @given(st.lists(st.tuples(prompts, completions), min_size=2, max_size=5))
    def check(trees):
        groups = [
            tiny.group(
                Prompt(sum(pieces, ()), ""), tuple(map(tiny.completion, ids)), [1.0, 0.3, 2.0][: len(ids)]
            )
            for pieces, ids in trees
        ]
        # All parameters together: where a sequence repeats one token, queries and keys have no gradient.
        tree = parameters_to_vector(tiny.gradients(trainer, groups).values())
        with patch.object(trainer.packer, "sharing", "nothing"):
            flat = parameters_to_vector(tiny.gradients(trainer, groups).values())
        assert (tree - flat).norm() < 1e-5 * flat.norm()

    check()
