"""A process of the first release and one of this tree share a store."""

import io
import os
import subprocess
import sys
import tarfile

import pytest

from eventbus import LimitWarningEvent, register_event_listeners
from eventbus.listeners import Quota
from tests.spend.calls import ESTIMATE, begin, call, finish
from tests.spend.quotas import HERE, admitted, spec
from tests.support import Heard

RELEASE = "907141b"
PROGRAM = """
import os, sys, eventbus as bus
from eventbus.listeners import Quota, QuotaExceeded
assert bus.__file__.startswith(os.getcwd()) and not hasattr(bus, "LimitWarningEvent")
store = __import__("redis").Redis(port=int(sys.argv[1]), host="127.0.0.1") if sys.argv[1].isdigit() else sys.argv[1]
quota = Quota("acme", llm_calls=10, period=None, store=store, prices=False)
for line in sys.stdin:
    made = 0
    try:
        while made < int(line):
            with bus.register_event_listeners([quota], raise_errors=True), bus.llm_span("m", "hi") as block:
                block.set_result(bus.LlmCompletion("", bus.TokenUsage(10, 100)))
            made += 1
    except QuotaExceeded:
        pass
    print(made, quota.spent.llm_calls, quota.reserved.tokens, quota.estimated.tokens, flush=True)
"""


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    archive = subprocess.run(["git", "archive", RELEASE, "eventbus"], cwd=HERE.parent.parent, capture_output=True)
    if archive.returncode:
        pytest.skip("this checkout has no history with the first release")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder := tmp_path_factory.mktemp("release"), filter="data")
    return folder


@pytest.mark.parametrize("made_by", ["old", "new"])
def test_both_releases_keep_one_limit_and_what_the_other_wrote(store, release, made_by):
    def old(calls):
        print(calls, file=process.stdin, flush=True)
        return tuple(map(int, process.stdout.readline().split()))

    def new(**options):
        return Quota("acme", llm_calls=10, period=None, store=store, warn_at=0.2, **options)

    if made_by == "new":
        assert new().spent.llm_calls == 0
    command, environment = [sys.executable, "-c", PROGRAM, spec(store)], {**os.environ, "PYTHONPATH": str(release)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=release, env=environment, **pipes) as process:
        assert old(2) == (2, 2, 0, 0)
        with register_event_listeners([heard := Heard(), new()]):
            in_flight = begin()
            with register_event_listeners([strict := new(tokens=10**6, reserve=False, on_unknown="refuse")]):
                call(usage=None)
            assert (strict.spent.llm_calls, old(2)) == (3, (2, 5, ESTIMATE, ESTIMATE))
            assert (admitted(strict), admitted(new())) == (0, 1)
            assert (new().spent.llm_calls, old(9)) == (6, (3, 9, ESTIMATE, ESTIMATE))
            finish(in_flight)
            assert (admitted(new()), new().spent.llm_calls, len(heard.of(LimitWarningEvent))) == (0, 10, 1)
