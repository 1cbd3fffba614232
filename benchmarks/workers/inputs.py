"""Writing the prompts that all contenders read, and describing the machine."""

import platform
import re
from pathlib import Path
from typing import Any

import psutil
import torch
import transformers

from benchmarks.records import Record, read_lines, write_lines
from benchmarks.workers import serve
from benchmarks.workloads import (
    EXAMPLES_PER_STEP,
    GROWTH,
    LEAST_PROMPTS,
    WORKLOADS,
    Encode,
    examples_for,
    prompts_for,
)
from forge_rl.commands.doctor.random_model import byte_tokenizer, save_random_model
from forge_rl.system.hardware import Hardware


def encoder(tokenizer: Any) -> Encode:
    def encode(text: str) -> list[int]:
        messages = [{"role": "user", "content": text}]
        return list(tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False))

    return encode


def _problems(data: str) -> list[Record]:
    if Path(data).is_file():
        return read_lines(Path(data))
    if data.endswith(".jsonl"):
        raise FileNotFoundError(data)
    import datasets

    return list(datasets.load_dataset(data, "main", split="train"))


def _hardware(device: str) -> str:
    info = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    cpu = (
        f"{named[1] if named else platform.machine()} ({torch.backends.cpu.get_cpu_capability()}), "
        f"{torch.get_num_threads()} of {psutil.cpu_count()} threads, "
        f"{psutil.virtual_memory().total / 2**30:.0f} GiB"
    )
    if device == "cpu":
        return cpu
    gpu = torch.cuda.get_device_properties(0)
    return f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB; {cpu}"


def prepare(task: Record) -> Record:
    device = task["device"]
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    setting = {"model": task["model"], "data": task["data"], "device": device, "hardware": _hardware(device)}
    dtype = Hardware.of(torch.device(device)).compute_dtype(task["precision"])
    setting["precision"] = "bf16" if dtype == torch.bfloat16 else "fp32"
    folder, problems = Path(task["inputs"]), _problems(task["data"])
    folder.mkdir(exist_ok=True)
    encode = encoder(transformers.AutoTokenizer.from_pretrained(task["model"]))
    # Here, so that no contender's start-up includes the download.
    transformers.AutoModelForCausalLM.from_pretrained(task["model"])
    for name, workload in WORKLOADS.items():
        write_lines(folder / f"{name}.jsonl", prompts_for(workload, problems, task["steps"], encode))
    write_lines(folder / "examples.jsonl", examples_for(problems, task["steps"] * EXAMPLES_PER_STEP["sft"]))
    save_random_model(folder / "random-model")
    sums = [{"question": f"What is {a} + {a * a}?"} for a in range(10 * LEAST_PROMPTS)]
    write_lines(folder / "growth.jsonl", prompts_for(GROWTH, sums, 10, encoder(byte_tokenizer())))
    return {"setting": setting}


if __name__ == "__main__":
    serve(prepare)
