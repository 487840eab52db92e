"""What the reference agent needs of a model, and a scripted one for tests and the demo."""

import asyncio
import re
from collections.abc import Callable, Iterable
from typing import Protocol

from eventbus import LlmCompletion, LlmModel, Message, Prompt, TokenUsage, ToolRequest


class Model(Protocol):
    """The agent opens the LLM span, so a model records no events itself."""

    @property
    def llm(self) -> LlmModel: ...

    async def generate(self, prompt: Prompt, on_chunk: Callable[[str], None]) -> LlmCompletion:
        """Return the reply, passing its text to `on_chunk` as it arrives. Let `on_chunk`'s errors through."""


_Reply = str | ToolRequest | list[ToolRequest] | LlmCompletion | Exception


class ScriptedModel:
    """Gives its replies in order: text, tool requests, a whole completion, or an exception to raise.

    A reply may also be a function from the prompt to one of those. `usage` is reported for each
    reply that is not a whole completion.
    """

    def __init__(
        self,
        replies: Iterable[_Reply | Callable[[Prompt], _Reply]],
        *,
        usage: TokenUsage | None = None,
        model_id: str = "scripted",
    ) -> None:
        self.llm = LlmModel(model_id)
        self._replies = iter([replies] if isinstance(replies, str) else replies)
        self._usage = usage

    async def generate(self, prompt: Prompt, on_chunk: Callable[[str], None]) -> LlmCompletion:
        reply = next(self._replies, RuntimeError("the ScriptedModel has no replies left"))
        if callable(reply):
            reply = reply(prompt)
        if isinstance(reply, Exception):
            raise reply
        if isinstance(reply, str):
            reply = LlmCompletion(reply, self._usage, "stop")
        elif not isinstance(reply, LlmCompletion):
            requests = [reply] if isinstance(reply, ToolRequest) else reply
            reply = LlmCompletion(Message("", "assistant", requests), self._usage, "tool_calls")
        for word in re.findall(r"\S+\s*|\s+", str(reply)):
            on_chunk(word)
            await asyncio.sleep(0)  # as a real stream would, so that readers hear it live
        return reply
