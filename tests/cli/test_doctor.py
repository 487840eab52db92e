"""`eventbus doctor`, in interpreters where it sees only the distributions which a test names."""

import re
import textwrap

import pytest

from tests.ledger import Ledger
from tests.support import run_program

DOCTOR = """
import importlib.metadata, json, sys

def version(name, real=importlib.metadata.version):
    if not sys._getframe(1).f_globals["__name__"].startswith("eventbus."):
        return real(name)  # the libraries ask about each other as they are imported
    if name not in INSTALLED:
        raise importlib.metadata.PackageNotFoundError(name)
    return INSTALLED[name] or real(name)

importlib.metadata.version = version
from eventbus.cli import main
sys.exit(main(["doctor"]))
"""


def doctor(installed, before=""):
    return run_program(f"INSTALLED = {installed!r}\n{textwrap.dedent(before)}\n{DOCTOR}", timeout=110)


def test_it_says_how_each_library_is_heard_or_why_not():
    for library in ("openai", "smolagents", "genai_prices"):
        pytest.importorskip(library)
    old, unheard = {"smolagents": "0.1"}, {"xai-sdk": "1.0", "crewai": "1.15"}
    real = dict.fromkeys(["openai", "genai-prices"])
    out = doctor(real | {"boto3": "1.40"} | old | unheard)
    assert re.search(r"openai +\d\S+ +observed\n", out)
    assert re.search(r"smolagents +0.1 +not observed: .*upgrade it to \d", out)
    assert re.search(r"boto3 +1.40 +observed at the wire", out)
    assert re.search(r"crewai +1.15 +no adapter: .*docs/other-frameworks.md", out)
    assert re.search(r"xai-sdk +1.0 +not observed: .*gRPC", out)
    assert re.search(r"genai-prices \S+, installed [\d,]+ days? ago; its newest dated price is from 20", out)
    assert "pip install opentelemetry-sdk" in out


def test_an_empty_installation():
    assert "No model library is installed" in doctor({})


def test_a_library_cannot_use_the_network_as_it_is_imported(tmp_path):
    with Ledger() as ledger:
        download = f"import urllib.request; urllib.request.urlopen('{ledger.url}/v1/embeddings', b'{{}}')"
        (tmp_path / "smolagents.py").write_text(download)
        out = doctor({"smolagents": "1.24"}, f"import sys; sys.path.insert(0, {str(tmp_path)!r})")
        assert not ledger.requests
    assert "not observed: importing it raised URLError" in out
