"""Which runs a page keeps when not all fit, and what it says of the rest."""

import functools
import itertools

from eventbus._text.terminal import counted, format_cost, format_duration
from eventbus.recording import _summary as summary
from eventbus.recording._summary import Outlay
from eventbus.recording._tree import Run

# As an attachment it grows by a third, and many mail servers take 25 MB.
DEFAULT_MAX_BYTES = 18_000_000
# So many of each kind come first, or a day of failures would crowd out the slowest and the costliest.
_LEADERS = 10


def by_interest(spends: dict[Run, Outlay]) -> list[Run]:
    slowest = sorted(spends, key=lambda run: -run.duration_ns)
    costliest = sorted((run for run in spends if spends[run].cost), key=lambda run: -(spends[run].cost or 0))
    # Those that did not finish well come before those that got over an error, and the newest first.
    failed = sorted((run for run in spends if run.has_failure), key=lambda run: (run.state == "ok", -run.began))
    leaders = _in_turn(failed[:_LEADERS], slowest[:_LEADERS], costliest[:_LEADERS])
    return list(dict.fromkeys([*leaders, *failed, *_in_turn(slowest, costliest)]))


def _in_turn(*rankings: list[Run]) -> list[Run]:
    return [run for runs in itertools.zip_longest(*rankings) for run in runs if run]


def describe_left_out(left_out: dict[Run, Outlay], total: int, max_bytes: int) -> str:
    failed = sum(run.has_failure for run in left_out)
    facts = [
        f"{f'{failed:,}' if failed else 'none'} had a failure",
        f"the slowest took {format_duration(max(run.duration_ns for run in left_out))}",
    ]
    if costs := [spend.cost for spend in left_out.values() if spend.cost is not None]:
        together = summary.format_spend(functools.reduce(Outlay.plus, left_out.values()))
        facts.append(f"the costliest cost {format_cost(max(costs))}, and all together {together}")
    return (
        f"{len(left_out):,} of {counted(total, 'run')} did not fit in {max_bytes / 1e6:g} MB. "
        f"Failed, slow and costly runs were kept first. Of those left out, {'; '.join(facts)}."
    )
