import asyncio
import json
import random
import re
import signal
import subprocess
from contextlib import suppress

import pytest

from eventbus import (
    UNMASKED,
    ConversationMessageStreamChunkEvent,
    EndSpanEvent,
    ExceptionRaisedEvent,
    LlmCompletion,
    LlmGenerationResponseEvent,
    ProgressEvent,
    RunStopped,
    Span,
    TokenUsage,
    ToolExecutionStartEvent,
    agent_span,
    detach,
    llm_span,
    record_event,
    register_event_listeners,
    span,
    tool_span,
)
from eventbus.listeners import Budget
from tests.cli.commands import eventbus, start
from tests.recording.runs import SECRET, VERSION_1, ask, failing_run, good_run, recording


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.jsonl"


def show(*arguments):
    """The output, with T for each duration."""
    code, out, err = eventbus("show", *arguments)
    assert (code, err) == (0, "")
    return re.sub(r"[\d.]+ (µs|ms|s)\b", "T", out)


def test_a_failed_run(path):
    with recording(path):
        trace_id = failing_run()
    title, *tree, place = show(path, "--price", "gpt-4o=2,10").splitlines()
    assert re.fullmatch(rf"trace {trace_id}  \d+-\d+-\d+ \d+:\d+:\d+ UTC", title)
    assert tree == [
        "✗ agent booker  timed out: TimeoutError · T",
        "├─ ✗ tool lookup  failed: KeyError · T",
        "├─ · retry  attempt=1 · wait_seconds=0.5",
        "├─ ✓ llm gpt-4o  T · 1,000 in, 100 out · $0.003",
        "└─ ✗ agent payments  timed out: TimeoutError · T",
        "   └─ ✗ tool charge  timed out: TimeoutError · T  <- root cause",
        "failed · T · 1,000 in, 100 out · $0.003",
        "root cause: TimeoutError in tool charge",
    ]
    assert re.fullmatch(r"  at .*runs\.py:\d+ in failing_run", place)


def test_totals_admit_what_they_lack(path):
    with recording(path), span("run"):
        ask()
        ask("home-made")
        ask(usage=None)
    out = show(path, "--price", "gpt-4o=2,10")
    assert "llm home-made  T · 1,000 in, 100 out · cost unknown" in out
    assert out.endswith("ok · T · 2,000 in, 200 out (1 call without usage) · at least $0.003\n")


def wrapped():
    try:
        with tool_span("inner"):
            raise KeyError
    except KeyError as error:
        raise RuntimeError from error


def handled_then_failed():
    with suppress(KeyError), tool_span("inner"):
        raise KeyError
    ask()
    raise RuntimeError


def failed_twice():
    for name in ("first try", "second try"):
        try:
            with tool_span(name):
                raise KeyError
        except KeyError:
            if name == "second try":
                raise


def in_a_task_group():
    async def work(name):
        with tool_span(name):
            await asyncio.sleep(0 if name == "broken" else 60)
            raise KeyError

    async def both():
        async with asyncio.TaskGroup() as group:
            group.create_task(work("slow"))
            group.create_task(work("broken"))

    asyncio.run(both())


def over_budget():
    with register_event_listeners([Budget(llm_calls=1)]):
        ask()
        ask("second")


@pytest.mark.parametrize(
    ("work", "cause"),
    [
        (wrapped, "root cause: KeyError in tool inner"),
        (handled_then_failed, "root cause: RuntimeError in agent run"),
        (failed_twice, "root cause: KeyError in tool second try"),
        (in_a_task_group, "root cause: KeyError in tool broken"),
        (over_budget, "stopped: BudgetExceeded in llm second"),
    ],
)
def test_the_cause(path, work, cause):
    with recording(path), suppress(Exception, RunStopped), agent_span("run"):
        work()
    assert cause in show(path).splitlines()


def test_a_run_that_handles_its_error_has_no_root_cause(path):
    with recording(path), span("run"), suppress(KeyError), span("outer"), span("inner"):
        raise KeyError
    assert show(path).endswith("\nok, 1 error handled · T\n")


def test_spans_that_never_ended(path):
    with recording(path) as recorder, agent_span("run"):
        ask()
        with tool_span("hang"):
            recorder.close()
    out = eventbus("show", "--failures", path).out
    assert "? agent run  never ended · > " in out
    assert "└─ ? tool hang  never ended  <- last seen" in out


def test_one_trace_from_two_files_in_any_order_with_repeats(tmp_path):
    def serve(header):
        with recording(tmp_path / "server"), span("handle", traceparent=header):
            failing_run()

    with recording(tmp_path / "client"), span("call") as call:
        detach(serve)(call.span.traceparent)
    out = show(tmp_path / "server", tmp_path / "client")
    assert out.splitlines()[1:4] == ["✓ call  T", "└─ ✓ handle  T", "   └─ ✗ agent booker  timed out: TimeoutError · T"]
    lines = ((tmp_path / "client").read_text() + (tmp_path / "server").read_text()).splitlines() * 2
    random.Random(0).shuffle(lines)
    (tmp_path / "mixed").write_text("\n".join(lines))
    assert show(tmp_path / "mixed") == out
    assert show(tmp_path / "server").splitlines()[1] == "✓ handle  T · parent not recorded"


def test_a_recorder_inside_the_root_span(path):
    with span("request"), recording(path):
        record_event(ProgressEvent(title="begun"))
        failing_run()
    lines = show(path).splitlines()
    assert lines[1] == "· request  start and end not recorded"
    assert "root cause: TimeoutError in tool charge" in lines


def test_events_recorded_by_hand(path):
    with recording(path):
        record_event(ToolExecutionStartEvent(tool="clock", tool_request={}))
        record_event(LlmGenerationResponseEvent(llm="m", completion=LlmCompletion("hi", TokenUsage(3, 4))))
        record_event(ExceptionRaisedEvent(exception=KeyError()))
    assert show(path).splitlines()[1:] == [
        "▸ tool clock",
        "✓ llm m  3 in, 4 out · cost unknown",
        "✗ raised  KeyError  <- root cause",
        "failed · T · 3 in, 4 out · cost unknown",
        "root cause: KeyError outside any span",
    ]


@pytest.mark.parametrize("first_parent", [None, "2999"], ids=["deep", "a loop"])
def test_any_chain_of_parents_is_shown_whole(path, first_parent):
    with recording(path):
        for number in range(3000):
            link = Span("link", "t", str(number), str(number - 1) if number else first_parent)
            record_event(EndSpanEvent(name="link", span=link, owns_span=True))
    assert show(path).count("✓ link") == 3000


def test_filters(path):
    with recording(path):
        good, bad = good_run(), failing_run()
    assert re.findall(r"trace (\w+)", show(path)) == [good, bad]
    assert re.findall(r"trace (\w+)", show(path, "--trace", good[:8].upper())) == [good]
    assert re.findall(r"trace (\w+)", show(path, "--failures")) == [bad]
    assert re.findall("─ (.*?)  ", show(path, "--event", "RetryEvent")) == ["· retry"]
    assert show(path, "--event", "StartSpanEvent").count("tool charge  ") == 1
    assert "─ · CacheHit" in show(VERSION_1, "--event", "CacheHit")


def test_a_filter_that_matches_nothing_says_so(path):
    with recording(path):
        good_run()
    assert eventbus("show", path, "--failures") == (0, "", "eventbus: no failures in 1 run\n")
    assert eventbus("show", path, "--trace", "zz") == (
        1,
        "",
        "eventbus: error: no trace has an id that starts with zz\n",
    )
    code, _, err = eventbus("show", path, "--event", "retry")
    assert code == 1 and "did you mean RetryEvent?" in err


def test_content_appears_only_on_request_and_redacted_unless_asked(path):
    key = "sk-" + "a" * 48
    with recording(path, UNMASKED), suppress(ValueError), tool_span("t", {"note": SECRET}):
        raise ValueError(f"bad key {key}")
    plain, verbose = show(path), show(path, "-v")
    assert SECRET not in plain and "bad key" not in plain and "-v shows its message" in plain
    assert SECRET in verbose and "bad key [REDACTED" in verbose and key not in verbose
    assert key in show(path, "--masking", "unmasked")


@pytest.mark.parametrize("command", [["show", "-v"], ["stats"]], ids=" ".join)
def test_users_text_cannot_steer_the_terminal(path, command):
    text = "\x1b[2J\x9b\r\n\u202e"
    with recording(path, UNMASKED), suppress(Exception), agent_span(text, text), tool_span(text, {text: text}):
        ask(text)
        raise type(text, (Exception,), {})(text)
    records = [json.loads(line) | {"trace_id": text} for line in path.read_text().splitlines()]
    path.write_text("\n".join(map(json.dumps, records)))
    out = eventbus(*command, path).out
    assert r"\x1b[2J\x9b\r\n\u202e" in out and not re.search("[\x1b\x9b\r\u202e]", out)


def test_follow_prints_what_is_appended_through_half_lines_and_rotation(path):
    def line(title):
        return json.dumps(ProgressEvent(title=title).to_tracing_info()) + "\n"

    second = line("second")
    path.write_text(line("first") + second[:30])
    with start("show", "--follow", path, encoding="utf-8") as process:
        try:
            assert "first" in process.stdout.readline()
            with path.open("a") as file:
                file.write(second[30:])
            assert "second" in process.stdout.readline()
            path.rename(path.with_suffix(".old"))
            path.write_text(line("rotated, and longer than the next"))
            assert "rotated" in process.stdout.readline()
            path.write_text(line("emptied"))
            assert "emptied" in process.stdout.readline()
            process.send_signal(signal.SIGINT)
            assert (process.communicate(), process.returncode) == (("", ""), 130)
        finally:
            process.kill()


def test_follow_with_failures_prints_whole_failed_runs_and_ends_with_its_pipe(path):
    with recording(path):
        good_run()
        failing_run()
    process = start(
        "show", "--follow", "--failures", "-", "--price=gpt-4o=2,10", stdin=subprocess.PIPE, encoding="utf-8"
    )
    out, err = process.communicate(path.read_text())
    assert (process.returncode, err) == (0, "")
    assert out.startswith("▸ agent booker") and "tool charge" in out and "helper" not in out
    assert "1,000 in, 100 out · $0.003" in out


def test_text_parts_are_shown_as_text(path):
    parts = [{"type": "text", "text": 'Say "hi"', "cache_control": {"type": "ephemeral"}}, {"type": "image", "id": 1}]
    with recording(path, UNMASKED), llm_span("m", ["earlier", {"role": "user", "content": parts}]):
        pass
    assert 'prompt: [1 earlier] (user) Say "hi" {"type": "image", "id": 1}' in show(path, "-v")


def test_chunks_outside_a_span_share_a_row_unless_they_are_asked_for(path):
    with recording(path):
        for count in (30, 1):
            for _ in range(count):
                record_event(ConversationMessageStreamChunkEvent(chunk="x"))
            record_event(ProgressEvent(title="next"))
    progress = "· progress  title=next"
    assert show(path).splitlines()[1:-1] == ["· 30 chunks", progress, "· 1 chunk", progress]
    assert show(path, "--event", "ConversationMessageStreamChunkEvent").count("ChunkEvent") == 31


def test_an_exception_that_ends_spans_side_by_side_is_one_error_and_its_repeat_is_another(path):
    with recording(path), agent_span("a"):
        for _ in range(2):
            beside = span("beside").start()
            try:
                with tool_span("t"):
                    raise KeyError
            except KeyError as error:
                beside.end(error)
    assert "ok, 2 errors handled" in show(path)


def test_a_failure_without_an_exception_is_named_by_its_span(path):
    with recording(path), span("upload") as block:
        block.set_outcome("error")
    assert show(path).endswith("\nroot cause: upload\n")
