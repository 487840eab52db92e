"""Whether a library is new enough to be observed."""

import re


def check_release(library: str, version: str, floor: str) -> None:
    if _numbers(version) < _numbers(floor):
        raise RuntimeError(f"cannot observe {library} {version}: upgrade it to {floor} or later")


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)]
