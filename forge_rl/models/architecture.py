"""Finding out, by running it, whether a model can take our attention and share a row between sequences."""

import logging
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from forge_rl.errors import SetupError
from forge_rl.models.attention import IMPLEMENTATION, Scoring, masked_attention
from forge_rl.models.logits import Projection

log = logging.getLogger(__name__)

# The probe is one row: a prompt and two completions, of this many tokens each.
_SPAN = 4
_TOLERANCE = 1e-2


@dataclass(frozen=True)
class Architecture:
    attention: str  # the implementation that the model is set to
    windows: tuple[int | None, ...] = ()  # of its attention layers, if they take ours

    @property
    def shares_rows(self) -> bool:
        return self.attention == IMPLEMENTATION


class _CannotShare(Exception):
    """The message is the reason."""


def blocks_of(model: PreTrainedModel) -> nn.ModuleList:
    """The repeated layers: of the lists of modules, the one with the most parameters."""
    lists = [module for module in model.base_model.modules() if isinstance(module, nn.ModuleList)]
    return max(lists, key=lambda blocks: sum(p.numel() for p in blocks.parameters()))


def block_kinds(model: PreTrainedModel) -> list[object]:
    """For each block, a value that is equal for those that are alike."""
    blocks = blocks_of(model)
    types = getattr(model.config.get_text_config(), "layer_types", None) or [None] * len(blocks)
    return [(kind, *dict(block.named_parameters())) for kind, block in zip(types, blocks, strict=False)]


def choose_attention(model: PreTrainedModel) -> Architecture:
    """Give the fp32 model our attention if that leaves its results unchanged; otherwise keep its own."""
    own = model.config._attn_implementation
    # Of transformers' portable implementations, only the eager one honours a soft cap.
    if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
        own = "eager"
    model.set_attn_implementation(own)
    vocabulary = Projection.of(model).weight.shape[0]
    tokens = torch.randint(vocabulary, (3 * _SPAN,), generator=torch.Generator().manual_seed(0)).to(
        model.device
    )
    alone = _check_head(model, torch.cat([tokens[:_SPAN], tokens[-_SPAN:]])[None])
    try:
        if not model._can_set_attn_implementation():
            raise _CannotShare("its attention cannot be replaced")
        model.set_attn_implementation(IMPLEMENTATION)
        windows = _probe(model, tokens, alone[-_SPAN:])
        _check_windows(model, windows)
    except _CannotShare as reason:
        log.warning(
            f"This {model.config.model_type} model gets one sequence a row, whatever trainer.row_tokens is, "
            f"which is slower: {reason}."
        )
        model.set_attn_implementation(own)
        return Architecture(own)
    return Architecture(IMPLEMENTATION, tuple(sorted(windows, key=lambda window: window or 0)))


@torch.no_grad()
def _check_head(model: PreTrainedModel, tokens: Tensor) -> Tensor:
    """The model's own log-probs [T, V], once it is known that backbone plus `Projection` gives the same."""
    expected: Tensor = model(input_ids=tokens, use_cache=False).logits[0].float().log_softmax(-1)
    hidden = model.base_model(input_ids=tokens, use_cache=False)[0][0]
    projection = Projection.of(model)
    if hidden.shape[-1] != projection.weight.shape[1] or not _agree(projection.logits(hidden), expected):
        raise SetupError(
            f"The output layer of this {model.config.model_type} model is more than a projection with a "
            "scale and a soft cap, or its weights are not finite. Name another model.",
            key="model",
        )
    return expected


def _probe(model: PreTrainedModel, tokens: Tensor, alone: Tensor) -> set[int | None]:
    """Run a packed row. Its second completion must match `alone` and owe nothing to the first."""
    offsets = torch.arange(3 * _SPAN, device=tokens.device)
    span = offsets // _SPAN
    positions = offsets - _SPAN * (span == 2)
    visible = (offsets[:, None] >= offsets) & ((span == 0) | (span[:, None] == span))
    windows: dict[nn.Module, int | None] = {}
    embeddings: list[Tensor] = []

    def attend(layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        if layer in windows:
            raise _CannotShare("one of its attention layers runs twice")
        windows[layer] = scoring.window
        near = positions[:, None] - positions < (scoring.window or len(tokens))
        return masked_attention(query, key, value, visible & near, scoring)

    with model.get_input_embeddings().register_forward_hook(lambda _, __, out: embeddings.append(out)):
        try:
            hidden = model.base_model(
                input_ids=tokens[None], position_ids=positions[None], use_cache=False, attend=attend
            )[0][0, -_SPAN:]
        except (TypeError, NotImplementedError, AttributeError) as error:
            raise _CannotShare("its attention does not follow transformers' common interface") from error
    # Exact zeros in the gradient show a leak that is too small to see in the log-probs.
    (gradient,) = torch.autograd.grad(hidden[:, 0].sum(), embeddings[0])
    if gradient[0, span == 1].any():
        raise _CannotShare("some of its layers mix tokens outside attention")
    if not _agree(Projection.of(model).logits(hidden.detach()), alone):
        raise _CannotShare("its results change when positions restart within a row")
    return set(windows.values())


def _check_windows(model: PreTrainedModel, windows: set[int | None]) -> None:
    """What a short probe cannot see: limits on distance that the model states only in its masks."""
    config = model.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or ())
    slides = "sliding_attention" in kinds if kinds else bool(getattr(config, "sliding_window", None))
    if kinds - {"full_attention", "sliding_attention"} or (slides and windows == {None}):
        raise _CannotShare("it limits attention in a way that packed rows do not follow")


def _agree(logits: Tensor, logprobs: Tensor) -> bool:
    return torch.allclose(logits.log_softmax(-1), logprobs, atol=_TOLERANCE, rtol=0)
