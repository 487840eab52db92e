"""`diff` on files of several runs, by behaviour, and for scripts."""

import itertools
import json
from contextlib import suppress

import pytest

from eventbus import (
    MASKED,
    REDACTED,
    UNMASKED,
    LlmCompletion,
    TokenUsage,
    agent_span,
    llm_span,
    span,
    step_span,
    tool_span,
)
from tests.cli.commands import eventbus
from tests.recording.runs import recording


@pytest.fixture
def diff(tmp_path):
    numbers = itertools.count()

    def run(old, new, *arguments, masking=(UNMASKED, UNMASKED)):
        paths = [tmp_path / str(next(numbers)) for _ in range(2)]
        for path, work, policy in zip(paths, (old, new), masking, strict=True):
            with recording(path, policy):
                work()
        return eventbus("diff", *paths, "--price", "m=2,10", "--exit-code", *arguments)

    return run


def tool(name, arguments=None, result="done", fails=False):
    with suppress(KeyError), tool_span(name, arguments) as call:
        if fails:
            raise KeyError
        call.set_result(result)


def chat(question, system="Be brief.", model="m", tokens=1000):
    with llm_span(model, [{"role": "system", "content": system}, {"role": "user", "content": question}]) as call:
        call.set_result(LlmCompletion(f"{system} Yes.", TokenUsage(tokens, 100)))


def serve(question, tools=("find",), name="support", tags=()):
    with agent_span(name, {"question": question}, tags=tags):
        chat(question)
        for one in tools:
            tool(one, {"about": question})


def test_runs_are_paired_by_name_and_input_and_the_rest_are_listed(diff):
    def old():
        serve("parcel?"), serve("refund?"), serve("address?"), serve("price?")

    def new():
        serve("refund?", ["find", "refund"]), serve("price?", name="sales"), serve("parcel?")

    code, out, err = diff(old, new)
    changed, _, _, only_old, only_new, totals = (part.splitlines() for part in out.split("\n\n"))
    assert (code, err, changed[0]) == (1, "", "support  refund?")
    assert "+   tool refund  <- first difference" in out and "parcel" not in out
    assert [line.split("UTC  ")[-1] for line in only_old + only_new] == [
        *("only in the old file", "support  address?", "support  price?"),
        *("only in the new file", "sales  price?"),
    ]
    assert totals[0] == "runs        1 the same, 1 changed, 2 only old, 1 only new"
    assert totals[-1] == "cost        $0.012 → $0.009  (-$0.003, -25%)"


def test_the_exit_code_is_for_those_who_ask(diff, tmp_path):
    assert diff(lambda: (serve("a"), serve("b")), lambda: (serve("b"), serve("a"))).code == 0
    assert diff(lambda: (serve("a"), serve("b")), lambda: serve("a")).code == 1
    assert eventbus("diff", tmp_path / "2", tmp_path / "3").code == 0


def test_a_reworded_prompt_keeps_its_partner_and_is_no_change_in_behaviour(diff):
    def work(questions, **wording):
        for question in questions:
            with span("request"):
                chat(question, **wording)
                tool("find", {"about": question}, result=str(wording))

    old, new = lambda: work("ab"), lambda: work("ba", system="Be kind.", model="other", tokens=5)
    assert "0 the same, 2 changed, 0 only old" in diff(old, new).out
    assert diff(old, new, "--behaviour") == (0, "runs        2 the same, 0 changed, 0 only old, 0 only new\n", "")


def test_a_redacted_run_is_paired_with_its_unmasked_twin(diff):
    def work():
        serve("I am ada@example.com"), serve("hello")

    assert "0 only old, 0 only new" in diff(work, work, masking=(REDACTED, UNMASKED)).out


@pytest.mark.parametrize("masking", [(MASKED, MASKED), (MASKED, UNMASKED), (UNMASKED, MASKED)])
def test_masked_runs_are_paired_by_tags_and_order_and_it_says_so(diff, masking):
    def work(cases):
        return lambda: [serve("hi", [case], tags=[f"case:{case}"]) for case in cases]

    code, out, err = diff(work("ab"), work("ba"), "--behaviour", masking=masking)
    assert (code, out.split(",")[0]) == (1, "runs        2 the same") and "2 pairs by name and order" in out
    assert "arguments were not compared" in err


@pytest.mark.parametrize("mode", [["--behaviour"], []], ids=["behaviour", "whole"])
@pytest.mark.parametrize(
    ("masking", "old", "new"),
    [
        (MASKED, 5, 5000),
        (UNMASKED.derive(hide=["tool_request.inputs.what"]), 5, 5000),
        (REDACTED, "ada@example.com", "eve@example.com"),
        (UNMASKED.derive(max_text=100), "x" * 200 + "5", "x" * 200 + "9"),
    ],
    ids=["masked", "one key hidden", "redacted", "cut"],
)
def test_a_comparison_that_cannot_see_the_arguments_does_not_pass(diff, mode, masking, old, new):
    runs = in_agent(("refund", {"what": old})), in_agent(("refund", {"what": new}))
    code, out, err = diff(*runs, *mode, "--json", masking=(masking, masking))
    assert (code, json.loads(out)["differs"], json.loads(out)["arguments_hidden"]) == (1, False, True)
    assert err.startswith("eventbus: error: masked or redacted arguments were not compared")


def test_the_policy_that_the_error_suggests_lets_a_masked_run_pass(diff):
    policy = MASKED.derive(reveal=["tool_request.inputs"])
    five, more = (in_agent(("refund", {"to": "ada@example.com", "amount": amount})) for amount in (5, 5000))
    assert [diff(five, new, "--behaviour", masking=(policy, policy))[::2] for new in (five, more)] == [(0, ""), (1, "")]


def in_agent(*calls):
    def work():
        with agent_span("support"):
            for call in calls:
                tool(*call)

    return work


CHECK, PAY, FAILED_PAY = ("check", {"id": 1}), ("pay", {"id": 1}), ("pay", {"id": 1}, None, True)


@pytest.mark.parametrize(
    ("new", "line"),
    [
        ([CHECK], "- tool pay"),
        ([CHECK, PAY, PAY], "+ tool pay"),
        ([CHECK, ("pay", {"id": 2})], "~ tool pay"),
        ([CHECK, FAILED_PAY], "~ tool pay  ok → failed (KeyError)"),
        ([CHECK, FAILED_PAY, PAY], "+ tool pay  failed (KeyError)"),
        ([PAY, CHECK], "~ tool pay  moved"),
        ([("look", {"id": 1}), PAY], "- tool check"),
    ],
)
def test_what_is_a_change_in_behaviour(diff, new, line):
    code, out, _ = diff(in_agent(CHECK, PAY), in_agent(*new), "--behaviour")
    assert code == 1 and f"{line}  <- first difference" in out.splitlines()


def test_the_spans_around_a_tool_are_no_behaviour(diff):
    def new():
        with agent_span("renamed"), step_span("step"):
            tool(*CHECK), chat("sure?"), tool(*PAY)

    code, out, _ = diff(in_agent(CHECK, PAY), new, "--behaviour")
    assert code == 0 and "no difference in tools, arguments or outcomes" in out


def test_the_order_of_parallel_agents_is_no_behaviour(diff):
    def work(names):
        with agent_span("lead"):
            helpers = [agent_span("helper").start() for _ in names]
            for name, helper in zip(names, helpers, strict=True):
                with tool_span("search", {"for": name}, parent=helper.span):
                    pass
            for helper in helpers:
                helper.end()
            tool(*PAY)

    for order in itertools.permutations("abc"):
        assert diff(lambda: work("abc"), lambda order=order: work(order), "--behaviour").code == 0
    assert diff(lambda: work("abc"), lambda: work("cad"), "--behaviour").code == 1


def test_json(diff):
    def work(amount, letter, other):
        with agent_span("support", {"question": "refund?"}):
            chat("refund?")
            tool("pay", {"amount": amount})
            tool("sign", {"note": "sk-" + letter * 48})
        serve(other)

    code, out, _ = diff(lambda: work(5, "a", "x"), lambda: work(50, "b", "y"), "--json")
    report = json.loads(out)
    [pair], [only_old], [only_new] = report["pairs"], report["only_old"], report["only_new"]
    assert (code, report["differs"], pair["differs"], only_old["input"], only_new["input"]) == (1, True, True, "x", "y")
    assert (pair["new"]["name"], pair["new"]["cost"], pair["paired_by_order"]) == ("support", "0.003", False)
    assert [(one["change"], one["is_first"], one["new"]["name"], one["content"]) for one in pair["changes"]] == [
        ("changed", True, "pay", [{"field": "tool_request.inputs.amount", "old": 5, "new": 50}]),
        ("changed", False, "sign", [{"field": "tool_request.inputs"}]),
    ]
    assert "refund?" not in diff(lambda: work(5, "a", "x"), lambda: work(5, "a", "y"), "--json", "--masking=masked").out
