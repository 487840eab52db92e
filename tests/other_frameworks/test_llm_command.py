"""`eventbus run` on a real application, unchanged: the `llm` command, which sends no telemetry."""

import os
import subprocess
import sysconfig

import pytest

from eventbus.recording import read_runs
from tests.cli.commands import start
from tests.ledger import Reply

pytest.importorskip("llm")
pytestmark = pytest.mark.timeout(300)


@pytest.fixture
def run_llm(ledger, tmp_path):
    (tmp_path / "extra-openai-models.yaml").write_text(
        f"- {{model_id: house, model_name: house, api_base: '{ledger.url}/v1', supports_tools: true}}"
    )
    path = f"{sysconfig.get_path('scripts')}{os.pathsep}{os.environ['PATH']}"
    environment = {**os.environ, "LLM_USER_PATH": str(tmp_path), "PATH": path}

    def run(*options):
        ours = ["--record", tmp_path / "run.jsonl", "--price", "house=0,10000", *options]
        theirs = ["llm", "-m", "house", "-T", "llm_time", "--chain-limit", "0", "What time is it?"]
        process = start("run", *ours, *theirs, env=environment, text=True, stdin=subprocess.DEVNULL)
        out, err = process.communicate()
        [recorded] = read_runs(tmp_path / "run.jsonl")
        return process.returncode, out.strip(), err, recorded

    return run


def test_its_calls_and_its_tool_are_one_run(run_llm, ledger):
    ledger.script = lambda request: "Noon." if request.tool_results else Reply(tool_calls=[("llm_time", {})])
    code, out, err, run = run_llm()
    assert (code, out, ledger.calls) == (0, "Noon.", 2), err
    assert (run.name, run.outcome, run.cost, "tool calls   1" in err) == ("llm", "ok", 2, True)


def test_a_budget_ends_its_endless_tool_loop(run_llm, ledger):
    ledger.script = lambda request: Reply(tool_calls=[("llm_time", {})])
    code, _, err, run = run_llm("--budget", "3")
    assert (code, ledger.calls, run.cost, run.stopped_by) == (1, 3, 3, "budget:cost"), err
