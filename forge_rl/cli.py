"""The `forge-rl` command: parse, call, and turn the outcome into an exit status.

Commands import what they need, so that `--help` is quick and a signal during an import is handled.
"""

import argparse
import io
import sys
from argparse import Namespace
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, TypeAlias

from forge_rl.errors import RunError, SetupError
from forge_rl.system.credentials import hide_in_argument
from forge_rl.system.signals import Interruption, handling
from forge_rl.system.text import literal
from forge_rl.version import VERSION

if TYPE_CHECKING:
    from forge_rl.config import Config

_Commands: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"
_Add = Callable[..., object]  # a command's `add_argument`


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parse(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # users' text, on a terminal that is not UTF-8
    return _exit_status(arguments.run, arguments)


def _exit_status(command: Callable[[Any], int | None], argument: object) -> int:
    """Run a command, and return its exit status. Our own errors are printed without a traceback."""
    interruption = Interruption()
    try:
        with handling(interruption):
            return command(argument) or 0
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
        prog="forge-rl",
        description="Post-train a language model with RL, SFT, DPO or distillation, from one YAML recipe.",
        epilog="To begin: forge-rl train --config smollm2_135m. Each command has its own --help.",
    )
    parser.add_argument("--version", action="version", version=VERSION)
    commands = parser.add_subparsers(dest="command", required=True)
    for declare in _DECLARATIONS:
        declare(commands)
    # argparse takes positional arguments on one side of an option only.
    arguments, rest = parser.parse_known_args(argv)
    unknown = [item for item in rest if item.startswith("-") or "items" not in arguments]
    if unknown:
        remedy = ". Set a recipe's key as key=value" if "config" in arguments else ""
        option = literal(hide_in_argument(unknown[0]))
        commands.choices[arguments.command].error(f"unknown option {option}{remedy}")
    arguments.items = [*getattr(arguments, "items", ()), *rest]
    return arguments


def _command(commands: _Commands, run: Callable[[Namespace], int | None], summary: str, example: str) -> _Add:
    """Declare the command that `run` is named after, and return its `add_argument`."""
    name = run.__name__.strip("_")
    epilog = f"Example: forge-rl {name} {example}"
    own = commands.add_parser(name, help=summary, description=summary, epilog=epilog, allow_abbrev=False)
    own.set_defaults(run=run)
    return own.add_argument


def _add_recipe(add: _Add, required: bool = True) -> None:
    add("--config", required=required, metavar="RECIPE", help="A YAML file, or a bundled recipe's name.")
    add("items", nargs="*", metavar="OVERRIDE", help="A key's new value, such as trainer.lr=1e-5.")


def _config(arguments: Namespace) -> "Config":
    from forge_rl.config import load_config

    return load_config(arguments.config, arguments.items)


def _declare_init(commands: _Commands) -> None:
    summary = "Copy a bundled recipe into this folder, to edit it."
    add = _command(commands, _init, summary, "smollm2_135m")
    add("name", nargs="?", metavar="NAME", help="The recipe to copy. Without it, the recipes are listed.")


def _init(arguments: Namespace) -> None:
    from forge_rl.commands.init import copy_recipe

    print(literal(copy_recipe(arguments.name)))


def _declare_lint(commands: _Commands) -> None:
    summary = "Check recipes for mistakes, without running them."
    add = _command(commands, _lint, summary, "recipes/")
    add("items", nargs="+", metavar="PATH", help="A recipe file, or a folder of them.")
    add("--format", choices=("text", "json", "github"), default="text", help="How problems are printed.")


def _lint(arguments: Namespace) -> int:
    from forge_rl.commands.lint import lint, render

    recipes, problems = lint(arguments.items)
    print(literal(render(recipes, problems, arguments.format)))
    return 2 if problems else 0


def _declare_plan(commands: _Commands) -> None:
    summary = "Show what a recipe would run, and whether it fits in memory."
    add = _command(commands, _plan, summary, "--config qwen3_8b --gpu-memory 80GB")
    _add_recipe(add)
    add("--gpu-memory", metavar="SIZE", help="One GPU's memory, such as 80GB (default: this machine's).")
    add("--main-memory", metavar="SIZE", help="The machine's main memory, such as 12GB.")
    add("--format", choices=("text", "json"), default="text", help="How the plan is printed.")


def _plan(arguments: Namespace) -> int:
    config = _config(arguments)

    from forge_rl.commands.plan import plan

    text, fits = plan(config, arguments.gpu_memory, arguments.main_memory, as_json=arguments.format == "json")
    print(literal(config.origin.secrets.redact(text)))
    return 0 if fits else 2


def _declare_preview(commands: _Commands) -> None:
    summary = "Show rows as the model will see them, with the trained tokens marked. It loads no weights."
    add = _command(commands, _preview, summary, "--config sft --rows 5")
    _add_recipe(add)
    add("--rows", type=int, default=3, metavar="N", help="Rows to show of each training set (default: 3).")
    add("--format", choices=("text", "json"), default="text", help="How the preview is printed.")


def _preview(arguments: Namespace) -> None:
    config = _config(arguments)

    from forge_rl.commands.preview import preview

    preview(config, arguments.rows, as_json=arguments.format == "json")


def _declare_doctor(commands: _Commands) -> None:
    summary = "Check this machine, try each GPU feature briefly, and check that a given recipe can run here."
    _add_recipe(_command(commands, _doctor, summary, "--config qwen3_8b"), required=False)


def _doctor(arguments: Namespace) -> int:
    if arguments.items and not arguments.config:
        override = hide_in_argument(arguments.items[0])
        raise SetupError(f"{override} would override a recipe. Name one with --config.")
    config = _config(arguments) if arguments.config else None

    from forge_rl.commands.doctor.command import examine

    return 0 if examine(config) else 2


def _declare_train(commands: _Commands) -> None:
    summary = "Train a model, or resume the run in output_dir."
    add = _command(commands, _train, summary, "--config smollm2_135m steps=5 output_dir=runs/sums")
    _add_recipe(add)
    add("-m", "--multirun", action="store_true", help="Sweep: train each combination, as in seed=1,2.")
    add("--cfg", choices=("job",), help="Only print the recipe, with its overrides and defaults.")


def _train(arguments: Namespace) -> None:
    from forge_rl.config import dump_config
    from forge_rl.config.sweeps import load_sweep

    sweep = load_sweep(arguments.config, arguments.items) if arguments.multirun else None
    configs = list(sweep.runs.values()) if sweep else [_config(arguments)]
    if arguments.cfg:
        print("---\n".join(map(dump_config, configs)), end="")
    elif sweep:
        from forge_rl.commands.sweep import run_sweep

        run_sweep(sweep, partial(_exit_status, _train_one))
    else:
        _train_one(configs[0])


def _train_one(config: "Config") -> None:
    from forge_rl.commands.train import train

    train(config)


def _declare_submit(commands: _Commands) -> None:
    summary = "Train as a Slurm job, which saves at its time limit and is queued again."
    add = _command(commands, _submit, summary, "--config qwen3_32b --time 12:00:00")
    _add_recipe(add)
    add("--dry-run", action="store_true", help="Print the job's script, and submit nothing.")
    add("--gpus-per-node", type=int, default=8, metavar="N", help="The GPUs in a node (default: 8).")
    add("--time", metavar="LIMIT", help="The time limit, such as 12:00:00 (default: the partition's).")
    text = "The run starts to save this long before the limit (default: 10)."
    add("--save-minutes", type=float, default=10.0, metavar="N", help=text)
    text = "A further option for sbatch, as in --sbatch=--partition=gpu. It may be repeated."
    add("--sbatch", action="append", default=[], metavar="OPTION", help=text)


def _submit(arguments: Namespace) -> None:
    from forge_rl.commands.submit import SlurmOptions, submit

    options = SlurmOptions(arguments.gpus_per_node, arguments.time, arguments.save_minutes, arguments.sbatch)
    submit(arguments.config, arguments.items, options, arguments.dry_run)


def _declare_eval(commands: _Commands) -> None:
    summary = "Score a model on the recipe's evaluation sets."
    add = _command(commands, _eval, summary, "--config smollm2_135m model=runs/sums")
    _add_recipe(add)
    add("--output", metavar="FOLDER", help="Where the results go (default: evals/<recipe>/<time>).")
    add("--against", metavar="MODEL", help="A second model, to compare with prompt by prompt.")
    add("--training-rows", action="store_true", help="Score the training sets instead. That is no test.")
    add("--pass-reward", metavar="NAME", help="The reward that decides what passes (default: the first).")
    text = "For pass@k, a completion passes if that reward is at least this (default: 1)."
    add("--pass-threshold", type=float, default=1.0, metavar="X", help=text)


def _eval(arguments: Namespace) -> None:
    config = _config(arguments)

    from forge_rl.commands.evaluate import evaluate_model

    options = arguments.output, arguments.pass_threshold, arguments.pass_reward, arguments.against
    print(literal(evaluate_model(config, *options, arguments.training_rows)))


def _declare_fork(commands: _Commands) -> None:
    summary = "Start a new run from a run's checkpoint, with its optimiser's state, under other settings."
    add = _command(commands, _fork, summary, "runs/sums --step 20 output_dir=runs/slower trainer.lr=1e-6")
    add("parent", metavar="RUN", help="The folder of the run to go on from.")
    add("--step", type=int, required=True, metavar="N", help="The step of one of its checkpoints.")
    add("items", nargs="*", metavar="OVERRIDE", help="output_dir=FOLDER, and the keys that change.")


def _fork(arguments: Namespace) -> None:
    from forge_rl.commands.fork import fork

    fork(arguments.parent, arguments.step, arguments.items)


def _declare_rollouts(commands: _Commands) -> None:
    summary = "Find a run's samples, and show how each was scored."
    add = _command(commands, _rollouts, summary, "runs/sums --step 5")
    add("folder", metavar="RUN", help="The run's folder.")
    add("--step", type=int, metavar="N", help="Only the samples of this step.")
    add("--task", metavar="NAME", help="Only those of this task.")
    add("--search", metavar="TEXT", help="Only those that hold this text, in any case.")
    add("--failed", action="store_true", help="Only those for which a reward or the episode failed.")
    add("--format", choices=("text", "json"), default="text", help="With json, each is printed as one line.")


def _rollouts(arguments: Namespace) -> None:
    from forge_rl.commands.rollouts import Query, show_rollouts

    query = Query(arguments.step, arguments.search, arguments.failed, arguments.task)
    with suppress(BrokenPipeError):  # as after `| head`
        for text in show_rollouts(arguments.folder, query, as_json=arguments.format == "json"):
            print(literal(text), flush=True)


def _declare_chat(commands: _Commands) -> None:
    summary = "Talk to a model, with the prompts that it was trained on."
    add = _command(commands, _chat, summary, "runs/sums")
    add("model", metavar="MODEL", help="A run's folder, or anything that a recipe's `model` takes.")
    add("--task", metavar="NAME", help="The run's task whose prompts are used (default: the first).")
    add("--system", metavar="TEXT", help="The system prompt (default: the run's).")
    add("--temperature", type=float, metavar="X", help="0 takes the likeliest tokens (default: the run's).")
    add("--max-new-tokens", type=int, metavar="N", help="The most tokens in a reply (default: the run's).")


def _chat(arguments: Namespace) -> None:
    from forge_rl.commands.chat import ChatOptions, chat

    options = ChatOptions(arguments.system, arguments.temperature, arguments.max_new_tokens, arguments.task)
    with suppress(BrokenPipeError):
        chat(arguments.model, options)


def _declare_report(commands: _Commands) -> None:
    summary = "Draw runs on one HTML page, even while they train."
    add = _command(commands, _report, summary, "runs/sums")
    add("items", nargs="+", metavar="RUN", help="The folder of a run or a sweep. Several runs are compared.")
    add("--output", metavar="FILE", help="The page (default: report.html in RUN, or here for several).")


def _report(arguments: Namespace) -> None:
    from forge_rl.commands.report import write_report

    print(literal(str(write_report(arguments.items, arguments.output))))


# In the order of --help.
_DECLARATIONS = (
    _declare_init,
    _declare_lint,
    _declare_plan,
    _declare_preview,
    _declare_doctor,
    _declare_train,
    _declare_submit,
    _declare_eval,
    _declare_fork,
    _declare_rollouts,
    _declare_chat,
    _declare_report,
)
