"""OpenAI's Chat Completions and its legacy Completions. Whole replies may be mappings or objects with attributes."""

from collections.abc import Iterable, Mapping
from typing import Any

from eventbus import LlmCompletion, Message, Prompt, TokenUsage, ToolRequest, ToolResult
from eventbus._formats.framing import DONE
from eventbus._formats.reply import Json, MessageDraft, Reply, ToolCallDraft
from eventbus._formats.values import (
    field_at,
    joined,
    openai_usage,
    read_or,
    reported_cost,
    settings_of,
    text_or_none,
    tool_request,
)
from eventbus._formats.writing import arguments_text, finish_word, known, pieces_of

_HEAD = ("id", "model", "service_tier", "usage", "x_groq")
_PLAIN = frozenset(("role", "content"))
_READ_APART = _PLAIN | {"tool_calls", "executed_tools", "function", "custom", "id", "index"}


def chat_messages(messages: Iterable[object]) -> list[Message]:
    """A request's messages. One that cannot be read is left out, with a warning."""
    return [message for fields in messages if (message := read_or(None, "a request's message", _message, fields))]


def _message(fields: object) -> Message:
    content, call_id = field_at(fields, "content") or "", field_at(fields, "tool_call_id")
    result = ToolResult(content, call_id) if call_id else None
    role, requests = field_at(fields, "role"), _tool_requests(fields)
    if not (role or content or requests):
        raise ValueError("not a message")
    return Message(content, role or "assistant", requests, result)


def _tool_requests(message: object) -> list[ToolRequest]:
    legacy, requests = field_at(message, "function_call"), []
    # Snowflake sends a legacy call with empty fields in every reply.
    for call in [{"function": legacy}] if field_at(legacy, "name") else field_at(message, "tool_calls") or ():
        function = field_at(call, "function") or field_at(call, "custom")
        arguments = field_at(function, "arguments") or field_at(function, "input")
        requests.append(tool_request(field_at(function, "name"), arguments, field_at(call, "id")))
    return requests


def chat_completion(reply: object) -> LlmCompletion:
    """A whole reply, with its usage, tier, reported cost and reasoning. A legacy completion is read too."""
    first, *others = field_at(reply, "choices") or [None]
    usage = field_at(reply, "usage") or field_at(reply, "x_groq", "usage")
    message = field_at(first, "message")
    reason, *other_reasons = (text_or_none(field_at(each, "finish_reason")) for each in (first, *others))
    counts, hosted = openai_usage(usage), read_or(None, "a reply's hosted tool calls", _hosted_calls, message)
    return LlmCompletion(
        _reply_of(first),
        # Hosted tools have fees that no list has, so totals show the doubt.
        counts + TokenUsage(details={"executed_tools": len(hosted)}) if counts and hosted else counts,
        reason,
        text_or_none(field_at(reply, "model")),
        text_or_none(field_at(reply, "id")),
        [_reply_of(choice) for choice in others],
        service_tier=text_or_none(field_at(reply, "service_tier") or field_at(usage, "service_tier")),
        reported_cost=reported_cost(usage),
        reasoning=read_or(None, "a reply's reasoning", _reasoning, message),
        hosted_tool_calls=hosted,
        alternative_finish_reasons=[each or "unknown" for each in other_reasons] or None,
    )


def _reply_of(choice: object) -> Message:
    message = field_at(choice, "message")
    content = field_at(message, "content") or field_at(choice, "text")
    text = content if type(content) is str else str(Message(content or ""))  # some servers send a list of parts
    refusal = field_at(message, "refusal")
    return Message(text, "assistant", _tool_requests(message), extra={"refusal": refusal} if refusal else None)


def _reasoning(message: object) -> str | None:
    for name in ("reasoning_content", "reasoning"):
        if text := text_or_none(field_at(message, name)):
            return text
    content: Any = field_at(message, "content")
    parts = content if isinstance(content, list) else ()
    thoughts = [part["thinking"] for part in parts if isinstance(part, Mapping) and part.get("thinking")]
    return "".join(str(Message(thought)) for thought in thoughts) or None


def _hosted_calls(message: object) -> list[ToolRequest] | None:
    """Groq lists the tools that it ran itself."""
    calls = field_at(message, "executed_tools") or ()
    return [tool_request(field_at(call, "type"), field_at(call, "arguments"), None) for call in calls] or None


class ChatReply(Reply):
    """A stream is folded into the body that the same reply would have had."""

    format_name = "chat"
    in_last_event = b"[DONE]"

    def __init__(self) -> None:
        super().__init__()
        self._choices = {0: self.draft}
        self._head: Json = {}
        self._whole: LlmCompletion | None = None

    def read_messages(self, request: Json) -> list[Message]:
        return chat_messages(request["messages"])

    def read_body(self, body: Json) -> None:
        self._whole, self._head = chat_completion(body), body
        self._check_ending(None, field_at(body, "x_groq", "error"))
        for choice in field_at(body, "choices") or ():
            self._check_ending(field_at(choice, "finish_reason"), field_at(choice, "error"))

    def read_event(self, event: Json) -> str | None:
        # Azure's first chunk has an empty id and model.
        if not self.response_id or event.get("usage") or "x_groq" in event:
            self._read_head(event)
        added = ""
        for choice in event.get("choices") or ():
            index = choice.get("index")
            draft = self._choices.setdefault(index, MessageDraft()) if index else self.draft
            if (reason := choice.get("finish_reason")) or "error" in choice:
                draft.finish_reason = reason or draft.finish_reason
                self._read_head(event)
                self._check_ending(reason, choice.get("error"))
            delta = choice.get("delta")
            if text := delta.get("content") if delta else choice.get("text"):
                if type(text) is not str:  # some servers send a list of parts
                    draft.add_piece(None, {"content": [each for each in text if "text" not in each]})
                    text = str(Message(text))
                draft.texts.append(text)
                if not index:
                    added += text
            if delta and not _PLAIN.issuperset(delta):
                _read_extras(draft, delta)
        return added

    def _read_head(self, event: Json) -> None:
        self._head.update({key: event[key] for key in _HEAD if event.get(key)})
        self.response_id = self._head.get("id")
        self._check_ending(None, field_at(event, "x_groq", "error"))

    def is_complete(self) -> bool:
        return self.is_over or all(draft.finish_reason for draft in self._choices.values())

    def completion(self) -> LlmCompletion:
        if self._whole is None:
            self._head["choices"] = [_as_choice(self._choices[index]) for index in sorted(self._choices)]
        return self._with_provider_reply(self._whole or chat_completion(self._head))

    def _said(self) -> Any:
        return field_at((field_at(self._head, "choices") or [None])[0], "message")

    def _spell(self, reply: LlmCompletion) -> Json:
        return _written(reply.message, reply.reasoning)

    def write_body(self, request: Json, reply: LlmCompletion) -> Json:
        other_reasons = reply.alternative_finish_reasons or ["stop"] * len(reply.alternatives)
        reasons = [finish_word(reply, "chat"), *other_reasons]
        messages = [self._to_write(reply), *(_written(other, None) for other in reply.alternatives)]
        choices = [
            {"index": index, "message": message, "finish_reason": reason}
            for index, (message, reason) in enumerate(zip(messages, reasons, strict=False))
        ]
        head = {"id": reply.response_id, "object": "chat.completion", "created": 1, "model": reply.model_id}
        return head | known(choices=choices, usage=_written_usage(reply.token_usage))

    def write_events(self, request: Json, reply: LlmCompletion) -> list[Any]:
        head: Json = self.write_body(request, reply) | {"object": "chat.completion.chunk"}
        usage, choices = known(usage=head.pop("usage", None)), list[Json]()
        for choice in head["choices"]:
            choices += [{"index": choice["index"], "finish_reason": None} | each for each in self._deltas(choice)]
            choices[-1]["finish_reason"] = choice["finish_reason"]
        events = [head | {"choices": [choice]} for choice in choices]
        # A client that did not ask for the usage may not expect a chunk with no choices.
        if usage and field_at(request, "stream_options", "include_usage"):
            events.append(head | {"choices": []})
        return [*events[:-1], events[-1] | usage, DONE]

    def _deltas(self, choice: Json) -> list[Json]:
        whole = dict(choice["message"])
        content, calls = whole.pop("content", None) or "", whole.pop("tool_calls", None) or ()
        deltas = [whole | {"content": ""}]
        for part in [{"text": content}] if isinstance(content, str) else content:
            deltas += [{"content": piece} for piece in (pieces_of(part["text"]) if "text" in part else [[part]])]
        deltas += [{"tool_calls": [call | {"index": index}]} for index, call in enumerate(calls)]
        return [{"delta": delta} for delta in (*deltas, {})]


class FillInReply(ChatReply):
    """Mistral's `fim` is asked as a legacy completion is, and answers as a chat does."""

    format_name = ""

    def read_prompt(self, request: Json) -> Prompt:
        prompt = request.get("prompt") or ""
        is_several = isinstance(prompt, list) and not isinstance(prompt[0], int)  # else text, or its tokens
        messages = [Message(each) for each in (prompt if is_several else [prompt])]
        return Prompt(messages, generation_config=settings_of(request), is_chat=False)


class CompletionsReply(FillInReply):
    def write_body(self, request: Json, reply: LlmCompletion) -> Json:
        body: Json = super().write_body(request, reply) | {"object": "text_completion"}
        for choice in body["choices"]:
            choice.update(text=choice.pop("message")["content"] or "", logprobs=None)
        return body

    def _deltas(self, choice: Json) -> list[Json]:
        return [{"text": piece, "logprobs": None} for piece in (*pieces_of(choice["text"]), "")]


def written_tool_calls(message: Message) -> list[Json]:
    calls = message.tool_requests
    return [as_call(ToolCallDraft(call.name, call.tool_request_id, [arguments_text(call.args)])) for call in calls]


def _written(message: Message, reasoning: str | None) -> Json:
    calls = written_tool_calls(message) or None
    # Providers name the reasoning in one of two ways.
    others = known(tool_calls=calls, reasoning=reasoning, reasoning_content=reasoning)
    others |= known(refusal=field_at(message.extra, "refusal"))
    return {"role": "assistant", "content": str(message) or (None if calls else ""), **others}


def _written_usage(usage: TokenUsage | None) -> Json | None:
    if usage is None:
        return None
    return known(
        prompt_tokens=usage.input_tokens,
        completion_tokens=usage.output_tokens,
        total_tokens=usage.total_tokens,
        prompt_tokens_details=known(cached_tokens=usage.cached_tokens, cache_write_tokens=usage.cache_write_tokens),
        completion_tokens_details=known(reasoning_tokens=usage.reasoning_tokens),
    )


def _as_choice(draft: MessageDraft) -> Json:
    message, text = joined([{"role": "assistant"}, *draft.pieces.get(None, ())]), "".join(draft.texts)
    is_legacy = field_at(message, "function_call", "name")
    calls = [as_call(call) for call in draft.calls.values() if not (call.is_hosted or is_legacy)]
    hosted = [{"type": call.name, "arguments": call.arguments} for call in draft.calls.values() if call.is_hosted]
    parts = message.get("content")
    message["content"] = [*parts, {"type": "text", "text": text}] if parts else text or (None if calls else "")
    message |= known(tool_calls=calls or None, executed_tools=hosted or None)
    return {"message": message, "finish_reason": draft.finish_reason}


def as_call(call: ToolCallDraft) -> Json:
    kind, field = ("custom", "input") if call.others.get("type") == "custom" else ("function", "arguments")
    return {"id": call.request_id, "type": kind, **call.others, kind: {"name": call.name, field: call.arguments or ""}}


def _read_extras(draft: MessageDraft, delta: Json) -> None:
    """Read what a delta holds besides its text."""
    if others := {name: value for name, value in delta.items() if value and name not in _READ_APART}:
        draft.add_piece(None, others)
    for tool in delta.get("executed_tools") or ():
        hosted = ToolCallDraft(tool.get("type"), whole=tool.get("arguments"), is_hosted=True)
        draft.calls["hosted", tool.get("index")] = hosted
    legacy = delta.get("function_call")
    calls = [{"function": legacy}] if legacy and any(legacy.values()) else delta.get("tool_calls")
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
        if len(part) > 2 or "index" not in part:
            call.others |= {name: value for name, value in part.items() if value and name not in _READ_APART}
        arguments = function.get("arguments") or function.get("input")
        if isinstance(arguments, str):
            call.fragments.append(arguments)
        elif arguments:
            call.whole = arguments
