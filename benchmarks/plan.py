"""The measurements that the options ask for, the most important first."""

from argparse import Namespace
from collections.abc import Iterator
from typing import NamedTuple

from benchmarks.contenders import FORGE, TRL, TRL_OFFLINE, default_contenders, default_engine
from benchmarks.records import Record
from benchmarks.workloads import GROWTH, LONG_TAIL, WORKLOADS, Workload

PARTS = ("warm-up", "steps", "trainer", "streaming", "agents", "sft", "dpo", "hybrid", "growth")
LONG_ROW, GROWTH_ROW = 2048, 1536


class Job(NamedTuple):
    name: str
    worker: str  # a module of benchmarks.workers
    task: Record
    environment: str = ".venv"


def plan(options: Namespace, device: str) -> list[Job]:
    main = {default_engine(device), *TRL}
    pairs = [
        (workload, contender)
        for workload in options.workloads
        for contender in options.contenders or default_contenders(workload, device, options.precision)
    ]
    first = [_steps(options, device, w, c) for w, c in pairs if w == "gsm8k" or c in main]
    last = [_steps(options, device, w, c) for w, c in pairs if w != "gsm8k" and c not in main]
    # The cold start leads, because it needs the empty cache that it then fills for all the others.
    order = [
        ("warm-up", _warm_up(options, device)),
        ("steps", first),
        ("trainer", _trainer(options, device)),
        ("streaming", _streaming(options, device)),
        ("agents", _agents(options, device)),
        ("sft", _offline(options, device, "sft")),
        ("dpo", _offline(options, device, "dpo")),
        ("hybrid", _hybrid(options, device)),
        ("growth", _growth(options, device)),
        ("steps", last),
    ]
    return [job for part, jobs in order if part in options.parts for job in jobs]


def _task(options: Namespace, device: str, name: str, workload: Workload | None = None) -> Record:
    prompts = str(options.output / "inputs" / f"{name}.jsonl")
    return (workload or WORKLOADS[name])._asdict() | {
        "model": options.model,
        "device": device,
        "precision": options.precision,
        "prompts": prompts,
    }


def _steps(options: Namespace, device: str, workload: str, contender: str) -> Job:
    name, task = f"steps/{workload}/{contender}", _task(options, device, workload)
    if contender in FORGE:
        cpu_vllm = FORGE[contender]["engine"] == "vllm" and device == "cpu"
        task |= FORGE[contender] | {"steps": 1 + options.steps}
        return Job(name, "forge_steps", task, ".venv-vllm" if cpu_vllm else ".venv")
    settings = TRL[contender]
    # On a CPU a step of TRL's takes minutes, and unless it compiles, its first is no slower than the rest.
    compiles = bool(settings.keys() & {"torch_compile", "cache_implementation", "use_vllm"})
    short = device == "cpu" and not compiles and not options.trl_full_warm_up
    steps = options.trl_steps or (min(options.steps, 2) if device == "cpu" else options.steps)
    task |= {"settings": settings, "steps": 1 + steps, "short_warm_up": short}
    return Job(name, "trl_steps", task, ".venv-trl")


def _warm_up(options: Namespace, device: str) -> Iterator[Job]:
    task = _task(options, device, "gsm8k") | FORGE[default_engine(device)] | {"steps": 1}
    for cache in ("cold", "warm"):
        yield Job(f"warm-up/{cache}", "forge_steps", task)


def _trainer(options: Namespace, device: str) -> Iterator[Job]:
    task = _task(options, device, "gsm8k") | {"engine": "torch", "steps": 2 + 2 * options.steps}
    yield Job("trainer/time", "trainer_time", task)
    for measure, rows in (("kept", "auto"), ("peak", LONG_ROW)):
        for flag, name in ((True, "compiled"), (False, "eager")):
            task = {"engine": "torch", "compile": flag, "steps": 2, "row_tokens": rows, "measures": [measure]}
            yield Job(f"trainer/{measure}/{name}", "trainer_memory", _task(options, device, "gsm8k") | task)


def _streaming(options: Namespace, device: str) -> Iterator[Job]:
    task = _task(options, device, "gsm8k", LONG_TAIL) | FORGE[default_engine(device)]
    sizes = {"mean_tokens": 64, "staleness": 4, "steps": 1 + 2 * options.steps}
    yield Job("streaming/long-tail", "long_tail", task | sizes)
    yield Job("streaming/episodes", "uneven_episodes", task | FORGE["torch"] | {"steps": options.steps})
    yield Job("streaming/host", "host", {})


def _agents(options: Namespace, device: str) -> Iterator[Job]:
    task = _task(options, device, "gsm8k") | FORGE["torch"] | {"max_new_tokens": 32}
    yield Job("agents/tiny model", "waiting_episodes", task | {"tiny": True, "steps": 2 * options.steps})
    yield Job("agents/model", "waiting_episodes", task | {"tiny": False, "steps": 1})


def _offline(options: Namespace, device: str, method: str) -> Iterator[Job]:
    task = _task(options, device, "gsm8k") | {"method": method, "steps": 1 + options.steps}
    task["examples"] = str(options.output / "inputs" / "examples.jsonl")
    yield Job(f"{method}/forge_rl", "forge_examples", task)
    for name, settings in TRL_OFFLINE[method].items():
        yield Job(f"{method}/{name}", "trl_examples", task | {"settings": settings}, ".venv-trl")


def _hybrid(options: Namespace, device: str) -> Iterator[Job]:
    task = _task(options, device, "gsm8k", LONG_TAIL) | FORGE["torch"]
    yield Job("hybrid", "hybrid", task | {"mean_tokens": 64, "steps": 1 + options.steps})


def _growth(options: Namespace, device: str) -> Iterator[Job]:
    small = _task(options, device, "growth", GROWTH) | FORGE["torch"]
    small |= {"model": str(options.output / "inputs" / "random-model")}
    large = small | {"prompts_per_step": 10 * GROWTH.prompts_per_step}
    yield Job("growth/steps", "forge_steps", small | {"steps": options.growth_steps})
    yield Job("growth/time", "growth_time", small | {"steps": 22})
    for name, task in (("1x", small), ("10x", large)):
        # Activations follow the row's length, and `auto` gives a small step rows below its limit.
        task |= {"steps": 2, "measures": ["kept", "peak"], "row_tokens": GROWTH_ROW}
        yield Job(f"growth/memory/{name}", "trainer_memory", task)
