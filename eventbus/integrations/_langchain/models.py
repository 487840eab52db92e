"""A model's run: its chunks, its result, and its claim on the SDK request behind it."""

from collections.abc import Callable
from contextvars import Token

from langchain_core.outputs import LLMResult

from eventbus import LlmCompletion, Message
from eventbus.adapters._reading import input_only, read_or
from eventbus.integrations._claims import Claim, claims_var
from eventbus.integrations._langchain import payloads
from eventbus.integrations._langchain.runs import Run


class ModelCall(Claim):
    """`batch` holds the calls that one `generate` starts together, this one included."""

    def __init__(self, run: Run, batch: list["ModelCall"], batch_size: int, is_chat: bool) -> None:
        super().__init__(run.block.record, run.block.check_guards)
        self.run = run
        self.batch = batch
        self.batch_size = batch_size
        self.response: LLMResult | None = None
        self._is_chat = is_chat
        self._chunks: list[str] = []
        self._chunk_source: str | None = None
        batch.append(self)
        self._token: Token[tuple[Claim, ...]] | None = claims_var.set(tuple(batch))

    def add_token(self, token: object, *, source: str) -> None:
        self.close()  # the stream's consumer may now run, and make requests of its own
        if text := payloads.text_of(token):
            # Some models report the same text both as tokens and as events.
            self._chunk_source = self._chunk_source or source
            if self._chunk_source == source:
                self._chunks.append(text)
                self.run.block.add_chunk(text)

    def finish(self, error: BaseException | None) -> None:
        """Set the span's result, just before it ends."""
        self.close()
        given = read_or(None, "a LangChain model's result", payloads.completion_of, self.response) or LlmCompletion("")
        message, usage = given.message, given.token_usage
        if error is not None and given.finish_reason is None:
            usage = input_only(usage)
        if not message.content and not message.tool_requests:
            message = Message("".join(self._chunks), "assistant")
        # The SDK's own counts are the more exact, but in a batch they may be a sibling's.
        if self.usage and not (self.batch_size > 1 and usage):
            usage = self.usage
        details = given.finish_reason, given.model_id, given.response_id, given.alternatives
        self.run.block.set_result(LlmCompletion(message, usage, *details))
        # The context keeps this object, and must not keep the reply, or through the token every earlier call.
        self.response, self._chunks, self._token = None, [], None

    def fail_batch(self) -> None:
        """Call this before the failed run ends."""
        others = [call for call in self.batch if call is not self]
        for call in others:
            call.close()
        # A synchronous chat model says no more of the others. Only an async one reports from another context.
        if others and self._is_chat and self._is_in_starting_context():
            _abandon(others)

    def _is_in_starting_context(self) -> bool:
        try:
            if self._token:
                claims_var.reset(self._token)
        except (ValueError, RuntimeError):
            return False
        return True


def start_model_call(start: Callable[[], Run | None], batch_size: int, *, is_chat: bool) -> None:
    waiting = [call for call in claims_var.get() if isinstance(call, ModelCall) and call.is_waiting]
    joins = waiting and batch_size == waiting[0].batch_size > len(waiting[0].batch)
    batch = waiting[0].batch if joins else []
    try:
        run = start()
    except BaseException:
        _abandon(batch)
        raise
    if run is None:
        return
    if waiting and not joins and waiting[0].batch_size == 1:
        waiting[0].usage = payloads.NO_TOKENS  # that model hands its work to this one
    run.model_call = ModelCall(run, batch, batch_size, is_chat)


def _abandon(calls: list[ModelCall]) -> None:
    for call in calls:
        call.run.end(GeneratorExit())
