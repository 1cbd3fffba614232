"""`forge-rl report`: runs on one HTML page that needs no other file, no network and no script."""

from forge_rl.commands.report.reading import read_run
from forge_rl.commands.report.writing import write_report

__all__ = ["read_run", "write_report"]
