"""Cohere's version 2: chat and embeddings. What is paid for is in `billed_units`, which is less than `tokens`."""

from typing import Any

from eventbus import LlmCompletion, Message, TokenUsage
from eventbus._formats.chat import as_call, chat_messages, written_tool_calls
from eventbus._formats.media import EmbeddingsReply
from eventbus._formats.reply import Json, Reply, ToolCallDraft
from eventbus._formats.values import field_at, joined, openai_usage, settings_of
from eventbus._formats.writing import finish_word, known, pieces_of, vectors_as


class CohereReply(Reply):
    format_name = "cohere"
    _message: Json | None = None

    def read_messages(self, request: Json) -> list[Message]:
        return chat_messages(request["messages"])

    def read_settings(self, request: Json) -> Json | None:
        return settings_of(request | {"top_p": request.get("p"), "top_k": request.get("k")})

    def read_body(self, body: Json) -> None:
        self.response_id, message = body.get("id"), body.get("message") or {}
        self._message = message
        self._read_ending(body)
        self.draft.reasoning.append(message.get("tool_plan"))  # type: ignore[arg-type]
        for part in message.get("content") or ():
            self._read_part(part)
        for index, call in enumerate(message.get("tool_calls") or ()):
            self._read_call(index, call)

    def read_event(self, event: Json) -> str | None:
        kind, message = event.get("type"), field_at(event, "delta", "message")
        if kind in ("content-start", "content-delta"):
            return self._read_part(message["content"])
        if kind == "tool-plan-delta":
            self.draft.reasoning.append(message["tool_plan"])
            self.draft.add_piece(None, message)
        elif kind == "citation-start":
            self.draft.add_piece(None, {"citations": [message["citations"]]})
        elif kind in ("tool-call-start", "tool-call-delta"):
            self._read_call(event.get("index"), message["tool_calls"])
        elif kind == "message-start":
            self.response_id = event.get("id")
        elif kind == "message-end":
            self._read_ending(event["delta"])
            self.is_over = True
        return None

    def _read_part(self, part: Json) -> str | None:
        if thought := part.get("thinking"):
            self.draft.reasoning.append(thought)
        return self._add_text(part.get("text"))

    def _read_call(self, index: object, part: Json) -> None:
        call = self.draft.calls.setdefault(index, ToolCallDraft(field_at(part, "function", "name"), part.get("id")))
        call.fragments.append(field_at(part, "function", "arguments") or "")

    def _read_ending(self, ending: Json) -> None:
        self.draft.finish_reason = ending.get("finish_reason")
        self._usage = openai_usage(field_at(ending, "usage", "billed_units"))
        self._check_ending(self.draft.finish_reason, ending.get("error"))

    def _said(self) -> Json:
        if self._message is not None:
            return self._message
        draft, others = self.draft, dict(joined([{}, *self.draft.pieces.get(None, ())]))
        calls = list(map(as_call, draft.calls.values()))
        return _written("" if "tool_plan" in others else "".join(draft.reasoning), "".join(draft.texts), calls) | others

    def _spell(self, reply: LlmCompletion) -> Json:
        return _written(reply.reasoning, str(reply), written_tool_calls(reply.message))

    def write_body(self, request: Json, reply: LlmCompletion) -> Json:
        usage, message = reply.token_usage, self._to_write(reply)
        counts = usage and known(input_tokens=usage.input_tokens, output_tokens=usage.output_tokens)
        ending = known(finish_reason=finish_word(reply, "cohere"), usage=known(billed_units=counts, tokens=counts))
        return {"id": reply.response_id, "message": message, **ending}

    def write_events(self, request: Json, reply: LlmCompletion) -> list[Any]:
        whole = self.write_body(request, reply)
        message = whole.pop("message")

        def event(kind: str, index: int, **fields: object) -> Json:
            return {"type": kind, "index": index, "delta": {"message": fields}}

        events = [{"type": "message-start", "id": whole.pop("id"), "delta": {"message": {"role": "assistant"}}}]
        events += [event("tool-plan-delta", 0, tool_plan=piece) for piece in pieces_of(message.get("tool_plan"))]
        for index, part in enumerate(message.get("content") or ()):
            events.append(event("content-start", index, content=part | {(kind := part["type"]): ""}))
            events += [event("content-delta", index, content={kind: piece}) for piece in pieces_of(part[kind])]
            events.append({"type": "content-end", "index": index})
        for index, cited in enumerate(message.get("citations") or ()):
            events += [event("citation-start", index, citations=cited), {"type": "citation-end", "index": index}]
        for index, call in enumerate(message.get("tool_calls") or ()):
            arguments, call["function"]["arguments"] = call["function"]["arguments"], ""
            events.append(event("tool-call-start", index, tool_calls=call))
            events.append(event("tool-call-delta", index, tool_calls={"function": {"arguments": arguments}}))
            events.append({"type": "tool-call-end", "index": index})
        return [*events, {"type": "message-end", "delta": whole}]


def _written(thinking: str | None, text: str, calls: list[Json]) -> Json:
    parts = [{"type": kind, kind: each} for kind, each in (("thinking", thinking), ("text", text)) if each]
    return known(role="assistant", content=parts or None, tool_calls=calls or None)


class CohereEmbeddingsReply(EmbeddingsReply):
    """Version 1's, which gives a bare list unless it is asked for types."""

    default_types: tuple[str, ...] = ()

    def read_input(self, request: Json) -> object:
        return request.get("texts") or request.get("inputs") or request.get("images")

    def read_body(self, body: Json) -> None:
        billed = field_at(body, "meta", "billed_units") or {}
        tokens = billed.get("input_tokens", 0) if billed else None
        self._usage = openai_usage({"input_tokens": tokens, "output_tokens": 0})
        if self._usage and (images := billed.get("image_tokens") or billed.get("images")):
            self._usage += TokenUsage(details={"embedded_images": images})  # no list has this, so totals show the doubt
        vectors = body.get("embeddings") or []
        self._take_vectors(next(iter(vectors.values())) if isinstance(vectors, dict) else vectors)

    def write_body(self, request: Json, reply: LlmCompletion) -> Json:
        vectors = self._vectors_for(request, request.get("output_dimension"))
        meta = known(meta=known(billed_units=known(input_tokens=field_at(reply.token_usage, "input_tokens"))))
        typed = {kind: vectors_as(kind, vectors) for kind in request.get("embedding_types") or self.default_types}
        head = {"id": reply.response_id, "response_type": "embeddings_by_type" if typed else "embeddings_floats"}
        return head | {"embeddings": typed or vectors, "texts": request.get("texts") or [], **meta}


class CohereTypedEmbeddingsReply(CohereEmbeddingsReply):
    default_types = ("float",)
