"""The `forge-rl` command: parse, call, and turn the outcome into an exit status.

Commands import what they need, so that `--help` is quick and a signal during an import is handled.
"""

import argparse
import io
import sys
from argparse import Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from forge_rl.errors import RunError, SetupError
from forge_rl.system.signals import Interruption, handling
from forge_rl.system.text import literal
from forge_rl.version import VERSION

if TYPE_CHECKING:
    from forge_rl.config import Config


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parse(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # users' text, on a terminal that is not UTF-8
    interruption = Interruption()
    try:
        with handling(interruption):
            return int(arguments.run(arguments))
    except BaseException as error:
        # Libraries wrap the interruption in errors of their own, so the signal decides and not the type.
        if interruption.signal:
            print(f"Stopped by {interruption.signal.name}.", file=sys.stderr)
            return 128 + interruption.signal
        if not isinstance(error, SetupError | RunError):
            raise
        print(literal(str(error)), file=sys.stderr)
        return 2 if isinstance(error, SetupError) else 1


def _parse(argv: Sequence[str] | None) -> Namespace:
    parser = argparse.ArgumentParser(
        prog="forge-rl", description="RL post-training of language models from one YAML recipe."
    )
    parser.add_argument("--version", action="version", version=VERSION)
    commands = parser.add_subparsers(dest="command", required=True)

    def command(run: Callable[[Namespace], int], summary: str, recipe: bool = False) -> Callable[..., object]:
        own = commands.add_parser(
            run.__name__.strip("_"), help=summary, description=summary, allow_abbrev=False
        )
        own.set_defaults(run=run)
        if recipe:
            own.add_argument("--config", required=True, metavar="RECIPE", help="a file, or a bundled name")
            own.add_argument("items", nargs="*", metavar="OVERRIDE", help="such as compile=false steps=5")
        return own.add_argument

    add = command(_init, "copy a bundled recipe here")
    add("name", nargs="?", metavar="NAME", help="without it, the names are listed")
    add = command(_lint, "check recipes")
    add("items", nargs="+", metavar="PATH", help="recipe files, or folders of them")
    add("--format", choices=("text", "json", "github"), default="text")
    add = command(_plan, "show what would run, and the memory that it needs", recipe=True)
    add("--gpu-memory", metavar="SIZE", help="of one GPU, such as 80GB; default: this machine's")
    add("--format", choices=("text", "json"), default="text")
    add = command(_doctor, "check what this machine can run")
    add("--config", metavar="RECIPE", help="also check that it can run this recipe")
    add("items", nargs="*", metavar="OVERRIDE", help="of that recipe")
    command(_train, "train a model", recipe=True)
    add = command(_submit, "train as a Slurm job, which is queued again at its time limit", recipe=True)
    add("--dry-run", action="store_true", help="print the job's script, and submit nothing")
    add("--gpus-per-node", type=int, default=8, metavar="N", help="of your cluster's nodes; default: 8")
    add("--time", metavar="LIMIT", help="such as 12:00:00; default: the partition's limit")
    add("--save-minutes", type=float, default=10.0, metavar="N", help="kept for saving; default: 10")
    add("--sbatch", action="append", default=[], metavar="OPTION", help="as in --sbatch=--partition=gpu")
    add = command(_eval, "score `model` on the recipe's evaluation sets", recipe=True)
    add("--output", metavar="FOLDER", help="default: evals/<recipe>/<time>")
    add(
        "--pass-threshold",
        type=float,
        metavar="X",
        default=1.0,
        help="the first reward's least value that passes; default: 1",
    )
    add = command(_report, "draw runs on one HTML page")
    add("items", nargs="+", metavar="RUN", help="run folders; several are compared")
    add("--output", metavar="FILE", help="default: report.html, in the run folder or, for several runs, here")
    # argparse takes positional arguments on one side of an option only.
    arguments, rest = parser.parse_known_args(argv)
    if unknown := [item for item in rest if item.startswith("-") or "items" not in arguments]:
        remedy = ". Set a recipe's key as key=value" if "config" in arguments else ""
        commands.choices[arguments.command].error(f"unknown option {literal(unknown[0])}{remedy}")
    arguments.items = [*getattr(arguments, "items", ()), *rest]
    return arguments


def _config(arguments: Namespace) -> "Config":
    from forge_rl.config import load_config

    return load_config(arguments.config, arguments.items)


def _init(arguments: Namespace) -> int:
    from forge_rl.commands.init import copy_recipe

    print(literal(copy_recipe(arguments.name, Path())))
    return 0


def _lint(arguments: Namespace) -> int:
    from forge_rl.commands.lint import lint

    report = lint(arguments.items)
    print(literal(report.render(arguments.format)))
    return 2 if report.problems else 0


def _plan(arguments: Namespace) -> int:
    config = _config(arguments)

    from forge_rl.commands.plan import plan

    text, fits = plan(config, arguments.gpu_memory, as_json=arguments.format == "json")
    print(literal(text))
    return 0 if fits else 2


def _doctor(arguments: Namespace) -> int:
    if arguments.items and not arguments.config:
        raise SetupError(f"{arguments.items[0]} would override a recipe. Name one with --config.")
    config = _config(arguments) if arguments.config else None

    from forge_rl.commands.doctor.command import examine

    return 0 if examine(config) else 2


def _train(arguments: Namespace) -> int:
    config = _config(arguments)

    from forge_rl.commands.train import train

    train(config)
    return 0


def _submit(arguments: Namespace) -> int:
    from forge_rl.commands.submit import Job, job_script, submit

    config, limits = _config(arguments), (arguments.gpus_per_node, arguments.time, arguments.save_minutes)
    script = job_script(config, Job(arguments.config, arguments.items, *limits, arguments.sbatch))
    if arguments.dry_run:
        print(literal(script) if sys.stdout.isatty() else script, end="")
    else:
        print(literal(submit(config, script)))
    return 0


def _eval(arguments: Namespace) -> int:
    config = _config(arguments)

    from forge_rl.commands.evaluate.command import evaluate_model

    print(literal(evaluate_model(config, arguments.output, arguments.pass_threshold)))
    return 0


def _report(arguments: Namespace) -> int:
    from forge_rl.commands.report import write_report

    print(literal(str(write_report(arguments.items, arguments.output))))
    return 0
