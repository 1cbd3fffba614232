"""Whole steps of forge_rl's SFT or DPO."""

import time
from itertools import pairwise
from unittest.mock import patch

import forge_rl
from benchmarks.records import Record, read_lines
from benchmarks.workers import serve
from benchmarks.workloads import EXAMPLES_PER_STEP, LEARNING_RATE
from forge_rl.config import Config


def measure(task: Record) -> Record:
    trainer = {
        "batch_size": EXAMPLES_PER_STEP[task["method"]],
        "precision": task["precision"],
        "lr": LEARNING_RATE,
    }
    config = Config.model_validate(
        {name: task[name] for name in ("model", "device", "steps")}
        | {"compile": True, "output_dir": f"{task['folder']}/run", "algorithm": {"name": task["method"]}}
        | {"data": {"path": task["examples"], "shuffle": False}, "trainer": trainer}
    )
    ends = [time.time()]
    with patch("forge_rl.runs.checkpoints.Checkpoints.after_step", lambda *_: ends.append(time.time())):
        folder, _ = forge_rl.train(config)
    steps = zip(read_lines(folder / "metrics.jsonl"), pairwise(ends), strict=True)
    return {"steps": [{"tokens": step["tokens/completion"], "seconds": b - a} for step, (a, b) in steps]}


if __name__ == "__main__":
    serve(measure)
