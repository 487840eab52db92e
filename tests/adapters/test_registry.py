"""`instrument(libraries=...)`. What depends on the order of imports runs in a new interpreter."""

import itertools
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import eventbus as bus
from eventbus.adapters import Adapter

ROOT = Path(__file__).parents[2]
ACME = """
import json, os, urllib.request

class Client:
    base_url = os.environ["ACME_URL"]

    def chat(self, model, messages):
        body = json.dumps({"model": model, "messages": messages}).encode()
        with urllib.request.urlopen(self.base_url + "/chat/completions", body) as reply:
            return json.load(reply)
"""
PRELUDE = """
import logging, sys
import eventbus
from eventbus.listeners import Budget, BudgetExceeded, RunStats
logging.basicConfig(stream=sys.stdout, format="%(message)s")

def tokens(*guards):
    import acme
    with eventbus.register_event_listeners([stats := RunStats(prices=False), *guards]):
        acme.Client().chat("acme-1", [{"role": "user", "content": "Hi"}])
    return stats.usage.total_tokens
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """The reference's example, installed as a package of its own, beside the library that it observes."""
    for module in ("hatchling", "pip", "wrapt"):
        pytest.importorskip(module)
    source, site = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("site")
    page = (ROOT / "docs/reference/adapters.md").read_text("utf-8")
    for text, name in re.findall(r"^```\w+\n(# (\w+\.(?:py|toml))\n.*?)^```$", page, re.DOTALL | re.MULTILINE):
        (source / name).write_text(text)
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check"]
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", *offline, "--target", site, source], check=True)
    (site / "acme.py").write_text(ACME)
    return site


@pytest.fixture
def printed_by(site, ledger, tmp_path):
    def run(program):
        path = os.pathsep.join(map(str, (tmp_path, site, ROOT)))
        environment = os.environ | {"PYTHONPATH": path, "ACME_URL": ledger.url}
        command = [sys.executable, "-c", PRELUDE + textwrap.dedent(program)]
        done = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines()

    return run


STEPS = ["eventbus.instrument(libraries=%r)", "import acme", "import eventbus_acme"]


@pytest.mark.parametrize("libraries", ["all", ["acme"]])
@pytest.mark.parametrize("steps", [*itertools.permutations(STEPS), *itertools.permutations(STEPS[:2])], ids="; ".join)
def test_another_packages_adapter_works_in_any_order_of_imports(printed_by, steps, libraries):
    assert printed_by("; ".join(steps) % (libraries,) + "; print(tokens())") == ["110"]


def test_the_example_is_guarded_and_counts_once_inside_a_model_span(printed_by, ledger):
    program = """
        eventbus.instrument(libraries="all")
        try:
            tokens(Budget(llm_calls=0))
        except BudgetExceeded:
            print("refused")
        with eventbus.register_event_listeners([stats := RunStats(prices=False)]), eventbus.llm_span("acme-1", "Hi"):
            tokens()
        print(stats.llm_calls.total, stats.usage.total_tokens)
    """
    assert printed_by(program) == ["refused", "1 110"]
    assert ledger.calls == 1


def test_all_imports_no_library(printed_by):
    program = """
        eventbus.instrument(libraries="all")
        names = "acme agents anthropic google.genai langchain_core litellm openai pydantic_ai smolagents wayflowcore"
        print([name for name in names.split() if name in sys.modules])
    """
    assert printed_by(program) == ["[]"]


def test_each_handle_lasts_until_it_is_undone_also_before_the_import(printed_by):
    program = """
        eventbus.instrument(libraries="all").undo()
        eventbus.instrument(libraries=["acme"])
        eventbus.uninstrument()
        print(tokens(), "eventbus_acme" in sys.modules)
        import acme
        original = acme.Client.chat
        with eventbus.instrument(libraries="all"):
            eventbus.instrument(libraries=["acme"]).undo()
            print(tokens())
        print(tokens(), acme.Client.chat is original)
        import eventbus_acme
        eventbus_acme.adapter.instrument()
        eventbus.uninstrument()
        print(tokens())
    """
    assert printed_by(program) == ["None False", "110", "None True", "None"]


def test_an_unobservable_version_raises_only_when_it_is_named(printed_by, tmp_path):
    (tmp_path / "acme.py").write_text("class Client: pass")
    program = """
        eventbus.instrument(libraries="all")
        import acme
        eventbus.instrument(libraries="all")
        try:
            eventbus.instrument(libraries=["acme"])
        except RuntimeError as error:
            print(error)
    """
    reason = "cannot observe this version of acme: Client has no chat"
    assert printed_by(program) == [f"acme is not observed: {reason}", reason]


def test_a_list_that_fails_leaves_nothing_on_and_all_goes_on_with_the_others(printed_by, tmp_path):
    (tmp_path / "pydantic_ai.py").write_text("")
    program = """
        import acme, pydantic_ai
        try:
            eventbus.instrument(libraries=["acme", "pydantic-ai"])
        except RuntimeError:
            print(tokens())
        eventbus.instrument(libraries="all")
        print(tokens())
    """
    off, warning, on = printed_by(program)
    assert (off, on) == ("None", "110")
    assert warning.startswith("pydantic-ai is not observed: cannot observe")


def test_a_programs_own_agents_package_is_left_alone(printed_by, tmp_path):
    (tmp_path / "agents").mkdir()
    (tmp_path / "agents/__init__.py").write_text("")
    assert printed_by("eventbus.instrument(libraries='all'); import agents; print('done')") == ["done"]


@pytest.mark.timeout(600)
@pytest.mark.parametrize("first", ["library", "adapter"])
@pytest.mark.parametrize("name", ["openai.Chat", "pydantic_ai.StreamedOverGoogle"])
def test_a_bundled_library_that_is_imported_later_is_observed(printed_by, ledger, name, first):
    from tests.adapters.driver import all_drivers

    driver = all_drivers()[name]()
    for module in driver.needs:
        pytest.importorskip(module)
    ledger.script = driver.story
    program = f"""
        from tests.adapters.driver import all_drivers
        eventbus.instrument(libraries="all")
        import {"eventbus.integrations." * (first == "adapter")}{driver.needs[-1]}
        with eventbus.register_event_listeners([stats := RunStats(prices=False)]):
            all_drivers()[{name!r}]().tell({ledger.url!r})
        print(stats.llm_calls.total, stats.usage.input_tokens, stats.usage.output_tokens)
    """
    assert printed_by(program) == ["{} {} {}".format(*ledger.totals)]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"libraries": ["opnai"]}, ValueError, "no adapter for 'opnai'; the libraries are .*openai"),
        ({"libraries": "everything"}, ValueError, "no adapter for 'everything'"),
        ({"libraries": [None]}, ValueError, "no adapter for None"),
        ({"libraries": ["celery"]}, ValueError, r"celery\.instrument\(app\)"),
        ({"libraries": True}, TypeError, '"all" or a list of names, not bool'),
        ({"libraries": "all", "client": object()}, TypeError, "not both"),
        ({"client": "all"}, TypeError, "with no argument"),
    ],
)
def test_a_mistake_is_named(arguments, error, message):
    with pytest.raises(error, match=message):
        bus.instrument(**arguments)


@pytest.mark.parametrize("spelling", ["pydantic-ai", "Pydantic_AI", "pydantic-ai-slim"])
def test_a_named_library_that_is_missing_is_an_error(monkeypatch, spelling):
    monkeypatch.setitem(sys.modules, "pydantic_ai", None)
    with pytest.raises(ModuleNotFoundError, match="pydantic-ai, which is not installed"):
        bus.instrument(libraries=[spelling])


def test_a_release_below_the_floor_is_refused():
    with pytest.raises(RuntimeError, match=r"cannot observe attrs [\d.]+: upgrade it to 999.1 or later"):
        Adapter("attrs", lambda patches: None, floor="999.1").instrument()
    Adapter("attrs", lambda patches: None, floor="9.0").instrument().undo()


def test_an_install_that_fails_halfway_leaves_no_patch():
    class Library:
        def send(self):
            pass

    def install(patches):
        patches.wrap(Library, "send", lambda send: lambda self: None)
        raise LookupError

    original = Library.send
    with pytest.raises(LookupError):
        Adapter("library", install).instrument()
    assert Library.send is original
