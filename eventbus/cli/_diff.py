"""Compare two runs, or two files of runs: where they part, what was added or dropped, and the change in cost."""

import argparse
import json
import sys

from eventbus._text.terminal import counted, encodable, wants_color
from eventbus.cli import _options as options
from eventbus.cli._diff_output import DiffData, DiffText
from eventbus.cli._inputs import add_files_argument, read_with_progress
from eventbus.cli._status import say
from eventbus.recording._inputs import Inputs
from eventbus.recording._report import summary
from eventbus.recording._report.behaviour import has_masked_arguments
from eventbus.recording._report.differences import Comparison
from eventbus.recording._report.pairing import Partners, pair_runs
from eventbus.recording._report.tree import UNKNOWN, Run, build_runs

_HOW = "name two files, the old and the new, or pick two runs with --trace A --trace B"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_files_argument(parser)
    parser.add_argument(
        "--trace", action="append", default=[], metavar="ID", help="the start of a run's id; give the old, then the new"
    )
    parser.add_argument(
        "--behaviour",
        "--behavior",
        action="store_true",
        help="compare only which tools ran, with what arguments and outcomes",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object, for scripts")
    parser.add_argument("--exit-code", action="store_true", help="exit with 1 if there is a difference")
    options.add_masking_option(parser, "for changed content")
    options.add_price_option(parser)


def run(args: argparse.Namespace) -> int:
    if len(args.trace) not in (0, 2):
        raise argparse.ArgumentError(None, f"diff takes two runs, and --trace names {len(args.trace)}")
    olds, news = _pick(args.files, [prefix.strip().lower() for prefix in args.trace])
    is_one_pair = len(olds) == len(news) == 1
    pairs, only_old, only_new = ([Partners(olds[0], news[0])], [], []) if is_one_pair else pair_runs(olds, news)
    masking, prices = options.POLICIES[args.masking], dict(args.price)
    comparisons = [Comparison(pair, prices, tools_only=args.behaviour) for pair in pairs]
    differs = bool(only_old or only_new) or any(comparison.differs for comparison in comparisons)
    if args.behaviour and any(map(has_masked_arguments, olds + news)):
        say("warning: masked arguments were not compared; record with masking=REDACTED to keep them")
    if args.json:
        data = DiffData(masking, prices).of_files(comparisons, only_old, only_new)
        print(json.dumps({"differs": differs, **data}, indent=2))
    else:
        text = DiffText(masking, prices, wants_color(sys.stdout))
        lines = text.of_pair(comparisons[0]) if is_one_pair else text.of_files(comparisons, only_old, only_new)
        print(encodable("\n".join(lines), sys.stdout))
    return int(differs and args.exit_code)


def _pick(files: list[str], prefixes: list[str]) -> tuple[list[Run], list[Run]]:
    """The old runs and the new."""
    if prefixes:
        runs = _read(files, tuple(prefixes))
        return [_only(runs, prefixes[0])], [_only(runs, prefixes[1])]
    sides = [_read([file], ()) for file in files] if len(files) == 2 else [_read(files, ())]
    if len(sides) == 2 and all(sides):
        return sides[0], sides[1]
    runs = [run for side in sides for run in side]
    if len(runs) != 2:
        found = " and ".join(counted(len(side), "run") for side in sides)
        raise ValueError(f"diff found {found}; {_HOW}")
    return runs[:1], runs[1:]


def _read(files: list[str], prefixes: tuple[str, ...]) -> list[Run]:
    inputs = Inputs(files)
    inputs.warn_of_older_files()
    events = read_with_progress(inputs)
    if prefixes:
        events = (event for event in events if event.span and event.span.trace_id.lower().startswith(prefixes))
    runs = [run for run in build_runs(events, summary.is_notable) if run.state != UNKNOWN]
    return [run for run in runs if run.trace_id] or runs


def _only(runs: list[Run], prefix: str) -> Run:
    found = [run for run in runs if (run.trace_id or "").lower().startswith(prefix)]
    if not found:
        raise ValueError(f"no trace has an id that starts with {prefix}")
    if len(found) > 1:
        raise ValueError(f"{len(found):,} traces have an id that starts with {prefix}; give more of it")
    return found[0]
