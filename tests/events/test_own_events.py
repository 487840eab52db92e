import dataclasses
import json
import sys
from typing import ClassVar

import attr
import attrs
import pytest

import eventbus as bus
from eventbus import MASK, REDACTED, UNMASKED, Event, Public, from_tracing_info

STYLES = {
    "attrs": attrs.frozen,
    "attrs without slots": attrs.frozen(slots=False),
    "classic attrs": attr.s(auto_attribs=True, frozen=True),
    "dataclass": dataclasses.dataclass(frozen=True),
    "dataclass with slots": dataclasses.dataclass(frozen=True, slots=True),
}
each_style = pytest.mark.parametrize("define", STYLES.values(), ids=STYLES)


@each_style
def test_fields_are_sensitive_unless_public_and_inherited_shorthands_work(define):
    @define
    class CachedCall(bus.ToolExecutionStartEvent):
        store: Public[str]
        key: str
        hits: "Public[int | None]" = None
        unresolved: "Public[Missing]" = "hidden"  # noqa: F821
        shared: ClassVar[int] = 1

    with bus.span("around") as around:
        event = CachedCall(store="redis", key="s3cret", hits=2, tool="search", tool_request={"q": "s3cret"})
    info = event.to_tracing_info()
    assert (event.tool_request.name, event.span) == ("search", around.span)
    assert [info[key] for key in ("store", "key", "hits", "unresolved")] == ["redis", MASK, 2, MASK]
    assert "s3cret" not in repr(event)
    assert "store='redis'" in repr(event)
    with pytest.raises(TypeError, match=r"\.tool"):
        CachedCall(store="", key="", tool=5, tool_request={})
    rebuilt = from_tracing_info(event.to_tracing_info(False))
    assert (type(rebuilt), rebuilt.key, rebuilt.tool) == (CachedCall, "s3cret", event.tool)


def test_a_subclass_without_fields_needs_no_decorator_and_one_with_fields_is_told():
    class Plain(bus.TextEvent):
        pass

    class Forgot(Event):
        size: int = 1

    assert Plain(text="x").to_tracing_info()["event_type"] == "Plain"
    for fields in ({}, {"size": 2}):
        with pytest.raises(TypeError, match=r"Forgot\.size .* @attrs\.frozen"):
            Forgot(**fields)


def test_a_dataclass_extends_an_attrs_class_with_its_converters_but_not_the_reverse():
    @attrs.frozen
    class Base(Event):
        size: int = attrs.field(converter=int, validator=attrs.validators.gt(0))

    @dataclasses.dataclass(frozen=True)
    class Middle(Base):
        extra: str

    @attrs.frozen
    class Top(Middle):
        more: str = ""

    assert Middle(size="3", extra="x").size == 3
    with pytest.raises(ValueError, match="size"):
        Middle(size=0, extra="x")
    with pytest.raises(TypeError, match=r"Middle\.extra"):
        Top(size=1)


def test_a_post_init_of_ones_own_sees_converted_fields():
    @dataclasses.dataclass(frozen=True)
    class Checked(bus.StepInvocationStartEvent):
        def __post_init__(self):
            seen.append(self.step)

    seen = []
    Checked(step="s", inputs={})
    assert seen == [bus.Step("s")]


@each_style
@pytest.mark.parametrize("name", ["trace_id", "event_type", "tags", "name", "timestamp"])
def test_a_reserved_key_is_refused_when_the_class_is_defined(define, name):
    with pytest.raises(TypeError, match=f"Clash.{name} collides"):
        define(type("Clash", (Event,), {"__annotations__": {name: str}}))


@each_style
def test_payloads_and_exceptions_in_own_fields_stay_masked(define):
    @define
    class Handoff(Event):
        request: bus.ToolRequest
        history: Public[list]
        error: Exception
        anything: bus.Tool

    secret = "s3cret"
    event = Handoff(bus.ToolRequest("t", {"a": secret}), [bus.Message(secret)], ValueError(secret), secret)
    assert secret not in json.dumps(event.to_tracing_info()) + repr(event)
    assert json.dumps(event.to_tracing_info(False)).count(secret) == 5


@pytest.mark.parametrize("define", [lambda cls: cls, STYLES["attrs"], STYLES["dataclass"]])
def test_a_wayflow_style_override_takes_every_policy(define):
    @define
    class Ported(bus.TextEvent):
        def to_tracing_info(self, mask_sensitive_information=True):
            mine = MASK if mask_sensitive_information else {self.text}
            return {**super().to_tracing_info(mask_sensitive_information), "mine": mine}

    event = Ported(text="ada@example.com")

    def read(**options):
        return [event.to_tracing_info(**options)[key] for key in ("text", "mine")]

    assert read() == [MASK, MASK]
    assert read(masking=REDACTED) == ["[REDACTED:email]", MASK]
    assert read(masking=UNMASKED) == read(mask_sensitive_information=False) == [event.text, [event.text]]


def test_an_override_that_raises_fails_closed():
    class Broken(bus.ProgressEvent):
        def to_tracing_info(self, mask_sensitive_information=True):
            raise KeyError

    info = Broken(title="private").to_tracing_info()
    assert (info["event_type"], info["tracing_error"]) == ("Broken", "to_tracing_info raised KeyError")
    assert "title" not in info


def test_a_class_that_is_not_imported_comes_back_as_its_catalogue_class_with_its_keys_kept():
    info = bus.TextEvent(text="x").to_tracing_info(False)
    info.update(event_type="Note", name="Note", event_class="this.Note", catalogue_class="TextEvent", author="ada")
    event = from_tracing_info(info)
    assert (type(event), event.name, event.text) == (bus.TextEvent, "Note", "x")
    assert event.to_tracing_info(False) == info
    assert event.to_tracing_info()["author"] == MASK
    assert "this" not in sys.modules


def test_what_a_class_withholds_itself_stays_withheld_under_redaction():
    @dataclasses.dataclass(frozen=True)
    class Careful(bus.TextEvent):
        dsn: str = dataclasses.field(repr=False)

        def to_tracing_info(self, mask_sensitive_information=True):
            return {**super().to_tracing_info(mask_sensitive_information), "text": MASK}

    info = Careful(text="x", dsn="y").to_tracing_info(masking=REDACTED)
    assert (info["text"], info["dsn"]) == (MASK, MASK)


def test_a_mixin_neither_takes_a_reserved_key_nor_disables_the_shorthands():
    @dataclasses.dataclass(frozen=True)
    class Person:
        name: str = ""

    class Checked:
        def __post_init__(self):
            seen.append(self.step)

    def extend(*bases):
        return dataclasses.dataclass(frozen=True)(type("Mixed", bases, {}))

    seen = []
    with pytest.raises(TypeError, match="name collides"):
        extend(Person, Event)(name="Ada")
    extend(Checked, bus.StepInvocationStartEvent)(step="s", inputs={})
    extend(bus.StepInvocationStartEvent, Checked)(step="s", inputs={})
    assert seen == [bus.Step("s")] * 2
