"""`Datum`, which is all that a trainer sees, and how groups or the examples of SFT and DPO become data."""

from array import array
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby

import numpy as np
import torch
from numpy.typing import NDArray

from forge_rl.algorithms.loss import Loss
from forge_rl.images import Image, images_in, images_of
from forge_rl.records import Completion, Demonstration, Group, Prompt, TokenArrays, TrainingGroup

Column = NDArray[np.float32]  # one value for each trained token of some data, laid end to end


@dataclass(frozen=True)
class Datum:
    """One sequence to train on.

    Its `columns` have one value for each trained token: `weights`, which is the token's share of the
    update's loss, and whatever else the loss reads, such as `advantages` or `reference_logprobs`.
    """

    prompt: tuple[int, ...]
    tokens: TokenArrays  # all that follows the prompt. Its context, such as a tool's reply, is not trained on
    group: int  # the data of one group are packed together, so that their prompt is computed once
    completion: int  # within the group. An episode's branches, and a pair's two replies, share it
    columns: Mapping[str, "array[float]"] = field(default_factory=dict)
    task: str = ""
    images: tuple[Image, ...] = ()  # one for each appearance in `prompt` and `tokens`, in order
    prompt_routes: bytes = field(default=b"", repr=False)  # for router replay. `tokens` have their own


def with_column(data: Sequence[Datum], name: str, values: Column) -> list[Datum]:
    """Return the data with one more column, of which each datum takes the part for its own tokens."""
    floats = array("f", values.astype(np.float32, copy=False).tobytes())
    extended = []
    start = 0
    for datum in data:
        end = start + datum.tokens.sampled
        extended.append(replace(datum, columns={**datum.columns, name: floats[start:end]}))
        start = end
    assert start == len(floats), f"{name} has {len(floats)} values for {start} tokens"
    return extended


def columns_of(data: Sequence[Datum]) -> dict[str, Column]:
    """Return each column of the data, laid end to end."""
    return {name: np.concatenate([datum.columns[name] for datum in data]) for name in data[0].columns}


def completion_numbers(data: Sequence[Datum]) -> list[int]:
    """Return the number of each datum's completion, counted from 0 across the groups."""
    numbers: dict[tuple[int, int], int] = {}
    return [numbers.setdefault((datum.group, datum.completion), len(numbers)) for datum in data]


def rollout_data(groups: Sequence[Group]) -> list[Datum]:
    """Return a datum without columns for each completion, or for each branch of an episode."""
    data = []
    for g, group in enumerate(groups):
        for i, completion in enumerate(group.completions):
            images = _shown(group.prompt, completion)
            routes = (each.prompt_routes for each in completion.conversations(group.prompt))
            for (prompt, tokens), own in zip(completion.sequences(group.prompt), routes, strict=True):
                datum = Datum(prompt, tokens, g, i, task=group.prompt.task, prompt_routes=own)
                data.append(_with_images(datum, images))
    return data


def rl_minibatches(groups: Sequence[TrainingGroup], loss: Loss, count: int) -> list[list[Datum]]:
    """Deal the kept groups out to `count` updates. One with nothing to train on has no data."""
    kept = [group for group in groups if group.kept]
    sizes = Counter(group.prompt.task for group in kept)
    worth = {task: loss.of_task(task).task_weight / size for task, size in sizes.items()}  # of one group
    return [_rl_data(kept[index::count], loss, worth) for index in range(count)]


def supervised_data(examples: Sequence[Prompt], loss: Loss) -> list[Datum]:
    """Return the data of one update of SFT or DPO. For DPO, the column `chosen` is 1 or 0."""
    data: list[Datum] = []
    lengths = []  # of each reply
    chosen = []
    for index, example in enumerate(examples):
        assert isinstance(example, Demonstration)
        images = example.images + example.later_images
        for place, reply in enumerate(example.replies):
            data += [_with_images(Datum(prompt, tokens, index, 0), images) for prompt, tokens in reply]
            lengths.append(sum(tokens.sampled for _, tokens in reply))
            chosen.append(place == 0)
    if not data:
        return []
    data = _with_weights(data, lengths, loss)
    return with_column(data, "chosen", np.repeat(chosen, lengths)) if loss.compares_pairs else data


def _shown(prompt: Prompt, completion: Completion) -> tuple[Image, ...]:
    """Return the images in all of a completion's conversations."""
    branches = completion, *completion.branches
    return images_of(m for each in branches for m in (*each.effective_prompt(prompt).messages, *each.turns))


def _with_images(datum: Datum, known: Sequence[Image]) -> Datum:
    """Add those of the conversation's images that the datum's tokens hold."""
    return replace(datum, images=images_in([*datum.prompt, *datum.tokens.ids], known)) if known else datum


def _rl_data(groups: Sequence[TrainingGroup], loss: Loss, worth: Mapping[str, float]) -> list[Datum]:
    """Return one update's data. Each task's loss is a mean of its own, so length gains it no share."""
    data = [d for d in rollout_data(groups) if groups[d.group].advantages[d.completion] is not None]
    if not data:
        return []
    advantages = [by_token for group in groups for by_token in _token_advantages(group)]
    data = with_column(data, "advantages", np.concatenate(advantages))
    tasks = {task: list(own) for task, own in groupby(data, lambda datum: datum.task)}
    shares = {task: worth[task] * len({datum.group for datum in own}) for task, own in tasks.items()}
    data = []
    for task, own in tasks.items():
        lengths = [len(each) for g in groups if g.prompt.task == task for each in _token_advantages(g)]
        data += _with_weights(own, lengths, loss.of_task(task), shares[task] / sum(shares.values()))
    return _without_zero_gradients(data) if loss.is_zero_without_advantage else data


def _token_advantages(group: TrainingGroup) -> list[Column]:
    """Return the advantage of each sampled token, for each completion that is trained on."""
    return [
        np.asarray(group.token_advantages[i])
        if group.token_advantages
        else np.full(group.completions[i].sampled, advantage, np.float32)
        for i, advantage in enumerate(group.advantages)
        if advantage is not None
    ]


def _with_weights(
    data: Sequence[Datum], lengths: Sequence[int], loss: Loss, share: float = 1.0
) -> list[Datum]:
    """Add the weights, which hold the update's one divisor. `lengths` are those of whole completions."""
    return with_column(data, "weights", (share * loss.weights(torch.tensor(lengths))).numpy().repeat(lengths))


def _without_zero_gradients(data: Sequence[Datum]) -> list[Datum]:
    """Leave out each prompt whose advantages are all 0. Its completions stay in the divisor.

    One prompt always stays, so that the sampler is checked against the trainer on every step.
    """
    needed = {(datum.group, datum.prompt) for datum in data if np.any(datum.columns["advantages"])}
    needed = needed or {(data[0].group, data[0].prompt)}
    return [datum for datum in data if (datum.group, datum.prompt) in needed]
