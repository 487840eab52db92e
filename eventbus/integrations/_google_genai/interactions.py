"""The requests and replies of `client.interactions`, as the library's own objects."""

from typing import Any

from eventbus import LlmModel, Message, Prompt, llm_span
from eventbus._reading.usage import field_at
from eventbus._reading.values import text_or_none
from eventbus.adapters import read_or, settings_of, tool_request, tools_of
from eventbus.integrations._google_genai.call import Call
from eventbus.integrations._google_genai.models import MEDIA, gemini_usage

_COUNTS = ("input", "tool_use", "output", "thought", "cached")
_MODALITIES = {"input": "input_%s_tokens", "cached": "cache_%s_read_tokens", "output": "output_%s_tokens"}


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    return value.model_dump(exclude_none=True) if hasattr(value, "model_dump") else value


def _prompt(body: Any) -> Prompt:
    system, given = field_at(body, "system_instruction"), _plain(field_at(body, "input")) or ""
    messages = [Message(system, "system")] if system else []
    messages.append(Message(given if isinstance(given, str | list) else [given]))
    tools = tools_of({"tools": _plain(field_at(body, "tools"))})
    return Prompt(messages, tools, settings_of(_plain(field_at(body, "generation_config")) or {}))


class Interaction(Call):
    def __init__(self, provider: str, body: Any) -> None:
        model = LlmModel(str(field_at(body, "model") or field_at(body, "agent") or "unknown"), provider)
        super().__init__(llm_span(model, read_or(Prompt([]), "a request's prompt", _prompt, body)))
        self._calls: dict[int, Any] = {}
        self._arguments: dict[int, str] = {}

    def read(self, piece: Any) -> None:
        kind = field_at(piece, "event_type")
        if kind == "step.start":
            self._read_step(piece.index, piece.step)
        elif kind == "step.delta" and field_at(piece.delta, "type") == "arguments_delta":
            self._arguments[piece.index] = self._arguments.get(piece.index, "") + (piece.delta.arguments or "")
        elif kind == "step.delta":
            self.text += _texts([piece.delta])
            self.thoughts += _texts([field_at(piece.delta, "content")])
        elif kind == "error":
            self.block.set_outcome("error")
        elif kind == "interaction.completed":
            self._read_bill(piece.interaction)
        elif kind is None:
            self._read_bill(piece)
            for index, step in enumerate(field_at(piece, "steps") or ()):
                self._read_step(index, step)

    def _read_step(self, index: int, step: Any) -> None:
        if step.type == "model_output":
            self.text += _texts(step.content)
        elif step.type == "thought":
            self.thoughts += _texts(step.summary)
        elif step.type.endswith("_call"):
            self._calls[index] = step

    def _read_bill(self, interaction: Any) -> None:
        self.is_finished = True
        names = {"finish_reason": "status", "model_id": "model", "response_id": "id", "service_tier": "service_tier"}
        self.fields = {name: text_or_none(field_at(interaction, key)) for name, key in names.items()}
        if self.fields["finish_reason"] in ("queued", "in_progress"):  # its counts are not final
            return
        if self.fields["finish_reason"] == "failed":
            self.block.set_outcome("error")
        usage = field_at(interaction, "usage")
        details = {
            name % each.modality: each.tokens
            for key, name in _MODALITIES.items()
            for each in field_at(usage, f"{key}_tokens_by_modality") or ()
            if each.modality in MEDIA
        }
        grounding = field_at(usage, "grounding_tool_count") or ()
        details["web_searches"] = sum(each.count or 0 for each in grounding if each.type == "google_search")
        self.usage = gemini_usage([field_at(usage, f"total_{name}_tokens") for name in _COUNTS], details)

    def read_rest(self) -> None:
        while self._calls:
            step = self._calls.pop(index := min(self._calls))
            arguments = self._arguments.get(index) or _plain(field_at(step, "arguments"))
            request = tool_request(field_at(step, "name") or step.type, arguments, field_at(step, "id"))
            (self.tool_requests if step.type == "function_call" else self.hosted).append(request)


def _texts(parts: Any) -> list[str]:
    return [part.text for part in parts or () if field_at(part, "type") == "text" and part.text]
