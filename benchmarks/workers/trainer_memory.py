"""The trainer's memory on real prompts with made-up completions, which are the same for either flag."""

import gc
import random
from contextlib import ExitStack
from pathlib import Path

import torch

from benchmarks.records import Record, read_lines
from benchmarks.workers import serve
from benchmarks.workers.memory import kept_for_backward, peak_allocated
from benchmarks.workers.recipe import recipe
from benchmarks.workloads import GROUP_SIZE
from forge_rl.assembly import Blueprint, build_here
from forge_rl.compilation import Compiler
from forge_rl.models.hardware import Hardware
from forge_rl.records import Completion, Group, Prompt


def _group(prompt: list[int], length: int, rng: random.Random) -> Group:
    completions = tuple(
        Completion(tuple(rng.choices(prompt, k=length)), (-5.0,) * length, (True,) * length, "", True, 0)
        for _ in range(GROUP_SIZE)
    )
    return Group(
        Prompt(tuple(prompt), ""), completions, advantages=tuple(rng.gauss(0, 1) for _ in completions)
    )


def _gradient_bytes() -> int:
    parameters = (each for each in gc.get_objects() if issubclass(type(each), torch.nn.Parameter))
    return sum(parameter.grad.nbytes for parameter in parameters if parameter.grad is not None)


def measure(task: Record) -> Record:
    prompts, rng = [row["token_ids"] for row in read_lines(Path(task["prompts"]))], random.Random(0)
    groups = [_group(prompt, task["max_new_tokens"], rng) for prompt in prompts[: task["prompts_per_step"]]]
    hardware = Hardware.of(torch.device(task["device"]))
    blueprint = Blueprint.of(recipe(task), max(map(len, prompts)), task["engine"], hardware)
    with ExitStack() as cleanup:
        trainer = build_here(blueprint, Compiler(task["compile"]), cleanup).trainer
        result = {}
        # Either branch makes the first update, which allocates Adam's moments.
        if "kept" in task["measures"]:
            result["kept"] = kept_for_backward(lambda: trainer.step(groups, 1), trainer.weights().values())
        else:
            trainer.step(groups[:1], 1)
        if "peak" in task["measures"]:
            # Gradients count whether they are allocated anew or stay from step to step.
            result["peak"] = _gradient_bytes() + peak_allocated(
                lambda: trainer.step(groups, 2), task["device"]
            )
    return result


if __name__ == "__main__":
    serve(measure)
