"""The calls of LangChain models: their spans from start to result, their payloads, and embeddings.

The HTTP request inside such a span gives its bill. LangChain's own counts stand only if no request was heard.
"""

import functools
import os
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar, Token
from typing import Any, cast

from langchain_core.documents import Document
from langchain_core.messages import AIMessage, BaseMessage, HumanMessage, SystemMessage, ToolMessage
from langchain_core.outputs import Generation, LLMResult

import eventbus as bus
from eventbus import adapters
from eventbus._formats.routes import unless_zero
from eventbus._formats.values import sum_known, text_or_none, usage_or_none
from eventbus._support.patches import libraries_on
from eventbus.integrations._frameworks import hear_requests_beneath
from eventbus.integrations.langchain._runs import LangChainRun

_ROLES = {HumanMessage: "user", AIMessage: "assistant", SystemMessage: "system", ToolMessage: "tool"}
_PROVIDERS = {"amazon_bedrock": "aws.bedrock", "google_genai": "gcp.gemini", "google_vertexai": "gcp.vertex_ai"}
_URL_FIELDS = ("openai_api_base", "anthropic_api_url", "api_base", "base_url")
_NO_PROVIDERS = ("core", "classic", "community")  # as in langchain_core
# The model run that started last in this context.
_latest: ContextVar["ModelCall | None"] = ContextVar("eventbus.langchain_model", default=None)


class ModelCall:
    """What the callbacks of one model run must remember. `generate` starts several at once, which share a `batch`."""

    def __init__(self, run: LangChainRun, batch: list["ModelCall"], batch_size: int, is_chat: bool) -> None:
        self.run, self.batch, self.batch_size = run, batch, batch_size
        self.listeners = set(map(id, bus.get_event_listeners()))
        #: True until the first token. Only the model's own code runs till then, so any request is this call's.
        self.expects_request = True
        self._is_chat = is_chat
        self._reply = bus.LlmCompletion("")
        self._chunks: list[str] = []
        self._chunk_source: str | None = None
        batch.append(self)
        # A handler that is passed by hand gets the whole bill too, though nothing was instrumented.
        self._taps = adapters.Patches()
        if "langchain-core" not in libraries_on():
            hear_requests_beneath(self._taps)
        run.block.expect_request(own_chunks=True)
        self._token: Token[ModelCall | None] | None = _latest.set(self)

    def _expect_no_request(self) -> None:
        self.expects_request = False
        self.run.block.expect_no_request()

    def add_token(self, token: object, *, source: str) -> None:
        if self.expects_request:
            self._expect_no_request()  # the stream's reader runs next, and may make requests of its own
        if text := text_of(token):
            # Some models report the same text both as tokens and as events.
            self._chunk_source = self._chunk_source or source
            if self._chunk_source == source:
                self._chunks.append(text)
                self.run.block.add_chunk(text)

    def take_result(self, result: LLMResult | None) -> None:
        if result is not None and result.generations and result.generations[0]:
            given = result, self.run.block.saw_request
            self._reply = adapters.read_or(self._reply, "a LangChain model's result", completion_of, *given)

    def finish(self, error: BaseException | None) -> None:
        """Set the span's result, just before it ends."""
        self._expect_no_request()
        self._taps.undo()
        reply = self._reply
        if error is not None and reply.finish_reason is None:
            reply = adapters.cut_short(reply)
        if not reply.message.content and not reply.message.tool_requests:
            reply = reply._with(message="".join(self._chunks))
        self.run.block.set_result(reply)
        # `_latest` keeps this object alive, so it lets go of the reply, and of the token that holds the call before.
        self._reply, self._chunks, self._token = bus.LlmCompletion(""), [], None

    def fail_batch(self) -> None:
        """Tell the rest of the batch that this run is about to end with an error."""
        others = [call for call in self.batch if call is not self]
        for call in others:
            call._expect_no_request()
        # A sync chat model never ends the other runs. An async one does, and it reports from another context.
        for call in others if others and self._is_chat and self._is_in_starting_context() else ():
            call.run.end(GeneratorExit())

    def _is_in_starting_context(self) -> bool:
        try:
            if self._token:
                _latest.reset(self._token)  # only the context that made a token can reset it
        except (ValueError, RuntimeError):
            return False
        return True


def is_detached_from_model() -> bool:
    """Whether a model's own code has called `detach`, so that it has no span, and none of the model's listeners."""
    call = _latest.get()
    if call is None or not call.expects_request or not call.listeners or bus.get_current_span():
        return False
    return call.listeners.isdisjoint(map(id, bus.get_event_listeners()))


def start_model_call(start: Callable[..., LangChainRun | None], batch_size: int, *, is_chat: bool) -> None:
    """`start` starts the run's span, and takes the options of `as_request`.

    A run that starts before the last one has answered is either the next of its batch, or a model that it wraps.
    """
    latest = _latest.get()
    unanswered = latest if latest and latest.expects_request else None
    is_next_in_batch = unanswered is not None and batch_size == unanswered.batch_size > len(unanswered.batch)
    batch = unanswered.batch if unanswered and is_next_in_batch else []
    try:
        # A wrapped model has a run of its own in LangChain, so it gets a span of its own.
        run = start(join=not unanswered, batched_with=batch[0].run.block if batch else None)
    except BaseException:
        for call in batch:
            call.run.end(GeneratorExit())
        raise
    if run:
        run.model_call = ModelCall(run, batch, batch_size, is_chat)


def embedding(model: Any, /, *args: Any, **kwargs: Any) -> Iterator[Any]:
    """Runs around an `Embeddings` method, as those have no callbacks. An object that names no model makes no call."""
    llm = adapters.read_or(None, "a LangChain embedding model", _embedding_model, model)
    texts = args[0] if args else kwargs.get("texts", kwargs.get("text"))
    if llm is None or (isinstance(texts, list) and not texts):
        yield None
        return
    with adapters.deferrable(bus.model_span("embeddings", llm, texts).as_request()) as block:
        yield block.set_result


def _embedding_model(model: Any) -> bus.LlmModel | None:
    names = (getattr(model, name, None) for name in ("model", "model_name", "model_id"))
    if (model_id := next(filter(text_or_none, names), None)) is None:
        return None
    package = type(model).__module__.partition(".")[0]
    named = package.removeprefix("langchain_") if package.startswith("langchain_") else None
    if getattr(model, "azure_endpoint", None):
        named = "azure"
    return bus.LlmModel(model_id, provider_for(model, None if named in _NO_PROVIDERS else named))


# LangChain's models, messages, results and documents, as the catalogue's payloads.


def model_of(name: str, metadata: Mapping[str, Any], params: Mapping[str, Any], serialized: object) -> bus.LlmModel:
    names = (metadata.get("ls_model_name"), params.get("model"), params.get("model_name"))
    provider = provider_for(adapters.field_at(serialized, "kwargs"), text_or_none(metadata.get("ls_provider")))
    return bus.LlmModel(next(filter(text_or_none, names), None) or name, provider)


def provider_for(model: object, named: str | None) -> str | None:
    """The host that a model's fields point at knows better than its class: `ChatOpenAI` serves many providers."""
    url = next(filter(None, (adapters.field_at(model, name) for name in _URL_FIELDS)), None)
    if url is None and named == "openai":
        url = os.environ.get("OPENAI_BASE_URL")  # LangChain leaves this one to the SDK
    return adapters.prefixed_model("", url, _PROVIDERS.get(named or "", named)).provider


def prompt_of(content: str | list[BaseMessage], params: Mapping[str, Any]) -> bus.Prompt:
    messages = content if isinstance(content, str) else list(map(message_of, content))
    return bus.Prompt(messages, adapters.tools_of(params), adapters.settings_of(params))


@functools.lru_cache(maxsize=256)
def _role_of(cls: type) -> str | None:
    return next((role for base, role in _ROLES.items() if issubclass(cls, base)), None)


def message_of(message: BaseMessage) -> bus.Message:
    # On a Pydantic model, both `isinstance` and a missing attribute are slow.
    fields, role = vars(message), _role_of(type(message))
    calls = [*fields.get("tool_calls", ()), *fields.get("invalid_tool_calls", ())]
    if type(fields["content"]) is str and role not in (None, "tool") and not calls:  # as most are
        return bus.Message._coerce({"role": role, "content": fields["content"]})
    requests = tuple([adapters.tool_request(call.get("name"), call.get("args"), call.get("id")) for call in calls])
    result = bus.ToolResult(message.content, fields["tool_call_id"]) if role == "tool" else None
    return bus.Message(message.content, role or fields.get("role", message.type), requests, result)


def completion_of(result: LLMResult, saw_request: bool) -> bus.LlmCompletion:
    """With `saw_request`, the wire gives the finish reason, and the reasoning, which LangChain is slow to extract."""
    first, *others = result.generations[0]
    message = getattr(first, "message", None)
    fields = {**(result.llm_output or {}), **(first.generation_info or {}), **getattr(message, "response_metadata", {})}
    has_blocks = message is not None and (not isinstance(message.content, str) or message.additional_kwargs)
    blocks = message.content_blocks if message and has_blocks and not saw_request else ()
    thoughts = [block.get("reasoning") for block in blocks if block["type"] == "reasoning"]
    reasons = [adapters.field_at(other.generation_info, "finish_reason") for other in others]
    return bus.LlmCompletion(
        _said(first),
        _usage(getattr(message, "usage_metadata", None), fields.get("token_usage")),
        None if saw_request else text_or_none(fields.get("finish_reason") or fields.get("stop_reason")),
        text_or_none(fields.get("model_name") or fields.get("model")),
        text_or_none(fields.get("id")),
        list(map(_said, others)),
        service_tier=text_or_none(fields.get("service_tier")),
        reasoning="".join(filter(text_or_none, thoughts)) or None,
        alternative_finish_reasons=[text_or_none(reason) or "unknown" for reason in reasons] or None,
    )


def _said(generation: Generation) -> bus.Message:
    message = getattr(generation, "message", None)
    return bus.Message(generation.text, "assistant") if message is None else message_of(message)


def _usage(counts: Mapping[str, Any] | None, providers_own: object) -> bus.TokenUsage | None:
    """`counts` is a message's `usage_metadata`. A model of plain text has only the provider's own object."""
    if not counts:
        return unless_zero(adapters.openai_usage(providers_own))
    if counts.get("total_cost") == 0:  # LangChain's cache marks a reply so, and keeps its old counts
        return bus.TokenUsage(0, 0)
    inputs, outputs = (
        {name.removeprefix("priority_").removeprefix("flex_"): count for name, count in (parts or {}).items()}
        for parts in map(counts.get, ("input_token_details", "output_token_details"))
    )
    hour_long = inputs.get("ephemeral_1h_input_tokens")
    written = inputs.get("cache_creation") or sum_known(hour_long, inputs.get("ephemeral_5m_input_tokens"))
    whole = counts.get("input_tokens") or None, counts.get("output_tokens")  # it writes 0 for a count that it lacks
    audio = {"input_audio_tokens": inputs.get("audio"), "output_audio_tokens": outputs.get("audio")}
    parts = inputs.get("cache_read"), written or inputs.get("cache_creation"), outputs.get("reasoning")
    return unless_zero(usage_or_none(*whole, *parts, details={**audio, "cache_write_1h_tokens": hour_long}))


def plain(value: object, depth: int = 2) -> object:
    """Replace the messages and documents in a run's input or output, as deep as a graph's state holds them."""
    if type(value) is dict:
        return {key: plain(item, depth - 1) for key, item in value.items()} if depth else value
    if type(value) is list:
        return [plain(item, depth - 1) for item in value] if depth else value
    if BaseMessage in type(value).__mro__:
        return message_of(cast(BaseMessage, value))
    if type(value) is not str and isinstance(value, Document):
        return {"id": value.id, "page_content": value.page_content, "metadata": dict(value.metadata)}
    return value


def text_of(token: object) -> str:
    if isinstance(token, list):
        return "".join(map(text_of, token))
    if isinstance(token, Mapping) and token.get("type") in ("text", "text-delta"):
        token = token.get("text")
    return token if isinstance(token, str) else ""
