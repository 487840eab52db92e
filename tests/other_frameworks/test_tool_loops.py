"""Frameworks with no adapter: their tools are heard and guarded from their requests, with no option set.

Their pins conflict with the other libraries', so pytest enters this folder only when it is named. `.ci/floors` does.
"""

import contextlib
import gc

import pytest

import eventbus as bus
from eventbus.adapters import refusal_in
from eventbus.listeners import Budget, BudgetExceeded, LoopDetected, LoopGuard, ToolDenied, ToolPolicy
from eventbus.recording import ResumeError, resume
from eventbus.testing import PlaybackError, playback
from tests.adapters.run import Run
from tests.ledger import Reply
from tests.other_frameworks import frameworks

pytestmark = pytest.mark.timeout(300)
READ, DELETE = (Reply(tool_calls=[(name, {"path": "a.txt"})]) for name in ("read_file", "delete_file"))


class Clerk:
    """An agent with two tools. The model gives `replies` in turn, by the number of results that it has been sent."""

    def __init__(self, framework, ledger, is_traced, is_streamed):
        self.framework, self.ledger, self.is_traced, self.is_streamed = framework, ledger, is_traced, is_streamed
        self.ran = []

    def run(self, *replies):
        def read_file(path: str) -> str:
            """Read a file."""
            self.ran.append("read_file")
            return "old notes"

        def delete_file(path: str) -> str:
            """Delete a file."""
            self.ran.append("delete_file")
            return "deleted"

        self.ledger.script = lambda request: [*replies, "Done."][min(len(request.tool_results), len(replies))]
        tools = [bus.traced(tool, kind="tool") if self.is_traced else tool for tool in (read_file, delete_file)]
        return self.framework(self.ledger.url, tools, self.is_streamed)

    def refusal_of(self, *replies):
        """A framework may raise an error of its own around the refusal."""
        with pytest.raises(Exception) as raised:
            self.run(*replies)
        return refusal_in(raised.value)


@pytest.fixture(params=["crewai", "strands", "llama_index"])
def framework(request):
    pytest.importorskip(request.param)
    return getattr(frameworks, request.param)


@pytest.fixture(params=["plain-whole", "plain-streamed", "traced-whole", "traced-streamed"])
def clerk(request, framework, ledger, failures):
    gc.collect()  # while an earlier test's traced tool lives, a plain one of its name is taken for it
    with bus.instrument():
        yield Clerk(framework, ledger, "traced" in request.param, "streamed" in request.param)
    assert not failures


def test_each_tool_is_heard_once_and_the_task_is_one_run(clerk, ledger):
    with Run().listening() as run:
        assert clerk.run(READ, DELETE) == "Done."

    starts, ends = run.of(bus.ToolExecutionStartEvent), run.of(bus.ToolExecutionResultEvent)
    assert [(start.tool.name, start.tool_request.args) for start in starts] == [*READ.tool_calls, *DELETE.tool_calls]
    assert ["old notes" in str(ends[0].tool_result.content), "deleted" in str(ends[1].tool_result.content)] == [
        True
    ] * 2
    assert {bool(start.inferred) for start in starts} == {not clerk.is_traced}
    assert (run.stats.tool_calls.total, run.stats.llm_calls.total) == (2, ledger.calls)
    assert len({event.span.trace_id for event in run.of(bus.LlmGenerationRequestEvent)}) == 1
    run.assert_each_span_ended_once()


def test_a_denied_tool_never_runs_and_only_a_traced_one_lets_the_model_be_told(clerk, ledger):
    with Run().listening(ToolPolicy(deny="delete_*")):
        if clerk.is_traced:
            assert clerk.run(READ, DELETE) == "Done."
            assert "was denied" in ledger.requests[-1].text
        else:
            assert isinstance(clerk.refusal_of(READ, DELETE), ToolDenied)
    assert (clerk.ran, ledger.calls) == (["read_file"], 3 if clerk.is_traced else 2)


@pytest.mark.parametrize("is_approved", [True, False], ids=["yes", "no"])
def test_confirm_asks_once_and_a_denial_can_stop_the_run(clerk, ledger, is_approved):
    asked = []
    policy = ToolPolicy(confirm={"delete_file": lambda call: asked.append(call.args) or is_approved}, on_denial="stop")
    with Run().listening(policy) as run:
        assert clerk.run(DELETE) == "Done." if is_approved else isinstance(clerk.refusal_of(DELETE), ToolDenied)

    assert (asked, clerk.ran, ledger.calls) == ([{"path": "a.txt"}], ["delete_file"] * is_approved, 1 + is_approved)
    assert run.stats.llm_calls.total == ledger.calls


def test_a_loop_is_stopped(clerk, ledger):
    with Run().listening(LoopGuard()):
        assert isinstance(clerk.refusal_of(*[READ] * 12), LoopDetected)
    assert ledger.calls == 4


def test_a_budget_stops_the_run(clerk, ledger):
    with Run().listening(Budget(llm_calls=1)):
        assert isinstance(clerk.refusal_of(READ, DELETE), BudgetExceeded)
    assert ledger.calls == 1


def test_no_tool_runs_again_in_a_resumed_or_a_played_run(clerk, ledger, tmp_path):
    with resume(path := tmp_path / "job.jsonl"):
        clerk.run(DELETE)
    for block, stop in ((resume(path), ResumeError), (playback(path, tools="recorded"), PlaybackError)):
        with contextlib.nullcontext() if clerk.is_traced else pytest.raises(stop, match="'delete_file'"), block:
            assert clerk.run(DELETE) == "Done."
    assert (clerk.ran, ledger.calls) == (["delete_file"], 2)
