"""The counts that decide a model's memory. They need only its config."""

from dataclasses import dataclass

from transformers import PreTrainedConfig

from forge_rl.config import LoraConfig
from forge_rl.models.architecture import blocks_of
from forge_rl.models.loading import skeleton
from forge_rl.models.lora import target_layers


@dataclass(frozen=True)
class ModelSize:
    parameters: int
    block_parameters: int  # those in the repeated layers
    layers: int
    hidden: int
    vocabulary: int
    saved_per_layer: int  # numbers that one token keeps for backward in one eager block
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
        inner *= getattr(config, "num_experts_per_tok", None) or 1
        model = skeleton(model_config)
        return cls(
            parameters=sum(p.numel() for p in model.parameters()),
            block_parameters=sum(p.numel() for p in blocks_of(model).parameters()),
            layers=layers,
            hidden=hidden,
            vocabulary=config.vocab_size,
            saved_per_layer=4 * inner + 6 * hidden + 2 * (heads * width + kv),
            kv_per_token=layers * kv,
            heads=attends,
            kv_heads=kv_heads,
            adapter_width=sum(
                sum(m.weight.shape) for m in target_layers(model, lora or LoraConfig()).values()
            ),
            reward_numbers=rewards,
        )
