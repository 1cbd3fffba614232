"""Every recipe key, with its type and its one default."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PrivateAttr,
    SerializerFunctionWrapHandler,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_serializer,
    model_validator,
)

from forge_rl.config import rules
from forge_rl.config.origin import Origin
from forge_rl.config.presets import PRESETS

Text = Annotated[str, Field(min_length=1)]
SOURCE_KEYS = ("path", "task", "task_args", "subset", "split")


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, strict=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


class DataConfig(Section):
    path: Text | None = None
    """A hub data set, a file or a folder."""
    task: Text | None = None
    """Generated rows, in place of `path`: `arithmetic`, `reasoning_gym/<name>`, or `blank` for no prompt."""
    task_args: dict[str, Any] = Field(default_factory=dict)
    """The settings of a reasoning-gym task, such as `size`."""
    subset: Text | None = None
    """A hub data set's configuration, or a subfolder."""
    split: Text = "train"
    """The split of a hub data set, a folder or the task."""
    encoding: Text | None = None
    """The encoding of text files, such as `cp1250`. Null detects it."""
    decimal_mark: Literal[".", ","] | None = None
    """With a comma, the answer `1.250,5` is read as 1250.5. Null keeps answers as they are written."""
    prompt_field: Text = "prompt"
    """The column that holds text, or a list of chat messages."""
    answer_field: Text = "answer"
    """The column that holds the gold answer. Dots reach nested values."""
    choices_field: Text | bool | None = None
    """The column that holds multiple choices, which are listed as A, B, C. False says that none does."""
    choices_answer: Literal["auto", "label", "index", "text"] = "auto"
    """Whether gold answers are a choice's label, index from 0 or text. `auto` goes by the rows."""
    last_assistant_message: Literal["auto", "reply", "prefill"] = "auto"
    """If it ends a row's messages, whether it is a reference reply or the start of the model's."""
    prompt_template: Text | None = None
    """Text in which `{column}` and `{column.key}` are filled in. Other braces stay as they are."""
    system_prompt: str | None = None
    """The system message. A row's own follows it."""
    prefill: str | None = None
    """Text with which the assistant's reply starts. The model goes on from it."""
    chat_template: Text | bool | None = None
    """A `.jinja` file to use in place of the model's chat template. False sends the text as it is."""
    max_prompt_tokens: int = Field(default=1024, ge=1)
    """Longer prompts are dropped, with a count."""
    shuffle: bool = True
    """Whether each epoch has a new order."""
    epochs: float | None = Field(default=None, gt=0)
    """Passes over the training data, in place of `steps`."""
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Variables for the model's chat template, such as `enable_thinking`."""
    weight: float = Field(default=1.0, gt=0)
    """This data's share of the prompts, against the weights in `mix`."""
    mix: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """Further data to train on, by name. Each overlays `data`, and has a `weight`."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        rules.enforce(rules.data_source(self.path, self.task, self.subset, self.split))
        rules.enforce(rules.task(self.task, self.task_args))
        rules.enforce(rules.data_layout(self.encoding, self.choices_field, self.chat_template))
        rules.enforce(rules.mix(self.mix))
        self.check_overlays("mix", self.mix)
        return self

    def overlaid(self, overlay: dict[str, Any]) -> "DataConfig":
        """These settings under another set's. One that names a source inherits no other."""
        source = set(SOURCE_KEYS) if overlay.get("path") or overlay.get("task") else set()
        return DataConfig(**self.model_dump(exclude={*source, "weight", "mix", "epochs"}) | overlay)

    def check_overlays(self, key: str, overlays: dict[str, dict[str, Any]], unseen: bool = False) -> None:
        errors = []
        for name, overlay in overlays.items():
            try:
                overlaid = self.overlaid(overlay)
                for trained in self.training_sets().values() if unseen else ():
                    rules.enforce(rules.unseen_rows(trained.model_dump(), overlaid.model_dump()))
            except ValidationError as error:
                errors += rules.nested(error, key, name)
        if errors:
            raise ValidationError.from_exception_data("recipe", errors)

    def training_sets(self) -> dict[str, "DataConfig"]:
        """By their keys in the recipe."""
        return {"data": self} | {f"data.mix.{name}": self.overlaid(each) for name, each in self.mix.items()}


class JudgeConfig(Section):
    url: Text
    """An OpenAI-compatible server, such as `http://localhost:8000/v1`."""
    model: Text
    """The server's name for the model that grades."""
    rubric: Text
    """What earns which score."""
    max_score: float = Field(default=1.0, gt=0)
    """The judge scores from 0 to this, and the reward is the share of it."""
    api_key: str | None = None
    """Write it as `${oc.env:NAME}`, so that it is not stored."""


class RewardConfig(Section):
    builtin: Literal["math", "exact", "regex", "environment", "reasoning_gym"] | None = None
    """Set this, `function`, `model` or `judge`."""
    function: str | None = None
    """`file.py:name` or `package.module:name`."""
    style: Literal["forge_rl", "group", "trl", "verl"] = "forge_rl"
    """The framework for which `function` was written, or `group` if it takes a whole group."""
    model: Text | None = None
    """A sequence classifier: a hub name or a folder."""
    judge: JudgeConfig | None = None
    """A model behind a server, which grades by a rubric."""
    name: Text | None = None
    """The name in metrics; by default the built-in's, the function's, the model's, or `judge`."""
    args: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for each call: for `regex`, `pattern`; for a model, `label`, `text`, `max_tokens`."""
    weight: float = 1.0
    """The reward's weight in the sum of the rewards."""
    timeout: float = Field(default=10.0, gt=0)
    """Seconds for one call. For a judge, the default is 120."""
    concurrency: int = Field(default=1, ge=1)
    """Calls that may run at once. For a judge, the default is 16."""
    retries: int = Field(default=0, ge=0)
    """Further tries of a call that fails, each after a longer wait. For a judge, the default is 4."""
    on_error: float | Literal["skip"] = 0.0
    """The score of a call that raises, times out or returns no number."""

    @property
    def label(self) -> str:
        own = self.function.rpartition(":")[2] if self.function else str(self.model).rpartition("/")[2]
        return self.name or self.builtin or ("judge" if self.judge else own)

    @model_validator(mode="before")
    @classmethod
    def _defaults_of_a_judge(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("judge"):
            return {"timeout": 120.0, "concurrency": 16, "retries": 4} | given
        return given

    @model_validator(mode="after")
    def _check(self) -> Self:
        rules.enforce(rules.reward(self.model_dump(exclude_defaults=True)))
        return self


class RolloutConfig(Section):
    engine: Literal["auto", "vllm", "torch"] = "auto"
    """`auto` is vLLM on a GPU where it is installed, and otherwise torch."""
    prompts_per_step: int = Field(default=32, ge=1)
    """A step trains on this many groups."""
    group_size: int = Field(default=8, ge=2)
    """Completions per prompt."""
    max_new_tokens: int = Field(default=512, ge=1)
    """The most tokens in a completion. In an episode, all that follows the prompt counts."""
    temperature: float = Field(default=1.0, ge=0.01, le=2)
    """The temperature for sampling, and for the trainer's probabilities."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """There is no `top_k` and no penalty, as the loss could not correct for them."""
    stop: list[Text] = Field(default_factory=list)
    """Texts that end a completion. They stay in it."""
    max_staleness: int = Field(default=0, ge=0)
    """Steps by which the generator lags the trainer. On a cluster, a lag lets both work at once."""
    partial: bool = False
    """Sample a long completion in `max_staleness` slices, by successive weights, so no step waits for it."""
    max_logprob_gap: float | None = Field(default=0.5, gt=0)
    """The run stops when `rollout/logprob_gap` exceeds this. Null never stops it."""
    vllm: dict[str, Any] = Field(default_factory=dict)
    """Further arguments for vLLM's engine."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        rules.enforce(rules.vllm_arguments(self.engine, self.vllm))
        rules.enforce(rules.partial(self.partial, self.max_staleness))
        return self


class EpisodesConfig(Section):
    tools: list[Text] = Field(default_factory=list)
    """Typed functions that the model may call, each as `file.py:name` or `package.module:name`."""
    environment: Text | None = None
    """A class with `reset` and `step`, named in the same way. It answers each turn that calls no tool."""
    agent: Text | None = None
    """A function with a loop of its own, which calls the model through an OpenAI-compatible URL."""
    style: Literal["forge_rl", "trl"] = "forge_rl"
    """`trl` is for an environment that was written for TRL's `environment_factory`."""
    args: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for the environment's constructor, or for the agent."""
    max_turns: int = Field(default=4, ge=1)
    """The most turns that the model takes in an episode. For an agent, the default is 100 calls."""
    max_reply_tokens: int = Field(default=256, ge=1)
    """A longer reply of a tool or the environment is cut short."""
    timeout: float = Field(default=10.0, gt=0)
    """Seconds for one call. For an agent, the longest time between calls of the model: by default 600."""
    concurrency: int = Field(default=1, ge=1)
    """Calls that may run at once. For an agent, episodes at once: by default 256."""
    response_template: dict[str, Any] | None = None
    """How replies are parsed, where the tokenizer does not say."""

    @model_validator(mode="before")
    @classmethod
    def _defaults_of_an_agent(cls, given: Any) -> Any:
        if isinstance(given, dict) and given.get("agent"):
            return {"max_turns": 100, "timeout": 600.0, "concurrency": 256} | given
        return given

    @model_validator(mode="after")
    def _check(self) -> Self:
        rules.enforce(rules.episodes(self.model_dump(exclude_defaults=True)))
        rules.enforce(rules.response_template(self.response_template))
        return self

    @property
    def makes_prompts(self) -> bool:
        """Whether the user's code may add to a row's prompt, or stand in for it."""
        return bool(self.environment or self.agent)


class AlgorithmConfig(Section):
    name: Literal["grpo", "dr_grpo", "dapo", "gspo", "cispo", "rloo", "reinforce_pp"] = "grpo"
    """A preset, which changes the defaults of the keys below."""
    baseline: Literal["group", "leave_one_out", "none"] = "group"
    """What is subtracted from a reward: its group's mean, the mean of the others, or nothing."""
    scale: Literal["group", "batch", "whiten", "none"] = "group"
    """Whose standard deviation divides the advantage. `whiten` also centres it, over all tokens."""
    std_epsilon: float = Field(default=1e-6, gt=0)
    """Added to that standard deviation."""
    ratio: Literal["token", "sequence"] = "token"
    """The policy ratio of each token, or its geometric mean over the completion."""
    clip: Literal["objective", "weight"] = "objective"
    """What is clipped: the objective, as in PPO, or a weight without gradient, as in CISPO."""
    clip_low: float = Field(default=0.2, ge=0, le=1)
    """The policy ratio is clipped at 1 - `clip_low`."""
    clip_high: float = Field(default=0.2, ge=0)
    """The policy ratio is clipped at 1 + `clip_high`."""
    aggregation: Literal["sequence", "token", "constant", "sum"] = "sequence"
    """What divides a completion's summed loss: its length, the mean length, the token limit, or nothing."""
    kl_coef: float = Field(default=0.0, ge=0)
    """The weight of the KL term. 0 loads no reference model."""
    kl_estimator: Literal["k1", "k2", "k3"] = "k3"
    """The estimator of each token's KL divergence from the reference."""
    kl_in: Literal["loss", "reward", "returns"] = "loss"
    """Where the KL term goes: the loss, the completion's reward, or each token's reward to go."""
    entropy_coef: float = Field(default=0.0, ge=0)
    """The weight of the entropy bonus."""
    max_importance_weight: float | None = Field(default=2.0, ge=1)
    """The cap on a token's trainer-to-sampler probability ratio. Null turns the correction off."""
    dynamic_rounds: int = Field(default=0, ge=0)
    """The most batches sampled to fill a step with groups whose rewards differ. 0 keeps every group."""
    overlong_fraction: float = Field(default=0.0, ge=0, le=1)
    """The last part of `rollout.max_new_tokens`, over which a penalty rises."""
    overlong_penalty: float = Field(default=1.0, gt=0)
    """The length penalty of a completion that reaches the token limit."""
    advantage_function: Text | None = None
    """Your own, in place of `baseline` and `scale`: `file.py:name` or `package.module:name`."""
    loss_function: Text | None = None
    """Your own, in place of `ratio` and the clipping."""

    @model_validator(mode="before")
    @classmethod
    def with_preset(cls, values: Any) -> Any:
        return PRESETS.get(str(values.get("name")), {}) | values if isinstance(values, dict) else values

    @model_validator(mode="after")
    def _check(self) -> Self:
        rules.enforce(rules.algorithm(self.model_dump(), self.departures()))
        return self

    @property
    def kl_in_reward(self) -> bool:
        return self.kl_coef > 0 and self.kl_in != "loss"

    def departures(self) -> dict[str, Any]:
        """The keys that differ from the preset."""
        preset = type(self).model_construct(name=self.name, **PRESETS[self.name]).model_dump()
        return {key: value for key, value in self.model_dump().items() if value != preset[key]}


class LoraConfig(Section):
    rank: int = Field(default=16, ge=1)
    """The rank of each adapter. Without a `lora` block, every weight is trained."""
    alpha: float = Field(default=32.0, gt=0)
    """An adapter's output is multiplied by `alpha` / `rank`."""
    targets: list[Text] = Field(default_factory=list)
    """Names of linear layers in the blocks, such as `q_proj`. Empty is all of them."""


class TrainerConfig(Section):
    lr: float = Field(default=1e-6, ge=0)
    """AdamW's learning rate."""
    warmup_steps: int = Field(default=0, ge=0)
    """Over which the learning rate rises."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate decays after warm-up."""
    weight_decay: float = Field(default=0.0, ge=0)
    """AdamW's weight decay, on every trained parameter."""
    max_grad_norm: float | None = Field(default=1.0, gt=0)
    """Null turns clipping off."""
    minibatches: int = Field(default=1, ge=1)
    """Optimiser updates per pass over a step's groups."""
    epochs: int = Field(default=1, ge=1)
    """Passes over a step's groups."""
    precision: Literal["auto", "fp32", "bf16", "fp8"] = "auto"
    """The precision of the computation. Master weights and optimiser state are always fp32."""
    row_tokens: int | Literal["auto"] = "auto"
    """The length of a packed row: a multiple of 128, at least the longest sequence."""
    activation_checkpointing: bool | Literal["auto"] = "auto"
    """`auto` turns it on if the run would not fit otherwise."""
    lora: LoraConfig | None = None
    """Null trains every weight."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        rules.enforce(rules.row_tokens(self.row_tokens))
        rules.enforce(rules.lora(self.lora is not None, self.precision))
        return self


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
    """Completions for each prompt. More than 1 needs a temperature."""
    temperature: float = Field(default=0.0, ge=0, le=2)
    """0 is greedy."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        rules.enforce(rules.evaluation(self.sets, self.holdout, self.samples, self.temperature))
        return self


class CheckpointConfig(Section):
    every: int | None = Field(default=50, ge=1)
    """Steps between checkpoints."""
    every_minutes: float | None = Field(default=None, gt=0)
    """Minutes between checkpoints."""
    keep: int = Field(default=2, ge=1)
    """The newest checkpoints that are kept."""
    export_every: int | None = Field(default=None, ge=1)
    """Steps between copies of the model in `exports/`, which are never pruned."""


class WandbConfig(Section):
    project: Text = "forge-rl"
    """Without a `wandb` block, wandb is not used."""
    entity: str | None = None
    """The team or user."""
    name: str | None = None
    """The run's name in wandb."""
    group: str | None = None
    """The wandb group that the run belongs to."""
    tags: list[Text] = Field(default_factory=list)
    """The run's tags in wandb."""
    mode: Literal["online", "offline"] | None = None
    """Null leaves it to wandb's own settings."""


class LoggingConfig(Section):
    wandb: WandbConfig | None = None


class TrainerLayout(Section):
    replicas: int = Field(default=1, ge=1)
    """Copies of the sharded model."""
    shards: int = Field(default=1, ge=1)
    """Workers over which FSDP spreads weights, gradients and optimiser state."""
    tensor_parallel: int = Field(default=1, ge=1)
    """Workers, on one node, that split each matrix product."""
    gathered_blocks: Annotated[int, Field(ge=0)] | Literal["auto"] = "auto"
    """Blocks that stay whole on every shard between the rows of an update. `auto` is all that fit a GPU."""

    @property
    def workers(self) -> int:
        return self.replicas * self.shards * self.tensor_parallel

    def __str__(self) -> str:
        return (
            f"{self.replicas} x {self.shards} x {self.tensor_parallel} (replicas x shards x tensor parallel)"
        )


class GeneratorLayout(Section):
    replicas: int = Field(default=1, ge=1)
    """Engines, each of which samples a share of the prompts."""
    tensor_parallel: int = Field(default=1, ge=1)
    """Devices, on one node, for each replica. Above 1 it needs vLLM."""


class ClusterConfig(Section):
    address: Text | None = None
    """A running Ray cluster, as `auto` or `host:port`. Null starts a private one on this machine."""
    trainer: TrainerLayout = TrainerLayout()
    generator: GeneratorLayout = GeneratorLayout()
    timeout: float = Field(default=3600.0, gt=0)
    """Seconds for any one wait on a worker."""


class Config(Section):
    compile: bool
    """Compiles the trainer and the reference model, and turns on the generator's CUDA graphs."""
    model: Text
    """A hub name, or the folder of a model, a finished run or a peft adapter."""
    revision: Text | None = None
    """A hub model's branch, tag or commit. A run keeps the commit that it began with."""
    steps: int = Field(default=100, ge=1)
    """Each samples a batch and trains on it."""
    seed: int = Field(default=0, ge=0, lt=2**63)
    """The seed of the data's order, of sampling and of LoRA's adapters."""
    device: Literal["auto", "cuda", "cpu"] = "auto"
    """`auto` is CUDA where there is one, and otherwise the CPU."""
    output_dir: Text | None = None
    """Null is `runs/<recipe>/<start time>`."""
    profile: bool = False
    """Writes a torch profiler trace of one warm step into the run folder."""
    data: DataConfig
    rewards: list[RewardConfig] = Field(min_length=1)
    """A list, whose weighted sum is a completion's reward."""
    rollout: RolloutConfig = RolloutConfig()
    episodes: EpisodesConfig | None = Field(default=None, validate_default=True)
    """Null is one turn: a prompt and its completion."""
    algorithm: AlgorithmConfig = AlgorithmConfig()
    trainer: TrainerConfig = TrainerConfig()
    eval: EvalConfig = EvalConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    logging: LoggingConfig = LoggingConfig()
    cluster: ClusterConfig | None = None
    """Null runs everything in this process, without Ray."""

    _origin: Origin = PrivateAttr(default_factory=Origin)

    @property
    def origin(self) -> Origin:
        return self._origin

    @model_serializer(mode="wrap")
    def _without_derived_steps(self, serialize: SerializerFunctionWrapHandler) -> Any:
        """`steps` follows from `data.epochs`, and a recipe that stated both would not load again."""
        values = serialize(self)
        if "data" in self.model_fields_set and self.data.epochs is not None:
            values.pop("steps", None)
        return values

    def eval_sets(self) -> dict[str, DataConfig]:
        """Each entry of `eval.sets`, laid over `data`."""
        return {name: self.data.overlaid(overlay) for name, overlay in self.eval.sets.items()}

    def data_sets(self) -> dict[str, DataConfig]:
        """The training and evaluation sets, by their keys in the recipe."""
        evaluated = {f"eval.sets.{name}": data for name, data in self.eval_sets().items()}
        return self.data.training_sets() | evaluated

    def bundles(self) -> list[tuple[str, int]]:
        """Who needs devices on a cluster, and how many that must share a node."""
        if self.cluster is None:
            return []
        trainer, generator = self.cluster.trainer, self.cluster.generator
        return [
            *[("trainer", trainer.tensor_parallel)] * (trainer.replicas * trainer.shards),
            *((f"generator replica {i}", generator.tensor_parallel) for i in range(generator.replicas)),
            *((f"reward model {reward.label}", 1) for reward in self.rewards if reward.model),
        ]

    # Checks across sections are field validators, so that they run though a third section is invalid.
    # `info.data` holds the valid fields above.

    @model_validator(mode="after")
    def _check_length(self) -> Self:
        rules.enforce(rules.length("steps" in self.model_fields_set, self.data.epochs))
        return self

    @field_validator("rewards")
    @classmethod
    def _check_labels(cls, rewards: list[RewardConfig]) -> list[RewardConfig]:
        rules.enforce(rules.reward_labels([reward.label for reward in rewards]))
        return rewards

    @field_validator("rewards")
    @classmethod
    def _check_scorer(cls, rewards: list[RewardConfig], info: ValidationInfo) -> list[RewardConfig]:
        if "data" in info.data:
            tasks = [data.task for data in info.data["data"].training_sets().values()]
            rules.enforce(rules.gym_scorer([reward.builtin for reward in rewards], tasks))
        return rewards

    @field_validator("rollout")
    @classmethod
    def _check_switches(cls, rollout: RolloutConfig, info: ValidationInfo) -> RolloutConfig:
        if "compile" in info.data:
            rules.enforce(rules.vllm_against_flag(info.data["compile"], rollout.vllm))
        return rollout

    @field_validator("trainer")
    @classmethod
    def _check_minibatches(cls, trainer: TrainerConfig, info: ValidationInfo) -> TrainerConfig:
        if "rollout" in info.data:
            rules.enforce(rules.minibatches(trainer.minibatches, info.data["rollout"].prompts_per_step))
        return trainer

    @field_validator("trainer")
    @classmethod
    def _check_precision(cls, trainer: TrainerConfig, info: ValidationInfo) -> TrainerConfig:
        rules.enforce(rules.precision(trainer.precision, info.data.get("compile", True)))
        return trainer

    @field_validator("algorithm")
    @classmethod
    def _check_lag(cls, algorithm: AlgorithmConfig, info: ValidationInfo) -> AlgorithmConfig:
        if "rollout" in info.data:
            rules.enforce(rules.lag(algorithm.max_importance_weight, info.data["rollout"].max_staleness))
        return algorithm

    @field_validator("cluster")
    @classmethod
    def _check_cluster(cls, cluster: ClusterConfig | None, info: ValidationInfo) -> ClusterConfig | None:
        if cluster is not None:
            prompts = info.data["rollout"].prompts_per_step if "rollout" in info.data else None
            rules.enforce(rules.cluster(cluster.address, cluster.generator.replicas, prompts))
        return cluster

    @field_validator("eval")
    @classmethod
    def _check_sets(cls, section: EvalConfig, info: ValidationInfo) -> EvalConfig:
        data = info.data.get("data")
        (data or DataConfig(path="unknown")).check_overlays("sets", section.sets, unseen=data is not None)
        return section

    @field_validator("episodes")
    @classmethod
    def _check_environment(
        cls, section: EpisodesConfig | None, info: ValidationInfo
    ) -> EpisodesConfig | None:
        used = any(reward.builtin == "environment" for reward in info.data.get("rewards", ()))
        rules.enforce(rules.environment_reward(used, section is not None and section.makes_prompts))
        if "data" in info.data and info.data["data"].task == "blank":
            rules.enforce(rules.blank_rows(section is not None and section.makes_prompts))
        if section is not None and section.agent and "data" in info.data:
            rules.enforce(rules.agent_data(info.data["data"].model_dump(exclude_defaults=True)))
        return section
