"""Runs as one HTML page that can load nothing and send nothing."""

import base64
import hashlib
import json
from collections.abc import Callable
from importlib import resources
from string import Template
from typing import Any

from eventbus import MASKED, EndSpanEvent, MaskingPolicy, StartSpanEvent, paid_call
from eventbus._report import summary
from eventbus._report.tree import Node, Run, walk
from eventbus._spend.prices import Prices
from eventbus._text.describe import Description
from eventbus._text.terminal import counted

_SCRIPTS = ("widgets.js", "details.js", "app.js")
_KINDS = frozenset("agent flow conversation llm tool confirm retriever context step".split())
# Said once for each span, not again for each of its events.
_SPAN_KEYS = ("trace_id", "span_id", "parent_span_id", "tags")
_SPAN_PREFIXES = ("span.", "metadata.")


def render_page(
    runs: list[Run], title: str, masking: MaskingPolicy, prices: Prices, on_node: Callable[[], None]
) -> str:
    data = {
        "title": title,
        "eventCount": sum(len(node.events) for run in runs for node in run.nodes),
        "runs": [_run_data(run, masking, prices, on_node) for run in runs],
    }
    style, script = _asset("page.css"), "\n".join(map(_asset, _SCRIPTS))
    allowed = f"script-src {_digest(script)}; style-src {_digest(style)}"
    return Template(_asset("page.html")).substitute(
        policy=f"default-src 'none'; {allowed}; base-uri 'none'; form-action 'none'",
        style=style,
        script=script,
        # Without "<", no text can end the script element or open a comment in it.
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
    )


def _asset(name: str) -> str:
    return resources.files("eventbus._report").joinpath("viewer", name).read_text("utf-8")


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def _run_data(run: Run, masking: MaskingPolicy, prices: Prices, on_node: Callable[[], None]) -> dict[str, Any]:
    nodes = []
    for node, depth in walk(run.roots):
        nodes.append(_node_data(node, run, masking, prices) | {"depth": depth})
        on_node()
    data = {
        "name": nodes[0]["name"] if run.trace_id else "outside any span",
        "state": run.state,
        "verdict": summary.verdict_of(run),
        "failed": run.has_failure,
        "started": summary.format_time(run.began),
        "length": _milliseconds(run.ended - run.began),
        "duration": summary.length_of(run),
        "usage": " · ".join(summary.usage_of(run.events, prices)),
        "nodes": nodes,
    }
    if run.cause:
        data["cause"] = run.nodes.index(run.cause)
        data["causeTitle"], data["causeText"] = summary.cause_of(run.cause)
    return data


def _node_data(node: Node, run: Run, masking: MaskingPolicy, prices: Prices) -> dict[str, Any]:
    span: dict[str, Any] = {}
    events = []
    for event in node.events:
        own: dict[str, Any] = {}
        for key, value in event.to_tracing_info(masking=masking).items():
            if value is not None:
                (span if key in _SPAN_KEYS or key.startswith(_SPAN_PREFIXES) else own)[key] = _exact(value)
        events.append([_milliseconds(event.timestamp - run.began), own])
    is_call = isinstance(node.subject, StartSpanEvent | EndSpanEvent)
    kind, _, name = (label := summary.label_of(node)).partition(" ")
    if not is_call or kind not in _KINDS or (node.subject and node.subject.name == label):
        kind, name = "span" if node.is_span else "event", label
    is_point = not node.is_span and node.began == node.ended
    return {
        "kind": kind,
        "name": name,
        "state": node.state,
        "at": _milliseconds(node.began - run.began),
        "length": None if is_point else _milliseconds(node.ended - node.began),
        "duration": summary.duration_of(node),
        "cost": summary.cost_of(node, prices).removeprefix("cost "),
        "note": _note(node),
        "remark": summary.remark_on(node, run),
        "own": [index for index, event in enumerate(node.events) if event is node.start or event is node.end],
        "span": span,
        "events": events,
    }


def _note(node: Node) -> str:
    """The one thing worth the little room beside a name."""
    event = node.subject
    if event and not isinstance(event, StartSpanEvent | EndSpanEvent):
        return " · ".join(Description(event, MASKED).facts())
    if node.exception:
        return node.exception.type_name
    usage = call.token_usage if event and (call := paid_call(event)) else None
    return counted(usage.total_tokens, "token") if usage and usage.total_tokens is not None else ""


def _milliseconds(nanoseconds: int) -> float:
    return round(nanoseconds / 1e6, 3)


def _exact(value: Any) -> Any:
    """JavaScript would round a long id or a time in nanoseconds, so those go as text."""
    if isinstance(value, dict):
        return {key: _exact(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_exact, value))
    return str(value) if isinstance(value, int) and abs(value) >= 2**53 else value
