"""`eventbus run` on programs that have never heard of us, against a server that keeps its own ledger."""

import os
import signal
import socket
import subprocess
import sys
import tempfile
import textwrap
from decimal import Decimal
from pathlib import Path

import pytest

from eventbus.recording import read_runs
from tests.cli.commands import Result, eventbus, start
from tests.ledger import Reply

requests = pytest.importorskip("requests")

ROOT = str(Path(__file__).parents[2])
# Each call is 10 tokens in and 100 out, which at this price is a dollar.
OPTIONS = ["--record", "run.jsonl", "--price", "m=0,10000"]
CLIENT = """
import os, requests

def ask(_=None):
    body = {"model": "m", "messages": [{"role": "user", "content": "hush"}]}
    return requests.post(os.environ["URL"] + "/v1/chat/completions", json=body).status_code
"""


@pytest.fixture
def temporary():
    """The program's TMPDIR. A socket's path there must be short, and one under `tmp_path` may not be."""
    with tempfile.TemporaryDirectory() as folder:
        yield folder


@pytest.fixture
def launch(ledger, tmp_path, temporary):
    def launch(source, *arguments, bare=False, **options):
        (tmp_path / "client.py").write_text(CLIENT)
        (tmp_path / "app.py").write_text(textwrap.dedent(source))
        environment = {**os.environ, "URL": ledger.url, "PYTHONPATH": ROOT, "TMPDIR": temporary}
        options |= {"cwd": tmp_path, "env": environment, "text": True, "stdin": subprocess.PIPE}
        if bare:
            return subprocess.Popen([sys.executable, *arguments], stdout=-1, stderr=-1, **options)
        return start("run", *arguments, **options)

    return launch


def finish(process, given=""):
    try:
        out, err = process.communicate(given, timeout=100)
    finally:
        process.kill()
    return Result(process.returncode, out, err)


def recorded_cost(folder):
    return sum(run.cost or 0 for run in read_runs(folder / "run.jsonl"))


@pytest.mark.parametrize(
    ("program", "ending", "outcome", "status"),
    [
        (["app.py"], "", "ok", "exit status 0"),
        (["-m", "app"], "raise SystemExit(7)", "error", "exit status 7"),
        (["app.py"], "raise KeyError('crash')", "error", "exit status 1"),
        (["-m", "app"], "os.kill(os.getpid(), signal.SIGINT); signal.pause()", "cancelled", "killed by SIGINT"),
        (["app.py"], "sys.stdout.flush(); os.kill(os.getpid(), signal.SIGKILL)", "error", "killed by SIGKILL"),
    ],
)
def test_the_program_is_as_without_us_and_is_one_run(program, ending, outcome, status, launch, tmp_path, temporary):
    source = f"""
        import os, signal, sys, client
        signal.signal(signal.SIGINT, signal.default_int_handler)
        print(__name__, sys.argv, sys.path, input(), client.ask(), client.ask())
        {ending}
    """
    program = [*program, "--pr", "-m", "--", "--record"]
    bare = finish(launch(source, *program, bare=True), "typed")
    observed = finish(launch(source, *OPTIONS, *program), "typed")
    theirs, _, ours = observed.err.partition("eventbus: totals")
    assert (observed.code, observed.out, theirs) == bare
    assert ("220 = 20 in, 200 out" in ours, "The largest part is output" in ours) == (True, True)
    [run] = read_runs(tmp_path / "run.jsonl")
    assert (run.name in program, run.cost, run.outcome, run.events[-1].execution_status) == (True, 2, outcome, status)
    assert ("KeyError" in ours, "KeyError" in eventbus("show", tmp_path / "run.jsonl").out) == ("Key" in ending,) * 2
    assert "hush" not in (tmp_path / "run.jsonl").read_text()
    assert not os.listdir(temporary)


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_a_signal_ends_the_program_and_leaves_only_the_recording(how, launch, tmp_path, temporary):
    process = launch("import client; print(client.ask(), flush=True); input()", *OPTIONS, "--budget", "9", "app.py")
    assert process.stdout.readline() == "200\n"
    process.send_signal(how)
    assert (process.stdout.read(), finish(process).code, recorded_cost(tmp_path)) == ("", -how, 1)
    assert not os.listdir(temporary)


def test_a_signal_arrives_once_whether_it_is_sent_to_the_command_or_to_its_group(launch):
    source = """
        import signal, threading, client
        client.ask()
        signal.pthread_sigmask(signal.SIG_BLOCK, wanted := [signal.SIGINT, signal.SIGTERM])
        [thread.join() for thread in threading.enumerate() if thread is not threading.current_thread()]
        print(flush=True)
        for _ in range(3):
            print(signal.sigwait(wanted).name, flush=True)
    """
    process = launch(source, *OPTIONS, "--budget", "9", "app.py", start_new_session=True)
    process.stdout.readline()
    for send, number in [(os.killpg, signal.SIGINT), (os.kill, signal.SIGTERM), (os.kill, signal.SIGTERM)]:
        send(process.pid, number)
        assert process.stdout.readline().strip() == number.name
    assert finish(process).code == 0


def test_a_server_has_a_run_for_each_request_and_a_page_once_it_is_stopped(launch, tmp_path):
    pytest.importorskip("uvicorn")
    source = """
        import client, eventbus.integrations.asgi

        async def answer(scope, receive, send):
            await send({"type": "http.response.start", "status": client.ask()})
            await send({"type": "http.response.body"})

        app = eventbus.integrations.asgi.EventBusMiddleware(answer, lambda scope: [])
    """
    with socket.create_server(("127.0.0.1", 0)) as port:
        serve = ["-m", "uvicorn", "app:app", "--lifespan=off", f"--fd={port.fileno()}"]
        process = launch(source, *OPTIONS, "--view", *serve, pass_fds=[port.fileno()])
        for _ in range(2):
            assert requests.get(f"http://127.0.0.1:{port.getsockname()[1]}", timeout=100).ok
    process.terminate()
    assert "LLM calls    2\n" in finish(process).err and (tmp_path / "trace.html").exists()
    assert sorted(run.cost or 0 for run in read_runs(tmp_path / "run.jsonl")) == [0, 1, 1]


def test_a_daemons_files_are_its_own_and_its_children_are_still_guarded(launch, ledger, tmp_path):
    source = """
        import os, subprocess, sys, client
        client.ask()
        os.closerange(3, 200)
        files = [open(f"own{number}", "w") for number in range(20)]
        client.ask()
        print([subprocess.run([sys.executable, "-c", "import client; client.ask()"]).returncode for _ in range(2)])
        if not os.fork():
            os._exit([os.fstat(file.fileno()) for file in files] and 0)
        print(os.wait()[1], {os.fstat(file.fileno()).st_size for file in files})
    """
    code, out, _ = finish(launch(source, *OPTIONS, "--budget", "3", "app.py"))
    assert (code, out, ledger.calls, recorded_cost(tmp_path)) == (0, "[0, 1]\n0 {0}\n", 3, 3)


def test_the_run_and_its_budget_go_on_after_an_exec(launch, ledger, tmp_path):
    source = """
        import os, sys, client
        client.ask()
        own = {name: os.environ[name] for name in ("URL", "PYTHONPATH")}
        command = [sys.executable, *sys.argv, "again"]
        os.execve(sys.executable, command, own) if sys.argv[1:] else os.execv(sys.executable, command)
    """
    code, _, err = finish(launch(source, *OPTIONS, "--budget", "3", "app.py"))
    [run] = read_runs(tmp_path / "run.jsonl")
    assert (code, ledger.calls, run.cost, run.stopped_by, "1 refused" in err) == (1, 3, 3, "budget:cost", True)


def test_greenlets_and_a_child_of_a_program_that_gevent_patches_are_in_the_budget(launch, ledger):
    pytest.importorskip("gevent")
    source = """
        from gevent import monkey; monkey.patch_all()
        import gevent, subprocess, sys, client
        gevent.joinall([gevent.spawn(client.ask) for _ in range(2)])
        print(subprocess.run([sys.executable, "-c", "import client; client.ask(); client.ask()"]).returncode)
    """
    _, out, err = finish(launch(source, *OPTIONS, "--budget", "3", "app.py"))
    assert (out, ledger.calls, "3, and 1 refused" in err, "lost" in err) == ("1\n", 3, True, False)


def test_a_program_that_would_retry_for_ever_is_interrupted(launch, ledger):
    source = """
        import contextlib, signal, client
        signal.signal(signal.SIGINT, signal.default_int_handler)
        while True:
            with contextlib.suppress(Exception):
                client.ask()
    """
    code, _, err = finish(launch(source, *OPTIONS, "--budget", "1", "app.py"))
    assert (code, ledger.calls, "refused 5 calls in a row" in err) == (-signal.SIGINT, 1, True)


def test_the_users_own_listeners_hear_and_guard_a_command_on_the_path(launch, ledger, tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(
        "from eventbus.listeners import ToolPolicy\n"
        "ALL = [ToolPolicy(deny=['mail']), lambda event: print(type(event).__name__[:4], end=' ')]"
    )
    (tool := tmp_path / "bin" / "chat").parent.mkdir()
    tool.write_text(f"#!{sys.executable} -E\nimport sys; sys.path.append('.'); import client; client.ask()")
    tool.chmod(0o700)
    monkeypatch.setenv("PATH", f"{tool.parent}{os.pathsep}{os.environ['PATH']}")
    ledger.script = lambda request: Reply(tool_calls=[("mail", {})])
    code, out, err = finish(launch("", "--listeners", "mine:ALL", "chat"))
    assert (code, sorted(out.split()), "ToolDenied" in err) == (1, sorted(["Flow", "LlmG", "Tool"] * 2), True)
    code, _, err = finish(launch("", "--listeners", "mine:NONE", "chat"))
    assert (code, err.count("\n"), "has no attribute 'NONE'" in err, ledger.calls) == (1, 1, True, 1)


def test_a_resumed_program_pays_only_for_what_is_new(launch, ledger):
    source = "import sys, client; [client.ask() for _ in sys.argv]"
    for arguments in ([], ["more"]):
        assert finish(launch(source, "--resume", "job.jsonl", "app.py", *arguments)).code == 0
    assert ledger.calls == 2


EVERYWHERE = """
    import concurrent.futures, multiprocessing, multiprocessing.pool, os, subprocess, sys, threading
    from client import ask

    if __name__ == "__main__":
        threading.Thread(target=ask).start()
        multiprocessing.pool.ThreadPool(2).map(ask, range(2))
        for method in ("fork", "spawn", "forkserver"):
            with multiprocessing.get_context(method).Pool(1) as pool:
                pool.map(ask, range(2))
        child = [sys.executable, "-c", "import client; client.ask()"]
        subprocess.run(child, check=True)
        subprocess.run(child, check=True, env={name: os.environ[name] for name in ["URL"]} | {"PYTHONPATH": %r})
        subprocess.run([sys.executable, "-c", f"import subprocess; subprocess.run({child})"], check=True)
        multiprocessing.get_context("spawn").Process(target=ask).start()
"""


def test_threads_and_children_are_in_the_totals(launch, ledger, tmp_path):
    code, _, err = finish(launch(EVERYWHERE % ROOT, *OPTIONS, "app.py"))
    assert (code, ledger.calls, recorded_cost(tmp_path)) == (0, 13, 13), err
    assert "LLM calls    13\n" in err
    assert err.count("eventbus: totals") == 1
    assert "lost" not in err


def test_children_share_the_budget(launch, ledger):
    source = """
        import subprocess, sys, client
        client.ask()
        print([subprocess.run([sys.executable, "-c", "import client; client.ask()"]).returncode for _ in range(2)])
        client.ask()
    """
    code, out, err = finish(launch(source, *OPTIONS, "--budget", "2", "app.py"))
    assert (code, out, ledger.calls) == (1, "[0, 1]\n", 2)
    assert "2, and 2 refused" in err
    assert "the budget of $2 was reached" in err


def test_a_program_with_listeners_and_a_pool_of_its_own_is_counted_once(launch, tmp_path):
    source = """
        import client, eventbus, eventbus.listeners
        with eventbus.register_event_listeners([stats := eventbus.listeners.RunStats()]), eventbus.span("job"):
            with eventbus.ProcessPoolExecutor(1) as pool:
                pool.submit(client.ask).result()
            client.ask()
        print(stats.llm_calls.total)
    """
    _, out, err = finish(launch(source, *OPTIONS, "app.py"))
    assert (out, [run.cost for run in read_runs(tmp_path / "run.jsonl")]) == ("2\n", [2])
    assert "LLM calls    2\n" in err


def test_a_run_inside_a_run_is_in_both(launch, ledger):
    source = """
        import subprocess, sys, client
        client.ask()
        if not sys.argv[1:]:
            subprocess.run([sys.executable, "-m", "eventbus", "run", "app.py", "inner"])
    """
    _, inner, outer = finish(launch(source, "app.py")).err.split("eventbus: totals")
    assert "LLM calls    1\n" in inner
    assert "LLM calls    2\n" in outer


def test_children_that_go_unheard_are_named(launch):
    source = """
        import subprocess, sys
        subprocess.run([sys.executable, "-I", "-c", "pass"], check=True)
        os_kill = "import eventbus, os; eventbus.llm_span('m', 'hi').start(); os._exit(9)"
        subprocess.run([sys.executable, "-c", os_kill])
        open("eventbus.py", "w").close()
        subprocess.run([sys.executable, "-c", "print('started')"], env={"PYTHONPATH": "."}, check=True)
    """
    code, out, err = finish(launch(source, "app.py"))
    assert (code, out) == (0, "started\n")
    for gap in ("was started with -I", "cannot load this version of eventbus", "1 job, whose calls may be missing"):
        assert gap in err


def test_it_prints_and_views_under_the_masking_that_is_asked_for(launch, tmp_path):
    _, out, err = finish(launch("import client; client.ask()", "--print", "--view", "--masking=redacted", "app.py"))
    assert (out, "hush" in err, "wrote 1 run" in err) == ("", True, True)
    assert "hush" in (tmp_path / "trace.html").read_text()
    assert "the cost lacks m: use --price" in err


@pytest.mark.parametrize("where", ["program", "child"])
def test_an_sdks_stream_is_recorded_with_its_first_chunk(where, launch, ledger, tmp_path):
    pytest.importorskip("openai")
    ledger.script = lambda request: Reply("one two three")
    source = """
        import os, sys
        if sys.argv[1] == "child" and os.fork():
            sys.exit(os.wait()[1])
        import openai
        create = openai.OpenAI(base_url=os.environ["URL"] + "/v1", api_key="none").chat.completions.create
        list(create(model="m", messages=[], stream=True, stream_options={"include_usage": True}))
    """
    assert finish(launch(source, *OPTIONS, "app.py", where)).code == 0
    [run] = read_runs(tmp_path / "run.jsonl")
    assert (len(run.events), run.events[-2].chunk_count, run.cost) == (5, 3, Decimal(1))


def test_with_no_call_it_says_what_to_check(launch):
    code, _, err = finish(launch("pass", "app.py"))
    assert (code, err.startswith("eventbus: no model call was heard."), "eventbus doctor" in err) == (0, True, True)


def test_the_installations_own_start_up_module_still_runs(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("WHOSE = 'theirs'")
    (tmp_path / "app.py").write_text("import sitecustomize; print(sitecustomize.WHOSE)")
    environment = {**os.environ, "PYTHONPATH": f"{ROOT}{os.pathsep}{tmp_path}"}
    assert finish(start("run", tmp_path / "app.py", env=environment, text=True)).out == "theirs\n"


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ([], 2, "name a script or a module"),
        (["python", "app.py"], 1, "without `python`"),
        (["--budget", "-1", __file__], 2, "must be a number of US dollars"),
        (["--record", "/no/such/folder/run.jsonl", __file__], 1, "No such file"),
        (["sh"], 1, "is not a Python script"),
        (["--listeners", "mine.py", __file__], 2, "expected MODULE:NAME"),
        (["--rerun", "search", __file__], 2, "needs --resume"),
    ],
)
def test_a_mistake_stops_it_before_the_program_starts(arguments, code, message, monkeypatch):
    monkeypatch.setattr(os, "posix_spawn", lambda *_, **__: pytest.fail("the program was started"))
    result = eventbus("run", *arguments)
    assert (result.code, message in result.err) == (code, True), result.err


def test_it_does_not_record_into_a_file_that_is_no_recording(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "posix_spawn", lambda *_, **__: pytest.fail("the program was started"))
    (app := tmp_path / "app.py").write_text("print(1)\n")
    result = eventbus("run", "--record", str(app), str(app))
    assert (result.code, "is no recording" in result.err, app.read_text()) == (1, True, "print(1)\n")


def test_a_second_run_appends_to_the_recording(tmp_path):
    (app := tmp_path / "app.py").write_text("")
    command = [sys.executable, "-m", "eventbus", "run", "--record", str(path := tmp_path / "run.jsonl"), str(app)]
    for _ in range(2):
        subprocess.run(command, cwd=ROOT, check=True, capture_output=True)
    assert len(list(read_runs(path))) == 2
