"""Finding the parts of a mixture of experts: each layer's stacked experts, and its router.

transformers calls a layer's experts as `experts(hidden [T, H], indices [T, k], weights [T, k])`. The router
beside them has given each token its k indices and their weights.
"""

from torch import nn
from transformers import PreTrainedModel

from forge_rl.models.structure import blocks_of


def expert_layers(model: PreTrainedModel) -> list[nn.Module]:
    """Return the modules that hold the decoder's routed experts, in order. The model may be a skeleton."""
    return [module for module in blocks_of(model).modules() if takes_indices(module) or stacks_of(module)]


def takes_indices(module: nn.Module) -> bool:
    """Whether these are experts with transformers' common interface. Llama 4's, for one, have their own."""
    return hasattr(module, "has_gate") and hasattr(module, "is_transposed")


def stacks_of(module: nn.Module) -> dict[str, nn.Parameter]:
    """Return a module's own parameters that hold a matrix for each expert, by name."""
    if isinstance(module, nn.Conv1d | nn.ParameterDict):
        return {}
    return {name: p for name, p in module.named_parameters(recurse=False) if p.ndim == 3 and min(p.shape) > 1}


def expert_count(experts: nn.Module) -> int:
    """Return the number of experts in a layer that has not been split over ranks."""
    return int(getattr(experts, "num_experts", 0) or len(next(iter(stacks_of(experts).values()))))


def experts_per_token(config: object) -> int:
    """Return k, from a language model's config."""
    return getattr(config, "num_experts_per_tok", 0) or getattr(config, "top_k_experts", 1)


def routers_of(model: PreTrainedModel) -> list[nn.Module]:
    """Return the router of each of `expert_layers`, or nothing unless each has one.

    It is the smallest module beside the experts that holds a matrix with a row for each of them.
    """
    parents = {child: module for module in blocks_of(model).modules() for child in module.children()}
    routers = []
    for experts in expert_layers(model):
        count = expert_count(experts)
        beside = [each for each in parents[experts].children() if each is not experts]
        scoring = [each for each in beside if any(p.ndim == 2 and len(p) == count for p in each.parameters())]
        if not scoring:
            return []
        routers.append(min(scoring, key=lambda each: sum(p.numel() for p in each.parameters())))
    return routers if len(set(routers)) == len(routers) else []
