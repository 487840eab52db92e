import asyncio
import contextlib
import threading

import pytest

import eventbus as bus
from eventbus.agent import AgentExecutor, ScriptedModel
from eventbus.listeners import Guard, ToolDenied, ToolPolicy
from eventbus.recording import Recorder, read_runs
from tests.support import Heard


@bus.traced(kind="tool")
def refund(order=7):
    return "refunded"


@bus.traced(kind="tool", name="refund")
async def refund_async(order=7):
    return "refunded"


def outcome(policy, tool=refund):
    with bus.register_event_listeners([policy]):
        try:
            return tool()
        except ToolDenied as denial:
            return denial.reason


@pytest.mark.parametrize(
    ("rules", "runs"),
    [
        ({}, True),
        ({"allow": []}, False),
        ({"allow": "ref"}, False),
        ({"allow": ["x", "ref*"]}, True),
        ({"allow": "*", "deny": ["*fund"]}, False),
        ({"allow": ["x", lambda request: request.name == "refund"]}, True),
        ({"deny": lambda request: request.args.get("order") is None}, False),
        ({"confirm": {"ref*": lambda request: True}}, True),
        ({"confirm": {"ref*": lambda request: True, "*": lambda request: 1}}, False),
        ({"confirm": {"other": lambda request: False}}, True),
    ],
)
def test_who_may_run(rules, runs):
    assert (outcome(ToolPolicy(**rules)) == "refunded") == runs


@pytest.mark.parametrize("rule", [lambda request: {}["tenant"], lambda request: asyncio.sleep(0, False)])
def test_a_rule_with_a_bug_refuses(rule, failures):
    with pytest.raises(bus.RunStopped, match="ToolPolicy failed with"):
        outcome(ToolPolicy(allow=rule))
    assert len(failures) == 1


def test_a_guard_with_a_bug_fails_closed_and_a_plain_listener_open(failures):
    class Tenant(Guard):
        def __call__(self, event):
            raise KeyError("canary")

    with pytest.raises(bus.RunStopped, match=r"^Tenant failed with KeyError, so it refuses this$"):
        outcome(Tenant())
    assert outcome(bus.GenericEventListener(bus.StartSpanEvent, lambda event: {}["canary"])) == "refunded"
    assert len(failures) == 2


def test_an_async_listener_that_refuses_is_told_that_it_stopped_nothing(caplog, failures):
    async def too_late(event):
        raise bus.RunStopped

    async def main():
        async with bus.register_event_listeners([bus.GenericEventListener(bus.ToolExecutionStartEvent, too_late)]):
            return await refund_async()

    assert asyncio.run(main()) == "refunded"
    assert "too_late raised RunStopped, which STOPPED NOTHING" in caplog.text
    assert "ToolPolicy(confirm=" in caplog.text
    with pytest.raises(TypeError, match="cannot be async"):
        type("Late", (Guard,), {"__call__": too_late})


def by_its_annotation(order: str): ...
def by_its_parameters(order, amount): ...
@bus.traced(kind="tool")
def by_its_mark(order): ...


@pytest.mark.parametrize("argument", ["allow", "deny"])
@pytest.mark.parametrize("tool", [by_its_annotation, by_its_parameters, by_its_mark])
def test_a_tool_in_place_of_its_name_is_refused_and_not_run_as_a_test(argument, tool):
    with pytest.raises(TypeError, match=f"{argument} takes a tool's name"):
        ToolPolicy(**{argument: [tool]})


@pytest.mark.parametrize("rule", ["refund", lambda request: request.name == "refund"])
def test_a_models_own_spelling_of_a_name_gets_past_nothing(rule):
    def refund():
        raise AssertionError

    model = ScriptedModel([bus.ToolRequest(" refund "), "Sorry."])
    with bus.register_event_listeners([heard := Heard(), ToolPolicy(deny=rule)]):
        assert asyncio.run(AgentExecutor(model, [refund]).run("Refund me")).answer == "Sorry."
    assert [end.refused for end in heard.of(bus.ToolExecutionResultEvent)] == [True]


def test_approvals_wait_side_by_side_and_a_plain_one_leaves_the_loop_free():
    everyone_is_asking = threading.Barrier(3, timeout=30)

    def approve(request):
        everyone_is_asking.wait()
        return request.args["order"] == 1 or f"not {request.args['order']}"

    async def main():
        with bus.register_event_listeners([ToolPolicy(confirm={"refund": approve})]):
            return await asyncio.gather(*map(refund_async, range(3)), return_exceptions=True)

    assert [getattr(each, "reason", each) for each in asyncio.run(main())] == ["not 0", "refunded", "not 2"]


def test_a_caller_that_would_block_its_loop_is_denied_with_the_cause():
    async def main():
        return outcome(ToolPolicy(confirm={"refund": lambda request: True}))

    assert "without blocking the event loop" in asyncio.run(main())


def test_a_caller_that_is_cancelled_while_it_waits_stays_cancelled():
    async def main():
        with bus.register_event_listeners([heard, ToolPolicy(confirm={"refund": lambda request: asyncio.sleep(99)})]):
            await asyncio.wait_for(refund_async(), 0.05)

    heard = Heard()
    with pytest.raises(TimeoutError):
        asyncio.run(main())
    assert [end.outcome for end in heard.of(bus.EndSpanEvent)] == ["cancelled"] * 2


def test_nobody_is_asked_about_a_call_that_is_refused_anyway():
    with bus.register_event_listeners([ToolPolicy(deny="refund")]):
        assert outcome(ToolPolicy(confirm={"refund": pytest.fail})) == "a policy does not allow it"


@pytest.mark.parametrize(
    ("on_denial", "is_caught", "stopped_by"),
    [("tell", True, None), ("tell", False, "tool_policy"), ("stop", True, "tool_policy")],
)
def test_a_run_shows_as_stopped_only_if_the_denial_stopped_it(tmp_path, on_denial, is_caught, stopped_by):
    catching = contextlib.suppress(ToolDenied)

    def clerk():
        with (
            catching,
            bus.agent_span("clerk"),
            catching if is_caught else contextlib.nullcontext(),
            bus.step_span("step"),
        ):
            refund()

    policy = ToolPolicy(deny="refund", on_denial=on_denial)
    with Recorder(tmp_path / "r.jsonl") as recorder, bus.register_event_listeners([recorder, policy]):
        clerk()
    assert [run.stopped_by for run in read_runs(tmp_path / "r.jsonl")] == [stopped_by]


@pytest.mark.parametrize(
    "options",
    [
        {"deny": "delete_.*"},
        {"deny": ["a|b"]},
        {"allow": [""]},
        {"allow": 3},
        {"deny": asyncio.sleep},
        {"confirm": print},
        {"confirm": {"refund": True}},
        {"on_denial": "raise"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_bad_argument_is_a_clear_error(options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        ToolPolicy(**options)
