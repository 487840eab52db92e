"""OpenAI's Chat Completions format."""

from eventbus import Message, TokenUsage, ToolResult
from eventbus.adapters import count_at, usage_or_none
from eventbus.integrations._sdk.reply import Json, MessageDraft, Reply, ToolCallDraft


class ChatReply(Reply):
    has_done_marker = True

    def __init__(self) -> None:
        super().__init__()
        self._choices = {0: self.draft}
        self._usage: object = None

    @staticmethod
    def read_messages(request: Json) -> list[Message]:
        return [_message(fields) for fields in request["messages"]]

    def read_body(self, body: Json) -> None:
        self.read_event({**body, "choices": None})
        for position, choice in enumerate(body["choices"]):
            draft = self._choices.setdefault(position, MessageDraft())
            draft.texts = [str(Message(choice["message"].get("content") or ""))]
            draft.finish_reason = choice.get("finish_reason")
            _read_extras(draft, choice["message"], is_delta=False)

    def read_event(self, event: Json) -> str | None:
        if not self.response_id:  # Azure's first chunk has an empty id and model
            self.response_id, self.model_id = event.get("id"), event.get("model")
        if usage := event.get("usage"):
            self._usage = usage
        added = ""
        for choice in event.get("choices") or ():
            index = choice.get("index")
            draft = self._choices.setdefault(index, MessageDraft()) if index else self.draft
            if reason := choice.get("finish_reason"):
                draft.finish_reason = reason
            if not (delta := choice.get("delta")):
                continue
            if text := delta.get("content"):
                if type(text) is not str:
                    text = str(Message(text))  # some servers send a list of parts
                draft.texts.append(text)
                if not index:
                    added += text
            if len(delta) > 1 or not text:
                _read_extras(draft, delta, is_delta=True)
        return added

    def is_complete(self) -> bool:
        return self.is_over or all(draft.finish_reason for draft in self._choices.values())

    def alternatives(self) -> list[MessageDraft]:
        return [self._choices[index] for index in sorted(self._choices) if index]

    def usage(self) -> TokenUsage | None:
        return usage_or_none(
            count_at(self._usage, "prompt_tokens"),
            count_at(self._usage, "completion_tokens"),
            count_at(self._usage, "prompt_tokens_details", "cached_tokens"),
            count_at(self._usage, "prompt_tokens_details", "cache_write_tokens"),
            count_at(self._usage, "completion_tokens_details", "reasoning_tokens"),
        )


def _message(fields: Json) -> Message:
    content, draft = fields.get("content") or "", MessageDraft()
    _read_extras(draft, fields, is_delta=False)
    result = ToolResult(content, fields["tool_call_id"]) if fields.get("tool_call_id") else None
    return Message(content, fields.get("role") or "assistant", draft.message().tool_requests, result)


def _read_extras(draft: MessageDraft, fields: Json, *, is_delta: bool) -> None:
    """Read what a message or a delta holds besides its text."""
    if refusal := fields.get("refusal"):
        draft.refusal.append(refusal)
    calls = [{"function": legacy}] if (legacy := fields.get("function_call")) else fields.get("tool_calls")
    for position, part in enumerate(calls or ()):
        key = part.get("index") if is_delta else position
        call = draft.calls.setdefault(key, ToolCallDraft())
        # Some servers number no calls, or all alike. A new id and name then begin the next.
        if call.name and (part.get("function") or {}).get("name") and part.get("id") not in (None, "", call.request_id):
            draft.calls[object()] = draft.calls.pop(key)
            call = draft.calls[key] = ToolCallDraft()
        function = part.get("function") or part.get("custom") or {}
        call.request_id = call.request_id or part.get("id")
        call.name = call.name or function.get("name")
        arguments = function.get("arguments") or function.get("input")
        if isinstance(arguments, str):
            call.fragments.append(arguments)
        elif arguments:
            call.whole = arguments
