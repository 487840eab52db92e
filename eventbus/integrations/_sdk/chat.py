"""OpenAI's Chat Completions format, and the legacy Completions."""

from eventbus import LlmCompletion, LlmModel, LlmSpanBlock, Message, Prompt, llm_span
from eventbus._reading.values import text_or_none
from eventbus.adapters import chat_completion, chat_messages, settings_of
from eventbus.integrations._sdk.reply import Json, MessageDraft, Reply, ToolCallDraft

_HEAD = ("id", "model", "service_tier", "usage", "x_groq")


class ChatReply(Reply):
    """A stream is folded into the body that the same reply would have had."""

    has_done_marker = True

    def __init__(self) -> None:
        super().__init__()
        self._choices = {0: self.draft}
        self._head: Json = {}
        self._whole: LlmCompletion | None = None

    def read_messages(self, request: Json) -> list[Message]:
        return chat_messages(request["messages"])

    def read_body(self, body: Json) -> None:
        self._whole = chat_completion(body)

    def read_event(self, event: Json) -> str | None:
        if not self.response_id or event.get("usage"):  # Azure's first chunk has an empty id and model
            self._read_head(event)
        added = ""
        for choice in event.get("choices") or ():
            index = choice.get("index")
            draft = self._choices.setdefault(index, MessageDraft()) if index else self.draft
            if reason := choice.get("finish_reason"):
                draft.finish_reason = reason
                self._read_head(event)
            delta = choice.get("delta")
            if text := delta.get("content") if delta else choice.get("text"):
                if type(text) is not str:  # some servers send a list of parts
                    whole = chat_completion({"choices": [{"message": delta}]})
                    text = str(whole)
                    draft.reasoning.append(whole.reasoning or "")
                draft.texts.append(text)
                if not index:
                    added += text
            if delta and (len(delta) > 1 or not text):
                _read_extras(draft, delta)
        return added

    def _read_head(self, event: Json) -> None:
        self._head.update({key: event[key] for key in _HEAD if event.get(key)})
        self.response_id = self._head.get("id")

    def is_complete(self) -> bool:
        return self.is_over or all(draft.finish_reason for draft in self._choices.values())

    def completion(self) -> LlmCompletion:
        drafts = [self._choices[index] for index in sorted(self._choices)]
        return self._whole or chat_completion({**self._head, "choices": list(map(_as_choice, drafts))})


class CompletionsReply(ChatReply):
    def open_block(self, model: LlmModel, request: Json) -> LlmSpanBlock:
        prompt = request.get("prompt") or ""
        is_several = isinstance(prompt, list) and not isinstance(prompt[0], int)  # else text, or its tokens
        messages = [Message(each) for each in (prompt if is_several else [prompt])]
        return llm_span(model, Prompt(messages, generation_config=settings_of(request), is_chat=False))


def _as_choice(draft: MessageDraft) -> Json:
    calls = draft.calls.values()
    message = {
        "content": "".join(draft.texts),
        "refusal": "".join(draft.refusal),
        "reasoning": "".join(draft.reasoning),
        "tool_calls": [
            {"id": call.request_id, "function": {"name": call.name, "arguments": call.arguments}}
            for call in calls
            if not call.is_hosted
        ],
        "executed_tools": [{"type": call.name, "arguments": call.arguments} for call in calls if call.is_hosted],
    }
    return {"message": message, "finish_reason": draft.finish_reason}


def _read_extras(draft: MessageDraft, delta: Json) -> None:
    """Read what a delta holds besides its text."""
    if refusal := delta.get("refusal"):
        draft.refusal.append(refusal)
    if thought := text_or_none(delta.get("reasoning_content") or delta.get("reasoning")):
        draft.reasoning.append(thought)
    for tool in delta.get("executed_tools") or ():
        hosted = ToolCallDraft(tool.get("type"), whole=tool.get("arguments"), is_hosted=True)
        draft.calls["hosted", tool.get("index")] = hosted
    calls = [{"function": legacy}] if (legacy := delta.get("function_call")) else delta.get("tool_calls")
    for part in calls or ():
        key = part.get("index")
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
