import contextlib
import io
import os
import re
from dataclasses import dataclass
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from eventbus import (
    MASKED,
    UNMASKED,
    ConversationMessageStreamChunkEvent,
    EndSpanEvent,
    Event,
    LlmCompletion,
    LlmGenerationResponseEvent,
    ProgressEvent,
    Public,
    RetryEvent,
    ThreadPoolExecutor,
    TokenUsage,
    agent_span,
    from_tracing_info,
    llm_span,
    record_event,
    span,
    tool_span,
)
from eventbus.listeners import Budget, BudgetExceeded, Price, Printer, RunStats
from eventbus.testing import capture_events, fixed_clock_and_ids
from tests.listeners.runs import KEY, bytes_kept, call_model, call_tool, hearing, one_turn, record_by_hand


def printed(work, **options):
    """The lines, with each time as T."""
    with fixed_clock_and_ids(), hearing(Printer(text := io.StringIO(), **options)):
        work()
    return re.sub(r"\d+ ms", "T", text.getvalue()).split("\n")[:-1]


def failing_run():
    with agent_span("planner"):
        with llm_span("gpt-4o", f"my key is {KEY}") as call:
            record_event(RetryEvent(attempt=1))
            call.add_chunk(KEY[:20])
            call.add_chunk(KEY[20:])
            call.set_result(LlmCompletion("noted", TokenUsage(1200, 30)))
        with contextlib.suppress(TimeoutError), tool_span("search", {"query": "Lima", "password": "hunter2"}):
            raise TimeoutError(f"rejected {KEY}")


def test_the_trace_shows_names_times_tokens_and_failures_but_no_content():
    assert [re.sub(r":\d+$", "", line) for line in printed(failing_run)] == [
        "▸ agent planner",
        "  ▸ llm gpt-4o",
        "    ! retry  attempt=1",
        "  ✓ llm gpt-4o  T · 1,200 in, 30 out · first of 2 chunks after T",
        "  ▸ tool search",
        "    ! raised  TimeoutError at test_printer.py",
        "  ✗ tool search  timed out: TimeoutError · T",
        "✓ agent planner  T",
    ]


def test_verbose_adds_redacted_content():
    text = "\n".join(printed(failing_run, verbose=True))
    for shown in ("prompt: (user) my key is [REDACTED", "(assistant) noted", '"query": "Lima"', "rejected [REDACTED"):
        assert shown in text
    assert "aaaa" not in text and "hunter2" not in text


def test_masking_decides_what_is_shown():
    assert KEY in "".join(printed(failing_run, masking=UNMASKED))
    assert printed(failing_run, verbose=True, masking=MASKED) == printed(failing_run)
    text = "".join(printed(failing_run, masking=MASKED.derive(reveal=["completion"], hide=["tool.name"])))
    assert "noted" in text and "search" not in text and "my key" not in text


def test_long_content_is_redacted_and_then_cut_with_a_marker():
    lines = printed(lambda: call_tool(result=f"{'x' * 9} {KEY} {'y' * 5000}"), verbose=True, max_chars=19)
    assert re.fullmatch(r"  │ output: x{9} \[REDACTED… \(\+5,0\d\d chars\)", lines[-1])


def test_parallel_work_says_where_it_belongs():
    def interleaved():
        first, second = tool_span("search").start(), tool_span("search").start()
        with span("fetch", parent=first.span):
            pass
        second.end()
        first.end()
        call_tool("search")

    assert printed(interleaved) == [
        "▸ tool search",
        "▸ tool search #2",
        "  ▸ fetch  (in tool search)",
        "  ✓ fetch  T  (in tool search)",
        "✓ tool search #2  T",
        "✓ tool search  T",
        "▸ tool search",
        "✓ tool search  T",
    ]


def test_lines_from_many_threads_are_whole_and_paired(eager_threads):
    with hearing(Printer(text := io.StringIO())), span("all"), ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: call_tool(), range(200)))
    running = set()
    for line in (lines := text.getvalue().splitlines()[1:-1]):
        mark, label = re.fullmatch(r"  (.) (tool search(?: #\d+)?)(?:  [\d.]+ \w+)?", line).groups()
        assert (label in running) == (mark == "✓")
        running ^= {label}
    assert (len(lines), running) == (400, set())


def test_events_recorded_by_hand_and_users_own():
    @dataclass(frozen=True)
    class CacheHit(Event):
        store: Public[str]
        key: str

    def work():
        record_by_hand()
        with span("outer"):
            record_event(CacheHit(store="redis", key="private"))
            record_event(EndSpanEvent(name="by hand", outcome="error"))

    assert printed(work) == [
        "▸ llm m",
        "✓ llm m  100 in, 10 out",
        "▸ tool clock",
        "✓ tool clock",
        "▸ outer",
        "  · CacheHit  store=redis",
        "  ✗ by hand  failed",
        "✓ outer  T",
    ]


def test_a_refusal():
    def work():
        with pytest.raises(BudgetExceeded), hearing(Budget(llm_calls=0)):
            call_model()

    assert printed(work) == ["▸ llm m", "- llm m  refused: BudgetExceeded"]


def test_replayed_events_print_like_live_ones():
    with capture_events() as events:
        failing_run()
    printer = Printer(text := io.StringIO(), verbose=True)
    for event in events:
        printer(from_tracing_info(event.to_tracing_info()))
    assert text.getvalue() == events.trace()


@given(
    st.text(
        st.characters(categories=["Cc", "Cs", "Zl", "Zp", "Ll"]) | st.sampled_from("\u202e\u2066\u200f"), min_size=1
    )
)
def test_users_text_cannot_control_the_terminal(text):
    def work():
        with span(text):
            record_event(ProgressEvent(title=text, message=text))

    lines = printed(work, masking=UNMASKED)
    assert len(lines) == 4 and all(line.isprintable() for line in lines)


@pytest.mark.parametrize(("encoding", "name"), [("ascii", rb"\xe9\u65e5"), ("cp1252", b"\xe9\\u65e5")])
def test_a_console_that_is_not_utf8(encoding, name):
    with hearing(Printer(console := io.TextIOWrapper(io.BytesIO(), encoding, newline="\n"))):
        call_tool("é日")
    assert console.buffer.getvalue().startswith(b"> tool " + name + b"\n+ tool " + name)


@pytest.mark.parametrize(("variables", "colored"), [({}, True), ({"NO_COLOR": "1"}, False), ({"TERM": "dumb"}, False)])
def test_color_on_a_terminal(variables, colored, monkeypatch):
    for name, value in ({"NO_COLOR": "", "TERM": "xterm"} | variables).items():
        monkeypatch.setenv(name, value)
    screen, device = os.openpty()
    with open(screen, "rb", buffering=0) as reader, open(device, "w", encoding="utf-8") as terminal:
        with hearing(Printer(terminal)):
            call_tool()
        assert (b"\x1b[" in reader.read(1000)) == colored


def test_the_default_stream_is_the_current_stdout():
    printer = Printer()
    with contextlib.redirect_stdout(io.StringIO()) as text, hearing(printer):
        call_tool()
    assert text.getvalue().startswith("▸ tool search\n")


def test_deep_nesting_stops_indenting_and_names_the_parent():
    def work():
        with contextlib.ExitStack() as stack:
            for depth in range(30):
                stack.enter_context(span(f"level {depth}"))

    assert printed(work)[29] == " " * 40 + "▸ level 29  (in level 28)"


@pytest.mark.parametrize(
    ("nanoseconds", "shown"),
    [
        (0, "0 µs"),
        (999_600, "1 ms"),
        (1_234_000_000, "1.23 s"),
        (59_990_000_000, "1 min 0 s"),
        (4 * 10**12, "1 h 6 min"),
    ],
)
def test_durations(nanoseconds, shown):
    assert printed(lambda: record_event(EndSpanEvent(name="x", duration_ns=nanoseconds))) == [
        f"✓ x  {shown}".replace("1 ms", "T")
    ]


@pytest.mark.parametrize(
    ("cost", "shown"), [("0", "$0.00"), ("0.00000012345", "$0.000000123"), ("1234.5", "$1,234.50")]
)
def test_a_small_cost_never_reads_as_zero(cost, shown):
    stats = RunStats(prices={"m": Price(Decimal(cost), 0)})
    stats(LlmGenerationResponseEvent(llm="m", completion=LlmCompletion("", TokenUsage(1_000_000, 0))))
    assert f"cost         {shown}" in str(stats).splitlines()


@pytest.mark.parametrize("options", [{"stream": "trace.txt"}, {"masking": True}, {"max_chars": 0}])
def test_bad_arguments_are_refused(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        Printer(**options)


class Sink:
    def write(self, text):
        pass


def test_memory_is_flat():
    def work(number):
        with span(f"request {number}"):
            one_turn(number)

    assert bytes_kept(Printer(Sink()), work, times=500) < 10_000


def test_memory_is_flat_when_each_span_outlives_its_parent():
    blocks = []

    def work(number):
        blocks.append(span("link", parent=blocks[-1].span if blocks else None).start())
        if len(blocks) > 1:
            blocks.pop(0).end()

    assert bytes_kept(Printer(Sink()), work) < 10_000


def test_chunks_outside_a_span_are_folded_and_one_chunk_is_singular():
    def work():
        for count in (1200, 1):
            for _ in range(count):
                record_event(ConversationMessageStreamChunkEvent(chunk="x"))
            with llm_span("m", "hi") as call:
                call.add_chunk("x")

    call = ["▸ llm m", "✓ llm m  T · 1 chunk after T"]
    assert printed(work) == ["· streaming", "· 1,200 chunks", *call, "· streaming", *call]
