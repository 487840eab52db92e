"""Observe, limit and record a Python program that has never heard of eventbus."""

import argparse
import errno
import importlib.util
import os
import sys

import attrs

from eventbus._spend.money import as_dollars
from eventbus._support.optional import require
from eventbus.cli import _options as options
from eventbus.cli._launch.environment import Settings, environment_for
from eventbus.cli._status import say
from eventbus.recording import Recorder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.allow_abbrev = False  # or one of the program's own options could be an ambiguous start of ours
    parser.add_argument("--record", metavar="FILE", help="append the events to this file, for show, stats and view")
    parser.add_argument(
        "--budget", type=_parse_dollars, metavar="DOLLARS", help="refuse further calls once this much is spent"
    )
    parser.add_argument("--print", action="store_true", help="print each call as it happens, on standard error")
    parser.add_argument("--view", action="store_true", help="write the page trace.html at the end")
    options.add_masking_option(parser, "what content is recorded, printed and viewed", "masked")
    options.add_price_option(parser)
    parser.add_argument("-m", dest="is_module", action="store_true", help="the program is a module, as in python -m")
    parser.add_argument("program", nargs=argparse.REMAINDER, metavar="PROGRAM ...", help="a script, and its arguments")


def _parse_dollars(text: str) -> str:
    try:
        return str(as_dollars(text.removeprefix("$"), "the budget"))
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def run(args: argparse.Namespace) -> int:
    """This process becomes the program, so that its output, signals and exit status are its own."""
    program = args.program[1:] if args.program[:1] == ["--"] else args.program
    if not program or program[0].startswith("-"):
        raise argparse.ArgumentError(None, "name a script or a module, as in: eventbus run app.py")
    if not (args.is_module or os.path.exists(program[0])):
        advice = "" if program[0].endswith(".py") else "; give a script, or -m and a module, without `python`"
        raise OSError(errno.ENOENT, os.strerror(errno.ENOENT) + advice, program[0])
    require("wrapt", "wrapt", "Hearing the libraries that a program imports")
    if args.record:
        Recorder(args.record).close()  # a file that cannot be written must stop the run before it spends
    if args.budget and not (args.price or importlib.util.find_spec("genai_prices")):
        say(
            "warning: the budget can count only costs that a provider reports; pip install genai-prices, or use --price"
        )
    settings = Settings(
        record=args.record and os.path.abspath(args.record),
        page=os.path.abspath("trace.html") if args.view else None,
        budget=args.budget,
        prints=args.print,
        masking=args.masking,
        prices={model: {name: str(rate) for name, rate in attrs.asdict(price).items()} for model, price in args.price},
    )
    command = [sys.executable, *["-m"] * args.is_module, *program]
    sys.stderr.flush()
    os.execve(sys.executable, command, environment_for(settings))
