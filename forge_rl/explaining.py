"""What every command that works on a recipe says: its log lines, and errors with their place in the file."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from forge_rl.config import AlgorithmConfig, Config
from forge_rl.errors import SetupError
from forge_rl.models import loading
from forge_rl.models.hardware import explain_out_of_memory
from forge_rl.runs import console_logging

log = logging.getLogger(__name__)


@contextmanager
def explained(config: Config) -> Iterator[None]:
    try:
        with console_logging(), loading.without_progress_bars(), explain_out_of_memory():
            for note in config.origin.notes:
                log.info(note)
            yield
    except SetupError as error:
        if error.key is None:
            raise
        where = ": ".join(filter(None, [config.origin.locate(error.key), error.key]))
        raise SetupError(f"{where}: {error}", error.key) from error


def describe_algorithm(config: AlgorithmConfig) -> None:
    departures = ", ".join(f"{key}={value}" for key, value in config.departures().items())
    log.info(f"algorithm: {config.name}" + f", with {departures}" * bool(departures))


def warn_of_idle_keys(config: Config) -> None:
    """They are valid, as an override or an including file may be what has left them without effect."""
    if not (config.eval.sets or config.eval.holdout) and config.eval.model_dump(exclude_defaults=True):
        log.warning("Nothing will be evaluated, so `eval` has no effect. Add eval.sets or eval.holdout.")
    algorithm, one_update = config.algorithm, config.trainer.minibatches == config.trainer.epochs == 1
    causes = {
        "With one update a step (see trainer.minibatches and epochs)": (
            one_update,
            ("clip_low", "clip_high", "clip", "ratio"),
        ),
        "With algorithm.kl_coef at 0": (not algorithm.kl_coef, ("kl_estimator", "kl_in")),
        "With algorithm.scale at none": (algorithm.scale == "none", ("std_epsilon",)),
        "With algorithm.overlong_fraction at 0": (not algorithm.overlong_fraction, ("overlong_penalty",)),
    }
    for cause, (holds, keys) in causes.items():
        for key in keys:
            if holds and key in algorithm.departures():
                log.warning(f"{cause}, algorithm.{key} has no effect.")
    if one_update and algorithm.name in ("gspo", "cispo"):
        log.warning(
            f"With one update a step the ratio is 1, so nothing is left of {algorithm.name}'s clipping. "
            "Raise trainer.minibatches or epochs."
        )
