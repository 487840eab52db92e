"""For everything that takes `masking=` and reads tracing dicts."""

import json
from typing import Any

from eventbus import MASK, MASKED, REDACTED, MaskingPolicy


def check_masking(masking: MaskingPolicy) -> MaskingPolicy:
    if not isinstance(masking, MaskingPolicy):
        raise TypeError(f"masking must be a MaskingPolicy such as REDACTED, not {type(masking).__name__}")
    return masking


def choose_masking(verbose: bool, masking: MaskingPolicy | None) -> MaskingPolicy:
    if masking is None:
        return REDACTED if verbose else MASKED
    return check_masking(masking)


def unless_masked(value: Any) -> Any:
    return None if value == MASK else value


def as_text(value: object) -> str:
    """A tracing dict's value: text as it is, and anything else as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
