"""What an engine is asked, and what it answers. Token ids go in, and token ids come out."""

import math
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from numpy.typing import NDArray
from transformers import PreTrainedTokenizerBase

from forge_rl.chat.matcher import GrammarCompiler, Matcher
from forge_rl.config import RolloutConfig
from forge_rl.errors import LEAVE_FP16, RunError
from forge_rl.models.weights import Weights
from forge_rl.records import SampleRequest, SampleResult, TokenArrays, TopLogprobs


@dataclass(frozen=True)
class Sampling:
    """All that shapes a sample, besides its request. Engines add no defaults to it."""

    max_new_tokens: int
    top_p: float
    end_token_ids: frozenset[int]
    stop: tuple[str, ...]
    decode: Callable[[Sequence[int]], str]  # without special tokens; stop texts are looked for in it
    batch_invariant: bool = False  # on a CPU, no bit of a sample may depend on the requests beside it
    special_tokens: Mapping[str, int] = field(default_factory=dict)
    grammars: GrammarCompiler | None = None

    @classmethod
    def of(
        cls,
        config: RolloutConfig,
        tokenizer: PreTrainedTokenizerBase,
        stop_ids: frozenset[int],
        batch_invariant: bool = False,
    ) -> "Sampling":
        def decode(ids: Sequence[int]) -> str:
            text = tokenizer.decode(list(ids), skip_special_tokens=True, clean_up_tokenization_spaces=False)
            return str(text)

        special = {token.content: i for i, token in tokenizer.added_tokens_decoder.items() if token.special}
        return cls(
            max_new_tokens=config.max_new_tokens,
            top_p=config.top_p,
            end_token_ids=stop_ids,
            stop=(),
            decode=decode,
            batch_invariant=batch_invariant,
            special_tokens=special,
            grammars=GrammarCompiler(tokenizer, stop_ids),
        ).with_stops(config.stop)

    def with_stops(self, texts: Sequence[str]) -> "Sampling":
        """Return a copy with further stop texts. A special token stops by its id, as `decode` skips it."""
        if not texts:
            return self
        ids = {self.special_tokens[text] for text in texts if text in self.special_tokens}
        stop = (*self.stop, *(text for text in texts if text not in self.special_tokens))
        return replace(self, end_token_ids=self.end_token_ids | ids, stop=stop)

    def ends(self, token_ids: Sequence[int]) -> bool:
        """Return whether the newest token ends the completion."""
        if token_ids[-1] in self.end_token_ids:
            return True
        # A token is at least one byte, so a stop text lies within that many tokens.
        return any(stop in self.decode(token_ids[-len(stop.encode()) - 1 :]) for stop in self.stop)


@dataclass
class Output:
    """What an engine has sampled for one request."""

    token_ids: "array[int]" = field(default_factory=lambda: array("i"))
    logprobs: "array[float]" = field(default_factory=lambda: array("f"))
    stopped: bool = False  # by an end token or a stop text, not by the limit
    matcher: Matcher | None = None  # of the request's grammar
    top_count: int = 0  # of the log-probs that are noted for each token
    top_logprobs: list[TopLogprobs] = field(default_factory=list)
    # Once it has ended, if the request has `routes_from`:
    routes: bytes = b""
    prompt_routes: bytes = b""

    @classmethod
    def of(cls, request: SampleRequest, sampling: Sampling) -> "Output":
        """Return the empty output of a request. Its matcher has read what earlier slices sampled."""
        output = cls(top_count=request.top_logprobs)
        if request.grammar:
            assert sampling.grammars is not None
            begun = request.prompt[len(request.prompt) - request.already_sampled :]
            output.matcher = sampling.grammars.matcher(request.grammar, begun)
        return output

    @property
    def needs_logits(self) -> bool:
        """Whether the host must see the logits of each token."""
        return self.matcher is not None or self.top_count > 0

    def add(self, token: int, logprob: float, sampling: Sampling, limit: int) -> bool:
        """Append a token, and return whether the completion is finished."""
        self.token_ids.append(token)
        self.logprobs.append(logprob)
        if self.matcher is not None:
            self.matcher.advance(token)
        self.stopped = sampling.ends(self.token_ids)
        return self.stopped or len(self.token_ids) == limit

    def add_top(self, candidates: Iterable[tuple[int, float]]) -> None:
        """Note the likeliest of one position's candidates, each a token and its log-prob."""
        possible = [pair for pair in candidates if pair[1] > -math.inf]
        self.top_logprobs.append(tuple(sorted(possible, key=lambda pair: -pair[1])[: self.top_count]))

    def set_routes(self, routes: NDArray[Any]) -> None:
        """Note the routes [tokens, layers, k] from the request's `routes_from` to the last sampled token."""
        self.prompt_routes = routes[: -len(self.token_ids)].tobytes()
        self.routes = routes[-len(self.token_ids) :].tobytes()

    def copy(self) -> "Output":
        """Return the output as it is now. The matcher is shared, and may go on."""
        return replace(
            self, token_ids=self.token_ids[:], logprobs=self.logprobs[:], top_logprobs=self.top_logprobs[:]
        )

    def result(self, version: int) -> SampleResult:
        """Return the generator's answer. `version` is that of the weights."""
        if math.isnan(sum(self.logprobs)):  # the tokens would then be arbitrary
            raise RunError(
                "The model's logits are not finite, so nothing can be sampled. In fp16 its activations have "
                f"overflowed: {LEAVE_FP16}. Otherwise its weights have diverged."
            )
        tokens = replace(TokenArrays.sampled_by(version, self.token_ids, self.logprobs), routes=self.routes)
        if self.matcher is not None:
            tokens = tokens.constrained(self.matcher.masks[: len(tokens)])
        return SampleResult(tokens, self.stopped, tuple(self.top_logprobs), self.prompt_routes)


class Engine(Protocol):
    def add(self, key: int, request: SampleRequest) -> None:
        """Take a request, also while others are being sampled."""

    def step(self) -> dict[int, Output]:
        """Sample a little more of each request. Return the outputs of those that have ended, by key."""

    def progress(self) -> dict[int, Output]:
        """Return the outputs so far of the unfinished requests that stream, by key."""

    def lacking(self, changed: set[str]) -> set[str] | None:
        """Return the tensors that it needs if only `changed` differ from the last ones. None is all."""

    def load_weights(self, weights: Weights) -> None:
        """Take new weights, forget all that was computed with the old ones, and wake up."""

    def sleep(self) -> None:
        """Give back what memory can be given until the next `load_weights`."""
