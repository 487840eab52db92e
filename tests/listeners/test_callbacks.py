import asyncio
import contextlib
import inspect
import re
from pathlib import Path

import pytest
from langchain_core.callbacks import AsyncCallbackHandler

import eventbus
from eventbus import RunCancelled, TextEvent, arecord_event, has_listeners, record_event, register_event_listeners
from eventbus.listeners import CallbackHandler
from tests.listeners.runs import call_model, call_tool, hearing, record_by_hand

HOOKS = [name for name in vars(CallbackHandler) if name.startswith("on_")]
LANGCHAIN_HOOKS = [name for name in vars(AsyncCallbackHandler) if name.startswith("on_") and name != "on_stream_event"]
CHAT = [{"role": "user", "content": "hi"}]
SPANS = {
    "llm": lambda: eventbus.llm_span("m", "hi"),
    "tool": lambda: eventbus.tool_span("t"),
    "retriever": lambda: eventbus.retrieval_span("r", "q"),
    "agent": lambda: eventbus.agent_span("a"),
    "step": lambda: eventbus.step_span("s"),
    "flow": lambda: eventbus.flow_span("f"),
    "plain": lambda: eventbus.span("p"),
}


def spy(names=HOOKS, **flags):
    """A handler that notes which of these hooks are called, and with what."""

    def noting(name):
        return lambda self, event: self.calls.append((name, event))

    return type("Spy", (CallbackHandler,), {name: noting(name) for name in names} | {"calls": [], **flags})()


def called(handler, work):
    with hearing(handler):
        work()
    return [name for name, _ in handler.calls]


def everything():
    for make_span in SPANS.values():
        with make_span():
            pass
        with contextlib.suppress(ValueError), make_span():
            raise ValueError
    call_model(prompt=CHAT)
    for event in (
        eventbus.ConversationMessageStreamChunkEvent(chunk="x"),
        eventbus.LlmOutputParsedEvent(output=1),
        eventbus.LlmOutputParseErrorEvent(text="{", exception=ValueError()),
        eventbus.AgentDecidedNextActionEvent(should_yield=False, execution_state=0),
        eventbus.ToolNotFoundEvent(tool_request="nope"),
        eventbus.RetryEvent(attempt=1),
        eventbus.ProgressEvent(title="half"),
        eventbus.CustomEvent(data=1),
        TextEvent(text="x"),
    ):
        record_event(event)


def test_every_hook_is_called_alone_and_is_documented():
    assert len(LANGCHAIN_HOOKS) == 19 and set(LANGCHAIN_HOOKS) < set(HOOKS) and len(HOOKS) == 27
    page = (Path(__file__).parents[2] / "docs" / "reference" / "listeners.md").read_text("utf-8")
    for name in HOOKS:
        handler = spy([name])
        assert set(called(handler, everything)) == {name}
        (row,) = re.findall(rf"^\|[^|]*`{name}`.*", page, re.MULTILINE)
        assert all(f"`{type(event).__name__}`" in row for _, event in handler.calls)


@pytest.mark.parametrize("error", [None, ValueError(), RunCancelled()])
@pytest.mark.parametrize("kind", ["tool", "retriever", "agent", "step", "flow", "plain"])
def test_a_span_gives_its_start_hook_and_one_end_hook(kind, error):
    with hearing(handler := spy()), contextlib.suppress(ValueError, RunCancelled), SPANS[kind]():
        if error:
            raise error
    group = "chain" if kind in ("step", "flow", "plain") else kind
    ending = "error" if error else "finish" if kind == "agent" else "end"
    assert [name for name, _ in handler.calls] == [f"on_{group}_start", f"on_{group}_{ending}"]
    assert handler.calls[1][1].exception is error


def test_events_that_no_hook_covers():
    def work():
        with eventbus.conversation_span(), eventbus.tool_confirmation_span("t"), eventbus.context_provider_span("c"):
            record_event(eventbus.AgentDecidedNextActionEvent(should_yield=True, execution_state=0))

    assert called(spy(), work) == []


def test_events_recorded_by_hand_and_subclasses():
    class Note(TextEvent):
        pass

    assert called(spy(), lambda: (record_by_hand(), record_event(Note(text="x")))) == [
        *("on_prompt_formatted", "on_llm_start", "on_llm_returned", "on_llm_end"),
        *("on_tool_start", "on_tool_end", "on_text"),
    ]


@pytest.mark.parametrize(
    ("names", "flags", "expected"),
    [
        (["on_llm_start", "on_chat_model_start"], {}, ["on_chat_model_start"]),
        (["on_llm_start"], {}, ["on_llm_start"]),
        (["on_llm_start"], {"ignore_chat_model": True}, []),
        (["on_llm_start", "on_chat_model_start"], {"ignore_llm": True}, ["on_chat_model_start"]),
    ],
)
def test_where_a_chat_prompt_goes(names, flags, expected):
    assert called(spy(names, **flags), lambda: call_model(prompt=CHAT)) == expected


@pytest.mark.parametrize(
    ("flag", "silenced"),
    [
        ("ignore_llm", "on_(llm|prompt|result)_"),
        ("ignore_chat_model", "on_chat_model_"),
        ("ignore_chain", "on_chain_"),
        ("ignore_agent", "on_(agent|tool)_"),
        ("ignore_retriever", "on_retriever_"),
        ("ignore_retry", "on_retry"),
        ("ignore_custom_event", "on_custom_event"),
    ],
)
def test_each_flag_silences_its_hooks(flag, silenced):
    expected = {name for name in HOOKS if not re.match(silenced, name)}
    assert set(called(spy(**{flag: property(lambda self: True)}), everything)) == expected


def test_hooks_that_are_not_overridden_or_are_ignored_are_not_routed():
    with hearing(spy(["on_text", "on_retry"], ignore_retry=True)):
        assert has_listeners(TextEvent)
        assert not has_listeners(eventbus.RetryEvent)
        assert not has_listeners(eventbus.ConversationMessageStreamChunkEvent)


class Mixed(CallbackHandler):
    def __init__(self):
        self.heard = []

    async def on_tool_start(self, event):
        await asyncio.sleep(0)
        self.heard.append("start")

    def on_tool_end(self, event):
        self.heard.append("end")


def test_one_async_hook_makes_the_handler_async_and_keeps_the_order():
    async def main():
        async with hearing(handler):
            call_tool()
            call_tool()

    handler = Mixed()
    asyncio.run(main())
    assert handler.heard == ["start", "end"] * 2
    with pytest.raises(TypeError, match="Mixed is async"), hearing(handler):
        pass


def test_a_subclass_can_make_it_sync_again():
    class Plain(Mixed):
        def on_tool_start(self, event):
            self.heard.append("plain")

    with hearing(handler := Plain()):
        call_tool()
    assert handler.heard == ["plain", "end"]


def test_run_inline():
    async def main():
        async with hearing(handler):
            await arecord_event(eventbus.ToolExecutionStartEvent(tool="t", tool_request={}))
            assert handler.heard == ["start"]

    handler = Mixed()
    handler.run_inline = True
    asyncio.run(main())


def test_a_failing_hook_is_isolated_unless_raise_error(failures):
    class Faulty(type(spy(["on_llm_end"]))):
        def on_llm_returned(self, event):
            raise LookupError

    with register_event_listeners([handler := Faulty()]):
        call_model()
    assert (len(failures), len(handler.calls)) == (1, 1)
    handler.raise_error = True
    with pytest.raises(LookupError), register_event_listeners([handler]):
        call_model()


@pytest.mark.parametrize("name", LANGCHAIN_HOOKS)
def test_langchains_own_signatures_are_refused_with_ours(name):
    theirs = getattr(AsyncCallbackHandler, name)
    positional = [p.name for p in inspect.signature(theirs).parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD]
    for method in (theirs, eval(f"lambda {', '.join(positional)}, **kwargs: None")):
        with pytest.raises(TypeError, match=rf"LangChain's signature.*def {name}\(self, event: \w+Event"):
            type("Ported", (CallbackHandler,), {name: method})


@pytest.mark.parametrize("method", [lambda self: None, lambda self, a, b: None, None, lambda self, event: (yield)])
def test_other_hooks_that_cannot_work_are_refused(method):
    with pytest.raises(TypeError, match=r"def on_text\(self, event: TextEvent\)"):
        type("Broken", (CallbackHandler,), {"on_text": method})


def test_a_near_miss_warns_once_at_the_class_statement():
    with pytest.warns(UserWarning, match="Typo.on_tool_strat is not a hook.*Did you mean on_tool_start") as warned:

        class Typo(CallbackHandler):
            def on_tool_strat(self, event): ...

        class Child(Typo):
            pass

    assert [warning.filename for warning in warned] == [__file__]
