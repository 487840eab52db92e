"""`resume`: which requests and tool calls get what the file holds, and what stops a run."""

import asyncio
import collections
import concurrent.futures
import contextlib
import enum
import os
import threading

import pytest

import eventbus as bus
from eventbus.cli import main
from eventbus.listeners import Budget, BudgetExceeded, CostListener, Quota, RunStats, ToolDenied, ToolPolicy
from eventbus.recording import Recorder, ResumeError, read_events, resume
from eventbus.testing import capture_events, playback, scripted_models
from tests.ledger import Reply
from tests.playback.asking import agent, ask, client, embed, post
from tests.playback.jobs import bills
from tests.support import run_program


@pytest.fixture(scope="module", autouse=True)
def _patched_once():
    with bus.instrument(libraries="all"):
        yield


@pytest.fixture
def url(ledger, failures):
    ledger.script = lambda request: f"answer {len(ledger.requests)}"
    yield ledger.url
    assert failures == []


class Tool:
    """Notes each call that runs, and does what `outcome` says."""

    def __init__(self, outcome=lambda bill: {"paid": bill}, name="pay"):
        self.ran = []

        def run(bill):
            self.ran.append(bill)
            return outcome(bill)

        self.traced = bus.traced(run, kind="tool", name=name)

    def __call__(self, bill):
        return self.traced(bill)


def throw(error):
    raise error


def system(text):
    return {"role": "system", "content": text}


def picture(data):
    return {"role": "user", "content": [{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}]}


def said(response):
    return response.json()["choices"][0]["message"]["content"]


def test_an_edit_pays_only_from_there_and_the_earlier_wording_still_plays(url, ledger, path):
    def chat(seventh):
        turns = []
        with resume(path):
            for step in range(1, 11):
                turns.append(seventh if step == 7 else f"step {step}")
                turns.append({"role": "assistant", "content": ask(url, *turns)})
        return turns

    first, edited = chat("old"), chat("new")
    assert (ledger.calls, edited[:12]) == (14, first[:12])
    assert (chat("old"), chat("new"), ledger.calls) == (first, edited, 14)


@pytest.mark.parametrize(
    "send",
    [
        lambda url, n: post(url, "Hi", model=f"model-{n}"),
        lambda url, n: post(url, "Hi", temperature=n),
        lambda url, n: post(url, "Hi", logit_bias={"7": n}),
        lambda url, n: post(url, "Hi", previous_response_id=f"resp_{n}"),
        lambda url, n: post(url, "Hi", tools=[{"type": "function", "function": {"name": "f", "description": f"{n}"}}]),
        lambda url, n: post(url, picture(f"AAA{n}")),
        lambda url, n: post(url, f"It is 2026-01-0{n}"),
        lambda url, n: post(url, system(f"Refund at most {n}0 dollars"), "Hi"),
    ],
    ids=["model", "setting", "rare setting", "kept history", "tools", "media", "a user's date", "system"],
)
def test_a_request_that_differs_is_sent(url, path, send):
    answers = []
    for n in (1, 2, 1, 2):
        with resume(path):
            answers.append(said(send(url, n)))
    assert answers == ["answer 1", "answer 2"] * 2


def test_each_answer_is_given_once_however_the_request_is_labelled_or_streamed(url, path):
    with resume(path):
        post(url, "Hi", user="a", metadata={"attempt": 1})
    with resume(path):
        assert '"answer "' in post(url, "Hi", user="b", stream=True).text
        assert ask(url, "Hi") == "answer 2"


def test_what_counts_is_the_request_and_not_the_programs_account_of_it(url, ledger, path):
    @bus.traced(kind="llm")
    def summarise():
        return ask(url, document).upper() + "!"

    answers = []
    for document in "aab":  # noqa: B007
        with resume(path):
            answers.append(summarise())
    assert answers == ["ANSWER 1!", "ANSWER 1!", "ANSWER 2!"]


def test_a_failed_call_and_one_whose_reply_is_not_kept_are_sent_again(url, ledger, path):
    for status in (500, 200):
        ledger.script = lambda request: Reply(status=status) if "Hi" in request.text else Reply()  # noqa: B023
        with resume(path):
            assert (post(url, "Hi").status_code, embed(url, "a")) == (status, [[0.25, 0.5, 0.75]])
            post(url, "How sure?", logprobs=True)
    assert len(ledger.requests) == 6


def test_a_stamp_in_a_system_prompt_may_differ_but_takes_no_other_requests_answer(url, ledger, path):
    one, other, new = (system(f"Customer 0000000{n}-aaaa-4bbb-8ccc-123456789abc") for n in range(3))
    with resume(path):
        ask(url, one, "Hi")
        ledger.script, script = lambda request: Reply(status=500), ledger.script
        post(url, other, "Hi")
    ledger.script = script
    with resume(path):
        assert [ask(url, other, "Hi"), ask(url, one, "Hi")] == ["answer 3", "answer 1"]
    with resume(path):
        assert ask(url, new, "Hi") == "answer 1"


def test_a_replayed_call_is_free_and_says_so(url, ledger, path, tmp_path, capsys):
    quota, charges = Quota("tenant", tokens=10_000, store=tmp_path / "quota.db"), []
    for last in (2, 4):
        listeners = [Budget(llm_calls=2), quota, CostListener(charges.append), stats := RunStats()]
        with bus.register_event_listeners(listeners), resume(path), capture_events() as events:
            assert [ask(url, str(n)) for n in range(last)][-1] == f"answer {last}"
            with pytest.raises(BudgetExceeded):
                ask(url, "one too many")
    assert [end.replayed for end in events.of(bus.LlmGenerationResponseEvent)] == [True, True, None, None, None]
    assert (ledger.calls, len(charges), quota.spent.tokens, stats.usage.total_tokens) == (4, 4, 440, 220)
    assert main(["show", str(path)]) == 0 and capsys.readouterr().out.count("replayed") >= 2
    with playback(path):
        assert [ask(url, str(n)) for n in range(4)] == [f"answer {n}" for n in (1, 2, 3, 4)]


def test_a_resumed_block_leaves_other_requests_alone(url, path):
    def resumed():
        with resume(path):
            inside.set()
            done.wait(60)
            return ask(url, "Hi")

    inside, done = threading.Event(), threading.Event()
    with resume(path):
        ask(url, "Hi")
    with concurrent.futures.ThreadPoolExecutor() as pool:
        future = pool.submit(resumed)
        inside.wait(60)
        try:
            assert ask(url, "Hi") == "answer 2"
            assert client().post(f"{url}/v1/batches", json={"input_file_id": "f"}).status_code == 404
        finally:
            done.set()
    assert future.result() == "answer 1" and "answer 2" not in path.read_text()


def test_a_script_outside_answers_what_the_file_lacks(path):
    for script, expected in ((["one"], ["one"]), (["two"], ["one", "two"])):
        with scripted_models(script), resume(path):
            assert [ask("http://127.0.0.1:9", "Hi") for _ in expected] == expected


def test_a_tool_call_gives_its_result_once_even_after_the_run_has_gone_live(url, ledger, path):
    ledger.script, pay = bills, Tool()
    for prompt in ("Pay 3 from 0", "Kindly: Pay 4 from 0"):
        with resume(path):
            assert agent(url, prompt, {"pay": pay}) == "All paid."
    assert (pay.ran, ledger.calls) == ([0, 1, 2, 3], 9)
    with resume(path):
        assert [pay(0), pay(0)] == [{"paid": 0}] * 2
    assert pay.ran == [0, 1, 2, 3, 0]
    assert sum(isinstance(event, bus.ToolExecutionResultEvent) for event in read_events(path)) == 5


def test_an_argument_with_no_repr_of_its_own_does_not_make_a_call_new(path):
    pay, connections = Tool(lambda bill: "paid"), [object(), object()]
    for connection in connections:
        with resume(path):
            pay({"through": connection})
    assert len(pay.ran) == 1


def test_calls_inside_a_tool_are_its_own_until_it_runs_again(url, ledger, path):
    pay = Tool()
    batch = Tool(lambda bill: [pay(7), ask(url, "Hi")], "batch")
    with resume(path):
        first = batch(1)
    with resume(path):
        assert (batch(2), pay.ran, ledger.calls) == (first, [7], 1)
    with resume(path):
        assert (batch(1), batch.ran) == (first, [1, 2])
        assert (pay(7), ask(url, "Hi"), pay.ran) == ({"paid": 7}, "answer 2", [7, 7])


class Colour(enum.StrEnum):
    RED = "red"


class DeclinedError(Exception):
    def __init__(self, code, *, card):
        super().__init__(f"declined with {code}")
        self.card = card


@pytest.mark.parametrize(
    "error", [KeyError("tea"), FileNotFoundError(2, "No such file", "a.txt"), DeclinedError(51, card="visa")], ids=repr
)
def test_an_error_that_the_run_went_on_from_comes_back_as_it_was(url, path, error):
    pay = Tool(lambda bill: throw(error))
    for _ in range(2):
        with resume(path):
            with pytest.raises(type(error)) as caught:
                pay(1)
            ask(url, "It failed")
    again = caught.value
    assert (pay.ran, again is error, repr(again), str(again)) == ([1], False, repr(error), str(error))
    assert getattr(again, "card", None) == getattr(error, "card", None)


@pytest.mark.parametrize(
    ("outcome", "cause"),
    [
        (lambda bill: (1, 2), "returned a tuple"),
        (lambda bill: {1: "a"}, "returned a dict that is not plain JSON"),
        (lambda bill: [Colour.RED], "returned a list"),
        (lambda bill: {"n": collections.Counter("a")}, "returned a dict"),
        (lambda bill: b"bytes", "returned a bytes"),
        (lambda bill: throw(DeclinedError(51, card=object())), "raised a DeclinedError"),
        (lambda bill: throw(KeyboardInterrupt()), "began and never finished"),
    ],
)
def test_an_outcome_that_would_come_back_changed_stops_the_run_for_good(url, ledger, path, outcome, cause):
    def swallowing():
        with contextlib.suppress(Exception, KeyboardInterrupt):
            pay(1)
        ask(url, f"It has run {len(pay.ran)} times")

    pay = Tool(outcome)
    with resume(path):
        swallowing()
    with pytest.raises(ResumeError, match=rf"'pay'.*{cause}.*rerun=\['pay'\]"), resume(path):
        swallowing()
    assert (pay.ran, ledger.calls) == ([1], 1)
    with resume(path, rerun=["pay"]):
        swallowing()
    assert pay.ran == [1, 1]


@pytest.mark.parametrize("is_caught_inside", [False, True])
def test_the_error_that_ended_a_run_is_not_raised_again(url, path, is_caught_inside):
    pay = Tool(lambda bill: bill if len(pay.ran) != 2 else throw(ConnectionError("the bank is down")))

    def job():
        try:
            return [pay(1), pay(2)]
        except ConnectionError as error:
            if not is_caught_inside:
                ask(url, "Another agent went on")
                raise RuntimeError("the job failed") from error

    with contextlib.suppress(RuntimeError), resume(path):
        job()
    with pytest.raises(ResumeError, match=r"'pay'.*error that ended the run"), resume(path):
        job()
    for rerun in (["pay"], []):
        with resume(path, rerun=rerun):
            assert (job(), pay.ran) == ([1, 2], [1, 2, 2])


def test_a_caller_that_cannot_take_a_result_stops_the_run(path):
    ran = []

    @bus.traced(kind="tool")
    def lines():
        ran.append(1)
        yield "a"

    with resume(path):
        list(lines())
    with pytest.raises(ResumeError, match=r"'lines'.*cannot take a recorded result"), resume(path):
        list(lines())
    with resume(path, rerun=["lines"]):
        assert (list(lines()), ran) == (["a"], [1, 1])


@bus.traced(kind="tool")
def stamp(file):
    with open(file, "a") as stamped:
        stamped.write("x")


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_tool_in_another_process_does_not_run_twice(path, tmp_path):
    def job(**options):
        with resume(path, **options), concurrent.futures.ProcessPoolExecutor(1) as pool:
            pool.submit(stamp, str(tmp_path / "stamps")).exception()
        return (tmp_path / "stamps").read_text()

    assert job() == "x"
    with pytest.raises(ResumeError, match=r"'stamp'.*another process"):
        job()
    assert job(rerun=["stamp"]) == "xx"


def test_a_plain_function_is_stopped_before_it_can_run_again(url, ledger, path, caplog):
    ledger.script, ran = lambda request: "Done." if request.tool_results else Reply(tool_calls=[("wire", {})]), []

    def wire():
        ran.append(1)
        if len(ran) == 1:
            raise KeyboardInterrupt  # so no later request tells of this call

    with pytest.raises(KeyboardInterrupt), resume(path):
        agent(url, "Go", {"wire": wire})
    assert "will stop at the tool 'wire'" in caplog.text
    for prompt in ("Go", "Go, please"):
        with pytest.raises(ResumeError, match=r"'wire'.*@eventbus.traced"), resume(path):
            agent(url, prompt, {"wire": wire})
    with resume(path, rerun=["wire"]):
        assert (agent(url, "Go", {"wire": wire}), ran, ledger.calls) == ("Done.", [1, 1], 3)
    traced = bus.traced(wire, kind="tool")
    with pytest.raises(ResumeError, match=r"'wire'.*plain function"), resume(path):
        agent(url, "Go", {"wire": traced})
    assert ran == [1, 1]


def test_structured_output_through_a_forced_tool_is_replayed(url, ledger, path):
    ledger.script = lambda request: Reply(tool_calls=[("Person", {"name": "Ana"})])
    tool = {"type": "function", "function": {"name": "Person"}}
    for _ in range(2):
        with resume(path):
            assert "Ana" in post(url, "Who?", tools=[tool], tool_choice=tool).text
    assert ledger.calls == 1


def test_a_denied_call_runs_later_and_a_denial_uses_up_no_result(path):
    pay = Tool()
    for _ in range(2):
        with resume(path):
            with bus.register_event_listeners([ToolPolicy(deny="pay")]), pytest.raises(ToolDenied):
                pay(1)
            assert (pay(1), pay.ran) == ({"paid": 1}, [1])


def test_an_mcp_tool_runs_once(path):
    fastmcp = pytest.importorskip("mcp.server.fastmcp")
    from mcp.shared.memory import create_connected_server_and_client_session as connected

    server, ran = fastmcp.FastMCP("bank"), []
    server.add_tool(lambda bill: ran.append(bill) or "paid", "pay")

    async def call():
        with resume(path):
            async with connected(server._mcp_server) as session:
                return await session.call_tool("pay", {"bill": 7})

    assert asyncio.run(call()) == asyncio.run(call()) and ran == [7]


@pytest.mark.parametrize(
    ("masking", "cause"),
    [
        (bus.MASKED, "is masked"),
        (bus.REDACTED, "is redacted"),
        (bus.UNMASKED, "did not write it"),
        (None, "no recording"),
    ],
)
def test_a_file_that_is_not_its_own_is_refused_unchanged(url, path, tmp_path, masking, cause):
    with resume(own := tmp_path / "own.jsonl"):
        ask(url, "Mail ana@example.com")
    with Recorder(path, masking or bus.MASKED) as recorder, bus.register_event_listeners([recorder]):
        ask(url, "Hi") if masking is bus.UNMASKED else list(map(recorder, read_events(own)))
    if masking is None:
        path.write_text("name,amount\nana,7")
    path.chmod(0o644)
    before = path.read_bytes(), path.stat().st_mode, path.stat().st_mtime_ns
    with pytest.raises(ResumeError, match=cause), resume(path):
        pytest.fail("the block was entered")
    assert (path.read_bytes(), path.stat().st_mode, path.stat().st_mtime_ns) == before
    [digest] = [event.data["request_token"] for event in read_events(own) if isinstance(event, bus.CustomEvent)]
    assert digest not in path.read_text()


def test_its_own_file_is_private_whole_and_survives_a_torn_line(url, ledger, path):
    text = f"ana@example.com {bus.MASK} [REDACTED:email] [TRUNCATED: " + "x" * 9_000_000
    pay = Tool(lambda bill: text)
    path.touch(0o644)
    for bill in (1, 2):
        with resume(path):
            assert pay(1) == text and ask(url, f"bill {bill}") == f"answer {bill}"
        with path.open("a") as file:
            file.write('{"format_version":1,"event_ty')
    with resume(path):
        assert (ask(url, "bill 2"), pay.ran) == ("answer 2", [1])
    assert os.name != "posix" or path.stat().st_mode & 0o777 == 0o600


def test_a_file_that_has_lost_a_tools_start_is_refused(path):
    with resume(path):
        list(map(Tool(), (1, 2)))
    lines = path.read_text().splitlines(keepends=True)
    path.write_text("".join(lines[:2] + lines[3:]))
    with pytest.raises(ResumeError, match=r"damaged.*'pay'"), resume(path):
        pytest.fail("the block was entered")


def test_only_one_process_resumes_a_file(path):
    program = """
        import sys
        from eventbus.recording import ResumeError, resume
        try:
            with resume(sys.argv[1]):
                print("resumed")
        except ResumeError as error:
            print(error)
    """
    with resume(path):
        assert "being resumed already" in run_program(program, path)
    with resume(path), pytest.raises(ResumeError, match="being resumed already"), resume(path):
        pytest.fail("the block was entered")


def test_a_file_that_cannot_be_written_stops_the_run_before_a_tool(url, ledger, path):
    resource, pay = pytest.importorskip("resource"), Tool()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(ResumeError, match=r"could not be written.*too large"), resume(path):
        pay("x" * 100_000)  # more than any other file that this process writes meanwhile
        resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size + 50, limits[1]))
        try:
            with pytest.raises(ResumeError):
                pay(2)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        ask(url, "Hi")
    assert (len(pay.ran), ledger.calls) == (1, 0)
    with resume(path):
        assert pay(2) == {"paid": 2}


def test_bad_arguments_are_named(path, tmp_path):
    with pytest.raises(ValueError, match="list of tools' names"), resume(path, rerun="search"):
        pytest.fail("the block was entered")
    with pytest.raises(ResumeError, match="not a regular file"), resume(tmp_path):
        pytest.fail("the block was entered")
    assert not path.exists()
