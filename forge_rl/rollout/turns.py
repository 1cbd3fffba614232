"""Sampling one turn of the model, which is a whole completion unless there are episodes."""

import asyncio
from array import array
from dataclasses import dataclass, replace

from forge_rl.components import Generator
from forge_rl.records import Completion, Prompt, Request, Slice, TokenArrays
from forge_rl.rollout.engine import Sampling
from forge_rl.rollout.replies import Reply
from forge_rl.system.seeds import seed_of


@dataclass(frozen=True)
class Rollout:
    """One completion that is being sampled. Its seeds follow from its place, and never from timing."""

    prompt: Prompt
    prompt_ids: "array[int]"  # one array for the whole group
    batch: str
    group: int  # in the batch
    number: int  # in the group
    temperature: float
    priority: int
    allowance: int  # the length at which it pauses until the next version of the weights


class Turns:
    def __init__(self, generator: Generator, sampling: Sampling, seed: int) -> None:
        self._generator, self._sampling, self._seed = generator, sampling, seed

    async def sample(
        self, rollout: Rollout, before: TokenArrays, begun: TokenArrays, number: int = 1
    ) -> Completion | TokenArrays:
        """The turn that follows the prompt and `before`, going on from `begun`; or its tokens so far."""
        room = rollout.allowance - len(before) - len(begun)
        if room <= 0:
            return begun
        place = rollout.batch, rollout.group, rollout.number
        request = Request(
            prompt=rollout.prompt_ids + before.ids + begun.ids if before or begun else rollout.prompt_ids,
            seed=seed_of(self._seed, *place) if number == 1 else seed_of(self._seed, *place, number),
            limit=room,
            temperature=rollout.temperature,
            already_sampled=len(begun),
            priority=rollout.priority,
            group=(rollout.batch, rollout.group),
        )
        tokens, stopped = self._joined(begun, await asyncio.wrap_future(self._generator.submit(request)))
        if not stopped and rollout.allowance < self._sampling.max_new_tokens:
            return tokens
        reply = self._read(rollout.prompt, before, tokens)
        return Completion(
            tokens,
            reply.text,
            truncated=not stopped,
            reasoning=reply.reasoning,
            response=reply.response,
            prefix=reply.prefix,
        )

    def _joined(self, begun: TokenArrays, new: Slice) -> Slice:
        """An engine sees only its own slice, so it misses a stop text that began in the one before."""
        if not begun:
            return new
        longest = max((len(stop.encode()) for stop in self._sampling.stop), default=0)
        for count in range(1, min(longest, len(new.tokens)) + 1):
            if self._sampling.ends(begun.ids[-longest:] + new.tokens.ids[:count]):
                ids, logprobs = new.tokens.ids[:count], new.tokens.logprobs[:count]
                return Slice(begun + TokenArrays.sampled_by(new.tokens.versions[0], ids, logprobs), True)
        return Slice(begun + new.tokens, new.stopped)

    def _read(self, prompt: Prompt, before: TokenArrays, tokens: TokenArrays) -> Reply:
        if self._sampling.reader is None:
            return Reply(self._sampling.decode(tokens.ids))
        if before:
            prompt = replace(prompt, token_ids=(*prompt.token_ids, *before.ids), prefill="")
        return self._sampling.reader.read(prompt, tokens.ids)
