"""The results as Markdown. Whatever has not been measured is left out."""

from collections import defaultdict
from collections.abc import Iterator
from statistics import median

from benchmarks import figures
from benchmarks.contenders import FORGE, TRL, TRL_OFFLINE, default_engine
from benchmarks.figures import Jobs, middle, timed
from benchmarks.markdown import table
from benchmarks.plan import LONG_ROW
from benchmarks.records import Record
from benchmarks.workloads import GROUP_SIZE, WORKLOADS

MIB = 2**20


def report(results: Record) -> str:
    setting = results["setting"]
    jobs = {name: job for name, job in results["jobs"].items() if "error" not in job}
    failures = [f"- `{name}`: {job['error']}" for name, job in results["jobs"].items() if "error" in job]
    sections = {
        "Setting": [*_setting(setting, jobs)],
        "Summary": [*_summary(jobs, default_engine(setting["device"]))],
        "Whole steps": [*_whole_steps(jobs, setting["device"])],
        "Compile warm-up": [*_warm_up(jobs)],
        "The trainer alone": [*_trainer(jobs)],
        "Streaming": [*_streaming(jobs)],
        "SFT and DPO": [*_offline(jobs)],
        "Hybrid": [*_hybrid(jobs)],
        "Growth": [*_growth(jobs)],
        "Failed": ["\n".join(failures)] if failures else [],
    }
    return "\n\n".join("\n\n".join([f"## {title}", *parts]) for title, parts in sections.items() if parts)


def _show(number: float | None, form: str) -> str:
    return "" if number is None else form.format(number)


def _less(saving: float | None) -> str:
    return "" if saving is None else f"{abs(saving):.0%} {'less' if saving >= 0 else 'more'}"


def _setting(setting: Record, jobs: Jobs) -> Iterator[str]:
    versions = defaultdict(set)
    for job in jobs.values():
        versions[job["environment"]] |= {f"{name} {number}" for name, number in job["versions"].items()}
    lines = [f"Model: {setting['model']}, in {setting.get('precision', 'bf16')} on {setting['device']}"]
    lines += [f"Hardware: {setting['hardware']}"]
    lines += [f"`{name}`: {', '.join(sorted(found))}" for name, found in versions.items()]
    yield "\n".join(f"- {line}" for line in lines)
    if len(runs := sorted({job["run"] for job in jobs.values()})) > 1:
        yield f"**These figures come from {len(runs)} runs**, begun {', '.join(runs)}."


def _summary(jobs: Jobs, engine: str) -> Iterator[str]:
    def run(contender: str | None, workload: str = "gsm8k") -> Record | None:
        return jobs.get(f"steps/{workload}/{contender}")

    def flag_saving(measure: str) -> str:
        both = (jobs.get(f"trainer/{measure}/{flag}") for flag in ("compiled", "eager"))
        return _less(figures.saving(*both, measure))

    rows = {}
    for workload in WORKLOADS:
        rival = figures.fastest_trl(jobs, workload)
        ratio = figures.speed_up(run(engine, workload), run(rival, workload))
        rows[f"whole step, {workload}: `{engine}` against `{rival}`"] = _show(ratio, "{:.2f}x")
    saved = figures.peak_saving(run(engine), run("trl-fp32"))
    rows["peak memory against TRL with fp32 master weights, gsm8k"] = _less(saved)
    ratio = figures.flag_speed_up(jobs.get("trainer/time"))
    rows["trainer and reference, compile true against false, gsm8k"] = _show(ratio, "{:.2f}x")
    rows["activations kept for backward, true against false, gsm8k"] = flag_saving("kept")
    rows[f"the trainer's peak memory, true against false, {LONG_ROW:,}-token rows"] = flag_saving("peak")
    for workload in WORKLOADS:
        ours, rivals = run("torch", workload), (run("vllm", workload), run("vllm-eager", workload))
        ratios = [ratio for rival in rivals if (ratio := figures.generation_ratio(ours, rival))]
        name = f"torch engine's tokens/s against the faster vLLM, {workload}"
        rows[name] = _show(min(ratios, default=None), "{:.2f}x")
    for workload in WORKLOADS:
        share = figures.padding(run(engine, workload))
        rows[f"padding in trained rows, the last apart, {workload}"] = _show(share, "{:.1%}")
    for cache in ("cold", "warm"):
        seconds = figures.warm_up_seconds(jobs.get(f"warm-up/{cache}"))
        rows[f"compile warm-up of all three consumers, {cache}"] = _show(seconds, "{:.1f} s")
        # The consumers' figures leave out the compiler's own start, which a user waits for too.
        seconds = jobs.get(f"warm-up/{cache}", {}).get("start_up")
        rows[f"all that comes before the first step, {cache}"] = _show(seconds, "{:.1f} s")
    if measured := [[name, value] for name, value in rows.items() if value]:
        yield table(["Figure", "Measured"], measured)


def _whole_steps(jobs: Jobs, device: str) -> Iterator[str]:
    header = ["Contender", "Steps", "Step", "Range", "Against TRL", "Generate", "Train", "Tokens", "Tokens/s"]
    header += ["Peak, GiB", "Start-up", "Of it warm-up", "First step", "Late graphs"]
    tried = {name.rpartition("/")[2]: job for name, job in jobs.items() if name.startswith("steps/")}
    for workload, sizes in WORKLOADS.items():
        runs = {name: jobs[key] for name in (*FORGE, *TRL) if (key := f"steps/{workload}/{name}") in jobs}
        if runs:
            rival = jobs.get(f"steps/{workload}/{figures.fastest_trl(jobs, workload)}")
            yield (
                f"**{workload}:** {sizes.prompts_per_step} prompts x {GROUP_SIZE} completions of up to "
                f"{sizes.max_new_tokens} tokens."
            )
            yield table(header, [[name, *_steps_row(run, rival)] for name, run in runs.items()])
    if tried:
        peak = "that torch allocated on the GPU" if device == "cuda" else "resident in the main process"
        yield (
            "Times are in seconds. Times and generated tokens are medians of the steps after the first. A "
            "ratio compares the steps that both ran, and TRL means its fastest variant. `Train` includes the "
            f"reference model. The peak is the most memory {peak}. A first step in brackets had only a few "
            "tokens."
        )
    if variants := [[name, f"`{job['task']['settings']}`"] for name, job in tried.items() if name in TRL]:
        yield "Unless given here, TRL has weights in that precision, micro-batches of 8 and no checkpointing."
        yield table(["Variant", "Settings"], variants)


def _steps_row(run: Record, rival: Record | None) -> list[str]:
    steps, first = timed(run), run["steps"][0]["time/step"]
    times = [step["time/step"] for step in steps]
    late = sum(step["compile/new_graphs"] for step in run["steps"]) if "compile" in run else None
    return [
        str(len(steps)),
        f"{middle(steps, 'time/step'):.2f}",
        f"{min(times):.2f}-{max(times):.2f}",
        _show(figures.speed_up(run, rival), "{:.2f}x"),
        f"{middle(steps, 'time/generate'):.2f}",
        f"{middle(steps, 'time/train'):.2f}",
        f"{middle(steps, 'tokens/completion'):,.0f}",
        f"{figures.tokens_per_second(steps):,.0f}",
        f"{steps[-1]['memory/peak_gb']:.2f}",
        f"{run['start_up']:.1f}",
        _show(figures.warm_up_seconds(run), "{:.1f}"),
        f"({first:.2f})" if run["task"].get("short_warm_up") else f"{first:.2f}",
        _show(late, "{:.0f}"),
    ]


def _warm_up(jobs: Jobs) -> Iterator[str]:
    consumers, rows = ("generator", "trainer", "reference"), []
    for cache in ("cold", "warm"):
        if run := jobs.get(f"warm-up/{cache}"):
            seconds = [run["compile"][consumer]["warmup_seconds"] for consumer in consumers]
            seconds += [sum(seconds), run["start_up"], run["steps"][0]["time/step"]]
            rows.append([cache, *(f"{each:.1f}" for each in seconds)])
    if rows:
        yield table(["Cache", *map(str.title, consumers), "Together", "Start-up", "First step"], rows)
        yield (
            "Seconds, for gsm8k. Start-up is all before the first step: imports, loading, the test "
            "kernel and warm-up."
        )


def _trainer(jobs: Jobs) -> Iterator[str]:
    if job := jobs.get("trainer/time"):
        times = {flag: sorted(job[flag]) for flag in ("compiled", "eager")}
        cells = [f"{median(each):.2f} ({each[0]:.2f}-{each[-1]:.2f})" for each in times.values()]
        name = f"{len(job['eager'])} steps in turn, gsm8k"
        yield table(["Seconds", "compile: true", "compile: false"], [[name, *cells]])
    names = {
        "kept": "activations kept for backward, gsm8k",
        "peak": f"peak above weights and optimiser, gradients included, {LONG_ROW:,}-token rows",
    }
    rows = []
    for measure, name in names.items():
        both = [jobs.get(f"trainer/{measure}/{flag}") for flag in ("compiled", "eager")]
        if any(both):
            sizes = [f"{job[measure] / MIB:,.1f}" if job else "" for job in both]
            rows.append([name, *sizes, _less(figures.saving(both[0], both[1], measure))])
    if rows:
        yield table(["MiB", "compile: true", "compile: false", "Change"], rows)


def _streaming(jobs: Jobs) -> Iterator[str]:
    rows = []
    if job := jobs.get("streaming/long-tail"):
        whole, sliced = (
            sum(step["tokens"] for step in job[name]) / sum(step["seconds"] for step in job[name])
            for name in ("whole", "partial")
        )
        name = (
            f"long-tailed tokens/s, `partial` at staleness {job['task']['staleness']} against whole batches"
        )
        rows.append([name, f"{sliced:,.0f} against {whole:,.0f}: {sliced / whole:.2f}x"])
    if job := jobs.get("streaming/episodes"):
        batch, alone = median(job["batch"]), median(job["alone"])
        name = f"seconds for {job['episodes']} episodes with uneven delays, against one alone"
        rows.append([name, f"{batch:.2f} against {alone:.2f}: {batch / alone:.2f}x"])
    for model in ("model", "tiny model"):
        for kind, seconds in job["kinds"].items() if (job := jobs.get(f"agents/{model}")) else ():
            batch, least = median(seconds["episodes"]), median(seconds["sampling"]) + 1
            name = f"seconds for {job['episodes']} episodes ({kind}, {model}), against their sampling and 1 s"
            rows.append([name, f"{batch:.2f} against {least:.2f}: {batch / least:.2f}x"])
    if job := jobs.get("streaming/host"):
        rows.append(["bytes of host memory for each sampled token", f"{job['bytes'] / job['tokens']:.1f}"])
        rows += [
            [f"seconds to {verb} {job['tokens']:,} tokens", f"{job[verb]:.2f}"] for verb in ("pack", "save")
        ]
    if rows:
        yield table(["Figure", "Measured"], rows)


def _offline(jobs: Jobs) -> Iterator[str]:
    rows = []
    for method in TRL_OFFLINE:
        rates = {
            name: median(step["tokens"] / step["seconds"] for step in job["steps"][1:])
            for name, job in jobs.items()
            if name.startswith(f"{method}/")
        }
        best = max((rate for name, rate in rates.items() if "/trl" in name), default=None)
        rows += [
            [name, f"{rate:,.0f}", f"{rate / best:.2f}x" if best else ""] for name, rate in rates.items()
        ]
    if rows:
        yield table(["Contender", "Trained tokens/s", "Against the fastest TRL"], rows)


def _hybrid(jobs: Jobs) -> Iterator[str]:
    if job := jobs.get("hybrid"):
        packed, alone = median(job["packed"]), median(job["alone"])
        yield (
            f"A hybrid's trainer took {packed:.2f} s packed, and {alone:.2f} s with one sequence a row: "
            f"{alone / packed:.2f}x. Padding in the packed rows, the last apart, was {job['padding']:.1%}."
        )


def _growth(jobs: Jobs) -> Iterator[str]:
    pairs: dict[str, list[float]] = {}
    if timed_in_turn := jobs.get("growth/time"):
        pairs["step, ms"] = [1000 * median(each) for each in zip(*timed_in_turn["seconds"], strict=True)]
    long_run = jobs.get("growth/steps")
    if all(sizes := [jobs.get(f"growth/memory/{size}", {}) for size in ("1x", "10x")]):
        pairs["activations kept for backward, KiB"] = [size["kept"] / 1024 for size in sizes]
        pairs["peak above weights and optimiser, KiB"] = [size["peak"] / 1024 for size in sizes]
    if pairs or long_run:
        yield "These use a random model of 2 layers and width 128, compiled, with the torch engine."
    if pairs:
        yield table(["Prompts a step", "1x", "10x", "Ratio"], _with_ratios(pairs))
    if long_run:
        spans = figures.early_and_late(long_run)
        metrics = {"in use": "memory/now_gb", "peak so far": "memory/peak_gb"}
        pairs = {name: [1024 * middle(span, metric) for span in spans] for name, metric in metrics.items()}
        header = [f"Steps {span[0]['step']}-{span[-1]['step']}" for span in spans]
        yield table(["Memory, MiB", *header, "Ratio"], _with_ratios(pairs))


def _with_ratios(pairs: dict[str, list[float]]) -> list[list[str]]:
    return [[name, f"{a:,.0f}", f"{b:,.0f}", f"{b / a:.3f}"] for name, (a, b) in pairs.items()]
