"""For everything that takes `masking=` and reads tracing dicts."""

import json
from typing import Any

from eventbus import MASK, MASKED, REDACTED, MaskingPolicy
from eventbus._masking.policy import check_masking


def choose_masking(verbose: bool, masking: MaskingPolicy | None) -> MaskingPolicy:
    if masking is None:
        return REDACTED if verbose else MASKED
    return check_masking(masking)


def unless_masked(value: Any) -> Any:
    return None if value == MASK else value


def as_text(value: object) -> str:
    """A tracing dict's value: text as it is, and anything else as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
