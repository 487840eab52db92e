"""A run in a few figures."""

from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from typing import Any

import attrs

from eventbus.recording._report.spend import Spend
from eventbus.recording._report.tally import Tally

_EPOCH = datetime.fromtimestamp(0, UTC)


@attrs.frozen(kw_only=True)
class RunSummary:
    """One trace. Unknown is None, never 0."""

    #: None for the events that were outside any span.
    trace_id: str | None
    #: That of its first span.
    name: str
    #: When it began, in nanoseconds since the epoch.
    timestamp: int
    duration_ns: int
    #: "ok", "error", "stopped", "cancelled", "interrupted", "never ended", or "unknown" if there is only feedback.
    outcome: str
    #: Whether it had an error, handled or not.
    failed: bool
    #: The guard that stopped work in it, such as "budget:cost".
    stopped_by: str | None
    tags: tuple[str, ...]
    route: str | None
    input_tokens: int | None
    output_tokens: int | None
    #: US dollars. A run without paid calls costs 0.
    cost: Decimal | None
    #: Whether `cost` lacks some call, or a part of one.
    cost_is_partial: bool

    def to_dict(self) -> dict[str, Any]:
        """One flat row for a table. The tag `tenant:acme` gives the column `tag_tenant`."""
        return as_row({field.name: getattr(self, field.name) for field in attrs.fields(RunSummary)})


def summary_fields(run: Tally, spend: Spend) -> dict[str, Any]:
    return {
        "trace_id": run.trace_id,
        "name": run.name,
        "timestamp": run.began or 0,
        "duration_ns": run.duration_ns,
        "outcome": run.state,
        "failed": run.failed,
        "stopped_by": run.stopped_by,
        "tags": tuple(run.named("tag")),
        "route": run.route,
        **spend_fields(spend),
    }


def spend_fields(spend: Spend) -> dict[str, Any]:
    cost, input_tokens, output_tokens, is_partial = spend
    if not is_partial:
        cost, input_tokens, output_tokens = cost or Decimal(0), input_tokens or 0, output_tokens or 0
    return {"input_tokens": input_tokens, "output_tokens": output_tokens, "cost": cost, "cost_is_partial": is_partial}


def as_row(fields: dict[str, Any]) -> dict[str, Any]:
    """With the types that data frames compute with: dollars as floats, and a `datetime`."""
    row = {name: float(value) if isinstance(value, Decimal) else value for name, value in fields.items()}
    try:
        row["timestamp"] = _EPOCH + timedelta(microseconds=row["timestamp"] // 1000)
    except OverflowError:
        row["timestamp"] = None
    return row | {"tags": ",".join(fields["tags"])} | _tag_columns(fields["tags"])


def _tag_columns(tags: Iterable[str]) -> dict[str, str]:
    values: dict[str, list[str]] = {}
    for prefix, colon, value in (tag.partition(":") for tag in tags):
        if colon:
            values.setdefault(f"tag_{prefix}", []).append(value)
    return {column: ",".join(found) for column, found in values.items()}
