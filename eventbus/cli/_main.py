"""Parses the command line, runs a command, and turns its failure into one line and an exit code."""

import argparse
import importlib.metadata
import io
import logging
import os
import sys
from collections.abc import Sequence

from eventbus._support.patches import version_of
from eventbus.cli._options import say

# The command NAME is the module `_NAME`, which has `add_arguments(parser)` and `run(args)`. The first line of its
# docstring is its help.
_COMMANDS = ("run", "demo", "show", "stats", "explain", "diff", "view", "extract", "doctor")

# What a shell reports for a program that SIGINT or SIGPIPE ended.
_INTERRUPTED, _PIPE_CLOSED = 130, 141


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit code."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    logger, handler = logging.getLogger("eventbus"), _WarningHandler(logging.WARNING)
    logger.addHandler(handler)
    try:
        code = _run(argv)
        sys.stdout.flush()
        return code
    except KeyboardInterrupt:
        return _INTERRUPTED
    except BrokenPipeError:
        _discard_unwritable_output()
        return _PIPE_CLOSED
    except argparse.ArgumentError as error:
        say(f"error: {error}")
        return 2
    except (OSError, ValueError, ModuleNotFoundError) as error:
        _discard_unwritable_output()
        say(f"error: {_describe(error)}")
        return 1
    finally:
        logger.removeHandler(handler)


def _run(argv: Sequence[str] | None) -> int:
    parser = argparse.ArgumentParser(prog="eventbus", description="See what the runs of LLMs and agents did.")
    arguments = sys.argv[1:] if argv is None else argv
    # One command waits neither for the imports of the others nor for the search for our version.
    chosen = [name for name in arguments[:1] if name in _COMMANDS]
    version = "" if chosen else version_of("scoped-eventbus") or "(not installed)"
    parser.add_argument("--version", action="version", version=f"eventbus {version}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", dest="command", required=True)
    for name in chosen or _COMMANDS:
        module = importlib.import_module(f"eventbus.cli._{name}")
        summary = (module.__doc__ or name).splitlines()[0]
        command = commands.add_parser(name, help=summary, description=summary)
        module.add_arguments(command)
        command.set_defaults(run_command=module.run)
    if not arguments:
        parser.print_help(sys.stderr)
        return 2
    try:
        args = parser.parse_args(arguments)
    except SystemExit as stop:
        return int(stop.code or 0)
    return int(args.run_command(args))


def _describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error)


def _discard_unwritable_output() -> None:
    """Otherwise the interpreter tries the write again at exit, and prints a traceback."""
    try:
        sys.stdout.flush()
    except OSError:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), sys.stdout.fileno())


class _WarningHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(f"warning: {record.getMessage()}")
