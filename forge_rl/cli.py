"""The `forge-rl` command: parse, call, and turn the outcome into an exit status.

Commands import what they need, so that `--help` is quick and a signal during an import is handled.
"""

import argparse
import io
import sys
from collections.abc import Sequence

from forge_rl.errors import RunError, SetupError
from forge_rl.signals import Interruption, handling


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parse(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # users' text, on a terminal that is not UTF-8
    interruption = Interruption()
    try:
        with handling(interruption):
            return {"train": _train, "lint": _lint, "report": _report}[arguments.command](arguments)
    except BaseException as error:
        # Libraries wrap the interruption in errors of their own, so the signal decides and not the type.
        if interruption.signal:
            print(f"Stopped by {interruption.signal.name}.", file=sys.stderr)
            return 128 + interruption.signal
        if not isinstance(error, SetupError | RunError):
            raise
        print(_literal(error), file=sys.stderr)
        return 2 if isinstance(error, SetupError) else 1


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="forge-rl", description="RL post-training of language models from one YAML recipe."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    train = commands.add_parser("train", help="train a model", allow_abbrev=False)
    train.add_argument("--config", required=True, metavar="RECIPE", help="a file, or a bundled recipe's name")
    train.add_argument("items", nargs="*", metavar="OVERRIDE", help="such as compile=false trainer.lr=2e-6")
    lint = commands.add_parser("lint", help="check recipes", allow_abbrev=False)
    lint.add_argument("items", nargs="+", metavar="PATH", help="recipe files, or folders of them")
    lint.add_argument("--format", choices=("text", "json", "github"), default="text")
    report = commands.add_parser("report", help="draw runs on one HTML page", allow_abbrev=False)
    report.add_argument("items", nargs="+", metavar="RUN", help="run folders; several are compared")
    report.add_argument(
        "--output", metavar="FILE", help="default: report.html, in the run folder or, for several runs, here"
    )
    # argparse takes positional arguments on one side of an option only.
    arguments, rest = parser.parse_known_args(argv)
    if options := [item for item in rest if item.startswith("-")]:
        remedy = ". Set a recipe's key as key=value" if arguments.command == "train" else ""
        commands.choices[arguments.command].error(f"unknown option {options[0]}{remedy}")
    arguments.items += rest
    return arguments


def _train(arguments: argparse.Namespace) -> int:
    from forge_rl.config import load_config

    config = load_config(arguments.config, arguments.items)

    from forge_rl.job import train

    train(config)
    return 0


def _lint(arguments: argparse.Namespace) -> int:
    from forge_rl.config.lint import lint

    report = lint(arguments.items)
    print(_literal(report.render(arguments.format)))
    return 2 if report.problems else 0


def _report(arguments: argparse.Namespace) -> int:
    from forge_rl.runs.report import write_report

    print(_literal(write_report(arguments.items, arguments.output)))
    return 0


def _literal(message: object) -> str:
    from forge_rl.runs.console import literal

    return literal(str(message))
