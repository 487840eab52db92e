"""Format 2, in which a request's line holds only what an earlier line lacks.

version-2.jsonl was written by release 0.2.0, and every later release must read it. Never write it again.
"""

import gc
import json
import resource
import weakref
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eventbus import (
    MASKED,
    REDACTED,
    UNMASKED,
    LlmCompletion,
    LlmGenerationRequestEvent,
    Message,
    Prompt,
    TextEvent,
    TokenUsage,
    Tool,
    ToolRequest,
    ToolResult,
    llm_span,
    record_event,
    register_event_listeners,
    span,
)
from eventbus.recording import Recorder, RecordingError, read_events, read_runs
from tests.cli.commands import eventbus
from tests.recording.runs import recording
from tests.support import run_program

VERSION_2 = Path(__file__).with_name("version-2.jsonl")
TOOLS = [Tool("search", "Finds things. " * 50, {"type": "object"})]
CUT = "[TRUNCATED: on an earlier line, which this file lacks]"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.jsonl"


class Chat:
    """An agent's loop. Its messages are dicts, as they are in most programs."""

    def __init__(self, topic="the weather"):
        self.topic = topic
        self.history = [{"role": "system", "content": f"You talk of {topic}. " * 20}]

    def talk(self, turns=1, *, changes_system=False):
        for _ in range(turns):
            number = len(self.history) // 2
            if changes_system:
                self.history[0] = {"role": "system", "content": f"This is step {number}."}
            self.history.append({"role": "user", "content": f"Question {number} on {self.topic}? " * 20})
            with llm_span("gpt-4o", Prompt(self.history, TOOLS)) as call:
                call.set_result(LlmCompletion(reply := f"Answer {number} on {self.topic}.", TokenUsage(10, 1)))
            self.history.append({"role": "assistant", "content": reply})


def requests_in(events):
    return [event for event in events if isinstance(event, LlmGenerationRequestEvent)]


def traced(events, masking=UNMASKED):
    return [event.to_tracing_info(masking=masking) for event in requests_in(events)]


def versions(path):
    records = (json.loads(line) for line in path.read_text().splitlines() if line.endswith("}"))
    return [record["format_version"] for record in records if record["event_type"] == "LlmGenerationRequestEvent"]


@contextmanager
def checked_recording(path, masking=UNMASKED, **options):
    """On leaving it, the files must give back every request as it was heard."""
    heard = []
    with recording(path, masking, **options) as recorder, register_event_listeners([heard.append]):
        yield recorder
    assert traced(read_events(f"{path}*")) == traced(heard, masking) != []


@pytest.mark.parametrize("changes_system", [False, True], ids=["plain", "a new system prompt each time"])
@pytest.mark.parametrize("masking", [MASKED, REDACTED], ids=["masked", "redacted"])
def test_twice_the_calls_give_twice_the_bytes(tmp_path, masking, changes_system):
    for turns in (40, 80):
        with recording(tmp_path / str(turns), masking), span("run"):
            Chat().talk(turns, changes_system=changes_system)
    assert (tmp_path / "80").stat().st_size < 2.1 * (tmp_path / "40").stat().st_size


POLICIES = [
    UNMASKED,
    REDACTED,
    MASKED,
    MASKED.derive(reveal=["prompt.messages.content"]),
    REDACTED.derive(hide=["prompt.tools", "new_parts"], reveal=["prompt.messages.extra"]),
]
TEXTS = st.sampled_from(["yes", "no", "é", "ada@example.com", '{"same":[0,1]}'])


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.lists(TEXTS, max_size=20), min_size=1, max_size=5), st.sampled_from(POLICIES))
def test_any_histories_are_read_as_the_policy_would_have_written_them_whole(tmp_path_factory, histories, masking):
    with checked_recording(tmp_path_factory.mktemp("any") / "run", masking), span("run"):
        for texts in histories:
            messages = [Message(text, tool_result=ToolResult(text[:3]), extra={"name": text}) for text in texts]
            prompt = Prompt(messages, TOOLS[: len(texts) % 2])
            record_event(LlmGenerationRequestEvent(llm="m", prompt=prompt, new_parts=[(t, 1, 0) for t in texts]))


def test_a_line_refers_only_to_its_own_trace_and_readers_share_the_messages(path):
    with checked_recording(path):
        for _ in range(2):
            with span("run"):
                Chat().talk(3)
    assert versions(path) == [1, 2, 2] * 2
    first, _, third = (event.prompt for event in requests_in(read_runs(path)[1].events))
    assert third.messages[1] is first.messages[1] and third.tools[0] is first.tools[0]


def test_a_conversation_past_the_policys_limits_is_whole(path):
    with recording(path, UNMASKED.derive(max_text=2000, max_values=30)), span("run"):
        (chat := Chat()).talk(10)
        record_event(LlmGenerationRequestEvent(llm="m", prompt="hi", new_parts=[("user", 1, 0)] * 2000))
    *_, last, sizes = requests_in(read_events(path))
    assert (last.prompt, sizes.new_parts) == (Prompt(chat.history[:-1], TOOLS), [["user", 1, 0]] * 2000)


def test_each_message_is_masked_once_and_not_kept_alive(path):
    class Counted:
        looks = 0

        def __repr__(self):
            Counted.looks += 1
            return "counted"

    with Recorder(path, REDACTED) as recorder:
        watched = weakref.ref(message := Message([Counted()]))
        for _ in range(3):
            recorder(LlmGenerationRequestEvent(llm="m", prompt=[message]))
        del message
        gc.collect()
        assert (Counted.looks, watched()) == (1, None)


def test_each_file_of_a_rotated_set_stands_alone(path, caplog):
    with checked_recording(path, max_bytes=15_000, backups=20), span("run"):
        Chat().talk(15)
    files = list(path.parent.iterdir())
    assert len(files) > 2 and all(versions(file)[:1] != [2] for file in files)
    assert 2 in versions(Path(f"{path}.{len(files) - 1}")) and not caplog.messages


@pytest.mark.parametrize("mishap", [Path.unlink, lambda path: path.write_text("")], ids=["deleted", "emptied"])
def test_a_file_that_was_taken_away_begins_afresh(path, mishap):
    with recording(path, UNMASKED), span("run"):
        (chat := Chat()).talk(2)
        mishap(path)
        chat.talk(2)
    assert versions(path) == [1, 2]


@pytest.mark.parametrize("room", [0, 40], ids=["lost", "torn"])
def test_no_line_refers_to_one_that_a_full_disk_took(path, room):
    _, most = limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with recording(path, UNMASKED) as recorder, span("run"):
        (chat := Chat()).talk(2)
        resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size + room, most))
        try:
            chat.talk()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        chat.talk(2)
    assert (recorder.dropped, versions(path)) == (2, [1, 2, 1, 2])
    assert requests_in(read_events(path))[-1].prompt == Prompt(chat.history[:-1], TOOLS)


def test_another_writers_torn_line_costs_no_message(path):
    with checked_recording(path), span("run"):
        chat = Chat()
        for _ in range(3):
            with path.open("a") as other:
                other.write('{"format_version":1,"text":"cut he')
            chat.talk()


def test_a_base_is_not_looked_for_behind_what_others_have_added_to_the_file(path):
    with checked_recording(path), span("run"), Recorder(path, UNMASKED) as other:
        chat = Chat()
        for megabytes in (0, 7, 21):
            for _ in range(megabytes):
                other(TextEvent(text="x" * 2**20))
            chat.talk()
    assert versions(path) == [1, 2, 1]


def test_a_file_that_is_cut_after_any_line_has_whole_prompts_up_to_there(path, caplog):
    with recording(path, UNMASKED), span("run"):
        Chat().talk(4)
    whole, lines = traced(read_events(path)), path.read_text().splitlines(keepends=True)
    for count in range(1, len(lines)):
        path.write_text("".join(lines[:count]))
        assert traced(read_events(path)) == whole[: count // 2]
    assert caplog.messages == []


@pytest.mark.parametrize("options", [{"only_on_error": True}, {"keep": lambda run: run.failed}], ids=" ".join)
def test_a_held_run_is_charged_for_each_message_once(path, options, drops):
    with checked_recording(path, buffer_bytes=100_000, **options), suppress(KeyError), span("run"):
        messages = []
        for number in range(30):
            messages.append(Message(f"{number} " * 300))
            llm_span("m", messages).start().end()
        raise KeyError
    assert (versions(path), drops) == ([1] + [2] * 29, [])


def test_a_held_run_that_lost_its_first_calls_has_whole_prompts(path):
    with recording(path, UNMASKED, only_on_error=True, buffer_bytes=30_000), suppress(KeyError), span("run"):
        (chat := Chat()).talk(25)
        raise KeyError
    assert versions(path)[0] == 1 and len(versions(path)) < 25
    assert requests_in(read_events(path))[-1].prompt == Prompt(chat.history[:-1], TOOLS)


def test_a_missing_line_is_a_visible_cut_that_keeps_the_other_messages_in_place(path, caplog):
    with recording(path, UNMASKED), span("run"):
        (chat := Chat()).talk(3)
    start, _first_request, *rest = path.read_text().splitlines(keepends=True)
    path.write_text("".join([start, *rest]))
    prompt = requests_in(read_events(path))[-1].prompt
    assert list(map(str, prompt.messages)) == [CUT, CUT, *(message["content"] for message in chat.history[2:-1])]
    assert prompt.tools == (Tool(CUT),)
    assert caplog.messages == [
        f"{path}, line 3: its request is cut, as an earlier line that it needs is not in this file"
    ]


def crafted(path, *lines):
    """Each line is its id, its base's id and its messages."""
    info = LlmGenerationRequestEvent(llm="m", prompt=["hi"]).to_tracing_info(False)
    records = (
        info | {"format_version": 2, "event_id": str(own), "based_on": str(base), "prompt": {"messages": messages}}
        for own, base, messages in lines
    )
    path.write_text("\n".join(map(json.dumps, records)))
    return read_events(path)


def test_a_circle_of_references_is_a_cut(path):
    first = [{"same": [0, 1]}]
    assert [str(event.prompt) for event in crafted(path, (1, 2, first), (2, 1, first), (3, 3, first))] == [CUT] * 3


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        (lambda number: [{"same": [0, 1]}], "line 2001: it ends a chain of over 2,000 references"),
        (lambda number: [{"same": [0, 2**number]}] * 2, "line 15: it refers to over 20,000 items"),
    ],
    ids=["deep", "doubling"],
)
def test_references_that_no_recorder_writes_are_refused(path, messages, cause):
    with pytest.raises(RecordingError, match=cause):
        list(crafted(path, *((number, number - 1, messages(min(number, 20))) for number in range(2100))))


@pytest.mark.parametrize("bounds", [[1, 0], [-1, 1], [0], "all", [0, 10**30], [0.5, 1]], ids=str)
def test_a_reference_that_is_no_range_costs_its_line(path, bounds, caplog):
    assert len(list(crafted(path, (1, 0, ["hi"]), (2, 1, [{"same": bounds}])))) == 1
    assert "skipped line 2: it has a reference that is no range" in caplog.text


def test_a_conversation_longer_than_the_longest_chain_is_whole(path):
    prompt = Prompt(["hi"])
    with Recorder(path, UNMASKED) as recorder:
        for _ in range(2003):
            recorder(LlmGenerationRequestEvent(llm="m", prompt=prompt))
    assert [event.prompt for event in read_events(path)] == [prompt] * 2003
    assert versions(path).count(1) == 2


@pytest.mark.parametrize(("flags", "expected"), [([], [1, 2, 2]), (["--standalone"], [1, 1, 1])])
def test_extract_keeps_a_run_whole(path, tmp_path, flags, expected):
    with recording(path, UNMASKED):
        for topic in ("trains", "boats"):
            with span("run", tags=[topic]):
                Chat(topic).talk(3)
    assert eventbus("extract", path, "--tag", "boats", "-o", case := tmp_path / "case", *flags).code == 0
    assert (versions(case), traced(read_events(case))) == (expected, traced(read_events(path))[3:])


def test_diff_finds_the_first_message_that_changed(tmp_path):
    for name in "ab":
        with recording(tmp_path / name, UNMASKED), span("run"):
            (chat := Chat()).talk(2)
            chat.history[3] = {"role": "user", "content": name}
            chat.talk()
    [pair] = json.loads(eventbus("diff", tmp_path / "a", tmp_path / "b", "--json").out)["pairs"]
    [change] = pair["changes"]
    assert change["content"] == [{"field": "prompt.messages[3].content", "old": "a", "new": "b"}]


def test_replies_that_say_the_same_are_no_difference(tmp_path):
    for name in "ab":
        with recording(tmp_path / name, UNMASKED), llm_span("m", "hi") as call:
            call.set_result(LlmCompletion("hello", response_id=name, provider_reply={"signature": name}))
    assert eventbus("diff", tmp_path / "a", tmp_path / "b", "--exit-code").code == 0


def tool_loop(tool="search", *, fails=()):
    """Three calls with no span around them. Those in `fails` time out, and the last is not tried again."""
    history = [{"role": "user", "content": "Find it."}]
    for number in range(3):
        if number in fails:
            with suppress(TimeoutError), llm_span("gpt-4o", history):
                raise TimeoutError
            if number == 2:
                return
        reply = Message("", "assistant", [ToolRequest(tool, {"page": number}, f"call_{number}")])
        with llm_span("gpt-4o", history) as call:
            call.set_result(LlmCompletion(reply, TokenUsage(10, 1)))
        history = [*history, reply, {"role": "tool", "content": "nothing", "tool_call_id": f"call_{number}"}]


def test_show_and_diff_have_the_tools_of_a_loop_with_no_span(tmp_path):
    for tool in ("search", "delete"):
        with recording(tmp_path / tool, UNMASKED):
            tool_loop(tool)
    rows = eventbus("show", tmp_path / "search").out.splitlines()[1:-1]
    assert [row.split("  ")[0] for row in rows] == ["✓ llm gpt-4o", "✓ tool search"] * 2 + ["✓ llm gpt-4o"]
    assert [row.endswith(" · inferred") for row in rows] == [False, True, False, True, False]
    for mode in ([], ["--behaviour"]):
        assert "2 added, 2 dropped" in eventbus("diff", tmp_path / "search", tmp_path / "delete", *mode).out


@pytest.mark.parametrize(("fails", "outcome"), [([1], "ok"), ([1, 2], "error")])
def test_a_conversation_with_no_span_ends_as_its_last_call_did(path, fails, outcome):
    with recording(path):
        tool_loop(fails=fails)
    [run] = read_runs(path)
    assert (run.outcome, run.failed) == (outcome, True)
    shown = eventbus("show", path, "--outcome", outcome).out
    *_, last_call = (row for row in shown.splitlines() if "llm gpt-4o  " in row)
    assert last_call.endswith("<- root cause") == (outcome == "error")


@pytest.mark.parametrize("options", [{"only_on_error": True}, {"keep": lambda run: run.failed}], ids=" ".join)
def test_a_conversation_with_no_span_that_fails_at_last_is_kept_from_its_beginning(path, options):
    with recording(path, **options):
        tool_loop("fine")
        tool_loop(fails=[2])
    [run] = read_runs(path)
    assert [one.name for one in run.spans] == ["gpt-4o", "search"] * 2 + ["gpt-4o"]


def test_version_2(caplog):
    [run] = read_runs(VERSION_2)
    *_, last = requests_in(run.events)
    assert (versions(VERSION_2), run.outcome, run.input_tokens, caplog.messages) == ([1, 2, 2], "ok", 30, [])
    assert [(message.role, str(message)) for message in last.prompt.messages] == [
        ("system", "Step 2."),
        ("user", "Find it."),
        *[("assistant", ""), ("tool", "nothing")] * 2,
    ]
    assert last.prompt.messages[-1].tool_result == ToolResult("nothing", "call_1")
    assert last.prompt.tools == (Tool("search"),)


def test_killed_processes_that_shared_a_file_and_a_trace_leave_whole_prompts():
    program = """
        import os
        from eventbus import UNMASKED, llm_span, register_event_listeners, span
        from eventbus.recording import Recorder, read_events

        with Recorder("run.jsonl", UNMASKED) as recorder, register_event_listeners([recorder]), span("run") as run:
            llm_span("m", ["before the fork"]).start().end()
            for name in "ab":
                if os.fork() == 0:
                    with register_event_listeners([recorder]), span(name, traceparent=run.span.traceparent):
                        for count in range(1, 30):
                            llm_span("m", ["before the fork", *(f"{name}{n}" for n in range(count))]).start().end()
                    os.kill(os.getpid(), 9)
            os.wait(), os.wait()
        prompts = [str(event.prompt) for event in read_events("run.jsonl") if hasattr(event, "prompt")]
        print(sorted(prompts), open("run.jsonl").read().count("based_on"))
    """
    histories = [[f"{name}{n}" for n in range(count)] for name in "ab" for count in range(1, 30)]
    prompts = sorted("\n".join(["before the fork", *history]) for history in [[], *histories])
    assert run_program(program) == f"{prompts} 58"
