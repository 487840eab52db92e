"""Guards for the usual accidents."""

import pydoc_data.topics
import time
from collections.abc import Callable, Iterator

from benchmarks.harness import Contender, Row, compare, cost_over
from eventbus import Listener, LlmGenerationRequestEvent, Message, agent_span, register_event_listeners, tool_span
from eventbus.listeners import LoopGuard, RunStats, SecretGuard, ToolPolicy

# Python's own language reference: real prose, with code and punctuation in it.
PROSE = "\n".join(pydoc_data.topics.topics.values())
MESSAGE_LENGTH = 1000


def tool_calls(make_listeners: Callable[[], list[Listener]]) -> Contender:
    def work(count: int) -> None:
        with register_event_listeners(make_listeners()), agent_span("clerk"):
            for order in range(count):
                with tool_span("look_up", {"order": order, "city": "Lima"}) as block:
                    block.set_result("shipped")

    return work


def conversation(turns: int) -> Contender:
    """The guard's own work. Each turn adds a question and an answer, and sends the whole history."""
    # The numbers make every message new, and both conversations draw on the same prose.
    texts = (f"{at} {PROSE[at % 40 * MESSAGE_LENGTH :][:MESSAGE_LENGTH]}" for at in range(2 * turns))
    history = [Message(text, "assistant" if at % 2 else "user") for at, text in enumerate(texts)]
    starts = [LlmGenerationRequestEvent(llm="model", prompt=history[: 2 * turn + 1]) for turn in range(turns)]

    def work(count: int) -> None:
        for _ in range(count):
            guard = SecretGuard()
            for start in starts:
                guard(start)

    return work


def run() -> Iterator[Row]:
    def guards() -> list[Listener]:
        return [ToolPolicy(deny=["refund", "delete_*"]), LoopGuard()]

    for beside, make_listener in (("RunStats", RunStats), ("a listener that does nothing", lambda: lambda event: None)):
        contenders = {
            "plain": tool_calls(lambda make=make_listener: [make()]),
            "guarded": tool_calls(lambda make=make_listener: [make(), *guards()]),
        }
        seconds = compare(contenders, clock=time.process_time)
        work = f"A tool span under ToolPolicy and LoopGuard, beside {beside}"
        yield cost_over(work, seconds["guarded"], "one with no guards", seconds["plain"], at_most=1.3)

    seconds = compare({"long": conversation(200), "short": conversation(20)}, rounds=7, clock=time.process_time)
    yield cost_over("SecretGuard on a conversation of 200 turns", seconds["long"], "20", seconds["short"], at_most=12)
