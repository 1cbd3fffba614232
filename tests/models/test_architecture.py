import pytest

from forge_rl.errors import SetupError
from forge_rl.models.architecture import choose_attention
from tests import tiny


def test_layers_are_found_with_their_windows():
    assert choose_attention(tiny.model("gemma2")).windows == (None, 6)


def test_a_model_that_cannot_share_a_row_says_why(caplog):
    assert not choose_attention(tiny.model("bloom")).shares_rows
    assert "cannot be replaced" in caplog.text


@pytest.mark.parametrize("kind", ["llama", "lfm2"])
def test_a_leak_too_small_for_the_logprobs_is_found(kind, caplog):
    tiny.skip_unless_it_packs(kind)
    model = tiny.model(kind)
    assert choose_attention(tiny.model(kind)).shares_rows
    model.model.layers[0].register_forward_hook(lambda _, __, out: out + 1e-6 * out.cumsum(1))
    assert not choose_attention(model).shares_rows
    assert "mix tokens outside" in caplog.text


def test_a_window_that_only_the_mask_states_is_not_ignored():
    assert not choose_attention(tiny.model("llama", sliding_window=100)).shares_rows


def test_an_output_layer_that_we_cannot_follow_is_refused():
    model = tiny.model()
    model.lm_head.register_forward_hook(lambda layer, inputs, logits: 2 * logits)
    with pytest.raises(SetupError, match="output layer"):
        choose_attention(model)


def test_a_model_that_looks_ahead_is_refused():
    model = tiny.model("llama")
    model.model.layers[0].register_forward_hook(lambda _, __, out: out + out.flip(1))
    with pytest.raises(SetupError, match="later tokens change the predictions"):
        choose_attention(model)
