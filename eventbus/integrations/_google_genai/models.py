"""The requests and replies of `client.models` and `client.chats`, as they are on the wire."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

from eventbus import (
    LlmModel,
    Message,
    Prompt,
    TokenUsage,
    Tool,
    ToolResult,
    llm_span,
    model_span,
)
from eventbus._reading.usage import field_at
from eventbus._reading.values import count_at, text_or_none, usage_or_none
from eventbus.adapters import read_or, settings_of, tool_request
from eventbus.integrations._google_genai.call import Call

_PAID = re.compile(
    r"([^/]+):(generateContent|streamGenerateContent|embedContent|batchEmbedContents|predict|predictLongRunning)\b"
)
MEDIA = ("audio", "image", "video")


def start_call(provider: str, path: str, body: Mapping[str, Any]) -> Call | None:
    """None for a request that is not paid for, such as counting tokens."""
    if not (match := _PAID.search(path)):
        return None
    model, method = LlmModel(match[1], provider), match[2]
    if method.endswith("enerateContent"):
        return _Generation(model, {**body, "stream": method.startswith("stream") or None})
    inputs = body.get("requests") or body.get("instances") or [body]
    if method == "predictLongRunning" or (method == "predict" and "embedding" not in model.model_id):
        prompts = [field_at(each, "prompt") for each in inputs]
        return _Media(model_span("image" if method == "predict" else "video", model, prompts))
    return _Embedding(model_span("embeddings", model, read_or(None, "an embedding's input", _texts, inputs)))


def _texts(inputs: list[Any]) -> list[str]:
    contents = [each.get("content") or "" for each in inputs]
    return [each if isinstance(each, str) else str(next(_messages(each, "user"), "")) for each in contents]


def _prompt(body: Mapping[str, Any]) -> Prompt:
    messages = list(_messages(body.get("systemInstruction") or {}, "system"))
    for content in body.get("contents") or ():
        messages += _messages(content, "assistant" if content.get("role") == "model" else "user")
    tools = []
    for tool in body.get("tools") or ():
        tools += [Tool(kind) for kind in tool if kind != "functionDeclarations"]  # their settings can hold keys
        for each in tool.get("functionDeclarations") or ():
            schema = each.get("parameters") or each.get("parametersJsonSchema") or each.get("parameters_json_schema")
            tools.append(Tool(each["name"], each.get("description"), schema))
    config = body.get("generationConfig") or {}
    settings = {re.sub("(?=[A-Z])", "_", name).lower(): value for name, value in config.items()}
    settings |= {"n": config.get("candidateCount"), "thinking": config.get("thinkingConfig")}
    settings["response_format"] = settings.get("response_json_schema") or settings.get("response_schema")
    return Prompt(
        messages, tools, settings_of(settings | {"service_tier": body.get("serviceTier"), "stream": body["stream"]})
    )


def _messages(content: Mapping[str, Any], role: str) -> Iterator[Message]:
    parts, requests = [], []
    for part in content.get("parts") or ():
        if call := part.get("functionCall"):
            requests.append(tool_request(call.get("name"), call.get("args"), call.get("id")))
        elif answer := part.get("functionResponse"):
            result = ToolResult(answer.get("response"), answer.get("id"))
            yield Message(json.dumps(result.content, default=str), "tool", tool_result=result)
        elif not part.get("thought"):
            parts.append({"type": "text", "text": part["text"]} if "text" in part else part)
    if parts or requests:
        is_text = all("text" in part for part in parts)
        yield Message("".join(part["text"] for part in parts) if is_text else parts, role, requests)


class _Generation(Call):
    def __init__(self, model: LlmModel, body: Mapping[str, Any]) -> None:
        super().__init__(llm_span(model, read_or(Prompt([]), "a request's prompt", _prompt, body)))
        self._asked_for = model.model_id
        self._unfinished = set(range(count_at(body, "generationConfig", "candidateCount") or 1))
        self._alternatives: dict[int, str] = {}
        self._counts: Mapping[str, Any] = {}
        self._queries: set[str] = set()
        self._used_maps = False

    def read(self, piece: Any) -> None:
        body = json.loads(piece.body)
        self._counts = body.get("usageMetadata") or self._counts
        for name, key in (("model_id", "modelVersion"), ("response_id", "responseId")):
            self.fields[name] = text_or_none(body.get(key)) or self.fields.get(name)
        if reason := text_or_none(field_at(body, "promptFeedback", "blockReason")):
            self.fields["finish_reason"], self.is_finished = reason, True
        for candidate in body.get("candidates") or ():
            index, reason = candidate.get("index") or 0, text_or_none(candidate.get("finishReason"))
            if reason:
                self._unfinished.discard(index)
                self.is_finished = not self._unfinished
            self._queries.update(filter(None, field_at(candidate, "groundingMetadata", "webSearchQueries") or ()))
            sources = field_at(candidate, "groundingMetadata", "groundingChunks") or ()
            self._used_maps = self._used_maps or any(field_at(source, "maps") for source in sources)
            if index:
                more = "".join(map(str, _messages(candidate.get("content") or {}, "assistant")))
                self._alternatives[index] = self._alternatives.get(index, "") + more
                continue
            self.fields["finish_reason"] = reason or self.fields.get("finish_reason")
            for part in field_at(candidate, "content", "parts") or ():
                if text := text_or_none(part.get("text")):
                    (self.thoughts if part.get("thought") else self.text).append(text)
                elif call := part.get("functionCall"):
                    self.tool_requests.append(tool_request(call.get("name"), call.get("args"), call.get("id")))
                elif code := part.get("executableCode"):
                    self.hosted.append(tool_request("code_execution", code, None))

    def read_rest(self) -> None:
        counts, searches = self._counts, len(self._queries)
        if searches:
            self.hosted.append(tool_request("google_search", {"queries": sorted(self._queries)}, None))
        # Before Gemini 3, a grounded prompt is billed as one search.
        is_billed_once = re.match(r"gemini-[12]\b", self.fields.get("model_id") or self._asked_for)
        details = {"web_searches": min(searches, 1) if is_billed_once else searches}
        details["maps_groundings"] = int(self._used_maps)
        for key, name in _MODALITIES.items():
            for each in counts.get(key) or ():
                if (medium := str(field_at(each, "modality")).lower()) in MEDIA:
                    details[name % medium] = details.get(name % medium, 0) + (count_at(each, "tokenCount") or 0)
        self.usage = gemini_usage([counts.get(f"{name}TokenCount") for name in _COUNTS], details)
        tier = text_or_none(counts.get("serviceTier") or counts.get("trafficType")) or "unspecified"
        tier = re.sub("^(service_tier|traffic_type|on_demand)_?", "", tier.lower()) or "standard"
        self.fields["service_tier"] = None if tier == "unspecified" else tier
        self.fields["alternatives"] = [Message(text, "assistant") for _, text in sorted(self._alternatives.items())]


_COUNTS = ("prompt", "toolUsePrompt", "candidates", "thoughts", "cachedContent")
_MODALITIES = {
    "promptTokensDetails": "input_%s_tokens",
    "toolUsePromptTokensDetails": "input_%s_tokens",
    "cacheTokensDetails": "cache_%s_read_tokens",
    "candidatesTokensDetails": "output_%s_tokens",
}


def gemini_usage(counts: list[Any], details: Mapping[str, int]) -> TokenUsage | None:
    """Gemini counts hosted tools' results apart from the prompt and thoughts apart from the reply, and omits zeros."""
    prompt, tool_use, reply, thoughts, cached = counts
    if prompt is None or not all(count is None or (type(count) is int and count >= 0) for count in counts):
        return None
    output = (reply or 0) + (thoughts or 0)
    return usage_or_none(prompt + (tool_use or 0), output, cached, None, thoughts, details=details)


class _Embedding(Call):
    def read(self, piece: Any) -> None:
        body = json.loads(piece.body)
        predictions = [each["embeddings"] for each in body.get("predictions") or ()]
        counts = [field_at(each, "statistics", "token_count") for each in predictions]
        tokens = count_at(body, "usageMetadata", "promptTokenCount")
        if tokens is None and counts and None not in counts:
            tokens = int(sum(counts))
        self.usage = None if tokens is None else TokenUsage(tokens, 0)


class _Media(Call):
    """Imagen and Veo bill by the picture and the second, and their replies have no usage: totals show a gap."""

    def read(self, piece: Any) -> None:
        pass
