"""What a request says of its own size, from which a limit estimates its cost."""

import re
from collections.abc import Mapping
from itertools import islice
from typing import Any

from eventbus.events import Prompt

# These sizes are in bytes of text. A chat format puts a few tokens around a message, and a large image is about 1,600.
_FRAMING, _MEDIA = 12, 4800
_MEDIA_WORD = re.compile("image|audio|video|file|document")
_MAX_VALUES = 20_000
# The settings that can hold a schema for the reply, which the model reads as input.
_SCHEMAS = ("response_format", "text", "output_config", "output_format")
_OUTPUT_CAPS = ("max_tokens", "max_completion_tokens", "max_output_tokens")


def prompt_size(prompt: Prompt) -> int:
    size, others = _FRAMING * len(prompt.messages), list[object]()
    for message in prompt.messages:
        content = message.content
        if type(content) is str and content.isascii():
            size += len(content)
        else:
            others.append(content)
        if message.tool_requests:
            others += [[request.name, request.args] for request in message.tool_requests]
        if message.tool_result and not content:
            others.append(message.tool_result.content)
    if prompt.tools:
        others += [[tool.name, tool.description, tool.parameters] for tool in prompt.tools]
    if settings := prompt.generation_config:
        others += filter(None, map(settings.get, _SCHEMAS))
    return size + size_of(others) if others else size


def size_of(value: object) -> int:
    """About how many bytes the value takes as text. Only plain containers are looked into."""
    size, values = 0, list[Any]([value])
    for item in islice(values, _MAX_VALUES):  # the loop appends to `values` as it goes
        kind = type(item)
        if kind is str or issubclass(kind, str):
            size += len(item) if item.isascii() else len(item.encode(errors="surrogatepass"))
        elif kind is dict and not ("type" in item and _is_media(item["type"])):
            size += 4 * len(item)
            values += item
            values += item.values()
        elif kind is list or kind is tuple:
            if item and type(item[0]) is int and set(map(type, item)) == {int}:  # the prompt is given as token ids
                size += 4 * len(item)
            else:
                values += item
        elif item is not None:
            size += _MEDIA if kind is dict or kind is bytes else 4
    return size + sum(map(_size_at_a_glance, values[_MAX_VALUES:]))


def _size_at_a_glance(value: Any) -> int:
    kind = type(value)
    return len(value) if kind is str else 4 * len(value) if kind in (list, tuple, dict) else 4


def _is_media(kind: object) -> bool:
    return type(kind) is str and _MEDIA_WORD.search(kind) is not None


def output_cap(prompt: Prompt) -> int | None:
    """The most that all the choices together may generate. Each text of a plain prompt has its own choices."""
    settings, texts = prompt.generation_config, 1 if prompt.is_chat else len(prompt.messages) or 1
    for name in _OUTPUT_CAPS if isinstance(settings, Mapping) else ():
        if settings and type(cap := settings.get(name)) is int and cap >= 0:
            choices = settings.get("n")
            return cap * texts * (choices if type(choices) is int and choices > 1 else 1)
    return None
