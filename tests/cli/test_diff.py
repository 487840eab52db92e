import uuid
from contextlib import suppress

import pytest

from eventbus import (
    MASKED,
    UNMASKED,
    FeedbackEvent,
    LlmCompletion,
    Message,
    TokenUsage,
    ToolRequest,
    agent_span,
    conversation_span,
    llm_span,
    record_event,
    span,
    step_span,
    tool_span,
)
from tests.cli.commands import eventbus
from tests.recording.runs import ask, failing_run, good_run, recording


@pytest.fixture
def diff(tmp_path):
    def run(old, new, *arguments, masking=(MASKED, MASKED)):
        for name, work, policy in zip("ab", (old, new), masking, strict=True):
            with recording(tmp_path / name, policy), suppress(KeyError), agent_span("helper"):
                work()
        code, out, err = eventbus("diff", tmp_path / "a", tmp_path / "b", "--price", "gpt-4o=2,10", *arguments)
        assert (code, err) == (0, "")
        assert out.splitlines()[-1].startswith("time ")
        return out.splitlines()[3:-1]

    return run


def tool(name, arguments=None, result="done"):
    with tool_span(name, arguments) as call:
        call.set_result(result)


def tools(names):
    return lambda: [tool(name) for name in names]


def test_added_dropped_and_the_totals(diff):
    def new():
        ask(), tool("lookup"), ask(usage=(3000, 100)), ask()

    assert diff(lambda: (ask(), tool("search"), ask()), new) == [
        "  agent helper",
        "    llm gpt-4o",
        "-   tool search  <- first difference",
        "+   tool lookup",
        "~   llm gpt-4o  1,000 → 3,000 in · $0.003 → $0.007",
        "+   llm gpt-4o  $0.003",
        "",
        "first difference: tool search",
        "spans       2 added, 1 dropped, 1 changed",
        "outcome     ok",
        "tokens in   2,000 → 5,000  (+3,000, +150%)",
        "tokens out  200 → 300  (+100, +50%)",
        "cost        $0.006 → $0.013  (+$0.007, +117%)",
    ]


@pytest.mark.parametrize("masking", [(MASKED, MASKED), (UNMASKED, UNMASKED), (MASKED, UNMASKED)])
def test_ids_times_and_feedback_are_no_difference(diff, masking):
    def work():
        request = ToolRequest("search", {"query": "x"})
        with llm_span("gpt-4o", [Message("", "assistant", [request])]) as call:
            call.set_result(LlmCompletion(Message("", "assistant", [request]), TokenUsage(1, 1)))
        with step_span("node", {"messages": [{"type": "ai", "content": "hi", "id": str(uuid.uuid4())}]}):
            tool("search")

    lines = diff(work, lambda: (work(), record_event(FeedbackEvent(name="good"))), masking=masking)
    assert "no difference in spans, tokens or content" in lines


def test_a_failure_parts_where_it_began_and_not_in_the_spans_it_crossed(diff):
    def work(store):
        with span("outer"), tool_span("lookup"):
            store["key"]

    assert diff(lambda: work({"key": 1}), lambda: work({}))[:3] == [
        "~ agent helper  ok → failed (KeyError)",
        "~   outer  ok → failed (KeyError)",
        "~     tool lookup  ok → failed (KeyError)  <- first difference",
    ]


def test_changed_content_is_shown_where_it_differs_and_redacted(diff):
    def work(number, word, letter):
        tool("order", {"id": number})
        tool("read", result="x" * 5000 + word)
        tool("sign", {"note": "sk-" + letter * 48})

    lines = diff(lambda: work(7, "yes", "a"), lambda: work(8, "no\x1b", "b"), masking=(UNMASKED, UNMASKED))
    assert [line.strip() for line in lines[1:11]] == [
        "~   tool order  <- first difference",
        "tool_request.inputs.id:",
        "- 7",
        "+ 8",
        "~   tool read",
        "tool_result.output:",
        f'- …{"x" * 40}yes"',
        f'+ …{"x" * 40}no\\u001b"',
        "~   tool sign",
        "tool_request.inputs: differs in a part that is hidden",
    ]


def test_the_masked_policy_shows_no_content(diff):
    old, new = (lambda: tool("t", {"private": 1})), (lambda: tool("t", {"private": 2}))
    lines = diff(old, new, "--masking", "masked", masking=(UNMASKED, UNMASKED))
    assert "private" not in "".join(lines) and "first difference: tool t" in lines


def test_a_repeated_call_is_matched_by_its_arguments(diff):
    old, new = (lambda: [tool("t", {"n": n}) for n in (1, 2, 3)]), (lambda: [tool("t", {"n": n}) for n in (1, 3)])
    assert [line[0] for line in diff(old, new, masking=(UNMASKED, UNMASKED))[:4]] == [" ", " ", "-", " "]


def test_the_order_of_parallel_work_is_no_difference(diff):
    def parallel(names):
        return lambda: [block.end() for block in [tool_span(name).start() for name in names]]

    assert "spans       0 added, 0 dropped, 0 changed" in diff(parallel("abc"), parallel("cab"))


def test_the_order_of_other_work_is(diff):
    assert "~   tool c  moved  <- first difference" in diff(tools("abc"), tools("cab"))


def test_another_model_is_a_change_and_an_unknown_cost_has_no_difference(diff):
    lines = diff(ask, lambda: ask("home-made"))
    assert lines[1] == "~   llm gpt-4o → llm home-made  $0.003 → cost unknown  <- first difference"
    assert lines[-1] == "cost        $0.003 → cost unknown"


def test_long_runs(diff):
    assert "spans       1 added, 0 dropped, 0 changed" in diff(tools("ab" * 600), tools("c" + "ab" * 600))


def test_picking_two_runs(tmp_path):
    with recording(path := tmp_path / "run"):
        good, bad, _ = good_run(), failing_run(), good_run()
    out = eventbus("diff", path, "--trace", bad[:8].upper(), "--trace", good).out
    assert out.startswith(f"- trace {bad}") and "outcome     failed → ok" in out
    for arguments, code, message in [
        ([], 1, "found 3 runs; name two files"),
        (["--trace", good], 2, "--trace names 1"),
        (["--trace", good, "--trace", "zz"], 1, "starts with zz"),
        (["--trace", good, "--trace", ""], 1, "3 traces have an id"),
    ]:
        result = eventbus("diff", path, *arguments)
        assert result.code == code and message in result.err


def test_an_argument_named_like_an_id_is_content(diff):
    old, new = (lambda number=number: tool("transcript", {"call_id": number}) for number in (1, 2))
    assert "call_id" in "".join(diff(old, new, masking=(UNMASKED, UNMASKED)))


def test_a_conversations_id_is_no_difference(tmp_path):
    for name, chosen in (("a", "search"), ("b", "search"), ("c", "refund")):
        with recording(tmp_path / name, UNMASKED), conversation_span():
            tool(chosen)
    same, other = (eventbus("diff", tmp_path / "a", tmp_path / name, "--exit-code") for name in "bc")
    assert (same.code, other.code) == (0, 1)
    assert "first difference" not in same.out
