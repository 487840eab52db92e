"""Replies that we make up: a script's items, and what the writers share that spell them as a provider would."""

import base64
import hashlib
import json
import math
import re
import struct
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from eventbus import LlmCompletion, Message, Prompt, TokenUsage, ToolRequest
from eventbus._records.masking.policy import MASK, TRUNCATED

_Said: TypeAlias = str | ToolRequest | list[ToolRequest] | LlmCompletion
ScriptItem: TypeAlias = _Said | Exception | Callable[[Prompt], _Said | Exception]


def scripted_completion(reply: _Said, usage: TokenUsage | None) -> LlmCompletion:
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
# The fields of a provider's reply that can repeat the completion's text, reasoning or arguments.
_REPEATED = frozenset(
    "args arguments content input reasoning reasoning_content summary text thinking tool_plan".split()
)
_SAME_AS = "eventbus.same_as"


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


def spelled_calls(reply: LlmCompletion, id_key: str, arguments_key: str) -> list[dict[str, Any]]:
    calls = reply.message.tool_requests
    return [{id_key: call.tool_request_id, "name": call.name, arguments_key: dict(call.args)} for call in calls]


def arguments_text(arguments: Mapping[str, Any] | None) -> str:
    """A model's arguments that were no JSON object are kept as text under "arguments", and go back as that text."""
    args = dict(arguments or {})
    text = args.get("arguments")
    return text if len(args) == 1 and isinstance(text, str) and text[:1] in "{[" and text else json.dumps(args)


def provider_reply(reply: LlmCompletion, format_name: str, said: object) -> dict[str, Any]:
    """Keep what a provider said. What the completion has too is only pointed to, so it is recorded and masked once."""
    texts = _texts_in(reply)

    def pointing(value: Any, name: str = "") -> Any:
        if value and name in _REPEATED and isinstance(value, str | dict):
            text = value if isinstance(value, str) else json.dumps(value)
            for index, whole in enumerate(texts):
                if whole == text or (index < 2 and text is value and text in whole):
                    return {_SAME_AS: [index, start := whole.find(text), start + len(text), text is value]}
        if isinstance(value, dict):
            return {name: pointing(each, name) for name, each in value.items()}
        return [pointing(each) for each in value] if isinstance(value, list) else value

    kept = pointing(said)
    return {"format": format_name, "said": kept, "check": _check(kept, texts)}


def as_provider_said(reply: LlmCompletion, format_name: str) -> Any:
    """What `provider_reply` kept. None if that is in another format, or the reply was since redacted, cut or edited."""
    kept, texts = reply.provider_reply, _texts_in(reply)
    if not isinstance(kept, Mapping) or kept.get("format") != format_name:
        return None

    def filled(value: Any) -> Any:
        if isinstance(value, dict) and _SAME_AS in value:
            index, start, end, is_text = value[_SAME_AS]
            return texts[index][start:end] if is_text else json.loads(texts[index])
        if isinstance(value, dict):
            return {name: filled(each) for name, each in value.items()}
        return [filled(each) for each in value] if isinstance(value, list) else value

    return filled(kept["said"]) if kept.get("check") == _check(kept.get("said"), texts) else None


def _texts_in(reply: LlmCompletion) -> list[str]:
    """The text, the reasoning, and each call's arguments as JSON with spaces and without."""
    texts = [str(reply), reply.reasoning or ""]
    for call in reply.message.tool_requests:
        texts += [arguments_text(call.args), json.dumps(dict(call.args), separators=(",", ":"), ensure_ascii=False)]
    return texts


def _check(said: object, texts: list[str]) -> list[int]:
    """A redaction that keeps the size still adds a marker. A hash would give away the secret that it replaced."""
    whole = json.dumps([said, texts])
    return [len(whole), whole.count("[REDACTED:") + whole.count(MASK) + whole.count(TRUNCATED)]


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


def vectors_as(kind: str, vectors: list[list[float]]) -> list[Any]:
    """`kind` is one of Cohere's embedding types, or OpenAI's encoding format."""
    if kind == "base64":
        return [base64.b64encode(struct.pack(f"<{len(each)}f", *each)).decode() for each in vectors]
    if not kind.endswith(("int8", "binary")):
        return vectors
    lowest, step = 0 if kind.startswith("u") else -128, 8 if kind.endswith("binary") else 1  # a bit for each dimension
    return [[lowest + round(127.5 + 127 * value) for value in each[::step]] for each in vectors]
