"""Draws the README's curve from a run of the quick start: python -m tools.draw_curve RUN"""

import sys
from pathlib import Path

from forge_rl.commands.report import Chart, read_run

if __name__ == "__main__":
    curves = read_run(sys.argv[1]).curves
    series = {"training batch": curves["reward/mean"], "unseen sums, greedy": curves["eval/reward"]}
    chart = Chart("The quick start: SmolLM2-135M on sums", series, "accuracy", width=640, height=280)
    (Path(__file__).parents[1] / "docs" / "quick-start.svg").write_text(chart.document())
