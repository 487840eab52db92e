"""The span blocks of paid calls, and the tools that a reply asks for where those have no spans of their own."""

import contextlib
from collections.abc import Container, Iterable, Iterator, Sequence
from decimal import Decimal
from typing import Any, TypeAlias, Unpack

from eventbus import events
from eventbus._core import sources
from eventbus._core.delivery import record_event, record_later_chunk, record_quietly, run_in
from eventbus._core.errors import RunStopped, Waits, await_all, collecting
from eventbus._core.event import trusted_event
from eventbus._core.registration import ask_guards
from eventbus._core.scope import NO_SCOPE, Scope, scope_var
from eventbus._core.span import Span
from eventbus._records.annotations import wrong_type
from eventbus._spans import sizes
from eventbus._spans.block import SpanOptions, make_span, note_stop
from eventbus._spans.conversation import AskedTool, EveryTool, Turn, offered_tool, spanned_tools
from eventbus._spans.kinds import MessageLike
from eventbus._spans.paid import BILL, PaidBlock, Seat
from eventbus._support.log import warn_unreadable
from eventbus.events import Prompt, ToolExecutionResultEvent, ToolExecutionStartEvent, ToolResult


def will_have_span(turn: Turn, name: str | None) -> bool:
    if name is None or name in turn.spanned:
        return name is not None
    if (runner := spanned_tools.get(name)) is None:
        return False
    # A traced function that cannot take the offered tool's arguments only shares its name.
    taken: frozenset[str] | None = vars(runner).get("_takes")
    offered = (offered_tool(name, turn.tools).parameters or {}).get("properties")
    return taken is None or not isinstance(offered, dict) or taken.issuperset(offered)


def may_be_refused(turn: Turn, scope: Scope) -> bool:
    """Whether a guard wants to see this call's tool calls before the application does."""
    judges = scope.defining("_judge_tool_call") if type(turn.spanned) is not EveryTool else ()
    return any(each.listener._may_refuse_tools(turn.span) for each in judges)


def unjudged(turn: Turn) -> Iterator[AskedTool]:
    for asked in turn.asked:
        if not (asked.is_judged or will_have_span(turn, asked.request.name)):
            asked.is_judged = True
            yield asked


def judge(asked: AskedTool, turn: Turn, prompt: Prompt, scope: Scope, waits: Waits | None = None) -> None:
    """Raises a refusal. With `waits`, a guard may leave its answer there to be awaited."""
    fields = {"tool": asked.tool, "tool_request": asked.request, "span": turn.span, "_confirming": asked.confirmed_by}
    is_forced = _is_named_in((prompt.generation_config or {}).get("tool_choice"), asked.request.name)

    def ask(start: Any) -> None:
        ask_guards("_judge_tool_call", start, is_forced)

    run_in(scope, ask if waits is None else collecting(waits, ask), trusted_event(ToolExecutionStartEvent, fields))


def _is_named_in(choice: object, name: str) -> bool:
    """Each provider has its own spelling of a tool that the request forces."""
    if isinstance(choice, dict):
        return choice.get("name") == name or any(_is_named_in(choice.get(key), name) for key in ("function", "tool"))
    return False


def record_refusal(asked: AskedTool, turn: Turn, parent: Span | None, scope: Scope, stop: RunStopped) -> None:
    """The model cannot be told of this refusal, so it stops the conversation."""
    asked.has_span = stop._stays = True
    note_stop(turn.span, stop, scope, was_refused=True)
    ending = {"outcome": "cancelled", "exception": stop, "refused": True, "stopped_by": stop._stopped_by}
    _record(asked, turn, parent, scope, None, **ending)


def record_answered(turn: Turn, parent: Span | None, scope: Scope) -> None:
    """Each tool is timed from the reply that asked for it to this request, which has its result."""
    for asked, message in turn.answered:
        _record(asked, turn, parent, scope, (message.tool_result or message).content)


def _record(asked: AskedTool, turn: Turn, parent: Span | None, scope: Scope, result: object, **ending: Any) -> None:
    span = make_span(asked.tool.name, parent, {}, scope)
    span.__dict__.update(trace_id=turn.span.trace_id, sampled=turn.span.sampled, _conversation=asked.conversation)
    both = {"tool": asked.tool, "span": span, "owns_span": True, "inferred": True}
    start = trusted_event(ToolExecutionStartEvent, both | {"tool_request": asked.request})
    start.__dict__["timestamp"], began = turn.replied_at
    ending |= {"tool_result": ToolResult(result, asked.request.tool_request_id)}
    ending |= {"duration_ns": sources.monotonic_ns() - began}
    run_in(scope, record_quietly, start)
    run_in(scope, record_quietly, trusted_event(ToolExecutionResultEvent, both | ending))


_PromptLike: TypeAlias = events.Prompt | MessageLike | Sequence[MessageLike]
_Chunk = events.ConversationMessageStreamChunkEvent
_USUAL_TIERS = ("", "auto", "default", "standard", "standard_only", "on_demand", "unspecified")


class _ModelBlock(PaidBlock):
    """Spend that is learned of afterwards becomes a model span of its own."""

    def _report_late(self, reply: events.LlmCompletion, seat: Seat | None) -> None:
        call = seat and (seat.outermost or seat).by_hand
        replaces, parent = (call.start_id, call.span) if call else (self.span.span_id, self.span)
        late = model_span(self._operation, self._model, already_spent=True, replaces=replaces, parent=parent)
        late.set_result(reply)
        late._is_replayed = self._is_replayed
        run_in(self._scope, lambda _: late.start().end(), None)

    def _report_abandoned(self, parent: Span | None) -> None:
        report_abandoned(parent, self._model)


class LlmSpanBlock(_ModelBlock):
    """The result is an `LlmCompletion`, a message or text. Without one, it is the chunks so far."""

    #: The scope's table of routes, if by that table nobody wants further chunks. A change of listeners replaces it.
    _unwanted_in: object = None
    #: What the wire knows of the request beyond its prompt. See `Turn` for the first.
    _previous_id: object = None
    _asks_for_cache = False
    _spanned: Container[str] = ()
    _parent: Span | None = None

    def __init__(self, llm: events.LlmModel, prompt: events.Prompt, options: SpanOptions) -> None:
        super().__init__("chat", llm, options)
        self._prompt = prompt
        self._chunks: list[str] = []
        self._scope = NO_SCOPE

    def set_result(self, value: Any) -> None:
        """Set the reply: an `LlmCompletion`, a message or text."""
        # A mistake in a dict is refused now, when the caller can see it, rather than losing the usage later.
        is_ours = type(value) is dict and "token_usage" in value
        self._result = events.LlmCompletion._coerce(value) if is_ours else value

    def expect_tool_spans(self, names: Container[str] | None = None) -> None:
        """For an adapter, before the reply: these tools, or all, will get spans, where guards can judge them."""
        self._spanned = EveryTool() if names is None else names
        if self._turn:
            self._turn.spanned = self._spanned

    def end(self, exception: BaseException | None = None) -> None:
        """Record the end event. Raises a guard's refusal of a tool that the reply asks for."""
        super().end(exception)
        if exception is None:
            self._judge_tools()

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.end(error)

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._end(error)
        if error is None:
            await self._judge_tools_async()

    def _tools_to_judge(self) -> Iterable[AskedTool]:
        has_judges = self._turn and self._turn.asked and self._scope.defining("_judge_tool_call")
        return unjudged(self._turn) if has_judges else ()

    def _judge_tools(self) -> None:
        for asked in self._tools_to_judge():
            with self._stopping_at(asked):
                judge(asked, self._turn, self._prompt, self._scope)

    async def _judge_tools_async(self) -> None:
        for asked in self._tools_to_judge():
            with self._stopping_at(asked):
                waits: Waits = []
                judge(asked, self._turn, self._prompt, self._scope, waits)
                await await_all(waits)

    @contextlib.contextmanager
    def _stopping_at(self, asked: AskedTool) -> Iterator[None]:
        try:
            yield
        except RunStopped as stop:
            parent = self._turn.span if self._joined else self._parent
            record_refusal(asked, self._turn, parent, self._scope, stop)
            raise

    def add_chunk(self, text: str) -> None:
        """Record the next piece of the reply, unless another layer has. A guard may raise here to stop the stream."""
        scope = self._scope
        if self._unwanted_in is scope.later_chunks and type(text) is str:
            return self._chunks.append(text)
        event = _Chunk(chunk=text, span=self._span or self.span)
        if self._unwanted_in is not None:
            # The listeners have changed, so the text that went unrecorded must be counted.
            self._unwanted_in, self._streamed = None, sum(map(len, self._chunks))
        self._chunks.append(text)
        self._streamed = streamed = self._streamed + len(text)
        if (seat := self._seat) is None:  # a guard refused the start
            return run_in(scope, record_event, event)
        if seat.outermost:
            if self._joined and self._joined.owner_records_chunks:
                self._unwanted_in = scope.later_chunks
                return
            seat = seat.outermost
        is_new = streamed > seat.streamed or not text
        if is_new:
            seat.streamed = streamed
        routes = scope.later_chunks
        route = routes.get(_Chunk) or scope.beyond_first_chunk(_Chunk)
        if not route:
            self._unwanted_in = routes
        if seat.chunks is None:
            seat.chunks = self._chunks
            run_in(scope, record_event, event)
        elif is_new and route is scope.routes.get(_Chunk) and scope_var.get() is scope:
            record_event(event)  # as the two calls below would find
        elif is_new and route:
            run_in(scope, record_later_chunk, event)

    def _last_message(self) -> str | None:
        return str(self._prompt.messages[-1]) if self._prompt.messages else None

    def _own_reply(self) -> events.LlmCompletion:
        try:
            reply = events.LlmCompletion._coerce("".join(self._chunks) if self._result is None else self._result)
        except Exception:
            # The result may be an SDK's own object. The span must still end, so the object becomes a message's part.
            return events.LlmCompletion(events.Message([self._result], "assistant"))
        if reply.token_usage and not reply.service_tier and (asked := _tier_asked_for(self._prompt)):
            # A provider may serve another tier. No list has rates under this name, so totals show the doubt.
            return reply._with(service_tier=f"unconfirmed_{asked}")
        return reply

    def _start(self, parent: Span | None) -> None:
        self._parent = self._options.get("parent") or parent
        super()._start(parent)
        if self._turn is None:  # it has joined a start that was recorded by hand, and its tools need judging too
            span = make_span(self._name, self._parent, {}, self._scope)
            self._turn = Turn(span, self._name, self._prompt, None, None)
        if self._spanned and not self._turn.spanned:  # a framework around an SDK's request is what runs the tools
            self.expect_tool_spans(self._spanned)

    def _start_event(self, span: Span) -> events.StartSpanEvent:
        prompt = self._prompt
        # A request that takes a seat belongs to that span's turn, so it is only sized here.
        scope = None if self._turn else self._scope
        previous_id = self._previous_id or (prompt.generation_config or {}).get("previous_response_id")
        turn = Turn(span, self._name, prompt, scope, previous_id)
        fields = {"llm": self._model, "span": span, "owns_span": True, "replaces": self._replaces, **turn.fields}
        fields["max_output_tokens"] = sizes.output_cap(prompt)
        fields["replayed"] = self._is_replayed or None
        if self._asks_for_cache:
            fields["asks_for_cache"] = True
        if scope:
            self._turn, self._prompt = turn, fields["prompt"]
            span.__dict__["_conversation"] = turn.conversation
            record_answered(turn, self._parent, scope)
            turn.forget_request()
        elif not self._joined:
            span.__dict__["_conversation"] = self._turn.conversation
        return trusted_event(events.LlmGenerationRequestEvent, fields)

    def _note_reply(self, reply: events.LlmCompletion) -> None:
        # Where child calls have given the usage, each is a turn of its own.
        if self._turn and not (self._seat and self._seat.has_inner_usage):
            try:
                self._turn.note_reply(reply)
            except Exception as error:  # the span must still end
                warn_unreadable("a reply's place in its conversation", error)

    def _end_event(self, fields: dict[str, Any]) -> events.EndSpanEvent:
        fields["llm"], fields["completion"] = self._model, self._report.reply
        fields["chunk_count"] = self._seat and self._seat.chunk_count(self._chunks)
        fields["replayed"] = self._report.was_replayed or None
        return trusted_event(events.LlmGenerationResponseEvent, fields)


class ModelSpanBlock(_ModelBlock):
    """The block of a paid call that generates no text."""

    _bill: events.LlmCompletion | None = None
    _max_output_tokens: int | None = None

    def __init__(
        self, operation: str, model: events.LlmModel, input: object, already_spent: bool, options: SpanOptions
    ) -> None:
        super().__init__(operation, model, options)
        self._input = input
        self._already_spent = already_spent

    def set_result(
        self,
        value: Any = None,
        *,
        token_usage: events.TokenUsage | None = None,
        model_id: str | None = None,
        service_tier: str | None = None,
        reported_cost: Decimal | float | str | None = None,
    ) -> None:
        """Set the output, and what it used. A bare `TokenUsage` stands for `token_usage`."""
        if type(value) is events.TokenUsage:
            value, token_usage = None, value
        bill: dict[str, Any] = {"model_id": model_id, "service_tier": service_tier, "reported_cost": reported_cost}
        self._bill = value if type(value) is events.LlmCompletion else events.LlmCompletion("", token_usage, **bill)
        self._result = None if value is self._bill else value

    def _output(self) -> Any:
        return self._result

    def _own_reply(self) -> events.LlmCompletion:
        return self._bill or events.LlmCompletion("")

    def _start_event(self, span: Span) -> events.StartSpanEvent:
        return events.ModelCallStartEvent(
            operation=self._operation,
            model=self._model,
            input=self._input,
            input_size=sizes.size_of(self._input),
            max_output_tokens=self._max_output_tokens,
            replaces=self._replaces,
            already_spent=self._already_spent,
            replayed=self._is_replayed or None,
            span=span,
            owns_span=True,
        )

    def _end_event(self, fields: dict[str, Any]) -> events.EndSpanEvent:
        for name in BILL:
            fields[name] = getattr(self._report.reply, name)
        fields["output"], fields["replayed"] = self._report.output, self._report.was_replayed or None
        return events.ModelCallEndEvent(operation=self._operation, model=self._model, **fields)


def _tier_asked_for(prompt: events.Prompt) -> str | None:
    """The tier that a prompt asks for, if that tier has rates of its own."""
    settings = prompt.generation_config or {}
    for tier in map(settings.get, ("speed", "service_tier")):
        if isinstance(tier, str) and (tier := tier.lower()) not in _USUAL_TIERS:
            # The tier is public and the settings are not, so only a known word passes.
            return tier if tier in ("fast", "flex", "priority") else "tier"
    return None


def report_abandoned(parent: Span | None, model: events.LlmModel) -> None:
    """Record a gap: a provider goes on with a request that its client has stopped waiting for, and bills it."""
    block = model_span("abandoned_attempt", model, already_spent=True, parent=parent)
    block.set_outcome("cancelled")
    block.start().end()


def llm_span(llm: events.LlmModel | str, prompt: _PromptLike, **options: Unpack[SpanOptions]) -> LlmSpanBlock:
    """A call that generates text."""
    return LlmSpanBlock(events.LlmModel._coerce(llm), events.Prompt._coerce(prompt), options)


def model_span(
    operation: str,
    model: events.LlmModel | str,
    input: object = None,
    *,
    max_output_tokens: int | None = None,
    already_spent: bool = False,
    replaces: str | None = None,
    **options: Unpack[SpanOptions],
) -> ModelSpanBlock:
    """A paid call that generates no text: "embeddings", "image", "speech", "transcription", or a word of your own.

    `max_output_tokens` is what a limit reserves for the output. `already_spent` is for spend that is learned of
    afterwards, which no guard can refuse. `replaces` is then the id of the span that ended without this usage, if any.
    """
    if not isinstance(operation, str):
        raise wrong_type("str for the operation", operation)
    block = ModelSpanBlock(operation, events.LlmModel._coerce(model), input, already_spent, options)
    block._replaces, block._max_output_tokens = replaces, max_output_tokens
    return block
