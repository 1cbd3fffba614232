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

from forge_rl.commands.exiting import exit_status
from forge_rl.errors import SetupError
from forge_rl.system.credentials import hide_in_argument
from forge_rl.system.env_vars import env_vars
from forge_rl.system.text import literal
from forge_rl.version import VERSION

if TYPE_CHECKING:
    from forge_rl.config import Config

_RECIPE_HELP = "A YAML file, or the name of a bundled recipe."
_OVERRIDE_HELP = "A key of the recipe with a new value, such as compile=false or trainer.lr=1e-5."


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parse(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # users' text, on a terminal that is not UTF-8
    return exit_status(lambda: int(arguments.run(arguments)))


def _parse(argv: Sequence[str] | None) -> Namespace:
    parser = argparse.ArgumentParser(
        prog="forge-rl",
        description="Post-train a language model with RL, SFT, DPO or distillation, from one YAML recipe.",
        epilog="To begin: forge-rl train --config smollm2_135m. Each command has its own --help.",
    )
    parser.add_argument("--version", action="version", version=VERSION)
    commands = parser.add_subparsers(dest="command", required=True)
    _declare_commands(commands)
    # argparse takes positional arguments on one side of an option only.
    arguments, rest = parser.parse_known_args(argv)
    if unknown := [item for item in rest if item.startswith("-") or "items" not in arguments]:
        remedy = ". Set a recipe's key as key=value" if "config" in arguments else ""
        commands.choices[arguments.command].error(
            f"unknown option {literal(hide_in_argument(unknown[0]))}{remedy}"
        )
    arguments.items = [*getattr(arguments, "items", ()), *rest]
    return arguments


def _declare_commands(commands: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    """Each command with its options and its help."""

    def command(
        run: Callable[[Namespace], int], summary: str, example: str, recipe: bool = False
    ) -> Callable[..., object]:
        name = run.__name__.strip("_")
        own = commands.add_parser(
            name,
            help=summary,
            description=summary,
            epilog=f"Example: forge-rl {name} {example}",
            allow_abbrev=False,
        )
        own.set_defaults(run=run)
        if recipe:
            own.add_argument("--config", required=True, metavar="RECIPE", help=_RECIPE_HELP)
            own.add_argument("items", nargs="*", metavar="OVERRIDE", help=_OVERRIDE_HELP)
        return own.add_argument

    add = command(_init, "Copy a bundled recipe into this folder, to edit it.", "smollm2_135m")
    add("name", nargs="?", metavar="NAME", help="The recipe to copy. Without it, the recipes are listed.")

    add = command(_lint, "Check recipes for mistakes, without running them.", "recipes/")
    add("items", nargs="+", metavar="PATH", help="A recipe file, or a folder of them.")
    add("--format", choices=("text", "json", "github"), default="text", help="How problems are printed.")

    add = command(
        _plan,
        "Show what a recipe would run, and whether it fits in memory.",
        "--config qwen3_8b --gpu-memory 80GB",
        recipe=True,
    )
    add(
        "--gpu-memory",
        metavar="SIZE",
        help="The memory of one GPU, such as 80GB. The default is this machine's.",
    )
    add("--format", choices=("text", "json"), default="text", help="How the plan is printed.")

    add = command(_doctor, "Check this machine, and try each GPU feature briefly.", "--config qwen3_8b")
    add("--config", metavar="RECIPE", help="Also check that this machine can run the recipe.")
    add("items", nargs="*", metavar="OVERRIDE", help=_OVERRIDE_HELP)

    add = command(
        _train,
        "Train a model, or resume the run in output_dir.",
        "--config smollm2_135m steps=5 output_dir=runs/sums",
        recipe=True,
    )
    add(
        "-m",
        "--multirun",
        action="store_true",
        help="Sweep: train once for each combination of values, as in seed=1,2 trainer.lr=1e-6,3e-6.",
    )
    add(
        "--cfg", choices=("job",), help="Print the recipe with its overrides and defaults, and train nothing."
    )

    add = command(
        _submit,
        "Train as a Slurm job, which saves at its time limit and is queued again.",
        "--config qwen3_32b --time 12:00:00",
        recipe=True,
    )
    add("--dry-run", action="store_true", help="Print the job's script, and submit nothing.")
    add(
        "--gpus-per-node",
        type=int,
        default=8,
        metavar="N",
        help="The GPUs in one of your nodes. The default is 8.",
    )
    add("--time", metavar="LIMIT", help="The time limit, such as 12:00:00. The default is the partition's.")
    add(
        "--save-minutes",
        type=float,
        default=10.0,
        metavar="N",
        help="The run starts to save this long before the limit. The default is 10.",
    )
    add(
        "--sbatch",
        action="append",
        default=[],
        metavar="OPTION",
        help="A further option for sbatch, as in --sbatch=--partition=gpu. It may be repeated.",
    )

    add = command(
        _eval,
        "Score a model on the recipe's evaluation sets.",
        "--config smollm2_135m model=runs/sums",
        recipe=True,
    )
    add("--output", metavar="FOLDER", help="Where the results go. The default is evals/<recipe>/<time>.")
    add(
        "--pass-reward",
        metavar="NAME",
        help="The reward that decides whether a completion passes. The default is the first.",
    )
    add(
        "--pass-threshold",
        type=float,
        metavar="X",
        default=1.0,
        help="For pass@k, a completion passes if that reward is at least this. The default is 1.",
    )

    add = command(_report, "Draw runs on one HTML page, even while they train.", "runs/sums")
    add(
        "items",
        nargs="+",
        metavar="RUN",
        help="The folder of a run or of a sweep. Several runs are compared.",
    )
    add(
        "--output",
        metavar="FILE",
        help="The default is report.html in that folder, or here for several folders.",
    )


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
    print(literal(config.origin.secrets.redact(text)))
    return 0 if fits else 2


def _doctor(arguments: Namespace) -> int:
    if arguments.items and not arguments.config:
        raise SetupError(
            f"{hide_in_argument(arguments.items[0])} would override a recipe. Name one with --config."
        )
    config = _config(arguments) if arguments.config else None

    from forge_rl.commands.doctor.command import examine

    return 0 if examine(config) else 2


def _train(arguments: Namespace) -> int:
    from forge_rl.config import dump_config
    from forge_rl.config.sweeps import load_sweep

    sweep = load_sweep(arguments.config, arguments.items) if arguments.multirun else None
    configs = list(sweep.runs.values()) if sweep else [_config(arguments)]
    if arguments.cfg:
        print("---\n".join(map(dump_config, configs)), end="")
    elif sweep:
        from forge_rl.commands.sweep import run_sweep

        run_sweep(sweep)
    else:
        from forge_rl.commands.train import train

        train(configs[0])
    return 0


def _submit(arguments: Namespace) -> int:
    from forge_rl.commands.submit import Job, job_script, submit
    from forge_rl.config.loading import credentials_to_variables

    config, limits = _config(arguments), (arguments.gpus_per_node, arguments.time, arguments.save_minutes)
    # The script is kept as a file, so credentials reach the job through the environment, which sbatch copies.
    overrides, variables = credentials_to_variables(arguments.config, arguments.items)
    script = job_script(config, Job(arguments.config, overrides, *limits, arguments.sbatch))
    if arguments.dry_run:
        print(literal(script) if sys.stdout.isatty() else script, end="")
        if variables:
            print(f"The script reads credentials from {', '.join(variables)}. Export them.", file=sys.stderr)
    else:
        with env_vars(variables):
            print(literal(submit(config, script)))
    return 0


def _eval(arguments: Namespace) -> int:
    config = _config(arguments)

    from forge_rl.commands.evaluate.command import evaluate_model

    print(literal(evaluate_model(config, arguments.output, arguments.pass_threshold, arguments.pass_reward)))
    return 0


def _report(arguments: Namespace) -> int:
    from forge_rl.commands.report import write_report

    print(literal(str(write_report(arguments.items, arguments.output))))
    return 0
