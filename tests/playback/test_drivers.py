"""Every driver of the shared scenarios runs from a script and from its own recording, and sends nothing."""

import contextlib
import functools

import pytest

import eventbus as bus
from eventbus.testing import playback, scripted_models
from tests.adapters.driver import ANSWER, WEATHER, all_drivers, lookup
from tests.adapters.run import Run

# The first test of a heavy library pays for its import.
pytestmark = pytest.mark.timeout(300)


def for_drivers(having=None):
    chosen = {name: driver for name, driver in all_drivers().items() if having not in driver.lacks}
    return pytest.mark.parametrize("driver", chosen.values(), ids=chosen, indirect=True)


@pytest.fixture
def driver(request, failures):
    for module in request.param.needs:
        pytest.importorskip(module)
    with contextlib.closing(request.param()) as driver:
        yield driver
    assert not failures


def as_item(reply):
    requests = [bus.ToolRequest(name, args) for name, args in reply.tool_calls]
    if requests and reply.content:
        return bus.LlmCompletion(bus.Message(reply.content, "assistant", requests), bus.TokenUsage(10, 100))
    return requests or reply.content


@for_drivers()
def test_the_story_runs_from_its_recording_and_from_a_script(driver, ledger, recording, path):
    replies = []
    ledger.script = lambda request: replies.append(driver.story(request)) or replies[-1]
    with recording():
        driver.tell(ledger.url)
    live = ledger.totals
    ledger.reset()
    for block in (
        playback(path),
        playback(path, match="order"),
        scripted_models(list(map(as_item, replies)), usage=bus.TokenUsage(10, 100)),
    ):
        with block, Run().listening() as run:
            assert driver.tell(ledger.url) == ANSWER
        assert (run.totals, run.stats.calls_missing_usage, ledger.requests) == (live, 0, [])
        run.assert_each_span_ended_once()


@for_drivers("streams")
def test_a_stream_runs_from_its_recording_and_from_a_script(driver, ledger, recording, path):
    ledger.script = lambda request: driver.answer(ANSWER)
    with recording():
        text = "".join(driver.read(ledger.url))
    ledger.reset()
    for block in (playback(path), scripted_models([as_item(driver.answer(ANSWER))], usage=bus.TokenUsage(10, 100))):
        with block, Run().listening() as run:
            pieces = driver.read(ledger.url)
        assert (
            "".join(pieces) == text == "".join(each.chunk for each in run.of(bus.ConversationMessageStreamChunkEvent))
        )
        assert (len(pieces) > 1, run.totals, ledger.requests) == (True, (1, 10, 100), [])


@for_drivers("tools")
def test_a_recorded_tool_does_not_run(driver, ledger, recording, path):
    ran = []

    @functools.wraps(lookup)
    def counted(city):
        ran.append(city)
        return lookup(city)

    ledger.script = driver.story
    with recording():
        driver.tell(ledger.url, lookup=counted)
    ledger.reset()
    for tools, calls in ((["lookup"], driver.calls_in_story), ("recorded", min(driver.calls_in_story, 3))):
        with playback(path, tools=tools), Run().listening() as run:
            assert driver.tell(ledger.url, lookup=counted) == ANSWER
        assert [end.tool_result.content for end in run.lookups(bus.ToolExecutionResultEvent)] == [WEATHER]
        assert (len(ran), ledger.requests) == (1, []) and run.stats.llm_calls.total >= calls


@pytest.mark.parametrize("driver", [all_drivers()["pydantic_ai.StreamedOverGoogle"]], indirect=True)
def test_an_sdks_earlier_loop_does_not_hide_which_tools_a_framework_gives_spans(driver, ledger, recording, path):
    from google.genai import _extra_utils, types

    ledger.script = driver.story
    with recording():
        driver.tell(ledger.url)
    with bus.instrument(libraries=["google-genai"]), playback(path, tools="recorded"):
        # The functions of an automatic calling loop that has ended, which a traceback or a cycle may keep alive.
        uncollected = _extra_utils.get_function_map(types.GenerateContentConfig(tools=[lookup]))
        assert (driver.tell(ledger.url), list(uncollected)) == (ANSWER, ["lookup"])
