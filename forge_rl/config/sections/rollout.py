"""`rollout` and `episodes`: how completions are sampled, in one turn or in several."""

import ipaddress
import re
from typing import Annotated, Any, Literal

from pydantic import Field

from forge_rl.config.sections.base import Code, Faults, Section, Text, Tool, matching

FORMER_MAX_REPLY_TOKENS = 256  # the default up to release 0.2, which its runs' config.yaml spell out
SECOND_SWITCH = "is a second compile switch. Remove it, and use the top-level `compile: true` or `false`."

_WEIGHTS = "the generator must hold the trainer's weights and tokenizer; set `model`"
_SAMPLING = "sampling must follow `rollout` alone, or the trainer would correct for another distribution"
_PLACEMENT = "set `cluster.generator`"
_RESERVED_VLLM_ARGUMENTS = {
    **dict.fromkeys(("model", "tokenizer", "revision", "load_format"), _WEIGHTS),
    **dict.fromkeys(("logprobs_mode", "generation_config", "override_generation_config"), _SAMPLING),
    **dict.fromkeys(("tensor_parallel_size", "pipeline_parallel_size", "data_parallel_size"), _PLACEMENT),
    "distributed_executor_backend": _PLACEMENT,
    **dict.fromkeys(("spec_method", "spec_model", "spec_tokens"), "set `rollout.vllm.speculative_config`"),
    "dtype": "set `trainer.precision`",
    "seed": "set the top-level `seed`",
    "max_model_len": "set `data.max_prompt_tokens` and `rollout.max_new_tokens`",
    "skip_tokenizer_init": "it follows from how completions are decoded and stopped",
    "enable_sleep_mode": "it follows from whether the engine shares its GPU",
    "worker_extension_cls": "weights are updated through it",
}


def is_compile_switch(name: str) -> bool:
    return bool(re.search(r"(^|[_.-])compiled?($|[_.-])|enforce.eager|^(use_)?cuda_?graphs?$", name))


class RolloutConfig(Section):
    engine: Literal["auto", "vllm", "torch"] = "auto"
    """The inference engine. `auto` is vLLM on a GPU if it is installed, or else torch."""
    precision: Literal["auto", "fp8"] = "auto"
    """The generator's precision. `auto` is the trainer's dtype. With `fp8`, vLLM rounds the weights."""
    prompts_per_step: int = Field(default=32, ge=1)
    """The batch size of RL, in prompts. Each prompt gives one group."""
    group_size: int = Field(default=8, ge=1)
    """The number of completions for each prompt. It must be at least 2 if any reward has a weight."""
    max_new_tokens: int = Field(default=512, ge=1)
    """The most tokens in a completion. In an episode, all that follows the prompt counts."""
    temperature: float = Field(default=1.0, ge=0.01, le=2)
    """The temperature for sampling, and for the trainer's probabilities."""
    top_p: float = Field(default=1.0, gt=0, le=1)
    """The nucleus sampling threshold. There is no `top_k` or penalty, as the loss cannot correct for them."""
    stop: list[Text] = Field(default_factory=list)
    """Strings that end a completion. The completion keeps the string."""
    max_staleness: int = Field(default=0, ge=0)
    """The steps by which the generator lags the trainer. On a cluster, a lag lets both work at once."""
    partial: bool = False
    """Sample long completions in `max_staleness` slices (2 or more), so that no step waits for them."""
    max_logprob_gap: Annotated[float, Field(gt=0)] | Literal["auto"] | None = "auto"
    """The run stops if `rollout/logprob_gap` exceeds this. Null sets no limit.

    `auto` is 0.5, but the run's first gap may be only about three times its precision's rounding error.
    """
    router_replay: bool | Literal["auto"] = "auto"
    """Train each token of a mixture on the experts that sampled it. `auto` does so wherever it can."""
    vllm: dict[str, Any] = Field(default_factory=dict)
    """Further arguments for vLLM's engine."""

    @property
    def is_quantised(self) -> bool:
        """Whether vLLM rounds the weights that it gets."""
        by_vllm = self.vllm.get("quantization") or self.vllm.get("quantization_config")
        return self.precision == "fp8" or bool(by_vllm)

    @property
    def speculation(self) -> dict[str, Any]:
        """vLLM's settings for speculative decoding, if any."""
        settings = self.vllm.get("speculative_config")
        return settings if isinstance(settings, dict) else {}

    @property
    def draft_model(self) -> str | None:
        """The drafter's name, if it is a whole model and not a head on the policy."""
        name = self.speculation.get("model")
        is_whole = self.speculation.get("method") in (None, "draft_model")
        return str(name) if name and is_whole and name not in ("ngram", "[ngram]") else None

    @property
    def drafts_with_own_head(self) -> bool:
        """Whether the drafter is the MTP head in the model's own checkpoint."""
        return str(self.speculation.get("method")).endswith("mtp") and not self.speculation.get("model")

    def check_precision(self) -> Faults:
        if self.precision == "fp8" and self.engine == "torch":
            yield "precision", "`fp8` needs vLLM. Set `engine: vllm`, or `precision: auto`."
        if self.precision == "fp8" and "quantization" in self.vllm:
            yield ("vllm", "quantization"), "cannot stand beside `rollout.precision: fp8`. Keep one of them."

    def check_speculation(self) -> Faults:
        key = ("vllm", "speculative_config")
        if not isinstance(self.vllm.get("speculative_config"), dict | None):
            yield key, "must be a mapping, as in `{method: mtp, num_speculative_tokens: 2}`."
        if self.speculation.get("rejection_sample_method", "standard") not in ("standard", "block"):
            cause = "accepts tokens that the policy did not sample, and the run would train on them"
            yield (*key, "rejection_sample_method"), f"{cause}. Use `standard` or `block`."
        drafted = self.speculation.get("num_speculative_tokens")
        if drafted is not None and (type(drafted) is not int or drafted < 1):
            yield (*key, "num_speculative_tokens"), "must be a whole number of at least 1."
        if "enforce_eager" in self.speculation:
            yield (*key, "enforce_eager"), SECOND_SWITCH

    def check_partial(self) -> Faults:
        if self.partial and self.max_staleness < 2:
            yield "partial", "needs `rollout.max_staleness` of 2 or more, which is the number of slices."

    def check_vllm(self) -> Faults:
        if self.vllm and self.engine == "torch":
            yield "vllm", "has no effect with `engine: torch`. Remove it, or pass '~rollout.vllm'."
        for name, value in self.vllm.items():
            if name in _RESERVED_VLLM_ARGUMENTS:
                yield ("vllm", name), f"is set by forge-rl ({_RESERVED_VLLM_ARGUMENTS[name]}). Remove it."
            elif is_compile_switch(name) or (name == "optimization_level" and str(value) in ("0", "O0")):
                yield ("vllm", name), SECOND_SWITCH
            elif not name.isidentifier():
                yield ("vllm", name), "is not an engine argument. Use its Python name, as in `max_num_seqs`."
            elif name == "compilation_config" and not isinstance(value, dict):
                yield ("vllm", name), "must be a mapping, as in `{mode: 0}`."

    def conflicts_with(self, compile_flag: bool) -> Faults:
        """Yield the vLLM arguments that contradict `compile`, by their keys in the whole recipe.

        `true` needs CUDA graphs and leaves Inductor free, and `false` allows neither.
        """
        compiles = f"compiles against `compile: false`, so it {SECOND_SWITCH}"
        if not compile_flag and self.vllm.get("optimization_level") is not None:
            yield "rollout.vllm.optimization_level", compiles
        for name, value in self.vllm.get("compilation_config", {}).items():
            key = ("rollout", "vllm", "compilation_config", name)
            is_on = bool(value) and str(value).upper() != "NONE"
            sets_graphs = name in ("cudagraph_mode", "cudagraph_capture_sizes", "max_cudagraph_capture_size")
            if compile_flag and sets_graphs and value is not None and not is_on:
                yield key, f"turns CUDA graphs off against `compile: true`, so it {SECOND_SWITCH}"
            elif not compile_flag and name in ("cudagraph_mode", "mode") and is_on:
                yield key, compiles


class McpServerConfig(Section):
    command: list[str] = Field(default_factory=list)
    """The program and arguments that start the server. `python` is forge_rl's own interpreter."""
    cwd: Text | None = None
    """The folder in which the command runs, which by default is the recipe's."""
    env: dict[str, str] = Field(default_factory=dict)
    """The command's environment variables, beside PATH, HOME and a few like them."""
    url: Annotated[Text, matching("https?://.+", "must start with http:// or https://.")] | None = None
    """The address of a running server (streamable HTTP), in place of `command`."""
    headers: dict[str, str] = Field(default_factory=dict)
    """The headers of each request to `url`."""
    tools: list[Text] = Field(default_factory=list)
    """The names of the tools that the model may call. Without any, it may call all."""

    def check_kind(self) -> Faults:
        if bool(self.command) == bool(self.url):
            yield (), "needs either a `command` or a `url`. Set one of them."
        elif self.url:
            for name in self.changed("cwd", "env"):
                yield name, "is for a `command`, and this server has a `url`. Remove it."
        elif self.headers:
            yield "headers", "are for a `url`, and this server has a `command`. Use `env`."


class EpisodesConfig(Section):
    tools: list[Tool] = Field(default_factory=list)
    """What the model may call: the built-in `python`, or functions as `file.py:name` or `module:name`."""
    mcp: dict[str, McpServerConfig] = Field(default_factory=dict)
    """MCP servers whose tools the model may call, by name. Each has a `command` or a `url`."""
    environment: Code | None = None
    """A class with `reset` and `step`, as `file.py:name`. It answers each turn that calls no tool."""
    agent: Code | None = None
    """Your function with its own loop, which calls the model through OpenAI's or Anthropic's API."""
    listen: str = "127.0.0.1"
    """The IP address of an agent's endpoint. For an agent in a container, give one that it can reach."""
    style: Literal["forge_rl", "trl"] = "forge_rl"
    """The environment's interface. Use `trl` for one written for TRL's `environment_factory`."""
    args: dict[str, Any] = Field(default_factory=dict)
    """Keyword arguments for the environment's constructor, or for the agent."""
    max_turns: int = Field(default=4, ge=1)
    """The most turns of the model in an episode. An agent's default is 100 calls."""
    max_reply_tokens: int | None = Field(default=None, ge=1)
    """A longer reply of a tool or the environment is cut. Null cuts only to fit `rollout.max_new_tokens`."""
    timeout: float = Field(default=10.0, gt=0)
    """A call's time limit in seconds. For an agent it limits the time between model calls, and is 600."""
    outage_timeout: float = Field(default=180.0, ge=0)
    """The seconds to keep trying while a service that the environment or the agent calls is down."""
    concurrency: int = Field(default=1, ge=1)
    """The most calls at once: 8 with `python` or `mcp`. For an agent it counts episodes, and is 256."""
    images: bool | None = None
    """Whether episodes may show the model images. Null is true if their code or their tools speak of them."""
    response_template: dict[str, Any] | None = None
    """A template for parsing the model's tool calls and thinking, in place of the tokenizer's."""

    @classmethod
    def implied_defaults(cls, given: dict[str, Any]) -> dict[str, Any]:
        if given.get("agent"):
            return {"max_turns": 100, "timeout": 600.0, "concurrency": 256}
        tools = given.get("tools")
        has_python = isinstance(tools, list) and "python" in tools
        return {"concurrency": 8} if has_python or given.get("mcp") else {}

    @property
    def functions(self) -> list[str]:
        """The tools that are the user's own functions."""
        return [tool for tool in self.tools if tool != "python"]

    @property
    def makes_prompts(self) -> bool:
        """Whether the user's code may add to a row's prompt, or stand in for it."""
        return bool(self.environment or self.agent)

    def check_kind(self) -> Faults:
        if not (self.tools or self.mcp or self.environment or self.agent):
            yield (
                (),
                "needs `tools`, `mcp`, an `environment` or an `agent`. For one turn, remove this section.",
            )
        elif self.agent:
            idle = self.changed("tools", "mcp", "environment", "style")
            if self.max_reply_tokens not in (None, FORMER_MAX_REPLY_TOKENS):
                idle.append("max_reply_tokens")
            for name in idle:
                yield name, "cannot stand beside `agent`, which runs its own loop and tools. Remove it."
        elif self.environment is None:
            for name in self.changed("args", "style"):
                yield name, "is for an `environment`, and there is none. Remove it."

    def check_listen(self) -> Faults:
        if self.changed("listen") and not self.agent:
            yield "listen", "is for an `agent`, and there is none. Remove it."
        try:
            ipaddress.ip_address(self.listen)
        except ValueError:
            yield "listen", "must be an IP address without a port, such as 127.0.0.1 or 172.17.0.1."

    def check_tool_calls(self) -> Faults:
        if self.max_turns == 1 and (self.tools or self.mcp or self.style == "trl"):
            yield "max_turns", "leaves no turn in which to read a tool's result. Use at least 2."
        if self.response_template is not None:
            fields = self.response_template.get("fields")
            if not (fields and isinstance(fields, dict)):
                yield "response_template", "needs `fields`, a mapping such as {tool_calls: ...}. Add it."
