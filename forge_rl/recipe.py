"""A recipe, together with all that a run decides at its first start and then keeps."""

import logging
from dataclasses import dataclass, field, replace
from datetime import datetime
from pathlib import Path

from forge_rl.config import Config, LoraConfig
from forge_rl.data.row_rules import NEW_RUN, RowRules
from forge_rl.errors import blaming
from forge_rl.models.expert_adapters import has_unadaptable_experts
from forge_rl.models.loading import Pretrained, pinned
from forge_rl.runs import unseen
from forge_rl.runs.identity import Identity
from forge_rl.weights.starting_adapter import base_with_adapter
from forge_rl.weights.starting_point import whole_model

log = logging.getLogger(__name__)

TEACHER = "algorithm.teacher"


@dataclass(frozen=True)
class ResolvedRecipe:
    """A recipe with its models pinned. Chosen afresh, a field could give another policy, or other prompts."""

    config: Config  # as it was written. Its `model` may name a run, an adapter or a branch that moves
    model: Pretrained
    teachers: dict[str, Pretrained] = field(default_factory=dict)  # by their roles in the trainer
    first_precision: str = "auto"  # what `trainer.precision: auto` meant when the run began
    began: datetime = field(default_factory=datetime.now)  # the date that a chat template shows
    row_rules: RowRules = NEW_RUN
    trained_by: Path | None = None  # a run whose training rows are never evaluated
    earlier_plan: dict[str, int] = field(default_factory=dict)  # the sizes chosen at the run's last start

    @property
    def precision(self) -> str:
        """Return the trainer's precision. It is `auto` only for a new run, whose hardware then decides."""
        written = self.config.trainer.precision
        return self.first_precision if written == "auto" else written


def resolve(config: Config, earlier: Identity | None = None, merge: bool = True) -> ResolvedRecipe:
    """Resolve a recipe for a new run, or as the `earlier` run did that it continues.

    Without `merge` an adapter stands for its base, with the adapter's tokenizer. That is enough for a plan.
    """
    identity = earlier or Identity({})
    rules = RowRules(identity.first_format)
    # What an attempt that never trained has recorded in the folder does not count.
    resumed = config if identity.recipe else config.model_copy(update={"output_dir": None})
    trained_by = unseen.trained_by(resumed, rules)
    # Runs of earlier formats merged every adapter, ignored the revision of its base, and must go on so.
    is_earlier = identity.first_format < 3
    adapters = config.trainer.lora
    continued = None
    if adapters is not None and not is_earlier:
        continued = base_with_adapter(config.model, adapters, config.revision, config.trainer.train_vision)
    if continued:
        whole, adapters = continued
    else:
        whole = whole_model(config.model, merge, None if is_earlier else config.revision)
    commit = pinned(whole.name, identity.commit or config.revision or whole.commit).commit
    model = replace(whole, commit=commit, nf4=config.trainer.has_nf4_base)
    if adapters is not None:
        trainer = config.trainer.model_copy(update={"lora": _suited_to(model, adapters)})
        config = config.model_copy(update={"trainer": trainer})
    with blaming(TEACHER):
        teachers = {role: pinned(whole_model(name, merge).name) for name, role in config.teachers().items()}
    began = datetime.fromisoformat(identity.began)
    return ResolvedRecipe(
        config, model, teachers, identity.precision, began, rules, trained_by, identity.plan
    )


def _suited_to(model: Pretrained, adapters: LoraConfig) -> LoraConfig:
    """Leave experts frozen that take no adapters, unless the recipe asks for them, which is refused later."""
    is_asked = "experts" in adapters.model_fields_set or adapters.expert_rank
    if is_asked or not adapters.experts or not has_unadaptable_experts(model.skeleton):
        return adapters
    log.info(f"The experts of {model} have code of their own, which takes no adapters, so they stay frozen.")
    return adapters.with_default("experts", False)
