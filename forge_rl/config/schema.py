"""Every recipe key, with its type and its one default."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)


class DataConfig(Section):
    path: str | None = None
    """A hub data set, a file or a folder."""
    task: Literal["arithmetic"] | None = None
    """Problems generated here, in place of `path`. Its splits are `train` and `test`."""
    subset: str | None = None
    split: str = "train"
    prompt_field: str = "prompt"
    """The column that holds text, or a list of chat messages."""
    answer_field: str = "answer"
    prompt_template: str | None = None
    """Text in which `{column}` is filled in. Other braces stay as they are."""
    system_prompt: str | None = None
    max_prompt_tokens: int = Field(default=1024, ge=1)
    """Longer prompts are dropped, with a count."""
    shuffle: bool = True


class RewardConfig(Section):
    builtin: Literal["math", "exact", "regex"] | None = None
    function: str | None = None
    """`file.py:name` or `package.module:name`."""
    name: str | None = None
    """The name in metrics; by default the built-in's or the function's."""
    args: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for each call."""
    weight: float = 1.0
    timeout: float = Field(default=10.0, gt=0)
    """Seconds for one call."""
    concurrency: int = Field(default=1, ge=1)
    """Calls that may run at once."""
    on_error: float | Literal["skip"] = 0.0
    """The score of a call that raises, times out or returns no number."""

    @property
    def label(self) -> str:
        return self.name or self.builtin or str(self.function).rpartition(":")[2]


class RolloutConfig(Section):
    engine: Literal["auto", "vllm", "torch"] = "auto"
    """`auto` is vLLM on a GPU where it is installed, and otherwise torch."""
    prompts_per_step: int = Field(default=32, ge=1)
    group_size: int = Field(default=8, ge=2)
    """Completions per prompt."""
    max_new_tokens: int = Field(default=512, ge=1)
    temperature: float = Field(default=1.0, ge=0.01)
    top_p: float = Field(default=1.0, gt=0, le=1)
    stop: list[str] = Field(default_factory=list)
    """Texts that end a completion. They stay in it."""
    max_logprob_gap: float | None = Field(default=0.5, gt=0)
    """The run stops when `rollout/logprob_gap` exceeds this. Null never stops it."""
    vllm: dict[str, Any] = Field(default_factory=dict)
    """Further arguments for vLLM's engine."""


class AlgorithmConfig(Section):
    name: Literal["grpo"] = "grpo"
    clip_low: float = Field(default=0.2, ge=0, le=1)
    clip_high: float = Field(default=0.2, ge=0)
    """The policy ratio is clipped to [1 - clip_low, 1 + clip_high]."""
    kl_coef: float = Field(default=0.0, ge=0)
    """The weight of the KL term. 0 loads no reference model."""
    max_importance_weight: float | None = Field(default=2.0, ge=1)
    """The cap on a token's trainer-to-sampler probability ratio. Null turns the correction off."""


class TrainerConfig(Section):
    lr: float = Field(default=1e-6, ge=0)
    warmup_steps: int = Field(default=0, ge=0)
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate decays after warm-up."""
    weight_decay: float = Field(default=0.0, ge=0)
    max_grad_norm: float | None = Field(default=1.0, gt=0)
    """Null turns clipping off."""
    minibatches: int = Field(default=1, ge=1)
    """Optimiser updates per pass over a step's groups."""
    epochs: int = Field(default=1, ge=1)
    """Passes over a step's groups."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """Of the computation. Master weights and optimiser state are always fp32."""
    row_tokens: int | Literal["auto"] = "auto"
    """The length of a packed row: a multiple of 128, at least the longest sequence."""
    activation_checkpointing: bool | Literal["auto"] = "auto"


class EvalConfig(Section):
    every: int | None = Field(default=50, ge=1)
    """Steps between evaluations, besides those before and after training."""
    limit: int | None = Field(default=500, ge=1)
    """The most prompts from each set."""
    sets: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """Named sets, each of which overlays `data`."""
    holdout: int | None = Field(default=None, ge=1)
    """Rows kept out of training, as a set named `holdout`."""
    samples: int = Field(default=1, ge=1)
    temperature: float = Field(default=0.0, ge=0)
    """0 is greedy."""


class CheckpointConfig(Section):
    every: int | None = Field(default=50, ge=1)
    """Steps between checkpoints."""
    every_minutes: float | None = Field(default=None, gt=0)
    keep: int = Field(default=2, ge=1)
    export_every: int | None = Field(default=None, ge=1)
    """Steps between copies of the model in `exports/`, which are never pruned."""


class WandbConfig(Section):
    project: str = "forge-rl"
    entity: str | None = None
    name: str | None = None
    group: str | None = None
    tags: list[str] = Field(default_factory=list)
    mode: Literal["online", "offline"] | None = None
    """Null leaves it to wandb's own settings."""


class LoggingConfig(Section):
    wandb: WandbConfig | None = None


class Config(Section):
    compile: bool
    """Compiles the trainer and the reference model, and turns on the generator's CUDA graphs."""
    model: str
    """A hub name or a folder."""
    steps: int = Field(default=100, ge=1)
    seed: int = Field(default=0, ge=0)
    device: Literal["auto", "cuda", "cpu"] = "auto"
    output_dir: str | None = None
    """Null is `runs/<recipe>/<start time>`."""
    data: DataConfig
    rewards: list[RewardConfig] = Field(min_length=1)
    rollout: RolloutConfig = RolloutConfig()
    algorithm: AlgorithmConfig = AlgorithmConfig()
    trainer: TrainerConfig = TrainerConfig()
    eval: EvalConfig = EvalConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    logging: LoggingConfig = LoggingConfig()

    def eval_sets(self) -> dict[str, DataConfig]:
        """Each entry of `eval.sets`, laid over `data`. One that names a source inherits no other."""
        sets = {}
        for name, overlay in self.eval.sets.items():
            source = {"path", "task", "subset", "split"} if {"path", "task"} & set(overlay) else set()
            sets[name] = DataConfig(**self.data.model_dump(exclude=source, exclude_unset=True) | overlay)
        return sets
