"""Finding out, by running it, whether a model can take our attention and share a row between sequences."""

import logging
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from forge_rl.errors import SetupError
from forge_rl.models.attention import IMPLEMENTATION, AttentionParams, masked_attention
from forge_rl.models.recurrence import accept_recurrence, is_recurrent
from forge_rl.models.routing import Routing
from forge_rl.models.row_tree import RowTree
from forge_rl.models.structure import Projection, blocks_of, decoder_of
from forge_rl.models.tower import Tower

log = logging.getLogger(__name__)

# The probe is one row: a prompt and two completions, of this many tokens each.
_SPAN = 4
_TOLERANCE = 1e-2


@dataclass(frozen=True)
class Architecture:
    """What the probe has found out about a model."""

    attention: str  # the implementation that the model is set to
    windows: tuple[int | None, ...] = ()  # of its attention layers, if they take ours
    recurrent: bool = False  # some layers carry a state from token to token
    tower: Tower | None = None  # in a run with images
    routing: Routing | None = None  # of a mixture of experts

    @property
    def shares_rows(self) -> bool:
        """Whether several sequences can be packed into one row, with their common prompt stored once."""
        return self.attention == IMPLEMENTATION


class _CannotShare(Exception):
    """The model cannot share a row between sequences. The message says why."""


def choose_attention(model: PreTrainedModel) -> Architecture:
    """Give the fp32 model our attention if that leaves its results unchanged; otherwise keep its own."""
    decoder = decoder_of(model)
    own = decoder.config._attn_implementation
    # Of transformers' portable implementations, only the eager one honours a soft cap.
    if getattr(decoder.config, "attn_logit_softcapping", None):
        own = "eager"
    decoder.set_attn_implementation(own)
    # Placeholders for images and sounds have higher ids than these.
    vocabulary = min(Projection.of(model).weight.shape[0], 200)
    tokens = torch.randint(vocabulary, (3 * _SPAN,), generator=torch.Generator().manual_seed(0))
    tokens = tokens.to(model.device)
    alone = _check_head(model, torch.cat([tokens[:_SPAN], tokens[-_SPAN:]])[None])
    _check_causal(model, tokens[None, :_SPAN], alone[:_SPAN])
    recurrent = is_recurrent(blocks_of(model))
    try:
        if not decoder._can_set_attn_implementation():
            raise _CannotShare("its attention cannot be replaced")
        decoder.set_attn_implementation(IMPLEMENTATION)
        if recurrent:
            accept_recurrence(decoder)
        layer_params = _probe(model, tokens, alone[-_SPAN:], recurrent)
        windows = {params.window for params in layer_params}
        _check_windows(model, windows)
    except _CannotShare as reason:
        log.warning(
            f"This {model.config.model_type} model gets one sequence a row, whatever trainer.row_tokens is, "
            f"which is slower: {reason}."
        )
        decoder.set_attn_implementation(own)
        return Architecture(own)
    return Architecture(IMPLEMENTATION, tuple(sorted(windows, key=lambda w: w or 0)), recurrent)


@torch.no_grad()
def _check_head(model: PreTrainedModel, tokens: Tensor) -> Tensor:
    """Check that the decoder and `Projection` give the model's own log-probs [T, V], and return those."""
    expected: Tensor = model(input_ids=tokens, use_cache=False).logits[0].float().log_softmax(-1)
    hidden = decoder_of(model)(input_ids=tokens, use_cache=False)[0][0]
    projection = Projection.of(model)
    if hidden.shape[-1] != projection.weight.shape[1] or not _agree(projection.logits(hidden), expected):
        raise SetupError(
            f"The output layer of this {model.config.model_type} model is more than a projection with a "
            "scale and a soft cap, or its weights are not finite. Name another model.",
            key="model",
        )
    return expected


@torch.no_grad()
def _check_causal(model: PreTrainedModel, start: Tensor, logprobs: Tensor) -> None:
    """Refuse a model for which the start of a text, read alone, has other log-probs than within the text."""
    if not _agree(model(input_ids=start, use_cache=False).logits[0].float(), logprobs):
        raise SetupError(
            f"In this {model.config.model_type} model, later tokens change the predictions for earlier ones, "
            "so training would show it the answers. Name a causal language model.",
            key="model",
        )


def _probe(model: PreTrainedModel, tokens: Tensor, alone: Tensor, recurrent: bool) -> list[AttentionParams]:
    """Run a packed row, and return the parameters of each attention layer.

    The row's second completion must have the log-probs `alone`, and must not depend on the first.
    """
    offsets = torch.arange(3 * _SPAN, device=tokens.device)
    span = offsets // _SPAN  # 0 in the prompt, and 1 and 2 in the completions
    packing = {}
    positions = offsets - _SPAN * (span == 2)
    visible = (offsets[:, None] >= offsets) & ((span == 0) | (span[:, None] == span))
    if recurrent:
        parents = np.arange(-1, 3 * _SPAN - 1).clip(min=0)
        parents[2 * _SPAN] = _SPAN - 1
        packing["recurrence"] = RowTree.of(parents, len(parents), tokens.device)
    layer_params: dict[nn.Module, AttentionParams] = {}
    embeddings: list[Tensor] = []

    def attend(
        layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, params: AttentionParams
    ) -> Tensor:
        if layer in layer_params:
            raise _CannotShare("one of its attention layers runs twice")
        layer_params[layer] = params
        near = positions[:, None] - positions < (params.window or len(tokens))
        return masked_attention(query, key, value, visible & near, params)

    with model.get_input_embeddings().register_forward_hook(lambda _, __, out: embeddings.append(out)):
        try:
            inputs = {"input_ids": tokens[None], "position_ids": positions[None], "use_cache": False}
            hidden = decoder_of(model)(**inputs, attend=attend, **packing)[0][0, -_SPAN:]
        except (TypeError, NotImplementedError, AttributeError, KeyError) as error:
            raise _CannotShare("its attention does not follow transformers' common interface") from error
    # Exact zeros in the gradient show a leak that is too small to see in the log-probs.
    (gradient,) = torch.autograd.grad(hidden[:, 0].sum(), embeddings[0])
    if gradient[0, span == 1].any():
        raise _CannotShare("some of its layers mix tokens outside attention")
    if not _agree(Projection.of(model).logits(hidden.detach()), alone):
        raise _CannotShare("its results change when positions restart within a row")
    return list(layer_params.values())


def _check_windows(model: PreTrainedModel, windows: set[int | None]) -> None:
    """Refuse limits on distance that the model states only in its masks, which a short probe cannot see."""
    config = model.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or ())
    known = {"full_attention", "sliding_attention", "linear_attention"}
    slides = "sliding_attention" in kinds if kinds else bool(getattr(config, "sliding_window", None))
    if any(kind.endswith("_attention") for kind in kinds - known) or (slides and windows == {None}):
        raise _CannotShare("it limits attention in a way that packed rows do not follow")


def _agree(logits: Tensor, logprobs: Tensor) -> bool:
    return torch.allclose(logits.log_softmax(-1), logprobs, atol=_TOLERANCE, rtol=0)
