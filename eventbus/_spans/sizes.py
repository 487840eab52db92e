"""What a request says of its own size, from which a limit estimates its cost and `explain` divides it."""

import re
from collections.abc import Mapping
from itertools import islice
from typing import Any, NamedTuple

from eventbus.events import Message, Prompt, Tool

# These sizes are in bytes of text. A chat format puts a few tokens around a message, and a large image is about 1,600.
_FRAMING, _MEDIA = 12, 4800
_MEDIA_TYPE = re.compile("image|audio|video|file|document")
# Gemini and Converse name a part by its key, and give it no type.
_MEDIA_KEYS = frozenset("inlineData inline_data fileData file_data image audio video document".split())
_MAX_VALUES = 20_000
# The settings that can hold a schema for the reply, which the model reads as input.
_SCHEMAS = ("response_format", "text", "output_config", "output_format")
_OUTPUT_CAPS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
#: The keys by which a request asks Anthropic or Bedrock to cache its prompt.
CACHE_KEYS = ("cache_control", "cachePoint")


class Size(NamedTuple):
    text: int
    media: int = 0
    asks_for_cache: bool = False

    @property
    def estimate(self) -> int:
        """In bytes of text, with a guess for each image or other media."""
        return self.text + _MEDIA * self.media


def message_size(message: Message) -> Size:
    calls = [[request.name, request.args] for request in message.tool_requests]
    return measure([message.content or (message.tool_result and message.tool_result.content), calls])


def tools_size(tools: tuple[Tool, ...]) -> int:
    return size_of([[tool.name, tool.description, tool.parameters] for tool in tools]) if tools else 0


def size_beside_parts(prompt: Prompt) -> int:
    """What a prompt holds besides its messages' content and its tools."""
    schemas = list(filter(None, map(settings.get, _SCHEMAS))) if (settings := prompt.generation_config) else None
    return _FRAMING * len(prompt.messages) + (size_of(schemas) if schemas else 0)


def size_of(value: object) -> int:
    return measure(value).estimate


def measure(value: object) -> Size:
    """Only plain containers are looked into."""
    size, media, asks_for_cache, values = 0, 0, False, list[Any]([value])
    for item in islice(values, _MAX_VALUES):  # the loop appends to `values` as it goes
        kind = type(item)
        if kind is str or issubclass(kind, str):
            size += len(item) if item.isascii() else len(item.encode(errors="surrogatepass"))
        elif kind is dict:
            asks_for_cache = asks_for_cache or not item.keys().isdisjoint(CACHE_KEYS)
            if _is_media(item):
                media += 1
            else:
                size += 4 * len(item)
                values += item
                values += item.values()
        elif kind is list or kind is tuple:
            if item and type(item[0]) is int and set(map(type, item)) == {int}:  # the prompt is given as token ids
                size += 4 * len(item)
            else:
                values += item
        elif kind is bytes:
            media += 1
        elif item is not None:
            size += 4
    for rest in values[_MAX_VALUES:]:  # at a glance
        size += len(rest) if type(rest) is str else 4 * len(rest) if type(rest) in (list, tuple, dict) else 4
    return Size(size, media, asks_for_cache)


def _is_media(part: dict[Any, Any]) -> bool:
    if "type" in part:
        return type(kind := part["type"]) is str and _MEDIA_TYPE.search(kind) is not None
    if len(part) != 1 or _MEDIA_KEYS.isdisjoint(part):
        return False
    [inner] = part.values()
    return type(inner) is dict and not inner.keys().isdisjoint(("source", "data", "fileUri", "file_uri"))


def output_cap(prompt: Prompt) -> int | None:
    """The most that all the choices together may generate. Each text of a plain prompt has its own choices."""
    settings, texts = prompt.generation_config, 1 if prompt.is_chat else len(prompt.messages) or 1
    for name in _OUTPUT_CAPS if isinstance(settings, Mapping) else ():
        if settings and type(cap := settings.get(name)) is int and cap >= 0:
            choices = settings.get("n")
            return cap * texts * (choices if type(choices) is int and choices > 1 else 1)
    return None
