"""Gemini's `generateContent` and embeddings, on the Gemini API and on Vertex AI, with the fees of hosted tools."""

import functools
import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from eventbus import LlmCompletion, LlmModel, Message, TokenUsage, Tool, ToolResult
from eventbus._formats import values
from eventbus._formats.framing import Framing
from eventbus._formats.media import EmbeddingsReply, MediaReply
from eventbus._formats.reply import Json, Reply, ToolCallDraft
from eventbus._formats.writing import finish_word, known, pieces_of, spelled_calls

# Google bills a document's tokens as an image's.
_MEDIA = {"audio": "audio", "image": "image", "video": "video", "document": "image"}
_BILLED_BY_THE_PROMPT = re.compile(r"gemini-[12]\b")


def media_tokens(name: str, parts: Any, key: str = "tokenCount") -> Counter[str]:
    """The usage details for a list of counts by modality. `name` has a `%s` for the medium."""
    details = Counter[str]()
    for part in parts or ():
        if medium := _MEDIA.get(str(values.field_at(part, "modality")).lower()):
            details[name % medium] += values.count_at(part, key) or 0
    return details


class HostedTools:
    """What the tools that Google runs itself did for one reply."""

    def __init__(self) -> None:
        #: The distinct queries, each with its kind of search, as the calls and as the grounding metadata give them.
        self._called: set[tuple[str, str]] = set()
        self._grounded: set[tuple[str, str]] = set()
        #: The searches that the usage itself counts.
        self.counted_searches: int | None = None
        #: Fees that no list has a rate for, by the names of their usage details.
        self.fees = Counter[str]()
        #: Whether a tool ran whose results are billed as input, as those of code or of a URL are.
        self.has_billed_results = False

    @property
    def queries(self) -> list[str]:
        # Vertex repeats the calls' queries in the metadata, reworded, so each kind has one source.
        kinds = {kind for kind, _ in self._called}
        return sorted(query for _, query in self._called | {each for each in self._grounded if each[0] not in kinds})

    def read_call(self, tool: str, arguments: object) -> None:
        """`tool` is in lower case, such as "google_search_web" or "url_context"."""
        if tool.startswith("google_search"):
            queries = {
                ("image" if "image" in tool else "web", q) for q in values.field_at(arguments, "queries") or () if q
            }
            self._called |= queries
            self.fees["unreported_web_searches"] += not queries
        elif tool == "google_maps":
            self.fees["maps_groundings"] = 1
        else:
            self.has_billed_results = True

    def read_metadata(self, grounding: Mapping[str, Any]) -> None:
        sources = {kind for chunk in grounding.get("groundingChunks") or () for kind in chunk}
        used_maps = "maps" in sources or grounding.get("googleMapsWidgetContextToken")
        if used_maps:
            self.fees["maps_groundings"] = 1
        if grounding.get("retrievalQueries"):
            self.fees["retrieval_groundings"] = 1
        self.has_billed_results |= "retrievedContext" in sources
        for kind in ("web", "image") if "web" in sources or not used_maps else ():  # Maps lists its queries there too
            self._grounded.update((kind, query) for query in grounding.get(f"{kind}SearchQueries") or () if query)

    def usage(self, model: str, counts: list[Any], media: Counter[str], tool_media: Counter[str]) -> TokenUsage | None:
        """Gemini counts tools' results apart from the prompt and thoughts apart from the reply, and omits zeros."""
        prompt, tool_results, reply, thoughts, cached = counts
        if prompt is None or not all(count is None or (type(count) is int and count >= 0) for count in counts):
            return None
        details = dict(self.fees)
        searches = len(self.queries) if self.counted_searches is None else self.counted_searches
        if self.counted_searches is not None or self._grounded:
            details.pop("unreported_web_searches", None)
        details["web_searches"] = min(searches, 1) if _BILLED_BY_THE_PROMPT.search(model) else searches
        if searches and not self.has_billed_results:  # Google does not charge for what a search retrieves
            tool_results, tool_media = 0, Counter()
        elif searches and tool_results:  # the reply does not say which of those tokens are the free ones
            details["mixed_tool_results"] = 1
        whole_input, output = prompt + (tool_results or 0), (reply or 0) + (thoughts or 0)
        return values.usage_or_none(whole_input, output, cached, None, thoughts, details=details | (media + tool_media))


_COUNTS = ("prompt", "toolUsePrompt", "candidates", "thoughts", "cachedContent")
_STEP = re.compile(r"""\.([^.[]+)|\[(\d+)\]|\[['"](.*?)['"]\]""")
_MODALITIES = {
    "promptTokensDetails": "input_%s_tokens",
    "cacheTokensDetails": "cache_%s_read_tokens",
    "candidatesTokensDetails": "output_%s_tokens",
}


@functools.lru_cache(256)
def _snake_name(name: str) -> str:
    return re.sub("(?=[A-Z])", "_", name).lower()


def _snake(fields: Mapping[str, Any] | None) -> Json:
    """A request may spell its fields in camel case or in snake case."""
    return {_snake_name(name): value for name, value in (fields or {}).items()}


def _messages(content: Mapping[str, Any], role: str) -> Iterator[Message]:
    parts, requests = [], []
    for part in values.listed(content.get("parts")):
        if call := part.get("functionCall") or part.get("function_call"):
            requests.append(values.tool_request(call.get("name"), call.get("args"), call.get("id")))
        elif answer := part.get("functionResponse") or part.get("function_response"):
            result = ToolResult(answer.get("response"), answer.get("id"))
            yield Message(json.dumps(result.content, default=str), "tool", tool_result=result)
        elif not part.get("thought"):
            parts.append({"type": "text", "text": part["text"]} if "text" in part else part)
    if parts or requests:
        is_text = all("text" in part for part in parts)
        yield Message("".join(part["text"] for part in parts) if is_text else parts, role, requests)


class GeminiReply(Reply):
    """A whole reply has the shape of a stream's event."""

    format_name = "gemini"

    def __init__(self) -> None:
        super().__init__()
        #: The part of a call whose arguments are still arriving.
        self._open_call: Json | None = None
        self._asked_for = ""
        self._unfinished = {0}
        self._alternatives: dict[int, str] = {}
        self._counts: Mapping[str, Any] = {}
        self._tools = HostedTools()

    def open_block(self, model: LlmModel, request: Json) -> Any:
        block = super().open_block(model, request)
        choices = values.count_at(_snake(_snake(request).get("generation_config")), "candidate_count")
        self._asked_for, self._unfinished = model.model_id, set(range(min(choices or 1, 100)))
        return block

    def read_messages(self, request: Json) -> list[Message]:
        messages = list(_messages(_snake(request).get("system_instruction") or {}, "system"))
        for content in values.listed(request.get("contents")):
            messages += _messages(content, "assistant" if content.get("role") == "model" else "user")
        return messages

    def read_tools(self, request: Json) -> list[Tool]:
        tools = []
        for tool in values.listed(request.get("tools")):
            # A hosted tool is known by its name alone, as its settings can hold keys.
            tools += [Tool(kind) for kind in tool if kind not in ("functionDeclarations", "function_declarations")]
            for each in map(_snake, _snake(tool).get("function_declarations") or ()):
                schema = each.get("parameters") or each.get("parameters_json_schema")
                tools.append(Tool(each["name"], each.get("description"), schema))
        return tools

    def read_settings(self, request: Json) -> Json | None:
        request = _snake(request)
        settings = _snake(request.get("generation_config"))
        settings |= {"n": settings.get("candidate_count"), "thinking": settings.get("thinking_config")}
        settings["response_format"] = settings.get("response_json_schema") or settings.get("response_schema")
        return values.settings_of(settings | {name: request.get(name) for name in ("service_tier", "stream")})

    def read_body(self, body: Json | list[Json]) -> None:
        for piece in body if isinstance(body, list) else [body]:
            self.read_event(piece)

    def read_event(self, event: Json) -> str | None:
        self._counts = event.get("usageMetadata") or self._counts
        self.model_id = event.get("modelVersion") or self.model_id
        self.response_id = event.get("responseId") or self.response_id
        if reason := values.text_or_none(values.field_at(event, "promptFeedback", "blockReason")):
            self.draft.finish_reason, self._unfinished = reason, set()
        return "".join(map(self._read_candidate, event.get("candidates") or ()))

    def _read_candidate(self, candidate: Json) -> str:
        index, reason = candidate.get("index") or 0, values.text_or_none(candidate.get("finishReason"))
        if reason:
            self._unfinished.discard(index)
        if grounding := candidate.get("groundingMetadata"):
            self._tools.read_metadata(grounding)
        self._tools.has_billed_results |= bool(candidate.get("urlContextMetadata"))
        parts = values.field_at(candidate, "content", "parts") or ()
        for part in parts:
            if call := part.get("toolCall"):
                self._tools.read_call(str(call.get("toolType")).lower(), call.get("args"))
            elif part.get("executableCode"):
                self._tools.has_billed_results = True
        if index:
            more = "".join(map(str, _messages(candidate.get("content") or {}, "assistant")))
            self._alternatives[index] = self._alternatives.get(index, "") + more
            return ""
        draft, added = self.draft, ""
        draft.finish_reason = reason or draft.finish_reason
        for part in parts:
            text = values.text_or_none(part.get("text"))
            if text and len(part) == 1:
                draft.texts.append(text)
                added += text
            elif part.get("functionCall") is not None:
                self._read_call(part)
            elif part != {"text": ""}:
                added += self._read_other(part, text or "")
        return added

    def _read_other(self, part: Json, text: str) -> str:
        draft = self.draft
        if code := part.get("executableCode"):
            draft.calls[len(draft.calls)] = ToolCallDraft("code_execution", whole=code, is_hosted=True)
        if part.get("thought"):
            draft.reasoning.append(text)
            text = ""
        self._add_part(part | {"text": ""} if text else part, text)
        return text

    def _add_part(self, part: Json, text: str = "") -> None:
        """The text since the last such part comes before it."""
        self.draft.end_part(object())
        self.draft.add_piece(place := object(), part)
        self._add_text(text)
        self.draft.end_part(place)

    def _read_call(self, part: Json) -> None:
        """Vertex can stream a call's arguments in further parts, each with values and their JSON paths."""
        said, whole = part["functionCall"], self._open_call
        if whole is None or said.get("name") not in (None, "", whole["functionCall"].get("name")):
            if not said:
                return
            call: Json = known(id=said.get("id"), name=said.get("name")) | {"args": dict(said.get("args") or {})}
            self._add_part(whole := {"functionCall": call})
            self._add_call(len(self.draft.calls), call.get("name"), call.get("id"), call["args"])
        whole |= {name: value for name, value in part.items() if name != "functionCall"}
        for piece in said.get("partialArgs") or ():
            _add_argument(whole["functionCall"]["args"], piece)
        self._open_call = whole if said.get("willContinue") else None

    def is_complete(self) -> bool:
        return self.is_over or not self._unfinished

    def completion(self) -> LlmCompletion:
        counts = self._counts
        if queries := self._tools.queries:
            self.draft.calls["search"] = ToolCallDraft("google_search", whole={"queries": queries}, is_hosted=True)
        usage = self._tools.usage(
            values.text_or_none(self.model_id) or self._asked_for,
            [counts.get(f"{name}TokenCount") for name in _COUNTS],
            sum((media_tokens(name, counts.get(key)) for key, name in _MODALITIES.items()), Counter[str]()),
            media_tokens("input_%s_tokens", counts.get("toolUsePromptTokensDetails")),
        )
        tier = values.text_or_none(counts.get("serviceTier") or counts.get("trafficType")) or "unspecified"
        tier = re.sub("^(service_tier|traffic_type|on_demand)_?", "", tier.lower()) or "standard"
        others = [Message(text, "assistant") for _, text in sorted(self._alternatives.items())]
        return self._drafted(usage, service_tier=None if tier == "unspecified" else tier, alternatives=others)

    def _said(self) -> Any:
        self.draft.end_part(object())
        return values.joined([[], list(self.draft.parts().values())])

    def _spell(self, reply: LlmCompletion) -> list[Json]:
        parts: list[Json] = [{"text": reply.reasoning, "thought": True}] if reply.reasoning else []
        parts += [{"text": str(reply)}] if str(reply) else []
        parts += [{"functionCall": call} for call in spelled_calls(reply, "id", "args")]
        return parts or [{"text": ""}]

    def write_body(self, request: Json, reply: LlmCompletion) -> Json:
        return self._written(reply, self._to_write(reply), is_last=True)

    def write_events(self, request: Json, reply: LlmCompletion) -> list[Any]:
        parts: list[Json] = []
        for part in self._to_write(reply):
            parts += [{"text": piece} for piece in pieces_of(part["text"] if part.keys() == {"text"} else "")] or [part]
        # The calls come together, in the last event.
        last = next((at for at, part in enumerate(parts) if "functionCall" in part), len(parts) - 1)
        events = [self._written(reply, [part], is_last=False) for part in parts[:last]]
        return [*events, self._written(reply, parts[last:], is_last=True)]

    def _written(self, reply: LlmCompletion, parts: list[Json], *, is_last: bool) -> Json:
        usage, finish = reply.token_usage, {"finishReason": finish_word(reply, "gemini")} if is_last else {}
        others = [[{"text": str(other)}] for other in reply.alternatives if is_last]
        candidates = [
            {"index": index, "content": {"role": "model", "parts": each}} | finish
            for index, each in enumerate([parts, *others])
        ]
        counts = None
        if usage and is_last:
            counts = known(
                promptTokenCount=usage.input_tokens,
                candidatesTokenCount=usage.output_tokens and usage.output_tokens - (usage.reasoning_tokens or 0),
                thoughtsTokenCount=usage.reasoning_tokens,
                cachedContentTokenCount=usage.cached_tokens,
                totalTokenCount=usage.total_tokens,
            )
        head = known(modelVersion=reply.model_id, responseId=reply.response_id)
        return known(candidates=candidates, usageMetadata=counts) | head


class GeminiListReply(GeminiReply):
    """A stream that was asked for without `alt=sse` is one list."""

    framing = Framing

    def write_events(self, request: Json, reply: LlmCompletion) -> list[Any]:
        return [super().write_events(request, reply)]


def _add_argument(args: Json, piece: Json) -> None:
    """Put a value at its path, such as `$.stops[0].city`. Text continues what is there."""
    steps = [int(number) if number else plain or quoted for plain, number, quoted in _STEP.findall(piece["jsonPath"])]
    value = next((piece[name] for name in ("stringValue", "numberValue", "boolValue") if name in piece), None)
    if value is None and "nullValue" not in piece:  # such a piece only ends a text
        return
    holder: Any = args
    for step, following in zip(steps, [*steps[1:], None], strict=True):
        empty: object = None if following is None else [] if isinstance(following, int) else {}
        if isinstance(step, str):
            holder.setdefault(step, empty)
        elif step == len(holder):
            holder.append(empty)
        if following is None:
            holder[step] = holder[step] + value if isinstance(holder[step], str) else value
        holder = holder[step]


def _inputs(request: Json) -> list[Json]:
    return values.listed(request.get("requests") or request.get("instances") or request)


class GeminiEmbeddingsReply(EmbeddingsReply):
    def read_input(self, request: Json) -> object:
        contents = [each.get("content") or "" for each in _inputs(request)]
        return [each if isinstance(each, str) else str(next(_messages(each, "user"), "")) for each in contents]

    def read_body(self, body: Json) -> None:
        predictions = [each["embeddings"] for each in body.get("predictions") or ()]
        counts = [values.field_at(each, "statistics", "token_count") for each in predictions]
        tokens = values.count_at(body, "usageMetadata", "promptTokenCount")
        self._take_tokens(int(sum(counts)) if tokens is None and counts and None not in counts else tokens)
        usage = body.get("usageMetadata") or {}
        # The Gemini API and Vertex spell this field differently.
        parts = usage.get("promptTokensDetails") or usage.get("promptTokenDetails")
        if self._usage and (media := +media_tokens("input_%s_tokens", parts)):
            self._usage += TokenUsage(details=dict(media))
        vectors = predictions or values.listed(body.get("embeddings") or body.get("embedding"))
        self._take_vectors([values.field_at(each, "values") for each in vectors])

    def write_body(self, request: Json, reply: LlmCompletion) -> Json:
        settings = _snake(request.get("parameters") or request.get("embedContentConfig") or _inputs(request)[0])
        vectors = [{"values": each} for each in self._vectors_for(request, settings.get("output_dimensionality"))]
        usage = known(usageMetadata=known(promptTokenCount=values.field_at(reply.token_usage, "input_tokens")))
        if "instances" in request:
            return {"predictions": [{"embeddings": vector} for vector in vectors], **usage}
        return {"embeddings": vectors, **usage} if "requests" in request else {"embedding": vectors[0], **usage}


class ImagenReply(MediaReply):
    """Imagen and Veo bill by the picture and the second, and their replies have no usage: totals show a gap."""

    operation = "image"
    is_opaque = True

    def read_input(self, request: Json) -> object:
        return [values.field_at(each, "prompt") for each in _inputs(request)]


class VeoReply(ImagenReply):
    operation = "video"
