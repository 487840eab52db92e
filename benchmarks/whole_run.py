"""A whole run.

One agent span with three model calls and three tool calls: 7 spans and 44 events.
"""

import eventbus

MODEL = eventbus.LlmModel("gpt-4o", "openai")
TURNS = 3
PROMPT = [{"role": role, "content": "lorem ipsum " * 40} for role in ("system", "user", "assistant", "user")]
CHUNKS = ["twenty-five bytes of text"] * 10
REPLY = "".join(CHUNKS)
INPUT_TOKENS, OUTPUT_TOKENS = 500, 60
TOOL, ARGUMENTS, RESULT = "search", {"query": "weather in Lima"}, "sunny"


def agent_run() -> None:
    """Record the run for the listeners of the current blocks."""
    with eventbus.agent_span("helper") as agent:
        for _ in range(TURNS):
            with eventbus.llm_span(MODEL, PROMPT) as call:
                for chunk in CHUNKS:
                    call.add_chunk(chunk)
                call.set_result(eventbus.LlmCompletion(REPLY, eventbus.TokenUsage(INPUT_TOKENS, OUTPUT_TOKENS), "stop"))
            with eventbus.tool_span(TOOL, ARGUMENTS) as tool:
                tool.set_result(RESULT)
        agent.set_result(REPLY)
