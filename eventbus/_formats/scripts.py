"""A script's items, for the reference agent's `ScriptedModel` and for `scripted_models`."""

from collections.abc import Callable
from typing import TypeAlias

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
