"""The work that several topics time. Each contender runs its own loop, so that no side pays for an extra call."""

from collections.abc import Sequence

import eventbus
from benchmarks.harness import Contender
from eventbus import ConversationMessageStreamChunkEvent, GenericEventListener, record_event, register_event_listeners

MODEL = eventbus.LlmModel("gpt-4o", "openai")
TURNS = 3
PROMPT = [{"role": role, "content": "lorem ipsum " * 40} for role in ("system", "user", "assistant", "user")]
CHUNKS = ["word "] * 300
REPLY = "".join(CHUNKS)
INPUT_TOKENS, OUTPUT_TOKENS = 500, 300
TOOL, ARGUMENTS, RESULT = "search", {"query": "weather in Lima"}, "sunny"


def agent_run(chunks: Sequence[str] = CHUNKS) -> None:
    """Record the run for the listeners of the current blocks."""
    with eventbus.agent_span("helper") as agent:
        for _ in range(TURNS):
            with eventbus.llm_span(MODEL, PROMPT) as call:
                for chunk in chunks:
                    call.add_chunk(chunk)
                call.set_result(eventbus.LlmCompletion(REPLY, eventbus.TokenUsage(INPUT_TOKENS, OUTPUT_TOKENS), "stop"))
            with eventbus.tool_span(TOOL, ARGUMENTS) as tool:
                tool.set_result(RESULT)
        agent.set_result(REPLY)


def ignore(event: object) -> None:
    pass


def chunk_listeners(uninterested: int = 0) -> list[eventbus.Listener]:
    others = [GenericEventListener([eventbus.ToolExecutionStartEvent], ignore) for _ in range(uninterested)]
    return [*others, GenericEventListener([ConversationMessageStreamChunkEvent], ignore)]


def build_and_deliver(count: int) -> None:
    for _ in range(count):
        record_event(ConversationMessageStreamChunkEvent(chunk="token"))


def in_block(listeners: Sequence[eventbus.Listener], work: Contender) -> Contender:
    def contender(count: int) -> None:
        with register_event_listeners(listeners):
            work(count)

    return contender
