"""The counts of a mixture's routed experts."""

from torch import nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter

from forge_rl.config import LoraConfig
from forge_rl.models import nf4
from forge_rl.models.expert_adapters import sizes_of, target_stacks
from forge_rl.models.experts import expert_count, expert_layers, experts_per_token, stacks_of
from forge_rl.models.split_experts import why_unsplittable


class ExpertSize:
    """The sizes of a skeleton's routed experts, which are 0 for a dense model.

    `rounded` has the weights that NF4 would round.
    """

    def __init__(self, model: PreTrainedModel, lora: LoraConfig, rounded: set[nn.Parameter]) -> None:
        config = model.config.get_text_config()
        layers = expert_layers(model)
        stacks = [stack for layer in layers for stack in stacks_of(layer).values()]
        self.layers = len(layers)
        self.count = max(map(expert_count, layers), default=0)  # in one layer
        self.k = experts_per_token(config) if layers else 0
        self.parameters = sum(p.numel() for layer in layers for p in layer.parameters())
        self.largest_stack = max((stack.numel() for stack in stacks), default=0)
        # The numbers that one expert makes of a token: in its first product, and from its activation.
        widths = [stack[0].numel() // config.hidden_size for stack in stacks]
        self.projected: int = max(widths, default=0)
        self.inner: int = min(widths, default=0)

        adapted = [sizes_of(model, name) for name in target_stacks(model, lora)]
        self.adapter_width = sum(count * (inputs + outputs) for count, inputs, outputs in adapted)
        self.adapter_inputs = sum(count * inputs for count, inputs, _ in adapted)
        in_nf4 = rounded.intersection(stacks)
        self.nf4_parameters = sum(p.numel() for p in in_nf4)
        self.nf4_bytes = {width: sum(nf4.stored_bytes(p.shape, width) for p in in_nf4) for width in (2, 4)}

        divisors = [degree for degree in range(2, self.count + 1) if self.count % degree == 0]
        self.degrees = [degree for degree in divisors if why_unsplittable(model, degree) is None]
        # Checkpoints of this architecture may store experts one by one, or otherwise than they lie in memory.
        conversions = get_model_conversion_mapping(model) if layers else []
        self.may_be_joined = any(isinstance(each, WeightConverter) for each in conversions)
