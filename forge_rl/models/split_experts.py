"""Experts that are split over ranks: which models allow that."""

from transformers import PreTrainedModel

from forge_rl.models.experts import expert_count, expert_layers, takes_indices


def why_unsplittable(model: PreTrainedModel, degree: int) -> str | None:
    """Return why that many ranks cannot share a model's experts, with the remedy. It may be a skeleton."""
    if degree == 1:
        return None
    kind = model.config.model_type
    layers = expert_layers(model)
    if not layers:
        return f"A {kind} model has no stacked experts to split. Set it to 1, and use shards."
    for experts in layers:
        count = expert_count(experts)
        if not takes_indices(experts) or any(p.shape[:1] != (count,) for p in experts.parameters()):
            return f"The experts of a {kind} model cannot be run apart. Set it to 1, and use shards."
        if count % degree:
            return f"The model has {count} experts in a layer. Use a number that divides that."
    return None
