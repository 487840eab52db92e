import collections
import copy
import dataclasses
import datetime
import decimal
import enum
import json
import pathlib
import threading
import weakref

import attrs
import pytest
from hypothesis import given
from hypothesis import strategies as st

import eventbus as bus
from eventbus import MASK, REDACTED, UNMASKED


def traced(value, policy=UNMASKED):
    info = bus.CustomEvent(data=value).to_tracing_info(masking=policy)
    json.dumps(info, allow_nan=False, ensure_ascii=False).encode()
    return info["data"]


class Colour(enum.IntEnum):
    RED = 1


@dataclasses.dataclass
class Point:
    x: int
    hidden: str = dataclasses.field(default="h", repr=False)


@attrs.define
class Box:
    item: object


class Hostile:
    def __repr__(self):
        raise RuntimeError


class HostileError(Exception):
    def __str__(self):
        raise RuntimeError


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (Box(Point(1)), {"item": {"x": 1, "hidden": "h"}}),
        (collections.namedtuple("Pair", "a b")(1, 2), {"a": 1, "b": 2}),
        ([datetime.date(2026, 1, 2), Colour.RED, decimal.Decimal("1.50")], ["2026-01-02", 1, "1.50"]),
        ([pathlib.PurePosixPath("/a"), {"b", "a"}, b"text", b"\xff"], ["/a", ["a", "b"], "text", "base64:/w=="]),
        ({1: "a", "1": "b", None: "c", (1, 2): "d"}, {"1": "a", "1#1": "b", "None": "c", "[1, 2]": "d"}),
        ([float("nan"), float("-inf")], ["nan", "-inf"]),
        ([10**5000], ["[TRUNCATED: an integer of 16610 bits]"]),
        ({"\ud800": "a\udfff"}, {"\\ud800": "a\\udfff"}),
        (collections.UserString("hi"), "hi"),
        (Hostile(), "[UNREADABLE: Hostile raised RuntimeError]"),
        (HostileError(), {"type": "HostileError", "message": "[UNREADABLE: HostileError raised RuntimeError]"}),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_applications_pass(value, expected):
    assert traced(value) == expected


def test_a_field_that_its_class_keeps_out_of_repr_is_masked_under_redaction():
    assert traced(Point(1), REDACTED) == {"x": 1, "hidden": MASK}
    assert traced(ValueError([Point(1)]), REDACTED)["message"] == "[Point(x=1)]"
    assert traced(Point(1), bus.MASKED.derive(reveal="data.x")) == {"x": 1, MASK: MASK}


def test_a_dead_proxy_costs_only_itself():
    proxy = weakref.proxy(Hostile())
    with bus.span("s", metadata={"token": proxy}), bus.step_span("s") as step:
        step.set_result(proxy)
        assert traced({"a": 1, "p": proxy}, REDACTED) == {"a": 1, "p": "[UNREADABLE: ProxyType raised ReferenceError]"}


def test_pydantic_and_numpy_values_are_structure():
    pydantic, numpy = pytest.importorskip("pydantic"), pytest.importorskip("numpy")

    class User(pydantic.BaseModel, extra="allow"):
        password: str
        key: pydantic.SecretStr

    assert traced(User(password="p", key="k", age=3), REDACTED) == {
        "password": "[REDACTED:secret]",
        "key": "SecretStr('**********')",
        "age": 3,
    }
    assert traced([numpy.eye(2), numpy.float32("nan"), numpy.int8(3), numpy.True_]) == [
        [[1, 0], [0, 1]],
        "nan",
        3,
        True,
    ]
    assert "[TRUNCATED: " in str(traced(numpy.broadcast_to(0, (10**6, 10**6)), UNMASKED.derive(max_values=50)))


def test_cycles_depth_and_exponential_sharing_get_markers():
    cycle = []
    cycle.append(cycle)
    assert "[CYCLE]" in str(traced(cycle))
    deep = shared = []
    for _ in range(10_000):
        deep = [deep]
    for _ in range(60):
        shared = [shared, shared]
    assert str(traced(deep)).count("[") == 64 + 1
    assert "too deep" in str(traced(deep, UNMASKED.derive(max_depth=10**6)))
    small = UNMASKED.derive(max_values=1000)
    for value in (shared, range(10**18)):
        assert "too many values" in str(traced(value, small))
    assert "too many values" in str(
        bus.ExceptionRaisedEvent(exception=ValueError(shared)).to_tracing_info(masking=small)
    )


def test_the_text_limit_is_in_bytes_and_for_the_whole_event():
    assert traced(["é" * 4, "abcdef", "g"], UNMASKED.derive(max_text=10)) == [
        "éééé",
        "ab[TRUNCATED: 4 more characters]",
        "[TRUNCATED: 1 more characters]",
    ]
    assert len(traced("x" * 9_000_000)) == 8 * 2**20 + len("[TRUNCATED: 611392 more characters]")


@pytest.mark.parametrize("limit", [{"max_text": 20}, {"max_values": 3}, {"max_depth": 1}, {"max_depth": 3}])
def test_content_past_a_limit_spares_names_and_counts_and_can_be_rebuilt(limit):
    completion = bus.LlmCompletion(
        bus.Message("x" * 500, tool_requests=[bus.ToolRequest("t")]), bus.TokenUsage(3, 4), "stöp"
    )
    event = bus.LlmGenerationResponseEvent(llm="modèle", completion=completion, span=bus.Span("s", tags=["é"]))
    info = event.to_tracing_info(masking=UNMASKED.derive(**limit))
    assert "[TRUNCATED: " in str(info["completion"])
    rebuilt = bus.from_tracing_info(info)
    assert (rebuilt.completion.token_usage, rebuilt.completion.finish_reason) == (completion.token_usage, "stöp")
    assert (rebuilt.llm, rebuilt.span.tags) == (event.llm, ("é",))


def test_no_iterator_is_consumed():
    items = iter([1, 2])
    assert traced([items, (item for item in items)]) == ["<list_iterator>", "<generator>"]
    assert list(items) == [1, 2]


def test_containers_that_another_thread_is_changing():
    mapping, members, stop = dict.fromkeys(range(500)), set(range(500)), threading.Event()

    def churn():
        while not stop.is_set():
            mapping[-1] = members.add(-1)
            del mapping[-1]
            members.remove(-1)

    thread = threading.Thread(target=churn)
    thread.start()
    try:
        sizes = {len(part) for _ in range(50) for part in traced([mapping, members])}
    finally:
        stop.set()
        thread.join()
    assert sizes <= {500, 501}


any_text = st.text(st.characters(exclude_categories=()))
hashable = (
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | any_text
    | st.binary()
    | st.datetimes()
    | st.decimals(allow_nan=False)
)
anything = st.recursive(
    hashable | st.complex_numbers() | st.frozensets(hashable, max_size=3),
    lambda inner: st.lists(inner) | st.dictionaries(hashable, inner) | st.tuples(inner) | inner.map(Box),
    max_leaves=12,
)


@given(anything, any_text, st.sampled_from([bus.MASKED, REDACTED, UNMASKED]))
def test_any_value_gives_strict_json_leaves_the_event_unchanged_and_survives_the_round_trip(value, name, policy):
    event = bus.CustomEvent(name=name, data=[value], span=bus.Span(name, tags=[name], metadata={name: value}))
    before = ascii(event.data), copy.copy(event.span.metadata)
    info = json.loads(json.dumps(event.to_tracing_info(masking=policy), allow_nan=False, ensure_ascii=False).encode())
    assert (ascii(event.data), event.span.metadata) == before
    assert bus.from_tracing_info(info).to_tracing_info(masking=policy) == info
