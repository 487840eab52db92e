import subprocess
import sys

import eventbus


def test_importing_loads_nothing_heavy_and_starts_no_thread():
    program = (
        "import sys, threading, eventbus\n"
        "heavy = {'asyncio', 'structlog', 'openai', 'anthropic', 'langchain_core', 'opentelemetry', 'concurrent'}\n"
        "print(sorted(heavy & set(sys.modules)), threading.active_count(), eventbus.has_listeners())"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[] 1 False\n"


def test_every_exported_name_exists():
    assert [name for name in eventbus.__all__ if not hasattr(eventbus, name)] == []
