"""`eventbus run` on programs that have never heard of us, against a server that keeps its own ledger."""

import os
import signal
import subprocess
import sys
import tempfile
import textwrap
from decimal import Decimal
from pathlib import Path

import pytest

from eventbus.recording import read_runs
from tests.cli.commands import Result, eventbus, start
from tests.ledger import Ledger, Reply

for library in ("requests", "wrapt"):
    pytest.importorskip(library)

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
def ledger():
    with Ledger() as ledger:
        yield ledger


@pytest.fixture
def temporary():
    """The program's TMPDIR. A socket's path there must be short, and one under `tmp_path` may not be."""
    with tempfile.TemporaryDirectory() as folder:
        yield folder


@pytest.fixture
def launch(ledger, tmp_path, temporary):
    def launch(source, *arguments, bare=False):
        (tmp_path / "client.py").write_text(CLIENT)
        (tmp_path / "app.py").write_text(textwrap.dedent(source))
        environment = {**os.environ, "URL": ledger.url, "PYTHONPATH": ROOT, "TMPDIR": temporary}
        options = {"cwd": tmp_path, "env": environment, "text": True, "stdin": subprocess.PIPE}
        if bare:
            return subprocess.Popen([sys.executable, *arguments], stdout=-1, stderr=-1, **options)
        return start("run", *arguments, **options)

    return launch


def finish(process, given=""):
    out, err = process.communicate(given, timeout=100)
    return Result(process.returncode, out, err)


def recorded_cost(folder):
    return sum(run.cost or 0 for run in read_runs(folder / "run.jsonl"))


@pytest.mark.parametrize(
    "ending", ["", "sys.exit(7)", "raise KeyError('crash')", "os.kill(os.getpid(), signal.SIGINT); signal.pause()"]
)
@pytest.mark.parametrize("program", [["app.py"], ["-m", "app"]])
def test_the_program_behaves_as_without_us(program, ending, launch, tmp_path, temporary):
    source = f"""
        import os, signal, sys, client
        signal.signal(signal.SIGINT, signal.default_int_handler)
        print(__name__, sys.argv, sys.path, input(), client.ask())
        {ending}
    """
    program = [*program, "--pr", "-m", "--", "--record"]
    bare = finish(launch(source, *program, bare=True), "typed")
    observed = finish(launch(source, *OPTIONS, *program), "typed")
    theirs, _, ours = observed.err.partition("eventbus: totals")
    assert (observed.code, observed.out, theirs) == bare
    assert "110 = 10 in, 100 out" in ours
    assert recorded_cost(tmp_path) == 1
    assert "hush" not in (tmp_path / "run.jsonl").read_text()
    assert not os.listdir(temporary)


def test_a_signal_ends_the_program_itself_and_the_recording_is_whole(launch, tmp_path):
    process = launch("import client; print(client.ask(), flush=True); input()", *OPTIONS, "app.py")
    assert process.stdout.readline() == "200\n"
    process.terminate()
    process.wait()
    assert (finish(process).code, recorded_cost(tmp_path)) == (-signal.SIGTERM, 1)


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
    assert (len(run.events), run.events[-1].chunk_count, run.cost) == (3, 3, Decimal(1))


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
        ([__file__], 1, "pip install wrapt"),
    ],
)
def test_a_mistake_stops_it_before_the_program_starts(arguments, code, message, monkeypatch):
    monkeypatch.setattr(os, "execve", lambda *_: pytest.fail("the program was started"))
    if "wrapt" in message:
        monkeypatch.setitem(sys.modules, "wrapt", None)
    result = eventbus("run", *arguments)
    assert (result.code, message in result.err) == (code, True), result.err
