"""A larger or better model, which scores the policy's tokens for distillation."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from forge_rl.algorithms.loss import MAX_LOG_RATIO
from forge_rl.models.architecture import Architecture
from forge_rl.training.packing import PackedRow


class Teacher(NamedTuple):
    model: PreTrainedModel  # frozen, and on the meta device until it is wrapped
    architecture: Architecture
    fill: Callable[[PreTrainedModel, torch.device], None]  # gives it its weights


def with_known_ids(model: nn.Module, vocabulary: int, row: PackedRow) -> tuple[Tensor, Tensor]:
    """The student's embedding may have more rows of padding, which the teacher takes for most unlikely."""
    known = row._replace(
        tokens=row.tokens.clamp(max=vocabulary - 1), targets=row.targets.clamp(max=vocabulary - 1)
    )
    logprobs, entropy = model(known)
    return logprobs.where(row.targets < vocabulary, -MAX_LOG_RATIO), entropy
