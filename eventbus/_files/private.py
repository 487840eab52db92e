"""Files that only their owner can read."""

import io
import logging
import os
import stat

logger = logging.getLogger("eventbus.recording")


def open_private(path: str | os.PathLike[str], mode: str) -> io.FileIO:
    """Open a file for writing, and take away any access that others than its owner have."""
    file = io.FileIO(os.fspath(path), mode, opener=lambda name, flags: os.open(name, flags, 0o600))
    permissions = os.fstat(file.fileno()).st_mode
    if os.name == "posix" and stat.S_ISREG(permissions) and permissions & 0o077:
        try:
            os.fchmod(file.fileno(), permissions & 0o700)
        except OSError as error:
            logger.warning("Others can read %s, and that cannot be changed: %s", file.name, error.strerror)
    return file
