"""Gemini's Interactions."""

from collections import Counter
from typing import Any

from eventbus import LlmCompletion, Message, TokenUsage
from eventbus._formats.gemini import HostedTools, media_tokens
from eventbus._formats.reply import Json, Reply, ToolCallDraft
from eventbus._formats.values import field_at, settings_of, text_or_none
from eventbus._formats.writing import arguments_text, known, pieces_of, spelled_calls

_MEDIA = ("audio", "document", "image", "video")
_COUNTS = ("input", "tool_use", "output", "thought", "cached")
_MODALITIES = {"input": "input_%s_tokens", "cached": "cache_%s_read_tokens", "output": "output_%s_tokens"}


class InteractionReply(Reply):
    format_name = "interactions"
    _interaction: Json | None = None

    def read_messages(self, request: Json) -> list[Message]:
        system, given = request.get("system_instruction"), request.get("input") or ""
        messages = [Message(system, "system")] if system else []
        return [*messages, Message(given if isinstance(given, str | list) else [given])]

    def read_settings(self, request: Json) -> Json | None:
        settings = request.get("generation_config") or {}
        return settings_of({**settings, "response_format": request.get("response_format")})

    def read_body(self, body: Json) -> None:
        self._read_ending(body)
        for index, step in enumerate(body.get("steps") or ()):
            self._read_step(index, step)

    def read_event(self, event: Json) -> str | None:
        kind = event.get("event_type")
        if kind == "step.start":
            return self._read_step(event["index"], event["step"])
        if kind == "step.delta":
            return self._read_delta(event["index"], event["delta"])
        if kind == "step.stop":
            self.draft.end_part(event.get("index"))
        elif kind == "interaction.created":
            self.response_id, self.model_id = (field_at(event, "interaction", name) for name in ("id", "model"))
        elif kind == "error":
            self.fail(event.get("error"))
        elif kind == "interaction.completed":
            self._read_ending(event["interaction"])
        return None

    def _read_delta(self, index: int, delta: Json) -> str | None:
        kind = delta.get("type")
        if kind == "text":
            return self._add_text(delta.get("text"))
        if kind == "arguments_delta":
            self.draft.calls.setdefault(index, ToolCallDraft()).fragments.append(delta.get("arguments") or "")
        elif kind == "thought_summary":
            self.draft.reasoning.append(_text_of([delta.get("content")]))
            self.draft.add_piece(index, {"summary": [delta.get("content")]})
        else:
            self.draft.add_piece(index, {"content": [delta]} if kind in _MEDIA else delta | {"type": None})
        return None

    def _read_step(self, index: int, step: Json) -> str | None:
        kind = step["type"]
        media = [part for part in step.get("content") or () if part.get("type") != "text"]
        self.draft.add_piece(index, step | {"content": media} if kind == "model_output" else step)
        if kind == "model_output":
            return self._add_text(_text_of(step.get("content")))
        if kind == "thought":
            self.draft.reasoning.append(_text_of(step.get("summary")))
        elif kind.endswith("_call"):
            is_hosted = kind != "function_call"
            self._add_call(index, step.get("name") or kind, step.get("id"), step.get("arguments"), is_hosted)
        return None

    def _read_ending(self, interaction: Json) -> None:
        self._interaction, self.response_id = interaction, interaction.get("id") or self.response_id
        self.model_id = interaction.get("model") or self.model_id
        self.draft.finish_reason = interaction.get("status")
        if self.draft.finish_reason == "failed":
            self.fail(interaction.get("error"))

    def is_complete(self) -> bool:
        return self._interaction is not None

    def completion(self) -> LlmCompletion:
        is_final = self.draft.finish_reason not in ("queued", "in_progress")
        tools = HostedTools()
        for call in self.draft.requests(hosted=True):
            tools.read_call(call.name.removesuffix("_call"), call.args)
        usage = interaction_usage(field_at(self._interaction, "usage"), str(self.model_id), tools) if is_final else None
        return self._drafted(usage, service_tier=text_or_none(field_at(self._interaction, "service_tier")))

    def _said(self) -> Any:
        steps = self.draft.parts()
        for index, step in steps.items():
            if "text" in step:
                step["content"] = [{"type": "text", "text": step.pop("text")}, *step.get("content", ())]
            elif (call := self.draft.calls.get(index)) and call.fragments:
                step["arguments"] = dict(call.request().args)
        return field_at(self._interaction, "steps") or list(steps.values())

    def _spell(self, reply: LlmCompletion) -> list[Json]:
        texts = [("thought", "summary", reply.reasoning), ("model_output", "content", str(reply))]
        steps: list[Json] = [{"type": kind, key: [{"type": "text", "text": text}]} for kind, key, text in texts if text]
        return steps + [{"type": "function_call", **call} for call in spelled_calls(reply, "id", "arguments")]

    def write_body(self, request: Json, reply: LlmCompletion) -> Json:
        usage = reply.token_usage or TokenUsage()
        said = usage.output_tokens and usage.output_tokens - (usage.reasoning_tokens or 0)
        counts = usage.input_tokens, None, said, usage.reasoning_tokens, usage.cached_tokens
        totals = {f"total_{name}_tokens": count for name, count in zip(_COUNTS, counts, strict=True)}
        status = "requires_action" if reply.message.tool_requests else "completed"
        head = known(id=reply.response_id, model=reply.model_id, status=status)
        return head | known(steps=self._to_write(reply), usage=known(total_tokens=usage.total_tokens, **totals))

    def write_events(self, request: Json, reply: LlmCompletion) -> list[Any]:
        whole = self.write_body(request, reply)
        steps, begun = whole.pop("steps"), {"id": reply.response_id, "model": reply.model_id, "status": "in_progress"}
        events: list[Json] = [{"event_type": "interaction.created", "interaction": begun}]
        for index, step in enumerate(steps):
            deltas = _take_deltas(step)
            events.append({"event_type": "step.start", "index": index, "step": step})
            events += [{"event_type": "step.delta", "index": index, "delta": delta} for delta in deltas]
            events.append({"event_type": "step.stop", "index": index})
        return [*events, {"event_type": "interaction.completed", "interaction": whole}]


def _take_deltas(step: Json) -> list[Json]:
    """Take out of a step what a stream sends after its start."""
    if step["type"] == "function_call":
        text, step["arguments"] = arguments_text(step.get("arguments")), {}
        return [{"type": "arguments_delta", "arguments": text}]
    deltas: list[Json] = [{"type": "thought_summary", "content": part} for part in step.pop("summary", None) or ()]
    if step["type"] == "thought" and step.get("signature"):
        deltas.append({"type": "thought_signature", "signature": step.pop("signature")})
    for part in (step.pop("content", None) or ()) if step["type"] == "model_output" else ():
        deltas += [{"type": "text", "text": piece} for piece in pieces_of(part.get("text"))] or [part]
    return deltas


def interaction_usage(usage: object, model_id: str, tools: HostedTools) -> TokenUsage | None:
    """From the `usage` of an interaction or of one of Gemini's decisions."""

    def media(key: str, name: str) -> Counter[str]:
        return media_tokens(name, field_at(usage, f"{key}_tokens_by_modality"), "tokens")

    used = Counter[str]()
    for each in field_at(usage, "grounding_tool_count") or ():
        used[each.get("type")] += each.get("count") or 0
    tools.counted_searches = used.pop("google_search", None)
    for kind, count in used.items():
        tools.fees["maps_groundings" if kind == "google_maps" else "retrieval_groundings"] = count
    counts = [field_at(usage, f"total_{name}_tokens") for name in _COUNTS]
    own = sum((media(key, name) for key, name in _MODALITIES.items()), Counter[str]())
    return tools.usage(model_id, counts, own, media("tool_use", "input_%s_tokens"))


def _text_of(parts: Any) -> str:
    return "".join(part.get("text") or "" for part in parts or () if field_at(part, "type") == "text")
