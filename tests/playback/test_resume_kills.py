"""A job is killed again and again. The server's ledger and the tool's own file show what happened twice."""

import collections
import os
import re
import signal
import traceback

import pytest

import eventbus as bus
from eventbus.listeners import RunStats
from eventbus.recording import ResumeError, read_events, resume
from tests.ledger import Reply
from tests.playback.jobs import STACKS, bills, by_hand

pytestmark = [
    pytest.mark.skipif(not hasattr(os, "fork"), reason="each attempt is a forked process"),
    pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning"),
    pytest.mark.timeout(300),  # the first test of a heavy library pays for its import
]
PLACES = ("in the model call", "after the reply", "in the tool", "after the tool")
FINISHED, KILLED, IN_DOUBT = 0, -signal.SIGKILL, 3


def die():
    os.kill(os.getpid(), signal.SIGKILL)


class Job:
    def __init__(self, ledger, folder, stack, stream, prompts):
        for module in STACKS[stack]:
            pytest.importorskip(module)
        self.ledger, self.path, self.effects = ledger, folder / "job.jsonl", folder / "paid.txt"
        self.run = lambda pay: stack(ledger.url, prompts, pay, stream)
        self.effects.touch()
        ledger.script = bills
        with bus.instrument(libraries="all"), bus.register_event_listeners([RunStats()]):
            self.run(self.tool(None))  # so that no attempt has anything left to import
        ledger.reset()
        self.effects.write_text("")

    def tool(self, kill_at):
        def pay(bill: int) -> dict:
            """Pay a bill."""
            if kill_at == ("in the tool", bill):
                die()
            with self.effects.open("a") as file:
                print(bill, file=file)
            return {"receipt": f"{bill} of process {os.getpid()}"}

        return pay

    def attempt(self, kill_at=None, **options):
        """Returns the exit status. `kill_at` is a place and a bill."""

        def serve(request):
            reply = bills(request)
            if reply.tool_calls and kill_at == ("in the model call", reply.tool_calls[0][1]["bill"]):
                os.kill(int(self.path.with_suffix(".pid").read_text()), signal.SIGKILL)
                return Reply(status=499)
            return reply

        def hear(event):
            if isinstance(event, bus.LlmGenerationResponseEvent):
                for call in event.completion.message.tool_requests:
                    if kill_at == ("after the reply", call.args["bill"]):
                        die()
            elif isinstance(event, bus.ToolExecutionResultEvent):
                bill = re.search(r"(\d+) of process", str(event.tool_result.content))
                if bill and kill_at == ("after the tool", int(bill[1])):
                    die()

        self.ledger.script = serve
        if child := os.fork():
            return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        status = 1
        try:
            self.path.with_suffix(".pid").write_text(str(os.getpid()))
            with resume(self.path, **options), bus.register_event_listeners([hear]):
                assert set(self.run(self.tool(kill_at))) == {"All paid."}
            status = FINISHED
        except BaseException as error:
            traceback.print_exc()
            status = IN_DOUBT if isinstance(error, ResumeError) and "rerun=['pay']" in str(error) else 1
        finally:
            os._exit(status)

    @property
    def paid(self):
        return sorted(map(int, self.effects.read_text().split()))

    @property
    def tokens_in_the_file(self):
        stats = RunStats()
        for event in read_events(self.path):
            stats(event)
        return stats.usage.input_tokens, stats.usage.output_tokens


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("stack", STACKS)
def test_each_call_is_paid_once_and_each_tool_runs_once(ledger, tmp_path, stack, stream):
    job = Job(ledger, tmp_path, stack, stream, ["Pay 10 from 0"])
    kills = [(place, bill) for bill in range(10) for place in PLACES]
    if (stack, stream) != (by_hand, False):
        kills = list(zip(PLACES, (0, 3, 6, 9), strict=True))
    rerun = []
    for place, bill in kills:
        assert job.attempt((place, bill), rerun=rerun) == KILLED
        assert job.paid == list(range(bill + (place == "after the tool")))
        if rerun := ["pay"] * (place == "in the tool"):
            assert (job.attempt(), job.paid) == (IN_DOUBT, list(range(bill)))
    assert (job.attempt(), job.attempt(), job.paid) == (FINISHED, FINISHED, list(range(10)))
    assert (ledger.calls, *job.tokens_in_the_file) == ledger.totals == (11, 110, 1100)


@pytest.mark.parametrize("stack", STACKS)
def test_agents_in_parallel_each_get_their_own(ledger, tmp_path, stack):
    job = Job(ledger, tmp_path, stack, True, [f"Pay 3 from {first}" for first in (10, 20, 30)])
    assert job.attempt(("after the tool", 21)) == KILLED
    # The other agents were anywhere in their work.
    events = list(read_events(job.path))
    ended = {event.span.span_id for event in events if isinstance(event, bus.EndSpanEvent)}
    unfinished = [
        event for event in events if isinstance(event, bus.StartSpanEvent) and event.span.span_id not in ended
    ]
    in_doubt = {event.tool_request.args["bill"] for event in unfinished if hasattr(event, "tool_request")}
    in_flight = sum(isinstance(event, bus.LlmGenerationRequestEvent) for event in unfinished)

    assert job.attempt(rerun=["pay"] if in_doubt else []) == FINISHED
    times_paid = collections.Counter(job.paid)
    assert list(times_paid) == [10, 11, 12, 20, 21, 22, 30, 31, 32]
    assert {bill for bill, times in times_paid.items() if times > 1} <= in_doubt
    assert 12 <= ledger.calls <= 12 + in_flight
