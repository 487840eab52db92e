"""OpenAI's Chat Completions and its legacy Completions. Whole replies may be mappings or objects with attributes."""

from collections.abc import Iterable, Mapping
from typing import Any

from eventbus import LlmCompletion, Message, Prompt, TokenUsage, ToolRequest, ToolResult
from eventbus._formats.framing import DONE
from eventbus._formats.reply import Json, MessageDraft, Reply, ToolCallDraft
from eventbus._formats.usage import field_at, openai_usage, reported_cost
from eventbus._formats.values import read_or, settings_of, text_or_none, tool_request
from eventbus._formats.writing import arguments_text, finish_word, known, pieces_of

_HEAD = ("id", "model", "service_tier", "usage", "x_groq")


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
    legacy = field_at(message, "function_call")
    requests = []
    for call in [{"function": legacy}] if legacy else field_at(message, "tool_calls") or ():
        function = field_at(call, "function") or field_at(call, "custom")
        arguments = field_at(function, "arguments") or field_at(function, "input")
        requests.append(tool_request(field_at(function, "name"), arguments, field_at(call, "id")))
    return requests


def chat_completion(reply: object) -> LlmCompletion:
    """A whole reply, with its usage, tier, reported cost and reasoning. A legacy completion is read too."""
    first, *others = field_at(reply, "choices") or [None]
    usage = field_at(reply, "usage") or field_at(reply, "x_groq", "usage")
    message = field_at(first, "message")
    counts, hosted = openai_usage(usage), read_or(None, "a reply's hosted tool calls", _hosted_calls, message)
    return LlmCompletion(
        _reply_of(first),
        # Hosted tools have fees that no list has, so totals show the doubt.
        counts + TokenUsage(details={"executed_tools": len(hosted)}) if counts and hosted else counts,
        text_or_none(field_at(first, "finish_reason")),
        text_or_none(field_at(reply, "model")),
        text_or_none(field_at(reply, "id")),
        [_reply_of(choice) for choice in others],
        service_tier=text_or_none(field_at(reply, "service_tier")),
        reported_cost=reported_cost(usage),
        reasoning=read_or(None, "a reply's reasoning", _reasoning, message),
        hosted_tool_calls=hosted,
        alternative_finish_reasons=[text_or_none(field_at(each, "finish_reason")) or "unknown" for each in others]
        or None,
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

    def write_body(self, request: Json, reply: LlmCompletion) -> Json:
        reasons = [
            finish_word(reply, "chat"),
            *(reply.alternative_finish_reasons or ["stop"] * len(reply.alternatives)),
        ]
        choices = [
            {"index": index, "message": _written(message, None if index else reply.reasoning), "finish_reason": reason}
            for index, (message, reason) in enumerate(zip((reply.message, *reply.alternatives), reasons, strict=False))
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
        text, calls = whole.pop("content"), whole.pop("tool_calls", ())
        deltas = [whole | {"content": ""}, *({"content": piece} for piece in pieces_of(text))]
        deltas += [{"tool_calls": [call | {"index": index}]} for index, call in enumerate(calls)]
        return [{"delta": delta} for delta in (*deltas, {})]


class CompletionsReply(ChatReply):
    def read_prompt(self, request: Json) -> Prompt:
        prompt = request.get("prompt") or ""
        is_several = isinstance(prompt, list) and not isinstance(prompt[0], int)  # else text, or its tokens
        messages = [Message(each) for each in (prompt if is_several else [prompt])]
        return Prompt(messages, generation_config=settings_of(request), is_chat=False)

    def write_body(self, request: Json, reply: LlmCompletion) -> Json:
        body: Json = super().write_body(request, reply) | {"object": "text_completion"}
        for choice in body["choices"]:
            choice.update(text=choice.pop("message")["content"] or "", logprobs=None)
        return body

    def _deltas(self, choice: Json) -> list[Json]:
        return [{"text": piece, "logprobs": None} for piece in (*pieces_of(choice["text"]), "")]


def written_tool_calls(message: Message) -> list[Json]:
    return [
        {
            "id": call.tool_request_id,
            "type": "function",
            "function": {"name": call.name, "arguments": arguments_text(call)},
        }
        for call in message.tool_requests
    ]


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
