"""Forks, signals, the recursion limit and the end of the process."""

import contextvars
import gc
import inspect
import logging
import sys

import pytest

import eventbus as bus
from tests.support import Heard, run_program, say

FORKING = """
import os, signal, sys, threading, warnings
import eventbus as bus
warnings.simplefilter("ignore", DeprecationWarning)
sys.setswitchinterval(1e-5)

def in_a_child(work):
    if (child := os.fork()) == 0:
        signal.alarm(20)
        work()
        os._exit(0)
    return os.waitpid(child, 0)[1]

def use_every_kind():
    with bus.agent_span("a"), bus.llm_span("m", "hi"), bus.tool_span("t"), bus.step_span("s"):
        pass
"""


def test_a_fork_during_another_threads_first_span_does_not_hang():
    program = """
def race():
    threading.Thread(target=use_every_kind).start()
    os._exit(bool(in_a_child(use_every_kind)))
print({in_a_child(race) for _ in range(8)})
"""
    assert run_program(FORKING + program) == "{0}"


def test_a_fork_while_another_thread_holds_a_listeners_lock_does_not_hang():
    program = """
import io
from eventbus.listeners import Budget, Printer, RunStats, Scratchpad
from eventbus.recording import Recorder
shared = [RunStats(prices=False), Budget(llm_calls=10**9), Printer(io.StringIO()), Scratchpad(), Recorder(os.devnull)]

def record():
    with bus.register_event_listeners(shared, raise_errors=True), bus.propagate_to_threads():
        use_every_kind()

def keep_recording():
    while not done:
        record()

done = False
(thread := threading.Thread(target=keep_recording)).start()
print({in_a_child(record) for _ in range(16)})
done = True
"""
    assert run_program(FORKING + program) == "{0}"


def test_a_fork_during_another_threads_lazy_import_does_not_hang():
    program = """
import time

def dawdle(frame, kind, argument):
    if frame.f_code.co_name == "<module>" and frame.f_globals["__name__"].endswith(("shapes", "futures._base")):
        inside.set()
        time.sleep(100)

def race(work):
    global inside
    inside = threading.Event()
    threading.settrace(dawdle)
    threading.Thread(target=work).start()
    inside.wait()
    os._exit(bool(in_a_child(work)))

print({in_a_child(lambda: race(work)) for work in (lambda: bus.REDACTED.apply("a b"), lambda: bus.ThreadPoolExecutor)})
"""
    assert run_program(FORKING + program) == "{0}"


def test_an_interrupt_or_a_finalizer_at_any_point_of_the_first_span_leaves_later_spans_working():
    program = """
def disturbed_at(step, disturb):
    def trace(frame, kind, argument):
        nonlocal step
        if (step := step - 1) == 0:
            sys.settrace(None)
            disturb()
    sys.settrace(trace)
    try:
        use_every_kind()
    except KeyboardInterrupt:
        pass
    sys.settrace(None)
    with bus.register_event_listeners([(heard := []).append], raise_errors=True):
        use_every_kind()
    assert len([repr(bus.from_tracing_info(event.to_tracing_info())) for event in heard]) == 8

def interrupt():
    raise KeyboardInterrupt

cases = [(step, disturb) for step in range(1, 6000, 311) for disturb in (interrupt, use_every_kind)]
print({in_a_child(lambda: disturbed_at(*case)) for case in cases})
"""
    assert run_program(FORKING + program) == "{0}"


@pytest.mark.parametrize("block", ["llm_span('m', 'hi')", "tool_span('t')", "agent_span('a')", "model_span('x', 'm')"])
def test_a_span_that_is_open_at_exit_ends(block):
    program = f"""
        import eventbus as bus
        from eventbus.listeners import Printer, RunStats

        def suspended():
            with bus.register_event_listeners([RunStats(), Printer()]), bus.{block}:
                yield

        next(generator := suspended())
    """
    start, *_, end = run_program(program, PYTHONUTF8="1").splitlines()
    assert start.startswith("▸") and "cancelled" in end


def test_freeing_a_block_runs_no_python_code_that_could_swallow_an_interrupt():
    def use():
        with bus.register_event_listeners([Heard()]), bus.span("s"):
            say("hi")

    (context := contextvars.copy_context()).run(use)
    gc.collect()
    called = []
    sys.setprofile(lambda frame, kind, argument: kind == "call" and called.append(frame.f_code.co_qualname))
    del context
    gc.collect(0)
    sys.setprofile(None)
    assert [name for name in called if "gc_callback" not in name] == []


@pytest.mark.parametrize("kind", ["step", "tool", "llm", "agent"])
def test_runaway_recursion_ends_every_span(kind):
    @bus.traced(kind=kind)
    def runaway():
        runaway()

    def from_depth(depth):
        return from_depth(depth - 1) if depth else runaway()

    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(lowered := len(inspect.stack()) + 150)
    try:
        for depth in range(3):
            with bus.register_event_listeners([heard := Heard()]), pytest.raises(RecursionError):
                from_depth(depth)
            started, ended = ({each.span for each in heard.of(cls)} for cls in (bus.StartSpanEvent, bus.EndSpanEvent))
            assert len(started) > 20 and started <= ended
        assert sys.getrecursionlimit() == lowered
    finally:
        sys.setrecursionlimit(limit)


def parse(event):
    try:
        int(event.text)
    except ValueError as error:
        error.add_note(event.text)
        raise KeyError(event.text) from error


def test_our_log_has_a_failures_types_and_frames_but_no_text(caplog, failures):
    with bus.register_event_listeners([lambda event: parse(event)]):
        say("planted-" + "zebra")
    assert "zebra" not in caplog.text + repr(vars(caplog.records[0]))
    assert all(word in caplog.text for word in ("ValueError", "KeyError", "in parse"))
    assert (caplog.records[0].levelno, failures[0].args) == (logging.ERROR, ("planted-zebra",))


def test_the_text_is_logged_on_request(caplog, monkeypatch):
    monkeypatch.setenv("EVENTBUS_LOG_EXCEPTION_TEXT", "1")
    with bus.register_event_listeners([lambda event: parse(event)]):
        say("planted-" + "zebra")
    assert "planted-zebra" in caplog.text
