"""What a hybrid's recurrent layers carry in each slot: the windows of convolutions and the states of scans.

Keys beyond a sequence's end are masked, but a state is always read, and cannot be cut back to fewer tokens.
So a slot's state is overwritten whole for each new sequence, and then takes each token exactly once.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from forge_rl.models.recurrence import Recurrence, accept_recurrence, is_recurrent
from forge_rl.models.scan import Scan, split_tokens
from forge_rl.models.structure import blocks_of
from forge_rl.sizing.size import KEPT_PROMPTS


class SlotStates:
    """Holds a tensor for each window and scan, with an entry for each slot and then for each kept prompt.

    A model with attention alone has none.
    """

    def __init__(self, model: PreTrainedModel, slots: int, run_one_token: Callable[..., Any]) -> None:
        found = _find_states(model, run_one_token) if is_recurrent(blocks_of(model)) else []
        self.tensors = [state.new_zeros(slots + KEPT_PROMPTS, *state.shape[1:]) for state in found]
        self._spare = range(slots, slots + KEPT_PROMPTS)
        self._kept: dict[bytes, int] = {}  # the entry of each prompt, the oldest first

    def clear(self, slot: int) -> None:
        for tensor in self.tensors:
            tensor[slot].zero_()

    def copy(self, source: int, slots: Sequence[int]) -> None:
        for slot in set(slots) - {source}:
            for tensor in self.tensors:
                tensor[slot] = tensor[source]

    def keep(self, prompt: bytes, slot: int) -> None:
        """Keep the state of a slot that has just been prefilled, in place of the oldest."""
        unused = set(self._spare).difference(self._kept.values())
        entry = min(unused) if unused else self._kept.pop(next(iter(self._kept)))
        self._kept[prompt] = entry
        self.copy(slot, [entry])

    def recall(self, prompt: bytes, slots: Sequence[int]) -> bool:
        """Give the slots the state at the end of a prompt, and return whether it was at hand."""
        if prompt in self._kept:
            self.copy(self._kept[prompt], slots)
        return prompt in self._kept or not self.tensors

    def forget(self) -> None:
        self._kept.clear()

    def for_prefill(self, slots: Sequence[int], lengths: Sequence[int]) -> dict[str, Recurrence]:
        """Return the model's keywords for a row with the next tokens of each of `slots`, end to end."""
        return {"recurrence": _Prefill(iter(self.tensors), slots, lengths)} if self.tensors else {}

    def for_decoding(self, width: int) -> dict[str, Recurrence]:
        """Return the model's keywords for one new token in each of the first `width` slots."""
        states = [tensor[:width].detach() for tensor in self.tensors]
        return {"recurrence": _Decode(states)} if states else {}


class _Prefill(NamedTuple):
    """Goes on from what each slot holds, and leaves it the state after its last token."""

    tensors: Iterator[Tensor]
    slots: Sequence[int]
    lengths: Sequence[int]

    def earlier(self, inputs: Tensor, count: int) -> list[Tensor]:
        windows = next(self.tensors)
        parts = []
        for slot, piece in zip(self.slots, inputs[0].split(list(self.lengths)), strict=True):
            joined = torch.cat([windows[slot], piece])
            windows[slot] = joined[-count:]
            parts.append([joined[count - distance : -distance] for distance in range(1, count + 1)])
        return [torch.cat(each)[None] for each in zip(*parts, strict=True)]

    def scan(self, scan: Scan, inputs: list[Tensor]) -> Tensor:
        tensor = next(self.tensors)
        states = [tensor[slot, None] for slot in self.slots]
        results = scan.run(split_tokens(inputs, self.lengths), states)
        outputs = []
        for state, (output, last) in zip(states, results, strict=True):
            state.copy_(last)
            outputs.append(output)
        return torch.cat(outputs, 1)


class _Decode(NamedTuple):
    """Takes one token into each slot's state, in place."""

    states: list[Tensor]  # in the order of their use. Each is removed as it is used

    def earlier(self, inputs: Tensor, count: int) -> list[Tensor]:
        before = _shift_window(self.states.pop(0), inputs)
        return [before[:, count - distance, None] for distance in range(1, count + 1)]

    def scan(self, scan: Scan, inputs: list[Tensor]) -> Tensor:
        return scan.step(inputs, self.states.pop(0))


# An operator, as Inductor may reorder copies in place, and so fill the window with the newest token.
@torch.library.custom_op("forge_rl::shift_window", mutates_args=["window"])
def _shift_window(window: Tensor, newest: Tensor) -> Tensor:
    """Move a token into the end of `window` [slots, tokens, channels], and return what that held before."""
    before = window.clone()
    window[:, :-1] = before[:, 1:]
    window[:, -1:] = newest
    return before


_shift_window.register_fake(lambda window, _newest: torch.empty_like(window))


class _Recorder(NamedTuple):
    """Notes each state that one token leaves."""

    states: list[Tensor]

    def earlier(self, inputs: Tensor, count: int) -> list[Tensor]:
        self.states.append(inputs.expand(-1, count, -1))
        return [inputs] * count

    def scan(self, scan: Scan, inputs: list[Tensor]) -> Tensor:
        ((output, state),) = scan.run([inputs], None)
        self.states.append(state.float())
        return output


def _find_states(model: PreTrainedModel, run_one_token: Callable[..., Any]) -> list[Tensor]:
    """Return a sample of each state, in the order of use, and have each block take its own from then on."""
    accept_recurrence(model)
    recorder = _Recorder([])
    starts: dict[nn.Module, int] = {}
    counts: dict[nn.Module, int] = {}

    def before(block: nn.Module, *_: Any) -> None:
        starts[block] = len(recorder.states)

    def after(block: nn.Module, *_: Any) -> None:
        counts[block] = len(recorder.states) - starts[block]

    with ExitStack() as hooks:
        for block in blocks_of(model):
            hooks.enter_context(block.register_forward_pre_hook(before))
            hooks.enter_context(block.register_forward_hook(after))
        run_one_token(model, recurrence=recorder)
    for block, count in counts.items():
        block.register_forward_pre_hook(partial(_with_own_states, count), with_kwargs=True)
    return recorder.states


def _with_own_states(count: int, _block: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    """Hand a block only its own states. Picking them inside it would cost a graph for every block."""
    if "recurrence" in kwargs:
        states = kwargs["recurrence"].states
        kwargs = kwargs | {"recurrence": _Decode([states.pop(0) for _ in range(count)])}
    return args, kwargs
