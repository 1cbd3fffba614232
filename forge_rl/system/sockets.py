"""A folder for Unix sockets, whose paths are limited to 107 bytes. A cluster's TMPDIR is often too long."""

import os
import tempfile

from forge_rl.errors import SetupError

# The longest folder that leaves room for each library's own part of the path.
RAY_FOLDER_BYTES = 39  # ray/session_<date>_<time>_<process id>/sockets/plasma_store
VLLM_FOLDER_BYTES = 66  # a UUID, within the 103 bytes of macOS
SHORT_FOLDER = "/tmp"


def socket_folder(variable: str, limit: int) -> str:
    """Return the folder that `variable` names, or else a temporary one of at most `limit` bytes."""
    folder = os.environ.get(variable) or tempfile.gettempdir()
    if len(os.fsencode(folder)) <= limit:
        return folder
    if not os.environ.get(variable) and os.access(SHORT_FOLDER, os.W_OK):
        return SHORT_FOLDER
    raise SetupError(
        f"{folder} is too long a path for a Unix socket. Set {variable} to a folder of at most {limit} "
        "characters."
    )
