"""The counts that decide a model's memory. They need only its config."""

from dataclasses import dataclass
from typing import NamedTuple

from transformers import PreTrainedConfig

from forge_rl.config import LoraConfig
from forge_rl.models.architecture import blocks_of
from forge_rl.models.loading import skeleton
from forge_rl.models.lora import target_layers


class Kept(NamedTuple):
    """The numbers that one token keeps for backward in one block on a GPU. One in fp32 counts as two."""

    whole: int  # on every worker
    split: int  # by tensor parallelism

    def per_device(self, tensor_parallel: int) -> int:
        return self.whole + self.split // tensor_parallel


@dataclass(frozen=True)
class ModelSize:
    parameters: int
    block_parameters: int  # those in the repeated layers
    layers: int
    hidden: int
    vocabulary: int
    saved_per_layer: int  # numbers that one token keeps for backward in one eager block on a CPU
    kept_eager: Kept
    kept_compiled: Kept  # the results of matrix products and attention, and the block's input
    kv_per_token: int  # numbers that one token takes in a KV cache
    heads: int  # of attention; 0 in a model without it
    kv_heads: int
    adapter_width: int  # the parameters of LoRA adapters of rank 1
    reward_numbers: tuple[int, ...]  # that each reward model holds

    @classmethod
    def of(
        cls, model_config: PreTrainedConfig, lora: LoraConfig | None = None, rewards: tuple[int, ...] = ()
    ) -> "ModelSize":
        config = model_config.get_text_config()
        hidden, layers = config.hidden_size, config.num_hidden_layers
        attends = getattr(config, "num_attention_heads", None) or 0
        heads = attends or 1
        width = getattr(config, "head_dim", None) or hidden // heads
        kv_heads = getattr(config, "num_key_value_heads", None) or heads
        kv = 2 * kv_heads * width
        inner = getattr(config, "moe_intermediate_size", None) or getattr(config, "intermediate_size", None)
        inner = inner if isinstance(inner, int) else 4 * hidden
        experts = getattr(config, "num_experts_per_tok", None) or 0
        inner *= experts or 1
        model = skeleton(model_config)
        names = [name for name, _ in blocks_of(model)[-1].named_modules()]
        # Attention keeps its queries, keys, values and output. A norm of queries and keys keeps its input.
        attention = 2 * heads * width + kv
        normed = heads * width + kv // 2 if any(name.endswith("q_norm") for name in names) else 0
        norms = max(2, sum("norm" in name and "." not in name for name in names))
        routed = 2 * experts * hidden  # each expert's copy of the token, and its result
        return cls(
            parameters=sum(p.numel() for p in model.parameters()),
            block_parameters=sum(p.numel() for p in blocks_of(model).parameters()),
            layers=layers,
            hidden=hidden,
            vocabulary=config.vocab_size,
            saved_per_layer=4 * inner + 6 * hidden + 2 * (heads * width + kv),
            kept_eager=Kept(4 * norms * hidden + routed, 4 * inner + attention + 3 * normed),
            kept_compiled=Kept(norms * hidden + routed, 2 * inner + attention + normed),
            kv_per_token=layers * kv,
            heads=attends,
            kv_heads=kv_heads,
            adapter_width=sum(
                sum(m.weight.shape) for m in target_layers(model, lora or LoraConfig()).values()
            ),
            reward_numbers=rewards,
        )
