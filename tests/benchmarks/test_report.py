import pytest

from benchmarks import figures
from benchmarks.report import report

SETTING = {"model": "a model", "device": "cpu", "hardware": "a machine"}


def run(*seconds, peaks=None, tokens=100, **extra):
    """A quarter of each step is generation."""
    steps = [
        {"step": i + 1, "time/step": s, "time/generate": s / 4, "time/train": 3 * s / 4}
        | {"tokens/completion": tokens, "memory/peak_gb": peaks[i] if peaks else 1.0}
        for i, s in enumerate(seconds)
    ]
    about = {"environment": ".venv", "versions": {"torch": "2"}, "run": "today", "task": {"settings": {}}}
    return {"steps": steps, "start_up": 1.0} | about | extra


def row(text, name):
    (line,) = [line for line in text.splitlines() if line.startswith(f"| {name}")]
    return [cell.strip() for cell in line.split("|")[2:-1]]


def test_a_ratio_leaves_out_warm_up_and_steps_that_only_one_side_ran():
    assert figures.speed_up(run(99, 10, 20, 1, 1), run(1, 50, 70)) == 4


def test_peaks_are_compared_after_the_same_step():
    assert figures.peak_saving(run(1, 1, 1, peaks=[1, 3, 9]), run(1, 1, peaks=[2, 4])) == 0.25


def test_generation_is_compared_by_tokens_and_not_by_time_alone():
    assert figures.generation_ratio(run(1, 4, tokens=100), run(1, 8, tokens=400)) == pytest.approx(0.5)


def test_the_rival_is_the_fastest_variant_of_trl():
    runs = {"torch": run(9, 10, 12), "trl": run(1, 80, 90), "trl-micro-4": run(99, 50, 60)}
    text = report({"setting": SETTING, "jobs": {f"steps/gsm8k/{name}": r for name, r in runs.items()}})
    assert row(text, "whole step, gsm8k: `torch` against `trl-micro-4`") == ["5.00x"]
    assert row(text, "torch ")[:4] == ["2", "11.00", "10.00-12.00", "5.00x"]


def test_a_cut_off_run_reports_what_it_has_and_what_failed():
    jobs = {"steps/gsm8k/torch": run(1, 2), "steps/gsm8k/trl": {"error": "out of memory"}}
    text = report({"setting": SETTING, "jobs": jobs})
    assert "`steps/gsm8k/trl`: out of memory" in text
    assert row(text, "torch ")[3] == ""
    assert "Summary" not in text


def test_figures_from_several_runs_are_marked():
    jobs = {"steps/gsm8k/torch": run(1, 2), "steps/gsm8k/trl": run(1, 2, run="yesterday")}
    assert "come from 2 runs" in report({"setting": SETTING, "jobs": jobs})


def test_the_flags_speed_up_compares_neighbouring_steps():
    assert figures.flag_speed_up({"compiled": [1.0, 2.0, 4.0], "eager": [1.5, 3.0, 2.0]}) == 1.5
