"""What types cannot say. Each rule yields the keys at fault, relative to its section, with a remedy."""

import math
import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import ValidationError
from pydantic_core import InitErrorDetails, PydanticCustomError

from forge_rl.config.origin import Key

Faults = Iterator[tuple[Key, str]]

SECOND_SWITCH = "is a second compile switch. Remove it, and use the top-level `compile: true` or `false`."
ROW_MULTIPLE = 128  # FlexAttention's block
RESERVED_LABELS = ("mean", "std", "equal_groups", "errors", "left_out", "unscored")
# A rule that blames the first key also reads the second, and says nothing true while that is invalid.
ALSO_READS = {
    "trainer.minibatches": "rollout.prompts_per_step",
    "algorithm.max_importance_weight": "rollout.max_staleness",
    "rollout.partial": "rollout.max_staleness",
    "cluster.generator.replicas": "rollout.prompts_per_step",
    "cluster.trainer.context_parallel": "trainer.row_tokens",
    "eval.samples": "eval.temperature",
    "eval.sets": "data",
    "rewards": "rewards",
}
_RAW_WEIGHTS = "the generator must hold the trainer's weights and tokenizer; set `model`"
_SAMPLING = "sampling must follow `rollout` alone, or the trainer would correct for another distribution"
_PLACEMENT = "set `cluster.generator`"
OUR_VLLM_ARGUMENTS = {
    **dict.fromkeys(("model", "tokenizer", "revision", "load_format"), _RAW_WEIGHTS),
    **dict.fromkeys(("logprobs_mode", "generation_config", "override_generation_config"), _SAMPLING),
    **dict.fromkeys(("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size"), _PLACEMENT),
    "distributed_executor_backend": _PLACEMENT,
    "dtype": "set `trainer.precision`",
    "seed": "set the top-level `seed`",
    "max_model_len": "set `data.max_prompt_tokens` and `rollout.max_new_tokens`",
    "skip_tokenizer_init": "it follows from how completions are decoded and stopped",
    "enable_sleep_mode": "it follows from whether the engine shares its GPU",
    "worker_extension_cls": "weights are updated through it",
}


def enforce(faults: Faults) -> None:
    """Raises all of `faults` as one error, to whose keys pydantic prefixes the section's."""
    errors = [
        InitErrorDetails(type=PydanticCustomError("rule", "{text}", {"text": text}), loc=key, input=None)
        for key, text in faults
    ]
    if errors:
        raise ValidationError.from_exception_data("recipe", errors)


def nested(error: ValidationError, *parent: str) -> list[InitErrorDetails]:
    """The entries of `error`, moved under `parent`."""
    return [
        InitErrorDetails(
            type=PydanticCustomError(entry["type"], "{text}", {"text": entry["msg"]}),
            loc=(*parent, *entry["loc"]),
            input=entry["input"],
        )
        for entry in error.errors()
    ]


def is_compile_switch(name: str) -> bool:
    return bool(re.search(r"(^|[_.-])compiled?($|[_.-])|enforce.eager|^(use_)?cuda_?graphs?$", name))


def data_source(path: str | None, task: str | None, subset: str | None, split: str) -> Faults:
    if path is None and task is None:
        yield (), "has no source. Set `path` to a hub data set, file or folder, or `task: arithmetic`."
    elif path is not None and task is not None:
        yield ("task",), "cannot stand beside `path`. Keep one of the two."
    elif task is not None:
        if subset is not None:
            yield ("subset",), f"the task `{task}` has no subsets. Remove this key."
        if split not in ("train", "test"):
            yield ("split",), f"the task `{task}` has no split {split!r}. Use `train` or `test`."


def task(name: str | None, args: Mapping[str, Any]) -> Faults:
    if name is not None and not re.fullmatch(r"arithmetic|blank|reasoning_gym/\w+", name):
        yield ("task",), f"must be `arithmetic`, `blank` or `reasoning_gym/<name>`, not {name!r}."
    elif args and not str(name).startswith("reasoning_gym/"):
        yield ("task_args",), "are for `task: reasoning_gym/<name>`. Remove them."


def gym_scorer(builtins: list[str | None], tasks: list[str | None]) -> Faults:
    if "reasoning_gym" in builtins and not any(str(task).startswith("reasoning_gym/") for task in tasks):
        key = builtins.index("reasoning_gym"), "builtin"
        yield key, "scores the problems of `data.task: reasoning_gym/<name>`. Set that, or another reward."


def data_layout(encoding: str | None, choices_field: object, chat_template: object) -> Faults:
    try:
        "a".encode(encoding or "utf-8")
    except (LookupError, ValueError):
        yield (
            ("encoding",),
            f"Python knows no text encoding {encoding!r}. Use a name such as utf-8 or cp1250.",
        )
    if choices_field is True:
        yield ("choices_field",), "must name the column that holds the choices, or be false."
    if isinstance(chat_template, str) and re.search(r"\{[{%]", chat_template):
        yield ("chat_template",), "is a template and not a path. Save it as a .jinja file, and name that."


def unseen_rows(training: Mapping[str, Any], evaluation: Mapping[str, Any]) -> Faults:
    def source(data: Mapping[str, Any]) -> tuple[object, ...]:
        return (
            data["path"] and os.path.realpath(data["path"]),
            data["task"],
            data["task_args"],
            data["subset"],
        )

    splits = training["split"], evaluation["split"]
    # `train[:100]` lies within `train`.
    overlap = splits[0] == splits[1] or any(a.startswith(f"{b}[") for a, b in (splits, splits[::-1]))
    one_file = os.path.isfile(training["path"] or "")  # noqa: PTH113 (never raises)
    if (overlap or one_file) and source(training) == source(evaluation):
        other = "`path` (a file has one split)" if one_file else "`split` or `path`"
        yield (), f"would evaluate on the training rows. Give it another {other}, or use `eval.holdout`."


def mix(sets: Mapping[str, Mapping[str, Any]]) -> Faults:
    for name, overlay in sets.items():
        if "mix" in overlay:
            yield ("mix", name, "mix"), "mixes do not nest. List every set under `data.mix`."
        elif "epochs" in overlay:
            yield ("mix", name, "epochs"), "counts passes over all the training data. Set `data.epochs`."
        elif not {"path", "task", "task_args", "subset", "split"} & set(overlay):
            yield ("mix", name), "would be the same rows as `data`. Give it a `path`, `subset` or `split`."


def length(has_steps: bool, epochs: float | None) -> Faults:
    if has_steps and epochs is not None:
        yield ("data", "epochs"), "cannot stand beside `steps`, as each sets the run's length. Keep one."


def _function(key: Key, spec: str | None) -> Faults:
    if spec is not None and not re.fullmatch(r"(.+\.py|[^\W\d]\w*(\.\w+)*):[^\W\d]\w*", spec):
        yield key, f"must be `file.py:name` or `package.module:name`, not {spec!r}."


def reward(given: Mapping[str, Any]) -> Faults:
    """`given` holds the keys that are not at their defaults."""
    kinds, args = (
        [kind for kind in ("builtin", "function", "model", "judge") if kind in given],
        given.get("args", {}),
    )
    if not kinds:
        yield (
            (),
            "needs `builtin` (such as math), `function` (file.py:name), `model` (a classifier) or `judge`.",
        )
    elif len(kinds) > 1:
        yield (kinds[1],), f"cannot stand beside `{kinds[0]}`. Make them two entries of `rewards`."
    elif "function" in given:
        yield from _function(("function",), given["function"])
    elif "style" in given:
        yield ("style",), "says how to call a `function`, and this reward has none. Remove it."
    elif "model" in given:
        yield from _reward_model(given, args)
    elif "judge" in given:
        yield from _judge(given["judge"]["url"], args)
    else:
        builtin = given["builtin"]
        takes = "only `pattern`" if builtin == "regex" else "no arguments"
        for name in args:
            if (builtin, name) != ("regex", "pattern"):
                yield ("args", name), f"the built-in `{builtin}` takes {takes}. Remove this key."
        if builtin == "regex":
            yield from _pattern(args.get("pattern"))


def _judge(url: str, args: Mapping[str, Any]) -> Faults:
    if not re.match(r"https?://[^/\s]+", url) or url.rstrip("/").endswith("/chat/completions"):
        yield ("judge", "url"), "must be the base of the server's API, such as http://localhost:8000/v1."
    for name in ("model", "messages", "stream", "n"):
        if name in args:
            yield ("args", name), "is set by forge-rl in each request to a judge. Remove it."


def _reward_model(given: Mapping[str, Any], args: Mapping[str, Any]) -> Faults:
    for name in ("timeout", "concurrency"):
        if name in given:
            yield (name,), "has no effect on a reward model, which runs in batches. Remove it."
    for name, value in args.items():
        if name not in ("label", "text", "max_tokens"):
            yield ("args", name), "a reward model takes `label`, `text` and `max_tokens`. Remove this key."
        elif name == "text" and value not in ("conversation", "completion"):
            yield ("args", name), f"must be `conversation` or `completion`, not {value!r}."
        elif name == "max_tokens" and not (type(value) is int and value >= 8):
            yield ("args", name), f"must be a whole number of at least 8, not {value!r}."


def episodes(given: Mapping[str, Any]) -> Faults:
    """`given` holds the keys that are not at their defaults."""
    tools, environment, agent = given.get("tools", []), given.get("environment"), given.get("agent")
    if not (tools or environment or agent):
        yield (), "needs `tools`, an `environment` or an `agent`. For one turn, remove this section."
    elif agent:
        for name in ("tools", "environment", "style", "max_reply_tokens"):
            if name in given:
                yield (name,), "cannot stand beside `agent`, which runs its own loop and tools. Remove it."
    elif environment is None:
        for name in ("args", "style"):
            if name in given:
                yield (name,), "is for an `environment`, and there is none. Remove it."
    if (tools or "style" in given) and given.get("max_turns") == 1:
        yield ("max_turns",), "leaves no turn in which to read a tool's result. Use at least 2."
    yield from _function(("environment",), environment)
    yield from _function(("agent",), agent)
    for index, tool in enumerate(tools):
        yield from _function(("tools", index), tool)


def blank_rows(makes_prompts: bool) -> Faults:
    if not makes_prompts:
        yield (), "needs an `environment` or an `agent`, as `data.task: blank` gives no prompts. Set one."


def agent_data(given: Mapping[str, Any]) -> Faults:
    if given.get("prefill") or given.get("last_assistant_message") == "prefill":
        yield ("agent",), "writes its own prompts, so the data can give no prefill. Remove one of the two."


def response_template(template: Mapping[str, Any] | None) -> Faults:
    if template is not None and not (isinstance(fields := template.get("fields"), dict) and fields):
        yield ("response_template",), "needs `fields`, a mapping such as {tool_calls: ...}. Add it."


def environment_reward(used: bool, has_source: bool) -> Faults:
    if used and not has_source:
        yield (), "the reward `builtin: environment` needs `episodes.environment` or `agent`. Set one."


def algorithm(values: Mapping[str, Any], departures: Mapping[str, Any]) -> Faults:
    replaced = {
        "advantage_function": ("baseline", "scale", "std_epsilon"),
        "loss_function": ("ratio", "clip", "clip_low", "clip_high"),
    }
    for function, names in replaced.items():
        yield from _function((function,), values[function])
        for name in names:
            if values[function] and name in departures:
                yield (name,), f"has no effect beside `{function}`. Remove one of the two."
    if values["baseline"] == "none" and values["scale"] in ("group", "batch"):
        yield (
            ("scale",),
            "with no baseline, equal rewards would be divided by almost 0. Use `whiten` or `none`.",
        )
    if values["kl_coef"] and (values["kl_estimator"], values["kl_in"]) == ("k1", "loss"):
        yield (
            ("kl_estimator",),
            "in the loss, `k1` has a gradient of zero on average. Use `k2` or `k3`, or `kl_in: reward`.",
        )


def no_switch(name: str, text: str | None, wanted: str) -> Faults:
    if str(text).lower() in ("true", "false", "yes", "no", "on", "off"):
        yield (name,), f"is not a switch. Give {wanted}, or null to turn it off."


def betas(values: list[float]) -> Faults:
    if len(values) != 2:
        yield ("betas",), "must be two numbers, as in [0.9, 0.999]."


def lora(used: bool, precision: str) -> Faults:
    if used and precision == "fp8":
        yield ("precision",), "`fp8` cannot be combined with `lora`. Use `bf16`."


def _pattern(pattern: object) -> Faults:
    if not isinstance(pattern, str) or not pattern:
        yield (
            ("args", "pattern"),
            "the built-in `regex` needs this text, as in `args: {pattern: '^<think>'}`.",
        )
        return
    try:
        re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        yield ("args", "pattern"), f"is not a regular expression: {error}. Correct it, in single quotes."


def reward_labels(labels: list[str]) -> Faults:
    for index, label in enumerate(labels):
        if label in RESERVED_LABELS:
            yield (index, "name"), f"`reward/{label}` is a metric already. Give this reward another `name`."
        elif label in labels[:index]:
            yield (index, "name"), f"two rewards are called `{label}`. Give this one another `name`."


def vllm_arguments(engine: str, arguments: Mapping[str, Any]) -> Faults:
    if arguments and engine == "torch":
        yield ("vllm",), "has no effect with `engine: torch`. Remove it (as an override: '~rollout.vllm')."
    for name, value in arguments.items():
        if name in OUR_VLLM_ARGUMENTS:
            yield ("vllm", name), f"is set by forge-rl ({OUR_VLLM_ARGUMENTS[name]}). Remove it."
        elif is_compile_switch(name) or (name == "optimization_level" and str(value) in ("0", "O0")):
            yield ("vllm", name), SECOND_SWITCH
        elif not name.isidentifier():
            yield ("vllm", name), "is not an engine argument. Use its Python name, as in `max_num_seqs`."
        elif name == "compilation_config" and not isinstance(value, dict):
            yield ("vllm", name), "must be a mapping, as in `{mode: 0}`."


def vllm_against_flag(flag: bool, arguments: Mapping[str, Any]) -> Faults:
    """`true` needs CUDA graphs and leaves Inductor free; `false` allows neither."""
    if not flag and arguments.get("optimization_level") is not None:
        yield ("vllm", "optimization_level"), f"compiles against `compile: false`, so it {SECOND_SWITCH}"
    for name, value in arguments.get("compilation_config", {}).items():
        if value is None:
            continue
        off = not value or str(value).upper() == "NONE"
        switches_graphs = name == "cudagraph_mode"
        sizes_graphs = name in ("cudagraph_capture_sizes", "max_cudagraph_capture_size")
        key = ("vllm", "compilation_config", name)
        if flag and off and (switches_graphs or sizes_graphs):
            yield key, f"turns CUDA graphs off against `compile: true`, so it {SECOND_SWITCH}"
        elif not flag and not off and (switches_graphs or name == "mode"):
            yield key, f"compiles against `compile: false`, so it {SECOND_SWITCH}"


def row_tokens(tokens: int | str) -> Faults:
    if isinstance(tokens, int) and (tokens < 1 or tokens % ROW_MULTIPLE):
        above = max(ROW_MULTIPLE, tokens + -tokens % ROW_MULTIPLE)
        yield (
            ("row_tokens",),
            f"must be a positive multiple of {ROW_MULTIPLE}, not {tokens}. Use {above} or `auto`.",
        )


def minibatches(count: int, prompts_per_step: int) -> Faults:
    if count > prompts_per_step:
        yield (
            ("minibatches",),
            f"each needs a whole group. Use at most `rollout.prompts_per_step` ({prompts_per_step}).",
        )


def evaluation(
    sets: Mapping[str, Mapping[str, Any]], holdout: int | None, samples: int, temperature: float
) -> Faults:
    if 0 < temperature < 0.01:
        yield ("temperature",), "is too low to sample at. Use 0 for greedy decoding, or at least 0.01."
    if samples > 1 and temperature == 0:
        yield ("samples",), "greedy samples are all alike. Use 1, or raise `eval.temperature`."
    for name in sets:
        for key in {"weight", "mix", "epochs"} & set(sets[name]):
            yield ("sets", name, key), "is for training data. Remove it; each set is evaluated by itself."
        if not re.fullmatch(r"[^/\s][^/]*", name):
            yield ("sets", name), "becomes part of `eval/<set>/<reward>`. Use a name without a slash."
        elif name == "holdout" and holdout is not None:
            yield ("sets", name), "is the name of the set that `eval.holdout` makes. Rename it."


def precision(name: str, flag: bool) -> Faults:
    if name == "fp8" and not flag:
        yield (
            ("precision",),
            "`fp8` needs `compile: true`: unfused, its casts cost more than it saves. Use `bf16`.",
        )


def partial(enabled: bool, max_staleness: int) -> Faults:
    if enabled and max_staleness < 2:
        yield ("partial",), "needs `rollout.max_staleness` of 2 or more, which is the number of slices."


def lag(max_importance_weight: float | None, max_staleness: int) -> Faults:
    if max_importance_weight is None and max_staleness:
        yield (
            ("max_importance_weight",),
            "null would leave the generator's lag uncorrected. Set a cap, or `rollout.max_staleness: 0`.",
        )


def colocation(values: Mapping[str, Any], devices: int) -> Faults:
    replicas, tp_size = values["generator"]["replicas"], values["generator"]["tensor_parallel"]
    if values["join_timeout"] and values["address"] is None:
        yield ("join_timeout",), "is for a running cluster, and a private Ray has one node. Set `address`."
    if not values["colocate"]:
        if values["trainer"]["offload"] is True:
            yield ("trainer", "offload"), "makes room for a generator on the same GPUs. Set `colocate: true`."
    elif devices % tp_size:
        yield (
            ("generator", "tensor_parallel"),
            f"with `colocate`, it must divide the trainer's devices, which number {devices}. Change either.",
        )
    elif replicas * tp_size > devices:
        yield (
            ("generator", "replicas"),
            f"with `colocate`, the generator runs on the trainer's devices, which number {devices}. Use at "
            f"most {devices // tp_size}, or raise cluster.trainer.shards.",
        )


def row_multiple(context_parallel: int) -> int:
    """Each worker's part of a row is a multiple of 16 tokens, which FP8 needs."""
    return math.lcm(ROW_MULTIPLE, 16 * context_parallel)


def split_rows(tokens: int | str, context_parallel: int) -> Faults:
    if isinstance(tokens, int) and tokens % (multiple := row_multiple(context_parallel)):
        yield (
            ("trainer", "context_parallel"),
            f"cannot split rows of {tokens} tokens evenly. Set trainer.row_tokens to "
            f"{tokens + -tokens % multiple} or `auto`.",
        )


def cluster(address: str | None, replicas: int, prompts_per_step: int | None) -> Faults:
    if address is not None and not re.fullmatch(r"auto|[^/\s]+:\d+", address):
        yield (
            ("address",),
            "must be `auto` or the head's `host:port`. Run the command on a node of the cluster.",
        )
    if prompts_per_step is not None and replicas > prompts_per_step:
        yield (
            ("generator", "replicas"),
            f"some would get no prompt. Use at most `rollout.prompts_per_step` ({prompts_per_step}).",
        )
