"""The counts that decide a model's memory and disk, block by block and in all. They need only its config."""

import inspect
from typing import Any, NamedTuple

from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from forge_rl.config import Config, LoraConfig, TrainerConfig
from forge_rl.models import nf4
from forge_rl.models.experts import experts_per_token, stacks_of
from forge_rl.models.loading import skeleton
from forge_rl.models.lora import nf4_weights, target_layers
from forge_rl.models.structure import TowerUse, blocks_of, is_multimodal, tower_parameters
from forge_rl.sizing.expert_size import ExpertSize

MLP_TILES = 4  # with which an MLP holds less than attention does
_BLOCK_8BIT = 16  # moments that share an exponent


def mlps_of(block: nn.Module) -> list[nn.Module]:
    """Return a block's dense MLPs that take hidden states alone, and so treat each token by itself."""
    return [
        module
        for module in block.children()
        if _is_dense_mlp(module) and len(inspect.signature(module.forward).parameters) == 1
    ]


def _is_dense_mlp(module: nn.Module) -> bool:
    is_named_so = type(module).__name__.endswith(("MLP", "FeedForward"))
    return is_named_so and not any(p.ndim == 3 for p in module.parameters())


# The torch engine keeps the recurrent states of this many prompts, for requests that get their slots later.
KEPT_PROMPTS = 4


class AttentionSize:
    def __init__(self, module: Any, config: Any, kind: str) -> None:
        self.heads: int = config.num_attention_heads
        self.kv_heads: int = getattr(config, "num_key_value_heads", None) or self.heads
        self.head_dim: int = getattr(config, "head_dim", None) or config.hidden_size // self.heads
        self.queries = self.heads * self.head_dim  # numbers for one token
        self.keys = self.kv_heads * self.head_dim
        self.window = getattr(config, "sliding_window", None) if kind == "sliding_attention" else None
        # The query's projection may also give a gate for the output.
        self.gated = getattr(getattr(module, "q_proj", None), "out_features", 0) == 2 * self.queries
        self.normed = hasattr(module, "q_norm")
        self.reuses_kv = getattr(module, "is_kv_shared_layer", False)  # of an earlier block


class RecurrenceSize:
    def __init__(self, module: Any, convolution: nn.Conv1d) -> None:
        linears = {name: child for name, child in module.named_children() if hasattr(child, "out_features")}
        output = linears.pop("out_proj", None)
        self.projected: int = sum(each.out_features for each in linears.values())  # numbers for one token
        self.channels = convolution.in_channels
        self.state = self.channels * convolution.kernel_size[0]  # numbers carried from token to token
        if output is not None:
            # Each of its inputs has a row of the state: as wide as a key in DeltaNet, and a setting in Mamba.
            row = getattr(module, "head_k_dim", 0) or getattr(module, "ssm_state_size", 0)
            self.state += output.in_features * row


class LayerSize:
    """The sizes in one block, which may differ from those of the next."""

    def __init__(self, block: nn.Module, config: Any, kind: str) -> None:
        self.hidden: int = config.hidden_size
        self.attention: AttentionSize | None = None
        self.recurrence: RecurrenceSize | None = None
        self.inner = 0  # the width of all the dense feed-forward layers
        self.tileable = bool(mlps_of(block))
        self.experts = 0  # how many a token passes
        self.norms = sum("norm" in name or name.startswith("ln") for name, _ in block.named_children()) or 1
        for module in block.modules():
            self._count(module, config, kind)
        linears = sum(isinstance(child, nn.Linear) for child in block.children())
        if not (self.inner or self.experts or self.recurrence) and linears > 1:
            self.inner = 4 * self.hidden  # the block holds its feed-forward layers itself

    def _count(self, module: nn.Module, config: Any, kind: str) -> None:
        name = type(module).__name__
        convolutions = [child for child in module.children() if isinstance(child, nn.Conv1d)]
        if convolutions:
            self.recurrence = RecurrenceSize(module, convolutions[0])
        elif name.endswith("Attention") and getattr(config, "num_attention_heads", None):
            self.attention = AttentionSize(module, config, kind)
        elif stacks_of(module):
            self.experts = experts_per_token(config)
        elif _is_dense_mlp(module):
            # The narrowest matrix apart from a gate's. Two may be fused into one.
            sizes = [p.numel() for p in module.parameters() if p.ndim == 2 and min(p.shape) > 1]
            self.inner += min(sizes, default=0) // self.hidden


def layers_of(model: PreTrainedModel) -> list[LayerSize]:
    """Return the sizes in each block. The model may be a skeleton."""
    config = model.config.get_text_config()
    blocks = blocks_of(model)
    configs = getattr(config, "per_layer_config", None) or [config] * len(blocks)
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * len(blocks)
    return [LayerSize(block, configs[index], kinds[index]) for index, block in enumerate(blocks)]


class TowerSize:
    """The sizes of a model's tower for images."""

    def __init__(self, model: PreTrainedModel) -> None:
        config: Any = model.config.vision_config
        self.parameters = sum(p.numel() for p in tower_parameters(model))
        self.is_trained = any(p.requires_grad for p in tower_parameters(model))
        self.hidden: int = getattr(config, "embed_dim", None) or getattr(config, "hidden_size", 1024)
        self.layers: int = getattr(config, "depth", None) or getattr(config, "num_hidden_layers", 1)
        names = "spatial_merge_size", "pooling_kernel_size", "scale_factor"
        sides = (getattr(each, name, None) for each in (config, model.config) for name in names)
        self.patches: int = next(filter(None, sides), 4) ** 2  # that are merged into one token
        levels = 1 + len(getattr(config, "deepstack_visual_indexes", ()))
        self.features: int = levels * model.config.get_text_config().hidden_size  # numbers for one token


class SavedActivations(NamedTuple):
    """The numbers that a token keeps for backward in an average block on a GPU. One in fp32 counts as two."""

    whole: int  # on every worker
    split: int  # by tensor parallelism


class ModelSize:
    """A model's counts. `rewards` has the numbers that each reward model beside it holds."""

    def __init__(
        self,
        config: PreTrainedConfig,
        lora: LoraConfig | None = None,
        rewards: tuple[int, ...] = (),
        tower: TowerUse = None,
    ) -> None:
        model = skeleton(config, tower)
        whole = skeleton(config, "all") if is_multimodal(config) else model
        self.parameters = model.num_parameters()
        self.block_parameters = sum(p.numel() for p in blocks_of(model).parameters())
        self.end_parameters = self.parameters - self.block_parameters  # embedding, head and any tower
        self.tower_parameters = whole.num_parameters() - self.parameters  # not loaded, so only on disk
        self.tower = TowerSize(model) if tower else None
        self.frozen_tower = self.tower.parameters if self.tower and tower == "frozen" else 0
        adapted = target_layers(model, lora or LoraConfig()).values()
        self.adapter_width = sum(sum(layer.weight.shape) for layer in adapted)  # LoRA's parameters at rank 1
        self.adapter_inputs = sum(layer.weight.shape[1] for layer in adapted)  # those of them in A
        rounded = set(nf4_weights(model).values())
        self.experts = ExpertSize(model, lora or LoraConfig(), rounded)
        self.nf4_parameters = sum(p.numel() for p in rounded)
        self.nf4_bytes = {width: sum(nf4.stored_bytes(p.shape, width) for p in rounded) for width in (2, 4)}
        # Of one layer, or of one module's experts. So much is dequantised, or merged with adapters, at once.
        self.largest_weight = max(
            sum(p.numel() for p in module.parameters(recurse=False)) for module in blocks_of(model).modules()
        )
        self.hidden: int = config.get_text_config().hidden_size
        self.vocabulary: int = config.get_text_config().vocab_size
        self.reward_numbers = rewards
        self.teachers: list[ModelSize] = []
        self.draft_model: ModelSize | None = None  # for speculative decoding

        layers = layers_of(model)
        self.layers = len(layers)
        # These counts leave routed experts out.
        self.saved_per_layer = sum(map(_saved_on_cpu, layers)) // len(layers)
        self.dense_inner = sum(layer.inner for layer in layers) // len(layers)
        self.tileable = not self.experts.layers and all(layer.tileable for layer in layers if layer.inner)
        self.kept_eager = _saved_on_gpu(layers, compiled=False)
        self.kept_compiled = _saved_on_gpu(layers, compiled=True)

        attentions = [layer.attention for layer in layers if layer.attention]
        self.kv_per_token = sum(2 * a.keys for a in attentions if not a.reuses_kv)  # numbers in a KV cache
        self.heads = min((a.heads for a in attentions), default=0)
        self.kv_heads = min((a.kv_heads for a in attentions), default=1)
        self.head_counts = {(a.heads, a.kv_heads) for a in attentions}

        recurrences = [layer.recurrence for layer in layers if layer.recurrence]
        self.is_recurrent = bool(recurrences)
        self.state_per_sequence = sum(each.state for each in recurrences)
        self.scanned = max((each.channels for each in recurrences), default=0)  # of a token, in one scan

    def trained(self, lora: LoraConfig | None) -> int:
        """Return the number of parameters that are trained."""
        if lora is None:
            return self.parameters - self.frozen_tower
        return lora.rank * self.adapter_width + self.trained_in_experts(lora)

    def trained_in_experts(self, lora: LoraConfig) -> int:
        """Return the number of parameters in the adapters of experts."""
        return lora.rank_of_experts * self.experts.adapter_width if lora.experts else 0

    def moment_bytes(self, trainer: TrainerConfig) -> int:
        """Return the bytes of the optimiser's state."""
        lora = trainer.lora
        trained = self.trained(lora)
        if trainer.optimizer.name == "muon":  # which has one moment, and leaves the rest to AdamW
            rest = self.trained_in_experts(lora) if lora else self.end_parameters - self.frozen_tower
            return 4 * trained + 4 * rest
        in_8_bits = trained if trainer.optimizer.name == "adamw_8bit" else 0
        if in_8_bits and lora and lora.rank % _BLOCK_8BIT:  # B's rows are then no whole blocks
            in_8_bits -= lora.rank * (self.adapter_width - self.adapter_inputs)
        if in_8_bits and lora and lora.experts and lora.rank_of_experts % _BLOCK_8BIT:
            in_8_bits -= lora.rank_of_experts * (self.experts.adapter_width - self.experts.adapter_inputs)
        return 8 * (trained - in_8_bits) + 2 * (in_8_bits + in_8_bits // _BLOCK_8BIT)


def _saved_on_cpu(layer: LayerSize) -> int:
    """Count the numbers that one token keeps for backward in an eager block on a CPU."""
    saved = 4 * layer.inner + 6 * layer.hidden
    if layer.attention:
        saved += (4 if layer.attention.gated else 2) * layer.attention.queries + 4 * layer.attention.keys
    if layer.recurrence:
        saved += 2 * layer.recurrence.projected + 6 * layer.recurrence.channels
    return saved


def _saved_on_gpu(layers: list[LayerSize], compiled: bool) -> SavedActivations:
    """Count what blocks keep. Compiled, that is their input, and the results of products and attention."""
    whole = split = 0
    for layer in layers:
        whole += (1 if compiled else 4) * layer.norms * layer.hidden
        split += (2 if compiled else 4) * layer.inner
        attention = layer.attention
        if attention:
            # It keeps its queries, keys, values and output. A norm of queries and keys keeps its input.
            split += (4 if attention.gated else 2) * attention.queries + 2 * attention.keys
            if attention.normed:
                split += (1 if compiled else 3) * (attention.queries + attention.keys)
        if layer.recurrence:
            split += layer.recurrence.projected + (2 if compiled else 10) * layer.recurrence.channels
    return SavedActivations(whole // len(layers), split // len(layers))


def disk_bytes(config: Config, size: ModelSize, width: int, checkpoints: int | None = None) -> int:
    """Return the bytes of a run's checkpoints, exports, best model and final model.

    `width` is the bytes of a number in the policy. `checkpoints` is the most that are on disk at once, by
    default in a run that is never resumed.
    """
    lora = config.trainer.lora
    saving = config.checkpoint
    trained = size.trained(lora)
    if checkpoints is None:
        checkpoints = 1  # that of a signal or an error
        if saving.every or saving.every_minutes:
            checkpoints = min(saving.keep + 1, config.steps)  # the oldest goes only once the newest is whole
    exports = config.steps // saving.export_every if saving.export_every else 0
    if config.checkpoint_goal():
        exports += 2  # the old best goes only once the new one is whole
    adapter = 4 * trained if lora else 0
    towers = size.tower_parameters * width  # in every whole model
    untrained = 0 if lora else towers + size.frozen_tower * width
    checkpoint = 4 * trained + size.moment_bytes(config.trainer) + untrained
    return checkpoints * checkpoint + (exports + 1) * (size.parameters * width + towers) + adapter
