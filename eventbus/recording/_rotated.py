"""The names of a rotated set: `run.jsonl`, then `run.jsonl.1` and so on, each older than the last."""

import glob
import os
import re
from collections.abc import Iterable
from contextlib import suppress

_BACKUP = re.compile(r"(.+)\.([1-9]\d{0,5})(?:\.gz)?", re.DOTALL)

Identity = tuple[int, int]


def identity_of(status: os.stat_result) -> Identity:
    return status.st_dev, status.st_ino


def split_name(path: str) -> tuple[str, int]:
    """The set's newest file, and how many rotations older this one is."""
    match = _BACKUP.fullmatch(path)
    return (match[1], int(match[2])) if match else (path, 0)


def behind_link(path: str) -> str:
    """A recording rotates beside the file that its link points to."""
    return os.path.realpath(path) if os.path.islink(path) else path


def in_sets(paths: Iterable[str]) -> dict[str, list[str]]:
    """Each set's paths, oldest first, under its newest file's name."""
    sets: dict[str, list[str]] = {}
    for path in paths:
        sets.setdefault(split_name(os.path.realpath(path))[0], []).append(path)
    return {base: sorted(members, key=lambda path: -split_name(path)[1]) for base, members in sets.items()}


def members_of(base: str) -> dict[str, Identity]:
    """The files of a set, oldest first, as they were at one moment."""
    members = _list(base := behind_link(base))
    while members != (members := _list(base)):
        pass
    return members


def _list(base: str) -> dict[str, Identity]:
    backups = [path for path in glob.glob(glob.escape(base) + ".[1-9]*") if split_name(path)[0] == base]
    members = {}
    for path in [*sorted(backups, key=lambda path: -split_name(path)[1]), base]:
        with suppress(OSError):
            members[path] = identity_of(os.stat(path))
    return members


def shift(base: str, backups: int) -> None:
    """Make `base` the first backup. Every step is one rename, and the next shift fills a gap that a kill leaves."""
    free = next((number for number in range(1, backups) if not os.path.lexists(f"{base}.{number}")), backups)
    for number in range(free, 0, -1):
        os.replace(f"{base}.{number - 1}" if number > 1 else base, f"{base}.{number}")
