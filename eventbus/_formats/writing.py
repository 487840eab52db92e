"""Replies that we make up: a script's items, and what the writers share that spell them as a provider would."""

import hashlib
import json
import math
import re
import struct
from collections.abc import Callable
from typing import Any, TypeAlias

from eventbus import LlmCompletion, Message, Prompt, TokenUsage, ToolRequest

ScriptedReply: TypeAlias = str | ToolRequest | list[ToolRequest] | LlmCompletion | Exception
ScriptItem: TypeAlias = ScriptedReply | Callable[[Prompt], ScriptedReply]


def scripted_completion(
    reply: str | ToolRequest | list[ToolRequest] | LlmCompletion, usage: TokenUsage | None
) -> LlmCompletion:
    """`usage` is for a reply that is not a whole completion."""
    if isinstance(reply, LlmCompletion):
        return reply
    if isinstance(reply, str):
        return LlmCompletion(reply, usage, "stop")
    requests = [reply] if isinstance(reply, ToolRequest) else reply
    return LlmCompletion(Message("", "assistant", requests), usage, "tool_calls")


# Each format's words for a reply that stopped, asked for tools, or reached its cap.
FINISH_WORDS = {
    "chat": ("stop", "tool_calls", "length"),
    "responses": ("completed", "tool_calls", "length"),
    "messages": ("end_turn", "tool_use", "max_tokens"),
    "gemini": ("STOP", "STOP", "MAX_TOKENS"),
    "cohere": ("COMPLETE", "TOOL_CALL", "MAX_TOKENS"),
    "ollama": ("stop", "stop", "length"),
}
_DIMENSIONS = 256


def finish_word(reply: LlmCompletion, format_name: str) -> str:
    """The reply's finish reason in a format's own words. One that only its own provider has stays as it is."""
    own, reason = FINISH_WORDS[format_name], reply.finish_reason
    if reason and (reason in own or not any(reason in words for words in FINISH_WORDS.values())):
        return reason
    is_capped = any(reason == words[2] for words in FINISH_WORDS.values())
    return own[2 if is_capped else 1 if reply.message.tool_requests else 0]


def pieces_of(text: str | None) -> list[str]:
    """A stream sends a word at a time."""
    return re.findall(r"\S+\s*|\s+", text or "")


def arguments_text(request: ToolRequest) -> str:
    """A model's arguments that were no JSON object are kept as text under "arguments", and go back as that text."""
    args = dict(request.args)
    text = args.get("arguments")
    return text if len(args) == 1 and isinstance(text, str) and text[:1] in "{[" and text else json.dumps(args)


def uncached_tokens(usage: TokenUsage) -> int:
    """The input count of a format that counts the cache apart."""
    return max((usage.input_tokens or 0) - (usage.cached_tokens or 0) - (usage.cache_write_tokens or 0), 0)


def known(**fields: Any) -> dict[str, Any]:
    """The fields that have a value."""
    return {name: value for name, value in fields.items() if value is not None and value != {}}


def vectors_for(inputs: object, dimensions: int | None) -> list[list[float]]:
    """A unit vector for each input, made from its hash, so that equal inputs get equal vectors."""
    is_several = isinstance(inputs, list) and not (inputs and isinstance(inputs[0], int))  # else text, or its tokens
    size, vectors = dimensions or _DIMENSIONS, []
    for each in inputs if is_several and isinstance(inputs, list) else [inputs]:
        values = struct.unpack(f"<{size}h", hashlib.shake_128(json.dumps(each).encode()).digest(2 * size))
        length = math.hypot(*values) or 1
        vectors.append([value / length for value in values])
    return vectors
