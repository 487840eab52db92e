"""Runs as one HTML page that can load nothing and send nothing."""

import base64
import hashlib
from collections.abc import Callable
from importlib import resources
from string import Template

from eventbus import MaskingPolicy
from eventbus._spend.prices import Prices
from eventbus.recording._report.page_data import RunWriter
from eventbus.recording._report.page_pool import Pool, to_json
from eventbus.recording._report.page_size import DEFAULT_MAX_BYTES, by_interest, describe_left_out
from eventbus.recording._summary import Outlay, run_spend
from eventbus.recording._tree import Run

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
    return resources.files("eventbus.recording._report").joinpath("viewer", name).read_text("utf-8")


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
