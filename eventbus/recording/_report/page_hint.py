"""A few words of what a run was asked, to tell it from the others in a list."""

from typing import Any

from eventbus import MASK
from eventbus._text.describe import as_text

_INPUT_KEYS = ("inputs", "prompt", "query", "input", "tool_request.inputs")
_LENGTH = 100


def hint_in(info: dict[str, Any]) -> str:
    words = " ".join(question_in(info)[: 10 * _LENGTH].split())
    return words if len(words) <= _LENGTH else words[:_LENGTH] + "…"


def question_in(info: dict[str, Any]) -> str:
    """Takes a tracing dict, so that masking holds."""
    return next(filter(None, (_gist(info.get(key)) for key in _INPUT_KEYS)), "")


def _gist(value: Any) -> str:
    """Of a chat, what the user said last. Of anything else, its values."""
    if isinstance(value, dict):
        if inner := value.get("messages") or value.get("content") or value.get("text"):
            return _gist(inner)
        gists = {key: gist for key, item in value.items() if (gist := _gist(item))}
        return "".join(gists.values()) if len(gists) == 1 else ", ".join(map(": ".join, gists.items()))
    if isinstance(value, list):
        asked = [item for item in value if isinstance(item, dict) and _is_users(item)]
        return " ".join(filter(None, map(_gist, asked[-1:] or value[:10])))
    return "" if value is None or value == MASK else as_text(value)


def _is_users(message: dict[str, Any]) -> bool:
    return message.get("role") == "user" or message.get("type") == "human"
