"""Each guard at home, with a job on each transport and under each masking."""

import pytest

import eventbus as bus
from eventbus import MASKED, REDACTED
from eventbus.cli import main
from eventbus.listeners import LoopDetected, LoopGuard, SecretFound, SecretGuard, ToolDenied, ToolPolicy
from eventbus.recording import Recorder, read_runs
from eventbus.workers import RedisTransport, invite, join

KEY = "sk-proj-" + "a1B2" * 10
INPUTS = MASKED.derive(reveal=["tool_request.inputs", "tool_result.output"])


@bus.traced(kind="tool")
def mail(to):
    return "sent"


def mail_all(*addresses):
    return [mail(to) for to in addresses]


def ask(text):
    with bus.llm_span("m", text):
        return "asked"


def in_an_agent(work, *args):
    with bus.agent_span("clerk"):
        return work(*args)


@pytest.fixture
def job(redis_server):
    """Runs work as a job over Redis, and gives its result or its refusal."""

    def run(masking, guard, work, *args):
        transport = RedisTransport(redis_server.client(), masking)
        with bus.register_event_listeners([guard]), bus.span("request"), join(invite(transport), transport):
            try:
                return work(*args)
            except bus.RunStopped as stop:
                return stop

    return run


@pytest.mark.parametrize(
    ("guard", "work", "refusal", "name"),
    [
        (ToolPolicy(confirm={"mail": lambda request: "closed"}), (mail, "ann"), ToolDenied, "tool_policy"),
        (LoopGuard(), (mail_all, *["ann"] * 4), LoopDetected, "loop_guard"),
        (SecretGuard(), (ask, KEY), SecretFound, "secret_guard"),
    ],
)
def test_a_refusal_comes_back_as_itself_and_shows_in_the_recording(tmp_path, capsys, guard, work, refusal, name):
    path = tmp_path / "run.jsonl"
    with (
        Recorder(path) as recorder,
        bus.register_event_listeners([recorder, guard]),
        bus.ProcessPoolExecutor(1) as pool,
    ):
        error = pool.submit(in_an_agent, *work).exception()

    assert type(error) is refusal
    assert [run.stopped_by for run in read_runs(path)] == [name]
    main(["show", str(path)])
    assert f"stopped by {name}" in capsys.readouterr().out


@pytest.mark.parametrize("on_denial", ["tell", "stop"])
def test_a_policy_of_names_needs_no_content_and_denies_only_that_tool(job, on_denial):
    def work():
        with pytest.raises(ToolDenied, match="'mail' was denied: a policy does not allow it") as caught:
            mail("ann")
        return caught.value.stops_run, ask("Still there?")

    assert job(MASKED, ToolPolicy(deny="mail", on_denial=on_denial), work) == (on_denial == "stop", "asked")


@pytest.mark.parametrize("masking", [MASKED, REDACTED, INPUTS])
@pytest.mark.parametrize("rule", ["deny", "confirm"])
def test_a_function_is_not_asked_about_arguments_that_it_cannot_see(job, drops, masking, rule):
    rules = {
        "deny": lambda each: "@rival" in str(each.args),
        "confirm": {"*": lambda each: "@rival" not in str(each.args)},
    }
    assert type(job(masking, ToolPolicy(**{rule: rules[rule]}), mail, "ann@rival.example")) is ToolDenied
    assert len(drops) == (masking is not INPUTS)
    assert (job(masking, ToolPolicy(**{rule: rules[rule]}), mail, "ann") == "sent") == (masking is not MASKED)


def test_an_approvals_reason_is_content(job):
    assert "canary" not in str(job(INPUTS, ToolPolicy(confirm={"mail": lambda request: "canary"}), mail, "ann"))


@pytest.mark.parametrize("masking", [MASKED, REDACTED])
def test_calls_that_only_look_alike_are_no_loop_and_are_reported(job, drops, masking):
    assert job(masking, LoopGuard(), mail_all, *(f"{name}@example.com" for name in "abcde")) == ["sent"] * 5
    assert len(drops) >= 5


def test_a_loop_is_found_in_what_the_transport_reveals(job):
    assert type(job(INPUTS, LoopGuard(), mail_all, *["ann"] * 4)) is LoopDetected


@pytest.mark.parametrize(
    ("masking", "text", "kind"),
    [(MASKED, "hello", "masked"), (REDACTED, KEY, "openai_key"), (REDACTED, "I am ann@example.com", None)],
)
def test_a_prompt_that_cannot_be_checked_is_not_sent(job, masking, text, kind):
    def embed():
        with bus.model_span("embeddings", "e", [text]):
            return "asked"

    assert [getattr(job(masking, SecretGuard(), *work), "kind", None) for work in ((ask, text), (embed,))] == [kind] * 2
