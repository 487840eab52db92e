from pathlib import Path

import pytest

PROGRAM = """
from dataclasses import dataclass
from typing import assert_type
import attrs
from eventbus import *

@dataclass(frozen=True)
class Hit(ToolExecutionStartEvent):
    store: Public[str]
    key: str

@attrs.frozen
class Miss(ToolExecutionStartEvent):
    store: Public[str]

class Plain(TextEvent): ...

@traced(kind="tool")
def search(query: str) -> list[str]:
    return [query]

hit = Hit(store="s", key="k", tool="t", tool_request={"a": 1}, name="n")
assert_type(ToolExecutionStartEvent(tool="t", tool_request={}).tool, Tool)
hit.tool.name.upper()
assert_type(hit.store, str)
Miss(store="s", tool=Tool("t"), tool_request={}).tool_request.args.items()
Plain(text="x")
LlmGenerationRequestEvent(llm="m", prompt=[{"role": "user", "content": "hi"}])
LlmGenerationResponseEvent(llm="m", completion=LlmCompletion("hi", TokenUsage(1, 2)))
ToolExecutionResultEvent(tool="t", tool_result="sunny")
assert_type(bind(search)("x"), list[str])
one = GenericEventListener(TextEvent, lambda event: event.text)
many = GenericEventListener([ToolExecutionStartEvent], lambda event: event.tool.name)
two = GenericEventListener([ToolExecutionStartEvent, TextEvent], lambda event: event.event_id)
with register_event_listeners([one, two, many, print]), llm_span("m", "hi", tags=["a"]) as block:
    block.add_chunk("x")

Hit(store=1, key="k", tool="t", tool_request={})  # type: ignore[arg-type]
Miss(store="s")  # type: ignore[call-arg]
TextEvent(text=1)  # type: ignore[arg-type]
GenericEventListener([TextEvent], lambda event: event.tool)  # type: ignore[attr-defined]
GenericEventListener(TextEvent, lambda event: event.tool)  # type: ignore[attr-defined]
search(1)  # type: ignore[arg-type]
"""


def test_mypy_accepts_what_works_and_refuses_what_does_not(tmp_path, monkeypatch):
    api = pytest.importorskip("mypy.api")
    monkeypatch.setenv("MYPYPATH", str(Path(__file__).parents[2]))
    monkeypatch.chdir(tmp_path)
    Path("program.py").write_text(PROGRAM)
    # Following the optional libraries would take a minute.
    Path("mypy.ini").write_text(
        "[mypy]\nfollow_imports = silent\n[mypy-eventbus.integrations.*]\nfollow_imports = skip\n"
    )
    report, _, status = api.run(["--strict", "program.py"])
    assert status == 0, report
