"""Whole steps of forge_rl, as its own metrics record them."""

import json
import time
from unittest.mock import patch

import forge_rl
from benchmarks.records import Record, read_lines
from benchmarks.workers import serve
from benchmarks.workers.memory import process_memory
from benchmarks.workers.recipe import recipe


def measure(task: Record) -> Record:
    samples: list[Record] = []

    def sample(*_: object, **__: object) -> None:
        samples.append(process_memory(task["device"]) | {"ended": time.time()})

    # No recipe turns off the saving of the final model, which would count towards the peak.
    with patch("forge_rl.runs.checkpoints.Checkpoints.after_step", sample):
        folder, _ = forge_rl.train(recipe(task))
    steps = [step | extra for step, extra in zip(read_lines(folder / "metrics.jsonl"), samples, strict=True)]
    return {
        "steps": steps,
        "start_up": steps[0]["ended"] - steps[0]["time/step"] - task["launched"],
        "compile": json.loads((folder / "compile.json").read_text()),
    }


if __name__ == "__main__":
    serve(measure)
