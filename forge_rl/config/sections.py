"""The sections of a recipe: every key, with its type and its one default."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    ModelWrapValidatorHandler,
    ValidationError,
    model_validator,
)

from forge_rl.config import rules
from forge_rl.config.presets import PRESETS

Text = Annotated[str, Field(min_length=1)]
SOURCE_KEYS = ("path", "task", "task_args", "subset", "split")


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, strict=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


class DataConfig(Section):
    path: Text | None = None
    """The data to train on: a Hugging Face hub data set, a file or a folder."""
    task: Text | None = None
    """A generated task, in place of `path`: `arithmetic`, `reasoning_gym/<name>` or `blank` (no prompt)."""
    task_args: dict[str, Any] = Field(default_factory=dict)
    """The settings of a reasoning-gym task, such as `size`."""
    subset: Text | None = None
    """The configuration of a hub data set, or a subfolder of `path`."""
    split: Text = "train"
    """The split to read from a hub data set, a folder or a task."""
    encoding: Text | None = None
    """The encoding of text files, such as `cp1250`. If it is null, the encoding is detected."""
    decimal_mark: Literal[".", ","] | None = None
    """The decimal mark in answers. With a comma, `1.250,5` is read as 1250.5. Null keeps them as written."""
    prompt_field: Text = "prompt"
    """The column that holds the prompt, as text or as a list of chat messages."""
    answer_field: Text = "answer"
    """The column that holds the gold answer. Dots reach nested values."""
    completion_field: Text = "completion"
    """For SFT, the column that holds the reply. Without one, rows are whole conversations, or `text`."""
    chosen_field: Text = "chosen"
    """For DPO, the column that holds the better reply."""
    rejected_field: Text = "rejected"
    """For DPO, the column that holds the worse reply."""
    min_reward: float | None = None
    """For SFT on a run's rollouts, the lowest `reward` that a row needs to be trained on."""
    choices_field: Text | bool | None = None
    """The column of multiple-choice options, which are listed as A, B, C. False says that there is none."""
    choices_answer: Literal["auto", "label", "index", "text"] = "auto"
    """Whether a gold answer is a choice's label, index from 0 or text. `auto` infers it from the rows."""
    last_assistant_message: Literal["auto", "reply", "prefill"] = "auto"
    """Whether an assistant message that ends a prompt is a reference reply, or a prefill to continue."""
    prompt_template: Text | None = None
    """A template for the prompt. `{column}` and `{column.key}` are filled in, and other braces stay."""
    allow: list[Literal["answer_in_prompt", "literal_braces", "unused_prompt", "spreadsheet_answers"]] = (
        Field(default_factory=list)
    )
    """The likely slips in a template or a table that you mean, and that are otherwise refused."""
    system_prompt: str | None = None
    """The system message of every prompt. If a row has its own, that follows this one."""
    prefill: str | None = None
    """Text with which the assistant's reply starts. The model goes on from it."""
    chat_template: Text | bool | None = None
    """A `.jinja` file to use in place of the model's chat template. False sends the text as it is."""
    max_prompt_tokens: int = Field(default=1024, ge=1)
    """The most tokens in a prompt. Rows with a longer one are dropped and counted."""
    max_tokens: int = Field(default=2048, ge=2)
    """For SFT and DPO, the most tokens in a prompt with its reply. Longer rows are dropped and counted."""
    shuffle: bool = True
    """Whether the rows are shuffled afresh for each epoch."""
    epochs: float | None = Field(default=None, gt=0)
    """The number of passes over the training data. Set it in place of `steps`."""
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    """Variables for the model's chat template, such as `enable_thinking`."""
    weight: float = Field(default=1.0, gt=0)
    """This data set's share of the prompts, relative to the weights in `mix`."""
    mix: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """More data sets to train on, by name. Each inherits the keys of `data`, and has its own `weight`."""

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
        source = {*SOURCE_KEYS, "min_reward"} if overlay.get("path") or overlay.get("task") else set()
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
    """The URL of the judge's OpenAI-compatible server, such as `http://localhost:8000/v1`."""
    model: Text
    """The server's name for the model that grades."""
    rubric: Text
    """The grading instructions, which tell the judge what earns which score."""
    max_score: float = Field(default=1.0, gt=0)
    """The judge's highest score. Scores start at 0, and the reward is the score divided by this."""
    api_key: str | None = None
    """The API key for the judge's server. It is never stored, so `${oc.env:NAME}` is easiest to resume."""


class RewardConfig(Section):
    builtin: Literal["math", "exact", "regex", "environment", "reasoning_gym"] | None = None
    """The name of a built-in reward. Each entry sets one of `builtin`, `function`, `model` and `judge`."""
    function: str | None = None
    """Your own reward function, as `file.py:name` or `package.module:name`."""
    style: Literal["forge_rl", "group", "trl", "verl"] = "forge_rl"
    """The framework for which `function` was written, or `group` if it takes a whole group."""
    model: Text | None = None
    """A reward model, which is a sequence classifier, as a hub name or a folder."""
    judge: JudgeConfig | None = None
    """An LLM judge: a model behind a server, which grades by a rubric."""
    name: Text | None = None
    """The reward's name in metrics. By default it is the built-in's, function's or model's, or `judge`."""
    args: dict[str, Any] = Field(default_factory=dict)
    """The reward's arguments. `regex` takes `pattern`; a model takes `label`, `text` and `max_tokens`."""
    weight: float = 1.0
    """The reward's weight in the sum of the rewards."""
    timeout: float = Field(default=10.0, gt=0)
    """The time limit in seconds for each completion that a call scores. For a judge, the default is 120."""
    concurrency: int = Field(default=1, ge=1)
    """The most calls that run at once. For a judge, the default is 16."""
    retries: int = Field(default=0, ge=0)
    """How often a failed call is tried again, after ever longer waits. For a judge, the default is 4."""
    outage_timeout: float = Field(default=180.0, ge=0)
    """How many seconds to keep trying while a judge's server, or a service that a function calls, is down."""
    on_error: float | Literal["auto", "skip"] = "auto"
    """A failed call's score. `auto` ranks it last, but leaves an outage out, as `skip` does any failure."""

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
    """The inference engine that samples. `auto` is vLLM on a GPU if it is installed, or else torch."""
    prompts_per_step: int = Field(default=32, ge=1)
    """The batch size of RL: the number of prompts in a step, each of which gives one group."""
    group_size: int = Field(default=8, ge=1)
    """The number of completions for each prompt. It is at least 2 if any reward has a weight."""
    max_new_tokens: int = Field(default=512, ge=1)
    """The most tokens in a completion. In an episode, all that follows the prompt counts."""
    temperature: float = Field(default=1.0, ge=0.01, le=2)
    """The temperature for sampling, and for the trainer's probabilities."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """The nucleus sampling threshold. There is no `top_k` or penalty, as the loss cannot correct for them."""
    stop: list[Text] = Field(default_factory=list)
    """Stop strings, each of which ends a completion and stays in it."""
    max_staleness: int = Field(default=0, ge=0)
    """The steps by which the generator lags the trainer. On a cluster, a lag lets both work at once."""
    partial: bool = False
    """Whether long completions are sampled in `max_staleness` slices, so that no step waits for them."""
    max_logprob_gap: Annotated[float, Field(gt=0)] | Literal["auto"] | None = "auto"
    """The largest `rollout/logprob_gap` that is allowed before the run stops. Null sets no limit.

    `auto` is 0.5, and for a run's first gap about three times what rounding gives in its precision.
    """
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
    """A class with `reset` and `step`, as `file.py:name`. It answers each turn that calls no tool."""
    agent: Text | None = None
    """Your agent: a function with its own loop, which calls the model at an OpenAI-compatible URL."""
    style: Literal["forge_rl", "trl"] = "forge_rl"
    """The environment's interface. Use `trl` for one written for TRL's `environment_factory`."""
    args: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for the environment's constructor, or for the agent."""
    max_turns: int = Field(default=4, ge=1)
    """The most turns that the model takes in an episode. For an agent, the default is 100 calls."""
    max_reply_tokens: int = Field(default=256, ge=1)
    """The most tokens in a reply from a tool or the environment. A longer reply is truncated."""
    timeout: float = Field(default=10.0, gt=0)
    """The time limit in seconds for one call. For an agent it is between model calls, and 600 by default."""
    outage_timeout: float = Field(default=180.0, ge=0)
    """How many seconds to keep trying, while a service that the environment or the agent calls is down."""
    concurrency: int = Field(default=1, ge=1)
    """The most calls that run at once. For an agent it counts episodes, even paused ones, and is 256."""
    response_template: dict[str, Any] | None = None
    """A template for parsing the model's tool calls and thinking. It replaces the tokenizer's."""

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
    name: Literal[
        "grpo", "dr_grpo", "dapo", "gspo", "cispo", "rloo", "reinforce_pp", "sft", "dpo", "distill"
    ] = "grpo"
    """The training method. Each RL method is a preset, which changes the defaults of the other keys."""
    beta: float = Field(default=0.1, gt=0)
    """For DPO, the scale of a pair's margin. A higher one keeps the policy closer to the reference."""
    teacher: Text | None = None
    """For `distill`, the teacher model, named as `model` is. It must have the student's vocabulary."""
    teacher_coef: float = Field(default=1.0, gt=0)
    """For `distill`, the weight of the teacher's advantage beside that of the rewards."""
    baseline: Literal["group", "leave_one_out", "none"] = "group"
    """What is subtracted from a reward: its group's mean, the mean of the others, or nothing."""
    scale: Literal["group", "batch", "whiten", "none"] = "group"
    """Whose standard deviation divides the advantage. `whiten` also centres it, over all tokens."""
    std_epsilon: float = Field(default=1e-6, gt=0)
    """A small number that is added to the standard deviation before it divides the advantage."""
    ratio: Literal["token", "sequence"] = "token"
    """Whether the policy ratio is each token's own, or the geometric mean over the completion."""
    clip: Literal["objective", "weight"] = "objective"
    """What is clipped: the objective, as in PPO, or a weight without gradient, as in CISPO."""
    clip_low: float = Field(default=0.2, ge=0, le=1)
    """The lower clip range: the policy ratio is clipped at 1 - `clip_low`."""
    clip_high: float = Field(default=0.2, ge=0)
    """The upper clip range: the policy ratio is clipped at 1 + `clip_high`."""
    aggregation: Literal["sequence", "token", "constant", "sum"] = "sequence"
    """What divides a completion's summed loss: its length, the mean length, the token limit, or nothing."""
    kl_coef: float = Field(default=0.0, ge=0)
    """The weight of the KL penalty. At 0, no reference model is loaded."""
    kl_estimator: Literal["k1", "k2", "k3"] = "k3"
    """The estimator of each token's KL divergence from the reference."""
    kl_in: Literal["loss", "reward", "returns"] = "loss"
    """Where the KL penalty goes: the loss, the completion's reward, or each token's reward to go."""
    entropy_coef: float = Field(default=0.0, ge=0)
    """The weight of the entropy bonus."""
    max_importance_weight: float | None = Field(default=2.0, ge=1)
    """The cap on a token's trainer-to-sampler probability ratio. Null turns the correction off."""
    dynamic_rounds: int = Field(default=0, ge=0)
    """The most batches sampled to fill a step with groups whose rewards differ. 0 keeps every group."""
    overlong_fraction: float = Field(default=0.0, ge=0, le=1)
    """The final fraction of `rollout.max_new_tokens`, over which a length penalty rises. 0 turns it off."""
    overlong_penalty: float = Field(default=1.0, gt=0)
    """The length penalty of a completion that reaches the token limit."""
    advantage_function: Text | None = None
    """Your own advantage, in place of `baseline` and `scale`: `file.py:name` or `package.module:name`."""
    loss_function: Text | None = None
    """Your own policy loss, in place of `ratio` and the clipping: `file.py:name` or `package.module:name`."""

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

    @property
    def has_reference(self) -> bool:
        return self.kl_coef > 0 or self.name == "dpo"

    def departures(self) -> dict[str, Any]:
        """The keys that differ from the preset."""
        preset = type(self).model_construct(name=self.name, **PRESETS[self.name]).model_dump()
        return {key: value for key, value in self.model_dump().items() if value != preset[key]}


class LoraConfig(Section):
    rank: int = Field(default=16, ge=1)
    """The rank of each LoRA adapter. Without a `lora` block, every weight is trained."""
    alpha: float = Field(default=32.0, gt=0)
    """LoRA's scale: an adapter's output is multiplied by `alpha` / `rank`."""
    targets: list[Text] = Field(default_factory=list)
    """The linear layers in the blocks that get adapters, such as `q_proj`. An empty list means all."""


class OptimizerConfig(Section):
    name: Literal["adamw", "muon"] = "adamw"
    """The optimiser. With `muon`, Muon trains the matrices in the blocks and AdamW trains the rest."""
    betas: list[Annotated[float, Field(ge=0, lt=1)]] = Field(default_factory=lambda: [0.9, 0.999])
    """The decay rates of AdamW's two moments."""
    eps: float = Field(default=1e-8, gt=0)
    """AdamW's epsilon, which is added to the divisor of its update."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        rules.enforce(rules.betas(self.betas))
        return self


class TrainerConfig(Section):
    lr: float = Field(default=1e-6, ge=0)
    """The learning rate."""
    optimizer: OptimizerConfig = OptimizerConfig()
    batch_size: int = Field(default=32, ge=1)
    """For SFT and DPO, the number of examples or pairs in a step."""
    warmup_steps: int = Field(default=0, ge=0)
    """The number of warm-up steps, over which the learning rate rises linearly to `lr`."""
    schedule: Literal["constant", "linear", "cosine"] = "constant"
    """How the learning rate decays after warm-up."""
    weight_decay: float = Field(default=0.0, ge=0)
    """The weight decay, which applies to every trained parameter."""
    max_grad_norm: float | None = Field(default=1.0, gt=0)
    """The norm at which the gradient is clipped. Null turns gradient clipping off."""
    minibatches: int = Field(default=1, ge=1)
    """The number of optimiser updates in each pass over a step's groups."""
    epochs: int = Field(default=1, ge=1)
    """The number of passes over each step's groups, known as PPO epochs."""
    precision: Literal["auto", "fp32", "bf16", "fp8"] = "auto"
    """The precision of the computation. Master weights and optimiser state are always fp32."""
    row_tokens: int | Literal["auto"] = "auto"
    """The tokens in a packed row, or micro-batch: a multiple of 128, and at least the longest sequence."""
    activation_checkpointing: bool | Literal["auto"] = "auto"
    """Whether activations are recomputed to save memory. `auto` does so if the run would not fit."""
    lora: LoraConfig | None = None
    """The settings of LoRA adapters. If it is null, every weight is trained."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        rules.enforce(rules.row_tokens(self.row_tokens))
        rules.enforce(rules.lora(self.lora is not None, self.precision))
        return self


class EvalConfig(Section):
    every: int | None = Field(default=50, ge=1)
    """The number of steps between evaluations. A run also evaluates before and after training."""
    limit: int | None = Field(default=500, ge=1)
    """The size of each set's fixed random sample. Null takes all, as `forge-rl eval` does by default."""
    sets: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """The evaluation sets, by name. Each inherits the keys of `data` that it does not set."""
    holdout: int | None = Field(default=None, ge=1)
    """The number of prompts kept out of training, to be evaluated as a set named `holdout`."""
    samples: int = Field(default=1, ge=1)
    """The number of completions for each evaluation prompt. More than 1 needs a `temperature` above 0."""
    temperature: float = Field(default=0.0, ge=0, le=2)
    """The temperature of an evaluation's samples. 0 is greedy."""
    patience: int | None = Field(default=None, ge=1)
    """Early stopping: the run ends after this many evaluations in a row without a new best."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        rules.enforce(rules.evaluation(self.sets, self.holdout, self.samples, self.temperature))
        return self


class CheckpointConfig(Section):
    every: int | None = Field(default=50, ge=1)
    """The number of steps between checkpoints. Null turns them off, unless you also set `every_minutes`."""
    every_minutes: float | None = Field(default=20.0, gt=0)
    """The minutes after a checkpoint at which the next is due, however few steps have passed."""
    keep: int = Field(default=2, ge=1)
    """How many of the newest checkpoints are kept."""
    export_every: int | None = Field(default=None, ge=1)
    """The number of steps between copies of the model in `exports/`, which are never pruned."""
    best: Text | None = "auto"
    """The metric that chooses the model in `best/`. `auto` is the evaluations' score, and null keeps none."""
    best_is: Literal["auto", "highest", "lowest"] = "auto"
    """Which value of `best` wins. `auto` is the lowest of a loss or a KL divergence, or else the highest."""

    @model_validator(mode="before")
    @classmethod
    def _off_by_time_too(cls, given: Any) -> Any:
        if isinstance(given, dict) and "every" in given and given["every"] is None:
            return {"every_minutes": None} | given
        return given

    @model_validator(mode="after")
    def _check(self) -> Self:
        rules.enforce(rules.no_switch("best", self.best, "a metric, such as eval/reward"))
        return self


class WandbConfig(Section):
    project: Text = "forge-rl"
    """The Weights & Biases project to log to. Without a `wandb` block, wandb is not used."""
    entity: str | None = None
    """The wandb team or user that owns the project."""
    name: str | None = None
    """The run's name in wandb."""
    group: str | None = None
    """The wandb group that the run belongs to."""
    tags: list[Text] = Field(default_factory=list)
    """The run's tags in wandb."""
    mode: Literal["online", "offline"] | None = None
    """Whether wandb logs online or offline. Null leaves that to wandb's own settings."""


class LoggingConfig(Section):
    wandb: WandbConfig | None = None
    tensorboard: bool = False
    """Whether to write the metrics for TensorBoard, into the run folder's `tensorboard/`."""
    mlflow: Text | None = None
    """The tracking URI of MLflow, such as `http://localhost:5000` or `sqlite:///mlflow.db`."""
    samples: bool = False
    """Whether the trackers get prompts and completions. Otherwise they get only metrics and the recipe."""
    rollouts_every: int | None = Field(default=1, ge=1)
    """Completions are written to `rollouts/` at every step that is a multiple of this. Null writes none."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        rules.enforce(rules.no_switch("mlflow", self.mlflow, "a tracking URI, such as sqlite:///mlflow.db"))
        return self


class TrainerLayout(Section):
    replicas: int = Field(default=1, ge=1)
    """The number of data-parallel copies of the sharded model."""
    shards: int = Field(default=1, ge=1)
    """The number of workers over which FSDP spreads weights, gradients and optimiser state."""
    tensor_parallel: int = Field(default=1, ge=1)
    """The number of workers, on one node, that split each matrix product."""
    context_parallel: int = Field(default=1, ge=1)
    """The number of workers that split each row, for long sequences. They also shard the weights."""
    offload: bool | Literal["auto"] = "auto"
    """With `colocate`, whether Adam's state waits in main memory while the generator has the GPU."""
    gathered_blocks: Annotated[int, Field(ge=0)] | Literal["auto"] = "auto"
    """How many blocks FSDP keeps unsharded between the rows of an update. `auto` is all that fit a GPU."""

    @property
    def workers(self) -> int:
        return self.replicas * self.weight_shards * self.tensor_parallel

    @property
    def weight_shards(self) -> int:
        """The workers over which FSDP spreads one copy of the weights."""
        return self.shards * self.context_parallel

    def __str__(self) -> str:
        sizes = {"replicas": self.replicas, "shards": self.shards}
        sizes |= {"context parallel": self.context_parallel} if self.context_parallel > 1 else {}
        sizes |= {"tensor parallel": self.tensor_parallel}
        return f"{' x '.join(map(str, sizes.values()))} ({' x '.join(sizes)})"


class GeneratorLayout(Section):
    replicas: int = Field(default=1, ge=1)
    """The number of engines that share the prompts. With `colocate`, the default is as many as fit."""
    tensor_parallel: int = Field(default=1, ge=1)
    """The number of devices, on one node, for each generator replica. More than 1 needs vLLM."""


class ClusterConfig(Section):
    address: Text | None = None
    """The address of a running Ray cluster, as `auto` or `host:port`. Null starts a private, local one."""
    colocate: bool = False
    """Whether trainer and generator take turns on the same devices, so that none stands idle."""
    trainer: TrainerLayout = TrainerLayout()
    generator: GeneratorLayout = GeneratorLayout()
    timeout: float = Field(default=3600.0, gt=0)
    """The time limit, in seconds, for any one wait on a worker."""
    join_timeout: float = Field(default=0.0, ge=0)
    """How many seconds to wait for more nodes, if the cluster at `address` is still too small."""
    max_restarts: int = Field(default=3, ge=0)
    """How often the run restarts by itself after losing a trainer worker, with no new checkpoint between."""

    @model_validator(mode="wrap")
    @classmethod
    def _fill_the_devices(cls, given: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        self = validate(given)
        if not self.colocate or "replicas" in self.generator.model_fields_set:
            return self
        replicas = max(1, self.trainer.workers // self.generator.tensor_parallel)
        # The recipe has not set it, and a method that samples nothing must still see that.
        generator = GeneratorLayout(replicas=replicas, tensor_parallel=self.generator.tensor_parallel)
        filled = self.model_copy(update={"generator": generator})
        filled.model_fields_set.intersection_update(self.model_fields_set)
        return filled

    @model_validator(mode="after")
    def _check(self) -> Self:
        rules.enforce(rules.colocation(self.model_dump(), self.trainer.workers))
        return self
