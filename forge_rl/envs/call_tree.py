"""A rollout's calls of the model as a tree, and the branches that are trained on.

    call 1 -- call 2 -- call 4      branch A: the prompt of 1, then 1, 2 and 4, with the replies masked
           `-- call 3              branch B: all of 1 as its prompt, then 3
    call 5                          branch C: a sub-agent, or a history that was rewritten

A call whose messages extend an earlier call and its reply goes on from the very tokens of that call. Any
other is rendered afresh. Each sampled token is a target in one branch, and at most context in the others.
A single turn is a tree of one call, and a tool loop is one branch.
"""

import hashlib
import json
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from operator import attrgetter

from forge_rl.chat.renderer import AssistantTurn, Renderer
from forge_rl.images import Image, images_in, images_of
from forge_rl.messages import without_marks
from forge_rl.records import Completion, Message, RenderedPrompt, TokenArrays, TopLogprobs

_seed = attrgetter("seed")


@dataclass(eq=False)
class CallInput:
    """What the model is given for a call: a parent's whole conversation, if any, and what is added to it."""

    renderer: Renderer
    added_ids: "array[int]"
    added_messages: Sequence[Message]
    parent: "ModelCall | None" = None
    prefill: str = ""  # the start of the reply, with which `added_ids` ends

    def earlier_calls(self) -> list["ModelCall"]:
        """Return the calls that this conversation has made so far, oldest first."""
        calls = []
        call = self.parent
        while call is not None:
            calls.append(call)
            call = call.input.parent
        return calls[::-1]

    def ids(self) -> "array[int]":
        if self.parent is None:
            return self.added_ids
        ids = array("i")
        for call in self.earlier_calls():
            ids += call.input.added_ids + call.tokens.ids
        return ids + self.added_ids

    def messages(self) -> list[Message]:
        earlier = [
            each for call in self.earlier_calls() for each in (*call.input.added_messages, call.message)
        ]
        return [*earlier, *self.added_messages]

    def images(self) -> tuple[Image, ...]:
        """Return the image of each appearance in `ids`."""
        inputs = [*(call.input for call in self.earlier_calls()), self]
        images = images_of(message for each in inputs for message in each.added_messages)
        return images_in(self.ids(), images) if images else ()

    def tokens_used(self) -> int:
        """Count the tokens that follow the prompt of the conversation's first call."""
        calls = self.earlier_calls()
        return len(self.ids()) - len(calls[0].input.added_ids) if calls else 0


@dataclass(eq=False)
class ModelCall:
    """One finished call of the model."""

    input: CallInput
    seed: int
    tokens: TokenArrays
    turn: AssistantTurn  # the tokens, parsed
    stopped: bool  # by an end token or a stop text
    truncated: bool  # by a limit of the recipe, and not by one that the caller set
    time: int = 0  # of an agent's call: one more than that of the latest reply that the agent had by then
    top_logprobs: Sequence[TopLogprobs] = ()  # for each token, if the caller asked for any
    added_routes: bytes = b""  # of `input.added_ids`, as this call read them
    children: list["ModelCall"] = field(default_factory=list)

    @property
    def message(self) -> Message:
        """The reply as rewards see it: all its text, and the tool calls that could be read."""
        calls = [call.in_message() for call in self.turn.tool_calls if not call.fault]
        return {"role": "assistant", "content": self.turn.text} | ({"tool_calls": calls} if calls else {})

    def followed_by(self, messages: Sequence[Message]) -> CallInput:
        """Return the input that continues this conversation. Raises `ValueError` if the template refuses."""
        renderer = self.input.renderer
        ids = renderer.bridge(self.tokens.ids[-1], messages, [call.id for call in self.turn.tool_calls])
        return CallInput(renderer, ids, messages, parent=self)

    @property
    def prompt_routes(self) -> bytes:
        """The routes of all its input. An earlier reply keeps those under which it was sampled."""
        earlier = (call.added_routes + call.tokens.routes for call in self.input.earlier_calls())
        return b"".join([*earlier, self.added_routes])

    def completion(self) -> Completion:
        """Return this reply alone as a completion."""
        turn = self.turn
        return Completion(
            self.tokens,
            turn.text,
            self.truncated,
            reasoning=turn.reasoning,
            response=turn.response,
            prefix=turn.prefix,
            prompt_routes=self.prompt_routes,
        )


def join_calls(calls: Sequence[ModelCall]) -> Completion:
    """Join calls that follow each other into one completion, in which only their replies are trained on."""
    if not calls:
        return Completion(TokenArrays(), "", truncated=False)
    tokens = calls[0].tokens
    turns = [calls[0].message]
    for call in calls[1:]:
        tokens += TokenArrays.context(call.input.added_ids, call.added_routes) + call.tokens
        turns += [*call.input.added_messages, call.message]
    last = calls[-1].completion()
    return replace(last, tokens=tokens, turns=tuple(turns), prompt_routes=calls[0].prompt_routes)


class CallTree:
    """Finds the call that a list of messages continues, and divides all calls into branches."""

    def __init__(self) -> None:
        self._roots: list[ModelCall] = []
        # Two calls may differ only in their thinking, which an agent need not send back.
        self._by_digest: dict[bytes, list[ModelCall]] = {}
        self._thoughts: dict[ModelCall, list[str]] = {}  # one for each message, up to the call's reply

    def longest_match(
        self, messages: Sequence[Message], renderer: Renderer
    ) -> tuple[ModelCall | None, Sequence[Message]]:
        """Return the latest call that these messages extend, and the messages that follow its reply.

        A thought that is left out matches any, and one that has been changed matches none.
        """
        sent = list(map(_thought, messages))
        for count, digest in reversed(list(enumerate(_digests(messages[:-1], renderer), 1))):
            for call in sorted(self._by_digest.get(digest, ()), key=_seed):
                if all(each in ("", own) for each, own in zip(sent, self._thoughts[call], strict=False)):
                    return call, messages[count:]
        return None, messages

    def add(self, call: ModelCall) -> None:
        """Add a call that has been sampled, whether or not its reply reaches the agent."""
        parent = call.input.parent
        (parent.children if parent else self._roots).append(call)

    def note_reply(self, call: ModelCall, messages: Sequence[Message], reply: Message) -> None:
        """Note that the agent made a call with these messages and got this reply, which it may extend."""
        *_, digest = _digests([*messages, reply], call.input.renderer)
        self._by_digest.setdefault(digest, []).append(call)
        earlier = self._thoughts[call.input.parent] if call.input.parent else []
        self._thoughts[call] = [*earlier, *map(_thought, [*call.input.added_messages, reply])]

    def completion(self, last: ModelCall | None, prompt_text: str) -> Completion:
        """Return the branch with the call `last`, which holds the others. `prompt_text` may be empty."""
        branches = sorted(self._branches(), key=lambda calls: last not in calls)
        if not branches:
            return join_calls([])
        main, *others = (_with_own_prompt(calls, prompt_text) for calls in branches)
        return replace(main, branches=tuple(others))

    def _branches(self) -> Iterator[list[ModelCall]]:
        """Yield the calls of each branch. Seeds decide their order, and timing has no part in it."""
        starts = sorted(self._roots, key=_seed)
        while starts:
            calls = [starts.pop(0)]
            while calls[-1].children:
                child, *forks = sorted(calls[-1].children, key=_seed)
                calls.append(child)
                starts += forks
            yield calls


def _with_own_prompt(calls: Sequence[ModelCall], prompt_text: str) -> Completion:
    """Join a branch's calls into a completion whose prompt is the input of the first."""
    messages = calls[0].input.messages()
    text = prompt_text or next((without_marks(each) for each in messages if each["role"] == "user"), "")
    opening = RenderedPrompt(tuple(calls[0].input.ids()), text, tuple(messages))
    return replace(join_calls(calls), opening=opening, turn_times=tuple(call.time for call in calls))


def _thought(message: Message) -> str:
    """Return a message's thinking without its white space, which clients trim or add between blocks."""
    return "".join(message.get("reasoning_content", "").split())


def _digests(messages: Sequence[Message], renderer: Renderer) -> Iterator[bytes]:
    """Hash each start of the conversation, without what clients drop or change when they send it back."""
    digest = hashlib.sha256(json.dumps([renderer.tools, renderer.variables], sort_keys=True).encode())
    for message in messages:
        content = message["content"].strip() if message["role"] == "assistant" else message["content"]
        calls = [call["function"] for call in message.get("tool_calls", ())]
        digest.update(json.dumps([message["role"], content, calls], sort_keys=True).encode())
        yield digest.digest()
