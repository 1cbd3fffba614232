"""The plain records that flow between components.

A `Prompt` is sampled by a `SampleRequest` for each turn, which gives a `Completion`. A prompt's completions
are a `Group`, to which rewards add a `Score` each (`ScoredGroup`), and the estimator an advantage each
(`TrainingGroup`). Users' code sees only `Sample` and `Episode`.

For router replay, tokens carry routes: the bytes of an array [tokens, expert layers, k] of experts. A token's
route is that of the position that *predicts* it, which reads the token before. So each sampled token has one,
and a prompt has one for each token but its first. Routes that are not all there count as unknown.
"""

from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress, groupby
from typing import Any, NamedTuple

from forge_rl.images import Image, images_of

Message = dict[str, Any]
Metrics = dict[str, float]
TopLogprobs = tuple[tuple[int, float], ...]  # the likeliest tokens at one position with their log-probs


def route_type(experts: int) -> str:
    """Return the name of the integer type in which routes hold the number of an expert."""
    return "uint8" if experts <= 256 else "int16"


@dataclass(frozen=True)
class Prompt:
    """One row of data, ready for the model."""

    token_ids: tuple[int, ...]
    text: str  # the last user message, without chat markup
    messages: tuple[Message, ...] = ()
    answer: str | None = None
    row: Mapping[str, Any] = field(default_factory=dict)
    source: str = "data"  # or its name in `data.mix` or `eval.sets`
    conversational: bool = False  # the data gave it as messages, not as text
    prefill: str = ""  # the start of the assistant's reply, with which `token_ids` ends
    # What the chat template was given, with the special tokens of the row's own text escaped:
    data_key: str = "data"  # the recipe's key of the set, which has the template
    escaped_messages: tuple[Message, ...] = ()
    tools: tuple[Mapping[str, Any], ...] = ()  # the JSON Schemas of the row's own tools
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    row_index: int | None = field(default=None, compare=False)  # in its set, counting dropped rows too
    # What it is being sampled for:
    task: str = field(default="", compare=False)  # its name in `tasks`, if the recipe has them
    step: int = field(default=0, compare=False)
    is_evaluation: bool = field(default=False, compare=False)

    @property
    def images(self) -> tuple[Image, ...]:
        """The images of its messages, which `token_ids` hold as negative ids."""
        return images_of(self.messages)


class SampleRequest(NamedTuple):
    """A request to a generator, to continue one sequence."""

    prompt: "array[int]"
    seed: int
    limit: int  # on the new tokens
    temperature: float = 1.0  # 0 is greedy
    already_sampled: int = 0  # tokens at the end of `prompt`, which an earlier slice drew with this seed
    priority: int = 0  # the lowest is served first
    group: tuple[str, int] = ("", 0)  # requests of one group share the start of their prompts
    stop: tuple[str, ...] = ()  # texts that end it, besides the recipe's
    grammar: str | None = None  # that the reply must fit, with the tokens that were `already_sampled`
    top_logprobs: int = 0  # how many to report for each token
    streams: bool = False  # its tokens are reported as they come
    images: tuple[Image, ...] = ()  # one for each appearance in `prompt`, in order
    routes_from: int | None = None  # the first token whose route is wanted, from 1 to len(prompt), if any is


class Span(NamedTuple):
    """Neighbouring tokens with one origin."""

    length: int
    version: int | None  # of the weights that sampled them. None for context, such as a tool's reply


class ConstrainedSpan(NamedTuple):
    """Neighbouring tokens of a reply under a grammar, which left the same choice for each."""

    length: int
    version: int | None  # None if it left no choice, as such tokens are not trained on
    mask: bytes  # a bit for each token that it allowed, compressed by zlib. Empty if it left no choice


@dataclass(frozen=True)
class TokenArrays:
    """Tokens, each with its log-prob and its version, in 8 bytes each. NumPy reads them without a copy."""

    ids: "array[int]" = field(default_factory=lambda: array("i"))
    logprobs: "array[float]" = field(default_factory=lambda: array("f"))  # as they were really sampled
    spans: tuple[Span | ConstrainedSpan, ...] = ()
    routes: bytes = field(default=b"", repr=False)

    @classmethod
    def sampled_by(cls, version: int, ids: Iterable[int], logprobs: Iterable[float]) -> "TokenArrays":
        ids = array("i", ids)
        return cls(ids, array("f", logprobs), (Span(len(ids), version),))

    @classmethod
    def given(cls, ids: Sequence[int]) -> "TokenArrays":
        """Return tokens of the data that are trained on. They have no log-probs of their own."""
        return cls.sampled_by(0, ids, array("f", [0.0]) * len(ids))

    @classmethod
    def context(cls, ids: Sequence[int], routes: bytes = b"") -> "TokenArrays":
        """Return tokens that the model reads, and is not trained on."""
        return cls(array("i", ids), array("f", [0.0]) * len(ids), (Span(len(ids), None),), routes)

    def __len__(self) -> int:
        return len(self.ids)

    def __add__(self, other: "TokenArrays") -> "TokenArrays":
        spans = self.spans + other.spans
        routes = self.routes + other.routes
        return TokenArrays(self.ids + other.ids, self.logprobs + other.logprobs, spans, routes)

    def first(self, count: int) -> "TokenArrays":
        """Return the first `count` tokens."""
        spans = []
        left = count
        for span in self.spans:
            if left > 0:
                spans.append(span._replace(length=min(span.length, left)))
            left -= span.length
        routes = self.routes[: count * self.route_bytes]
        return TokenArrays(self.ids[:count], self.logprobs[:count], tuple(spans), routes)

    def constrained(self, masks: Iterable[bytes]) -> "TokenArrays":
        """Return these tokens of one version as sampled under a grammar, with each one's mask."""
        (version,) = self.versions
        runs = groupby(masks)
        spans = (ConstrainedSpan(len(list(run)), version if mask else None, mask) for mask, run in runs)
        return replace(self, spans=tuple(spans))

    @property
    def route_bytes(self) -> int:
        """The size of one token's route, or 0 if they have none."""
        return len(self.routes) // max(len(self), 1)

    @property
    def sampled(self) -> int:
        return sum(span.length for span in self.spans if span.version is not None)

    @property
    def turns(self) -> list[list[Span | ConstrainedSpan]]:
        """The spans of each turn, with the tokens that a grammar forced. Other context divides two turns."""
        runs = groupby(self.spans, lambda span: span.version is not None or isinstance(span, ConstrainedSpan))
        return [list(run) for is_turn, run in runs if is_turn]

    @property
    def turn_lengths(self) -> list[int]:
        """The number of sampled tokens in each turn of the model."""
        return [sum(span.length for span in turn if span.version is not None) for turn in self.turns]

    @property
    def versions(self) -> list[int]:
        """The versions that have sampled any of the tokens, oldest first."""
        return sorted({span.version for span in self.spans if span.version is not None})


TrainedSequence = tuple[tuple[int, ...], TokenArrays]  # a prompt, and what follows it: trained, or context


class SampleResult(NamedTuple):
    """A generator's answer to a request."""

    tokens: TokenArrays
    stopped: bool  # by an end token or a stop text, and not by the limit
    top_logprobs: tuple[TopLogprobs, ...] = ()  # for each token, best first, if the request asked for any
    prompt_routes: bytes = b""  # of the prompt's tokens from the request's `routes_from` on


class RenderedPrompt(NamedTuple):
    """The prompt of a conversation that an environment or an agent began, in place of the row's own."""

    token_ids: tuple[int, ...]
    text: str
    messages: tuple[Message, ...]


@dataclass(frozen=True)
class Completion:
    """All that follows a prompt in one rollout: a single reply, or a whole episode."""

    tokens: TokenArrays  # they end with an end-of-sequence token only if one was sampled
    text: str  # the whole reply, with the markers of its thinking
    truncated: bool  # cut off by the token limit
    # Only for an episode of several turns, whose last gives `text`:
    turns: tuple[Message, ...] = ()  # all that follows the prompt
    environment_reward: float | None = None  # summed over the turns, or what the agent returned
    errors: int = 0  # calls that were malformed or failed
    # The parts of `text`:
    reasoning: str = ""
    response: str = ""
    prefix: str = ""  # the start of `text` that the prompt gave: a template's `<think>`, and the prefill
    # Only for an episode:
    turn_rewards: tuple[float, ...] = ()  # one for each call of the environment's `step`
    failure: str | None = None  # how the environment or the agent failed
    outage: bool = False  # whether it failed through no fault of the policy, as when a service was down
    cut_replies: int = 0  # of tools or the environment, of which the model read only the start
    agent_metrics: Mapping[str, float | str] = field(default_factory=dict)  # returned beside its reward
    turn_times: tuple[int, ...] = ()  # when each of an agent's calls came: 1 + the time of its latest reply
    opening: RenderedPrompt | None = None  # which `tokens` and `turns` follow, in place of the group's prompt
    branches: tuple["Completion", ...] = ()  # an agent's other conversations, each with an opening
    environment_state: Mapping[str, Any] | None = None  # the attributes of an environment written for TRL
    # Only with router replay:
    prompt_routes: bytes = field(default=b"", repr=False)  # of the prompt that `tokens` follow

    @property
    def sampled(self) -> int:
        """The number of tokens that the model sampled, which are those that it is trained on."""
        return self.tokens.sampled + sum(branch.sampled for branch in self.branches)

    @property
    def version(self) -> int | None:
        """The number of training steps behind the oldest weights that sampled any of it, if any did."""
        return min((v for each in (self, *self.branches) for v in each.tokens.versions), default=None)

    def effective_prompt(self, prompt: Prompt) -> Prompt:
        """Return the group's prompt as this completion got it."""
        return prompt if self.opening is None else replace(prompt, **self.opening._asdict())

    def sampled_ids(self) -> list[int]:
        """Return the tokens that the model sampled, one branch after another."""
        tokens = sum((branch.tokens for branch in self.branches), self.tokens)
        is_sampled = (span.version is not None for span in tokens.spans for _ in range(span.length))
        return list(compress(tokens.ids, is_sampled))

    def conversations(self, prompt: Prompt) -> list["Completion"]:
        """Return this branch and the others that hold sampled tokens. Timing has no part in their order."""
        sampled = [each for each in (self, *self.branches) if each.tokens.sampled]
        return sorted(sampled, key=lambda each: (each.effective_prompt(prompt).token_ids, each.tokens.ids))

    def sequences(self, prompt: Prompt) -> list[TrainedSequence]:
        """Return each conversation's prompt, and what follows it."""
        return [(each.effective_prompt(prompt).token_ids, each.tokens) for each in self.conversations(prompt)]


@dataclass(frozen=True, kw_only=True)
class Demonstration(Prompt):
    """A row with replies of its own: one for SFT, or a chosen and a rejected one for DPO."""

    replies: tuple[tuple[TrainedSequence, ...], ...]  # the sequences of each
    later_images: tuple[Image, ...] = ()  # in the questions and tools' results between a reply's turns


class EnvironmentCall(NamedTuple):
    """A call of the user's environment and its result, in values that JSON keeps as they are."""

    method: str
    arguments: list[Any]
    result: Any


@dataclass
class PartialRollout:
    """All that an unfinished rollout has been answered, with which it can be run again to the same point."""

    calls: dict[int, SampleResult] = field(default_factory=dict)  # by turn number, or an agent's by seed
    history: list[EnvironmentCall] = field(default_factory=list)
    tool_replies: list[Message] = field(default_factory=list)  # one for each of the model's tool calls
    tool_errors: int = 0  # among those replies

    def copy(self) -> "PartialRollout":
        return PartialRollout(dict(self.calls), list(self.history), list(self.tool_replies), self.tool_errors)


@dataclass(frozen=True, kw_only=True)
class Episode:
    """What an agent is given: a task, and the endpoint of the model in training."""

    base_url: str
    api_key: str  # of this episode alone, and only while it runs
    untrained_api_key: str = ""  # the same, for calls that are neither trained on nor graded
    model: str
    messages: list[Message]  # the row's prompt
    row: Mapping[str, Any]
    seed: int  # shared by the episodes of a group, so that they can be attempts at one task
    task: str | None = None  # its name in `tasks`
    step: int = 0  # that trains on it, or that is being evaluated
    is_evaluation: bool = False


@dataclass(frozen=True, kw_only=True)
class Sample:
    """One completion, as a reward function sees it."""

    prompt: str
    completion: str
    messages: list[Message] = field(default_factory=list)  # the conversation, ending with the completion
    images: list[Any] = field(default_factory=list)  # of `messages`, in order. A function gets PIL's
    answer: str | None = None
    row: Mapping[str, Any] = field(default_factory=dict)
    completion_tokens: int = 0
    truncated: bool = False
    source: str = "data"
    environment_reward: float | None = None
    turn_rewards: list[float] = field(default_factory=list)  # what the environment gave for each turn
    agent_metrics: Mapping[str, float | str] = field(default_factory=dict)  # returned beside its reward
    failure: str | None = None  # how the environment or the agent failed, if it did
    reasoning: str = ""  # the completion's thinking, without markers
    response: str  # the rest of it; empty if a thought was cut off
    task: str | None = None  # its name in `tasks`
    step: int = 0  # that trains on it, or that is being evaluated
    is_evaluation: bool = False


ScoringModel = Callable[[Sequence[Sample]], list[float]]  # a reward model, wherever it runs


@dataclass(frozen=True)
class Score:
    """The rewards of one completion."""

    total: float | None  # the weighted sum; None when no term is left, and the completion is unscored
    terms: Mapping[str, float | None] = field(default_factory=dict)  # by reward name, before weighting
    failed: Mapping[str, str] = field(default_factory=dict)  # how each failed call failed, by reward name
    extras: Mapping[str, float | str] = field(default_factory=dict)  # further results, as `<reward>/<key>`
    ranks_last: bool = False  # for a failure that the completion may have caused
    is_left_out: bool = False  # of its group, for a failure that says nothing about it. It then has no total


@dataclass(frozen=True)
class Group:
    """The completions of one prompt."""

    prompt: Prompt
    completions: tuple[Completion, ...]

    def prompts(self) -> list[Prompt]:
        """Return the prompt as each completion got it."""
        return [completion.effective_prompt(self.prompt) for completion in self.completions]

    def samples(self) -> list[Sample]:
        return [
            Sample(
                prompt=prompt.text,
                completion=completion.text,
                messages=[
                    *prompt.messages,
                    *(completion.turns or [{"role": "assistant", "content": completion.text}]),
                ],
                images=[*prompt.images, *images_of(completion.turns)],
                answer=self.prompt.answer,
                row=self.prompt.row,
                completion_tokens=completion.sampled,
                truncated=completion.truncated,
                source=self.prompt.source,
                environment_reward=completion.environment_reward,
                turn_rewards=list(completion.turn_rewards),
                agent_metrics=completion.agent_metrics,
                failure=completion.failure,
                reasoning=completion.reasoning,
                response=completion.response,
                task=self.prompt.task or None,
                step=self.prompt.step,
                is_evaluation=self.prompt.is_evaluation,
            )
            for prompt, completion in zip(self.prompts(), self.completions, strict=True)
        ]


@dataclass(frozen=True)
class ScoredGroup(Group):
    scores: tuple[Score, ...]  # one for each completion

    def rewards(self) -> dict[int, float]:
        """Return the reward of each completion that takes part in the group's comparison, by its index.

        An episode that failed before the model's first turn says nothing about the policy.
        """
        pairs = enumerate(zip(self.scores, self.completions, strict=True))
        return {i: score.total for i, (score, each) in pairs if score.total is not None and each.sampled}


@dataclass(frozen=True)
class TrainingGroup(ScoredGroup):
    advantages: tuple[float | None, ...]  # None: not trained on
    kept: bool = True  # by dynamic sampling
    token_advantages: "tuple[array[float], ...] | None" = None  # for one whose tokens each have their own
    penalties: tuple[Mapping[str, float], ...] = ()  # what was taken from each completion's reward, by name


RolloutState = Completion | PartialRollout
GroupState = tuple[RolloutState, ...]  # of a group that is being sampled
InFlight = Mapping[int, Sequence[GroupState]]  # the groups of later steps, by step
