"""What the reference agent needs of a model, and a scripted one for tests and the demo."""

import asyncio
from collections.abc import Callable, Iterable
from typing import Protocol

from eventbus import LlmCompletion, LlmModel, Prompt, TokenUsage
from eventbus._formats.scripts import ScriptItem, scripted_completion
from eventbus._formats.writing import pieces_of


class Model(Protocol):
    """The agent opens the LLM span, so a model records no events itself."""

    @property
    def llm(self) -> LlmModel: ...

    async def generate(self, prompt: Prompt, on_chunk: Callable[[str], None]) -> LlmCompletion:
        """Return the reply, passing its text to `on_chunk` as it arrives. Let `on_chunk`'s errors through."""


class ScriptedModel:
    """Gives its replies in order: text, tool requests, a whole completion, or an exception to raise.

    A reply may also be a function from the prompt to one of those. `usage` is reported for each
    reply that is not a whole completion.
    """

    def __init__(
        self,
        replies: Iterable[ScriptItem],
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
        reply = scripted_completion(reply, self._usage)
        for word in pieces_of(str(reply)):
            on_chunk(word)
            await asyncio.sleep(0)  # as a real stream would, so that readers hear it live
        return reply
