"""Ways to run the command line."""

import io
import subprocess
import sys
import tracemalloc
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple

from eventbus.cli import main


class Result(NamedTuple):
    code: int
    out: str
    err: str


def eventbus(*arguments):
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        code = main(list(map(str, arguments)))
    return Result(code, out.getvalue(), err.getvalue())


def peak_memory(*arguments):
    """Run the command once before, or this counts its imports, and takes minutes over them."""
    tracemalloc.start()
    try:
        assert eventbus(*arguments).code == 0
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def start(*arguments, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    return subprocess.Popen([sys.executable, "-m", "eventbus", *map(str, arguments)], **options)
