"""Runs as one HTML page that can load nothing and send nothing."""

import base64
import functools
import hashlib
import itertools
from collections.abc import Callable
from importlib import resources
from string import Template

from eventbus import MaskingPolicy
from eventbus._spend.prices import Prices
from eventbus._text.terminal import counted, format_cost, format_duration
from eventbus.recording import _summary as summary
from eventbus.recording._page_data import Pool, RunWriter, to_json
from eventbus.recording._summary import Outlay, run_spend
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


_STYLES = "base runs spans details overview layout".split()
_SCRIPTS = (
    "theme dom money list recording describe search details filters runs spans chart overview address keys app".split()
)
# Room for the title and for the note on what was left out.
_SPARE_BYTES = 2000


def render_page(
    runs: list[Run],
    title: str,
    masking: MaskingPolicy,
    prices: Prices,
    on_node: Callable[[], None],
    max_bytes: int = DEFAULT_MAX_BYTES,
    on_left_out: Callable[[int], None] | None = None,
) -> str:
    """`on_node` is called for each run and each node. `on_left_out` gets the number of runs that did not fit."""
    pool, spends = Pool(), {}
    for run in runs:
        spends[run] = run_spend(run, prices)
        on_node()
    room = max_bytes - len(_fill("").encode()) - _SPARE_BYTES
    kept = _write_runs(spends, RunWriter(pool, masking, prices, on_node), pool, room)
    left_out = {run: spend for run, spend in spends.items() if run not in kept}
    if left_out and on_left_out:
        on_left_out(len(left_out))
    about = {
        "title": title,
        "eventCount": sum(len(node.events) for run in kept for node in run.nodes),
        "leftOut": describe_left_out(left_out, len(runs), max_bytes) if left_out else "",
    }
    rows = ",".join(kept[run] for run in runs if run in kept)
    return _fill(f'{{"about":{to_json(about)},"pool":[{",".join(pool.entries)}],"runs":[{rows}]}}')


def _write_runs(spends: dict[Run, Outlay], writer: RunWriter, pool: Pool, room: int) -> dict[Run, str]:
    kept: dict[Run, str] = {}
    ranked, used, misses = by_interest(spends), 0, 0
    for run in ranked:
        entries = len(pool.entries)
        text = to_json(writer.write(run, spends[run]))
        if used + len(text) + pool.size < room:
            kept[run] = text
            used += len(text) + 1
            continue
        pool.truncate(entries)
        # One huge run must not end the page, but a page that is nearly full is not worth more tries.
        if (misses := misses + 1) >= 10 and used + pool.size > 0.9 * room:
            break
    if ranked and not kept:  # a page that is too large is of more use than an empty one
        kept[ranked[0]] = to_json(writer.write(ranked[0], spends[ranked[0]]))
    return kept


def _fill(data: str) -> str:
    style = "\n".join(_asset(f"{name}.css") for name in _STYLES)
    script = "\n".join(_asset(f"{name}.js") for name in _SCRIPTS)
    allowed = f"script-src {_digest(script)}; style-src {_digest(style)}"
    policy = f"default-src 'none'; {allowed}; base-uri 'none'; form-action 'none'"
    return Template(_asset("page.html")).substitute(policy=policy, style=style, script=script, data=data)


def _asset(name: str) -> str:
    return resources.files("eventbus.recording").joinpath("viewer", name).read_text("utf-8")


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
