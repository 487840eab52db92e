"""Say why recorded runs cost what they did: by part of the prompt, and where the cache was lost."""

import argparse
import json
from collections.abc import Iterator
from decimal import Decimal
from itertools import zip_longest
from typing import Any

from eventbus import REDACTED
from eventbus._spend.prices import to_decimal
from eventbus._text import counted, escape, format_cost, format_count
from eventbus.cli import _options as options
from eventbus.cli._filters import add_files_argument, add_filters, picked_events
from eventbus.cli._options import print_json, print_lines
from eventbus.cli._stats import Cuts, aligned, name_cell
from eventbus.recording._explain import Explanation, Loss
from eventbus.recording._summary import excerpts, unfinished_calls

_LEAD_IN, _EXCERPT = 30, 100


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_files_argument(parser)
    parser.add_argument("--json", action="store_true", help="print one JSON object, for scripts")
    options.add_price_option(parser)
    add_filters(parser)


def run(args: argparse.Namespace) -> int:
    explanation, cuts = Explanation(dict(args.price)), Cuts()
    for event in picked_events(args, others=lambda event: explanation.add(event, counts=False)):
        explanation.add(event)
        cuts.add(event)
    cuts.warn()
    print_json(_report(explanation)) if args.json else print_lines(_lines(explanation))
    return 0


def _gaps(explanation: Explanation) -> Iterator[tuple[str, int, str]]:
    stats, no_parts, no_rates = explanation.stats, explanation.calls_without_parts, explanation.calls_without_rates
    yield "calls_missing_usage", stats.calls_missing_usage, "Missing: the tokens of {} without usage."
    yield "calls_missing_price", stats.calls_missing_price, "Missing: the cost of {} without usage or a price."
    yield "calls_partly_priced", stats.calls_partly_priced, "Missing: a part of the cost of {}."
    yield "calls_unfinished", unfinished_calls(stats), "Missing: {} that never ended."
    yield "calls_without_parts", no_parts, "In other: the input of {} recorded with no parts."
    yield "calls_without_rates", no_rates, "In other: the cost of {} with no rates; give --price."


def _lines(explanation: Explanation) -> Iterator[str]:
    if parts := explanation.parts:
        tokens, cost = sum(row.tokens for row in parts), sum(row.cost or 0 for row in parts)
        rows = [*parts, ("total", tokens, None if explanation.stats.cost is None else cost)]
        yield from explanation.sentences() or ["No tokens could be given to a part."]
        yield ""
        cells = [
            [name_cell(part), format_count(n), _share(n, tokens), _cost(c), _share(c, cost)] for part, n, c in rows
        ]
        yield from aligned([["part", "tokens", "share", "cost", "share"], *cells], 1)
        yield "The split is an estimate, from the sizes of the messages. A part counts each time that it is sent."
    else:
        yield "No paid call has tokens or a cost."
    yield from (note.format(counted(calls, "call")) for _, calls, note in _gaps(explanation) if calls)
    if losses := explanation.losses:
        cells = [[name_cell(one.cause), f"{one.calls:,}", f"{one.tokens:,}", _cost(one.cost)] for one in losses]
        yield from ["", *aligned([["cache loss", "calls", "tokens", "cost"], *cells], 1)]
    for loss in losses:
        span_id = escape(loss.start.span.span_id) if loss.start.span else ""
        yield from ["", f"In {loss.place} (span {span_id}), {loss.reason}."]
        yield from (f"  {mark} {escape(text)}" for mark, text in zip("-+", _difference(loss) or (), strict=False))


def _share(part: int | None, whole: int) -> str:
    return f"{part / whole:.0%}" if part is not None and whole else "-"


def _dollars(units: int | None) -> Decimal | None:
    return None if units is None else to_decimal(units)


def _cost(units: int | None) -> str:
    return format_cost(_dollars(units))


def _difference(loss: Loss) -> list[str] | None:
    """The two prompts where they first differ. They are redacted before they are cut, or half a secret would pass."""
    if loss.earlier is None or loss.start.differs_in not in ("tools", "system", "history"):
        return None
    old, new = loss.earlier, loss.start.prompt
    kept = loss.start.kept_messages or 0
    sides = (old.tools, new.tools) if loss.start.differs_in == "tools" else (old.messages[kept:], new.messages[kept:])
    pair = next((pair for pair in zip_longest(*sides) if pair[0] != pair[1]), ())
    texts = ["(nothing)" if one is None else json.dumps(REDACTED.apply(one), ensure_ascii=False) for one in pair]
    return excerpts(texts[0], texts[1], _LEAD_IN, _EXCERPT) if texts and texts[0] != texts[1] else None


def _report(explanation: Explanation) -> dict[str, Any]:
    return {
        "summary": explanation.sentences(),
        "parts": [row._asdict() | {"cost": _dollars(row.cost)} for row in explanation.parts],
        "cache_losses": list(map(_loss_data, explanation.losses)),
        **{name: calls for name, calls, _ in _gaps(explanation)},
    }


def _loss_data(loss: Loss) -> dict[str, Any]:
    assert loss.start.span
    old, new = _difference(loss) or (None, None)
    example = {"trace_id": loss.start.span.trace_id, "span_id": loss.start.span.span_id, "old": old, "new": new}
    figures = {"calls": loss.calls, "tokens": loss.tokens, "cost": _dollars(loss.cost)}
    return {"cause": loss.cause, **figures, "example": example}
