"""Gemini's Interactions."""

from collections import Counter
from typing import Any

from eventbus import LlmCompletion, Message, TokenUsage
from eventbus._formats.gemini import HostedTools, media_tokens
from eventbus._formats.reply import Json, Reply, ToolCallDraft
from eventbus._formats.usage import field_at
from eventbus._formats.values import settings_of, text_or_none

_COUNTS = ("input", "tool_use", "output", "thought", "cached")
_MODALITIES = {"input": "input_%s_tokens", "cached": "cache_%s_read_tokens", "output": "output_%s_tokens"}


class InteractionReply(Reply):
    _interaction: Json | None = None

    def read_messages(self, request: Json) -> list[Message]:
        system, given = request.get("system_instruction"), request.get("input") or ""
        messages = [Message(system, "system")] if system else []
        return [*messages, Message(given if isinstance(given, str | list) else [given])]

    def read_settings(self, request: Json) -> Json | None:
        return settings_of(
            {**(request.get("generation_config") or {}), "response_format": request.get("response_format")}
        )

    def read_body(self, body: Json) -> None:
        self._read_ending(body)
        for index, step in enumerate(body.get("steps") or ()):
            self._read_step(index, step)

    def read_event(self, event: Json) -> str | None:
        kind, delta = event.get("event_type"), event.get("delta")
        if kind == "step.start":
            return self._read_step(event["index"], event["step"])
        if kind == "step.delta" and field_at(delta, "type") == "arguments_delta":
            self.draft.calls.setdefault(event["index"], ToolCallDraft()).fragments.append(
                field_at(delta, "arguments") or ""
            )
        elif kind == "step.delta":
            self.draft.reasoning.append(_text_of([field_at(delta, "content")]))
            return self._add_text(_text_of([delta]))
        elif kind == "error":
            self.fail(event.get("error"))
        elif kind == "interaction.completed":
            self._read_ending(event["interaction"])
        return None

    def _read_step(self, index: int, step: Json) -> str | None:
        kind = step["type"]
        if kind == "model_output":
            return self._add_text(_text_of(step.get("content")))
        if kind == "thought":
            self.draft.reasoning.append(_text_of(step.get("summary")))
        elif kind.endswith("_call"):
            name, is_hosted = step.get("name") or kind, kind != "function_call"
            self.draft.calls[index] = ToolCallDraft(
                name, step.get("id"), whole=step.get("arguments"), is_hosted=is_hosted
            )
        return None

    def _read_ending(self, interaction: Json) -> None:
        self._interaction, self.model_id, self.response_id = (
            interaction,
            interaction.get("model"),
            interaction.get("id"),
        )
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
