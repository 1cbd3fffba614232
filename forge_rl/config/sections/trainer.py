"""`trainer`: the optimiser, its schedule, precision, packing and LoRA."""

import re
from typing import Annotated, Any, Literal

from pydantic import Field

from forge_rl.config.sections.base import Faults, Section, Text

ROW_MULTIPLE = 128  # FlexAttention's block
# For each stack of experts, the names that mean it: its own, and those of its layers in checkpoints.
STACK_NAMES = {
    "gate_up_proj": ("gate_up_proj", "gate_proj", "up_proj", "w1", "w3"),
    "up_proj": ("up_proj",),
    "down_proj": ("down_proj", "w2"),
}


class LoraConfig(Section):
    rank: int = Field(default=16, ge=1)
    """The rank of each LoRA adapter. Without a `lora` block, every weight is trained."""
    alpha: float = Field(default=32.0, gt=0)
    """An adapter's output is multiplied by `alpha` / `rank`."""
    targets: list[Text] = Field(default_factory=list)
    """The blocks' linear layers that get adapters, such as `q_proj`. An empty list means all."""
    experts: bool = True
    """Give each routed expert of a mixture its own adapters. The router then stays frozen.

    It is false by default if `targets` names layers, and none that an expert has, such as `down_proj`.
    """
    expert_rank: int | None = Field(default=None, ge=1)
    """The rank of each expert's adapters, whose scale stays `alpha` / `rank`. Null means `rank`."""
    base: Literal["nf4"] | None = None
    """With `nf4`, the frozen blocks are rounded to 4 bits (QLoRA). Null leaves them as they are."""

    @classmethod
    def implied_defaults(cls, given: dict[str, Any]) -> dict[str, Any]:
        targets = given.get("targets")
        if not targets or not isinstance(targets, list) or given.get("expert_rank"):
            return {}
        layers = {re.sub(r"^(.*\.)?experts\.", "", str(target)) for target in targets}
        return {} if any(layers.intersection(names) for names in STACK_NAMES.values()) else {"experts": False}

    @property
    def rank_of_experts(self) -> int:
        return self.expert_rank or self.rank

    def check_expert_rank(self) -> Faults:
        if self.expert_rank and not self.experts:
            yield "expert_rank", "has no effect, as `experts` is false. Remove one of the two."


class OptimizerConfig(Section):
    name: Literal["adamw", "adamw_8bit", "muon"] = "adamw"
    """The optimiser. `adamw_8bit` keeps its moments in 8 bits.

    With `muon`, Muon trains the blocks' matrices and AdamW the rest.
    """
    betas: list[Annotated[float, Field(ge=0, lt=1)]] = Field(default_factory=lambda: [0.9, 0.999])
    """The decay rates of AdamW's two moments."""
    eps: float = Field(default=1e-8, gt=0)
    """AdamW's epsilon."""

    def check_betas(self) -> Faults:
        if len(self.betas) != 2:
            yield "betas", "must be two numbers, as in [0.9, 0.999]."


class TrainerConfig(Section):
    lr: float = Field(default=1e-6, ge=0)
    """The learning rate. The default is 2e-5 for SFT and 5e-6 for DPO, and ten times those with LoRA."""
    optimizer: OptimizerConfig = OptimizerConfig()
    batch_size: int = Field(default=32, ge=1)
    """For SFT and DPO, the number of examples or pairs in a step."""
    warmup_steps: int = Field(default=0, ge=0)
    """The steps over which the learning rate rises linearly to `lr`."""
    warmup_ratio: float | None = Field(default=None, ge=0, le=1)
    """The warm-up as a share of the run's steps, in place of `warmup_steps`."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate decays after warm-up."""
    min_lr: float = Field(default=0.0, ge=0)
    """The learning rate toward which a `linear` or `cosine` schedule decays."""
    weight_decay: float = Field(default=0.0, ge=0)
    """The weight decay of every trained parameter."""
    max_grad_norm: float | None = Field(default=1.0, gt=0)
    """The norm at which the gradient is clipped. Null turns clipping off."""
    minibatches: int = Field(default=1, ge=1)
    """The optimiser updates in each pass over a step's groups, at most `rollout.prompts_per_step`."""
    epochs: int = Field(default=1, ge=1)
    """The passes over each step's groups (PPO epochs)."""
    precision: Literal["auto", "fp32", "bf16", "fp16", "fp8"] = "auto"
    """The precision of the computation. Master weights are always fp32.

    `auto` is bf16 where the device has it. Otherwise it is fp16 on a GPU, such as a T4, and fp32 on a CPU.
    """
    row_tokens: int | Literal["auto"] = "auto"
    """The tokens in a packed row, or micro-batch: a multiple of 128, and at least the longest sequence."""
    activation_checkpointing: bool | Literal["auto"] = "auto"
    """Recompute activations to save memory. `auto` does so if the run would not fit."""
    activation_offload: bool | Literal["auto"] = "auto"
    """Keep checkpointed blocks' inputs in main memory. `auto` moves only those that a GPU cannot hold."""
    router_aux_loss_coef: Annotated[float, Field(ge=0)] | Literal["auto"] = "auto"
    """The weight of a mixture's balancing loss. `auto` is the model's own for SFT and DPO, and 0 for RL.

    `auto` takes a weight above 0.1 only if the model's config also sets `output_router_logits`.
    """
    lora: LoraConfig | None = None
    """The settings of LoRA adapters. If it is null, every weight is trained."""
    train_vision: bool = False
    """Train the tower for images and its projector too. With `lora`, their linear layers get adapters."""

    @property
    def has_nf4_base(self) -> bool:
        return self.lora is not None and self.lora.base == "nf4"

    def check_schedule(self) -> Faults:
        if self.warmup_steps and self.warmup_ratio is not None:
            yield "warmup_ratio", "cannot stand beside `warmup_steps`. Keep one, or set `warmup_steps` to 0."
        if self.min_lr and self.schedule == "constant":
            yield "min_lr", "has no effect, as the rate is constant. Set `schedule` to `linear` or `cosine`."

    def check_row_tokens(self) -> Faults:
        tokens = self.row_tokens
        if isinstance(tokens, int) and (tokens < 1 or tokens % ROW_MULTIPLE):
            remedy = f"Use {max(ROW_MULTIPLE, tokens + -tokens % ROW_MULTIPLE)} or `auto`."
            yield "row_tokens", f"must be a positive multiple of {ROW_MULTIPLE}, not {tokens}. {remedy}"

    def check_activation_offload(self) -> Faults:
        if self.activation_offload is True and self.activation_checkpointing is False:
            yield "activation_offload", "needs `activation_checkpointing`. Set that to `true` or `auto`."

    def check_lora(self) -> Faults:
        if self.lora and self.precision == "fp8":
            yield "precision", "`fp8` cannot be combined with `lora`. Use `bf16`."
