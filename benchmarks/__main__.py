"""Benchmark forge_rl beside TRL. Each measurement has a process of its own, and they run in turn."""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.contenders import FORGE, TRL
from benchmarks.launch import ROOT, cache_variables, launch
from benchmarks.plan import PARTS, Job, plan
from benchmarks.records import Record, write_whole
from benchmarks.report import report
from benchmarks.workloads import WORKLOADS


def parse(argv: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--model", type=_name_or_path, default="HuggingFaceTB/SmolLM2-135M-Instruct")
    add("--device", choices=["auto", "cpu", "cuda"], default="auto")
    add("--precision", choices=["auto", "bf16", "fp32"], default="auto", help="auto: bf16 where it is native")
    add("--data", type=_name_or_path, default="openai/gsm8k", help="or a JSONL file with its two columns")
    add("--parts", nargs="+", choices=PARTS, default=PARTS)
    add("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    add("--contenders", nargs="+", choices=[*FORGE, *TRL], help="default: all of ours, and the main TRL ones")
    add("--steps", type=_count, default=3, help="timed steps, after one of warm-up")
    add("--trl-steps", type=_count, help="default: the same, but on a CPU at most 2")
    add("--trl-full-warm-up", action="store_true", help="on a CPU, TRL otherwise warms up on a few tokens")
    add("--growth-steps", type=_count, default=200, help="the length of the run whose memory is watched")
    add("--output", type=Path, help="default: runs/bench/<time>. Jobs that are not run again stay in it")
    add("--report", type=Path, metavar="FOLDER", help="print the tables of an earlier run, and stop")
    options = parser.parse_args(argv)
    if options.report and not (options.report / "results.json").exists():
        parser.error(f"{options.report} has no results.json")
    if options.growth_steps < 2:
        parser.error("--growth-steps must be at least 2")
    options.output = (options.output or ROOT / "runs" / "bench" / time.strftime("%Y%m%d-%H%M%S")).resolve()
    return options


def _name_or_path(text: str) -> str:
    return str(Path(text).resolve()) if Path(text).exists() else text


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not a whole number above 0")
    return int(text)


def _prepare(options: argparse.Namespace) -> Record:
    """Write the prompts. Returns the results so far."""
    path = options.output / "results.json"
    earlier = json.loads(path.read_text()) if path.exists() else {}
    task = {name: getattr(options, name) for name in ("model", "data", "device", "precision")}
    if any(earlier.get("setting", task)[name] != task[name] for name in ("model", "data")):
        sys.exit(f"{options.output} holds results for another model or other data. Give another --output.")
    task |= {
        "inputs": str(options.output / "inputs"),
        "steps": 1 + max(options.steps, options.trl_steps or 0),
    }
    found = launch(Job("inputs", "inputs", task), options.output, {})
    if "error" in found:
        sys.exit(
            f"Cannot prepare the prompts in {options.output}: {found['error']}\n"
            "Where the hub cannot be reached, give --data a JSONL file of GSM8K, and --model a folder."
        )
    if earlier.get("setting", found["setting"]) != found["setting"]:
        sys.exit(
            f"{options.output} holds results for other hardware or another precision. Give another --output."
        )
    return {"setting": found["setting"], "jobs": earlier.get("jobs", {})}


def main() -> int:
    options = parse()
    if options.report:
        print(report(json.loads((options.report / "results.json").read_text())))
        return 0
    results, began, failed = _prepare(options), time.strftime("%Y-%m-%d %H:%M:%S"), False
    options.precision = results["setting"]["precision"]
    jobs = plan(options, results["setting"]["device"])
    print(f"Results, logs and report.md go to {options.output}", file=sys.stderr)
    with tempfile.TemporaryDirectory() as cache:
        # Without a cold start to measure, the caches that outlast a run save time.
        variables = cache_variables(cache) if "warm-up" in options.parts else {}
        for number, job in enumerate(jobs, 1):
            print(f"[{number}/{len(jobs)}] {job.name}", end=": ", file=sys.stderr, flush=True)
            start = time.monotonic()
            result = launch(job, options.output, variables)
            print(result.get("error", f"{time.monotonic() - start:.0f} s"), file=sys.stderr)
            failed |= "error" in result
            results["jobs"][job.name] = result | {"task": job.task, "run": began}
            write_whole(options.output / "results.json", results)
            (options.output / "report.md").write_text(report(results) + "\n")
    print(report(results))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
