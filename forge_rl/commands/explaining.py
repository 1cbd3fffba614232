"""What every command that works on a recipe says: its log lines, and errors with their place in the file."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from forge_rl.config import Config
from forge_rl.config.advice import warnings_for
from forge_rl.config.secrets import Secrets
from forge_rl.errors import SetupError
from forge_rl.models import loading
from forge_rl.runs import console_logging
from forge_rl.system.hardware import explain_out_of_memory

log = logging.getLogger(__name__)


@contextmanager
def explained(config: Config) -> Iterator[None]:
    with console_logging(), _without_secrets(config.origin.secrets), _with_places(config):
        yield


@contextmanager
def _without_secrets(secrets: Secrets) -> Iterator[None]:
    """Users' code and libraries quote their arguments in errors, and we pass those errors on."""

    def redact(record: logging.LogRecord) -> bool:
        record.msg, record.args = secrets.redact(record.getMessage()), ()
        return True

    handlers = list(logging.getLogger("forge_rl").handlers)
    for handler in handlers:
        handler.addFilter(redact)
    try:
        yield
    except Exception as error:
        secrets.redact_error(error)
        raise
    finally:
        for handler in handlers:
            handler.removeFilter(redact)


@contextmanager
def _with_places(config: Config) -> Iterator[None]:
    try:
        with loading.without_progress_bars(), explain_out_of_memory():
            for note in config.origin.notes:
                log.info(note)
            yield
    except SetupError as error:
        if error.key is None:
            raise
        where = ": ".join(filter(None, [config.origin.locate(error.key), error.key]))
        raise SetupError(f"{where}: {error}", error.key) from error


def describe_training(config: Config) -> None:
    departures = ", ".join(f"{key}={value}" for key, value in config.algorithm.departures().items())
    log.info(f"algorithm: {config.algorithm.name}" + (f", with {departures}" if departures else ""))
    for warning in warnings_for(config):
        log.warning(warning)
