"""What the tests of quotas share."""

import contextlib
import itertools
import sqlite3
import subprocess
import sys
import types
from datetime import datetime
from decimal import Decimal
from pathlib import Path
from unittest import mock

from eventbus import register_event_listeners
from eventbus.listeners import Quota, QuotaExceeded
from eventbus.testing import fixed_clock_and_ids
from tests.spend.calls import PRICES, call

HERE = Path(__file__).parent
COST = Decimal("0.00019267")


def spec(store):
    """How another process opens the same store."""
    return str(store) if isinstance(store, Path) else str(store.connection_pool.connection_kwargs["port"])


OPEN = """
import sys, eventbus as bus
from eventbus.listeners import Quota, QuotaExceeded
from tests.spend.calls import PRICES, begin, call
from tests.spend.quotas import admitted, at, spend
store = __import__("redis").Redis(port=int(sys.argv[1]), host="127.0.0.1") if sys.argv[1].isdigit() else sys.argv[1]
"""


def start(program, *arguments):
    command = [sys.executable, "-c", OPEN + program, *arguments]
    return subprocess.Popen(command, cwd=HERE.parent.parent, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)


_seeds = itertools.count()


@contextlib.contextmanager
def at(moment, really=None):
    """The wall clock shows `moment`. The machine's uptime has moved on to it too, or else only to `really`."""
    shown, true = (int(datetime.fromisoformat(f"{each}Z").timestamp()) for each in (moment, really or moment))
    uptime = mock.patch("eventbus._spend.stores.sqlite.time", types.SimpleNamespace(monotonic=lambda: true))
    with fixed_clock_and_ids(start_ns=shown * 10**9, seed=next(_seeds)), uptime:
        yield


def spend(key, store, calls=1, **options):
    quota = Quota(key, store=store, prices=PRICES, **{"tokens": 10**6, **options})
    with register_event_listeners([quota], raise_errors=True):
        for _ in range(calls):
            call()
    return quota


def admitted(quota, calls=1):
    """How many of these calls the quota lets through."""
    count = 0
    with register_event_listeners([quota], raise_errors=True):
        for _ in range(calls):
            with contextlib.suppress(QuotaExceeded):
                call()
                count += 1
    return count


def together(program, *arguments, count):
    """Run processes that each say when they are ready and then wait for a line. Returns what each then prints."""
    processes = [start(program, *arguments) for _ in range(count)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        print(file=process.stdin, flush=True)
    return [process.communicate()[0].strip() for process in processes]


@contextlib.contextmanager
def locked(path):
    with contextlib.closing(sqlite3.connect(path, timeout=30)) as other:
        other.execute("BEGIN EXCLUSIVE")
        yield
