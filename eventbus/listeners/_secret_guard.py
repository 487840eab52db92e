"""Keeps credentials from being sent to a model."""

import operator
from collections.abc import Iterable
from typing import TYPE_CHECKING

from eventbus import (
    REDACTED,
    Event,
    LlmGenerationRequestEvent,
    MaskingPolicy,
    Message,
    ModelCallStartEvent,
    Prompt,
    is_masked,
)
from eventbus._core.errors import SecretFound
from eventbus._records.masking.values import MAY_BE_MASKED
from eventbus._spans.conversation import PASSED_SEARCHES
from eventbus._support.fork import lazy_import
from eventbus.listeners._guard import Guard

if TYPE_CHECKING:
    from eventbus._records.masking.search import Search


class SecretGuard(Guard):
    """Raises `SecretFound` before a model call whose input holds a credential, or data of one of `kinds`.

    It also finds the `patterns` and `secrets` of `policy`, and heeds its `allow_kinds` and `allow_keys`.
    """

    event_classes = (LlmGenerationRequestEvent, ModelCallStartEvent)

    def __init__(self, policy: MaskingPolicy = REDACTED, *, kinds: str | Iterable[str] | None = None) -> None:
        if not isinstance(policy, MaskingPolicy):
            raise TypeError(f"policy must be a MaskingPolicy such as REDACTED, not {type(policy).__name__}")
        with lazy_import():
            from eventbus._records.masking.search import Search

        named = [kinds] if isinstance(kinds, str) else list(kinds or ())
        self._search, self._search_masked = Search(policy, named), Search(policy, named, is_masked=True)
        # The messages of the last prompt that passed, and the places of those that could have changed since.
        self._last_admitted: tuple[tuple[Message, ...], list[int]] = (), []

    def __call__(self, event: Event) -> None:
        search = self._search_masked if MAY_BE_MASKED in vars(event) else self._search
        if isinstance(event, LlmGenerationRequestEvent):
            self._check_prompt(event.prompt, search)
        elif isinstance(event, ModelCallStartEvent) and event._refusable and (kind := search.kind_in(event.input)):
            raise SecretFound(kind, "the input")

    def _readmit(self, start: Event) -> None:
        self(start)  # the request that has joined a span may hold more than that span's prompt did

    def _check_prompt(self, prompt: Prompt, search: "Search") -> None:
        if is_masked(prompt):
            raise SecretFound("masked", "the prompt")
        messages, (earlier, mutable) = prompt.messages, self._last_admitted
        goes_on = len(messages) >= len(earlier) and all(map(operator.is_, messages, earlier))
        unchecked, mutable = [*mutable, *range(len(earlier), len(messages))] if goes_on else range(len(messages)), []
        for at in unchecked:
            message = messages[at]
            passed = vars(message).get(PASSED_SEARCHES)
            if passed is not None and search in passed:
                continue
            parts: object = message.content
            if type(parts) is not str or message.tool_requests or message.tool_result or message.extra:
                mutable += [at] if passed is None else []
                result = message.tool_result and message.tool_result.content
                parts = [parts, [request.args for request in message.tool_requests], result, message.extra]
            elif hash(parts) in search.clean:
                continue
            if kind := search.kind_in(parts):
                raise SecretFound(kind, f"message {at + 1} ({message.role})")
            if passed is not None:
                passed.add(search)
        for tool in prompt.tools:
            if kind := search.kind_in([tool.description, tool.parameters]):
                raise SecretFound(kind, f"the tool {tool.name!r}")
        self._last_admitted = messages, mutable
