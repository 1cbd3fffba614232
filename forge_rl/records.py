"""The plain records that flow between components."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from forge_rl.models.thinking import split_thinking

Message = dict[str, Any]
Metrics = dict[str, float]

_UNSET = "<taken from the completion>"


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
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    spent: int = 0  # of `max_new_tokens`, by the earlier turns with which it ends
    tools: tuple[Mapping[str, Any], ...] = ()  # the JSON Schemas of the row's own tools
    prefill: str = ""  # the start of the assistant's reply, with which `token_ids` ends
    chat_template: str | None = None  # the text of `data.chat_template`: empty for false, None if it is unset

    def for_sampling(self) -> "Prompt":
        """Only what a generator reads, without the row, which may be large."""
        return Prompt(
            self.token_ids, "", spent=self.spent, prefill=self.prefill, chat_template=self.chat_template
        )


@dataclass(frozen=True)
class Completion:
    """What a generator sampled. The three tuples hold one entry per token."""

    token_ids: tuple[int, ...]  # ends with an end-of-sequence token only if one was sampled
    logprobs: tuple[float, ...]  # under the distribution that was really sampled
    loss_mask: tuple[bool, ...]  # False for a token that is context only
    text: str  # the whole reply, with the markers of its thinking
    truncated: bool  # cut off by the token limit
    version: int  # training steps behind the weights that sampled it
    # Only for an episode of several turns, whose last gives `text`:
    turns: tuple[Message, ...] = ()  # all that follows the prompt
    environment_reward: float | None = None  # summed over the turns; None if the environment failed
    errors: int = 0  # calls that were malformed or failed
    # The parts of `text`. A completion from an older checkpoint has none, and is split by its text alone.
    reasoning: str | None = None
    response: str | None = None
    prefix: str = ""  # the start of `text` that the prompt gave: a template's `<think>`, and the prefill

    @property
    def sampled(self) -> int:
        return sum(self.loss_mask)


@dataclass(frozen=True, kw_only=True)
class Sample:
    """One completion, as a reward function sees it."""

    prompt: str
    completion: str
    messages: list[Message] = field(default_factory=list)  # the conversation, ending with the completion
    answer: str | None = None
    row: Mapping[str, Any] = field(default_factory=dict)
    completion_tokens: int = 0
    truncated: bool = False
    source: str = "data"
    environment_reward: float | None = None
    reasoning: str = _UNSET  # the completion's thinking, without markers
    response: str = _UNSET  # the rest of it; empty if a thought was cut off

    def __post_init__(self) -> None:
        if _UNSET in (self.reasoning, self.response):
            parts = split_thinking(self.completion)
            for name in ("reasoning", "response"):
                if getattr(self, name) == _UNSET:
                    object.__setattr__(self, name, getattr(parts, name))


@dataclass(frozen=True)
class Score:
    """The rewards of one completion."""

    total: float | None  # the weighted sum; None when no term is left, and the completion is unscored
    terms: Mapping[str, float | None] = field(default_factory=dict)  # by reward name, before weighting
    failed: frozenset[str] = frozenset()  # rewards whose call raised, timed out or gave no number
    extras: Mapping[str, float | str] = field(default_factory=dict)  # further results, as `<reward>/<key>`


@dataclass(frozen=True)
class Group:
    """The completions of one prompt. Scores and advantages, one per completion, are filled in later."""

    prompt: Prompt
    completions: tuple[Completion, ...]
    scores: tuple[Score, ...] = ()
    advantages: tuple[float | None, ...] = ()  # None: not trained on
    kept: bool = True  # by dynamic sampling
    # For each sampled token of each completion, and only where the KL term is in the reward:
    log_ratios: tuple[tuple[float, ...], ...] = ()  # log(pi / pi_reference)
    token_advantages: tuple[tuple[float, ...], ...] = ()  # if they differ; `advantages` has the first's

    def samples(self) -> list[Sample]:
        return [
            Sample(
                prompt=self.prompt.text,
                completion=completion.text,
                messages=[
                    *self.prompt.messages,
                    *(completion.turns or [{"role": "assistant", "content": completion.text}]),
                ],
                answer=self.prompt.answer,
                row=self.prompt.row,
                completion_tokens=completion.sampled,
                truncated=completion.truncated,
                source=self.prompt.source,
                environment_reward=completion.environment_reward,
                reasoning=_UNSET if completion.reasoning is None else completion.reasoning,
                response=_UNSET if completion.response is None else completion.response,
            )
            for completion in self.completions
        ]


Sampled = Mapping[int, Sequence[tuple[Completion, ...]]]  # by step, the completions of each of its prompts


@dataclass(frozen=True)
class Progress:
    """All of a run's state but its tensors, after `step`."""

    step: int = 0
    metrics: Metrics = field(default_factory=dict)  # of that step, its evaluation apart
    sampled: Sampled = field(default_factory=dict)  # for later steps
