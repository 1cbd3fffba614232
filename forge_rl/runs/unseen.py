"""A recipe keeps evaluation apart from its own training, but a saved model may come of another recipe."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

from forge_rl.config import Config, DataConfig, rules
from forge_rl.errors import SetupError
from forge_rl.runs import identity
from forge_rl.system import python_objects
from forge_rl.weights.starting_point import model_of_run

log = logging.getLogger(__name__)

_LEAVE_THE_ROWS = {"shuffle", "weight", "mix", "epochs"}


def check_unseen(config: Config, recipe: dict[str, Any], run: Path) -> None:
    """`recipe` is that of the model's `run`. Only the recipes are compared: its data may be gone."""
    recipe = config.origin.secrets.reveal(recipe)
    trained = DataConfig.model_validate(recipe["data"])
    sources = trained.training_sets().values()
    for name, data in config.eval_sets().items():
        if any(_overlap(source, data) for source in sources):
            raise SetupError(
                f"The run in {run} trained on these rows. Give this set another `split` or `path`.",
                f"eval.sets.{name}",
            )
    if not (config.eval.holdout and any(_overlap(source, config.data) for source in sources)):
        return
    kept = (recipe["eval"]["holdout"] or 0) if _overlap(trained, config.data) else 0
    # A smaller holdout is the start of a larger one.
    if min(config.eval.holdout, config.eval.limit or config.eval.holdout) > kept:
        remedy = f"Set this to at most {kept}, or" if kept else "Remove this, and"
        raise SetupError(
            f"The run in {run} held out {kept} of these rows and trained on the rest. "
            f"{remedy} name other data in eval.sets.",
            "eval.holdout",
        )
    then, now = (data.model_dump(exclude=_LEAVE_THE_ROWS) for data in (trained, config.data))
    if changed := ", ".join(f"data.{key}" for key in now if now[key] != then[key]):
        log.warning(
            f"The run in {run} had another {changed}, so it may have trained on rows of this holdout."
        )


def warn_of_seen_rows(config: Config) -> None:
    """For training that starts from another run's model. Rows in memory have no path to compare."""
    if not config.evaluates or python_objects.given.rows:
        return
    with suppress(SetupError, ValueError):  # a model needs no readable run beside it
        if run := identity.run_of(Path(model_of_run(config.model))):
            recipe = identity.read(run, "model").recipe
            try:
                check_unseen(config, recipe, run)
            except SetupError as error:
                log.warning(f"{error.key}: evaluation scores will be too high. {error}")


def _overlap(training: DataConfig, evaluation: DataConfig) -> bool:
    return any(rules.unseen_rows(training.model_dump(), evaluation.model_dump()))
