"""WayFlow's ways to call a tool that the shared scenarios leave out."""

import pytest

import eventbus as bus
from eventbus.listeners import ToolDenied, ToolPolicy

wayflow = pytest.importorskip("wayflowcore")


@pytest.fixture
def refund():
    from wayflowcore.tools import ServerTool

    with bus.instrument(libraries=["wayflow"]):
        yield ServerTool(name="refund", description="Refunds.", input_descriptors=[], func=pytest.fail)


def test_a_flows_step_has_no_model_to_tell_so_the_run_stops(refund):
    from wayflowcore.steps import ToolExecutionStep

    flow = wayflow.Flow.from_steps([ToolExecutionStep(refund, name="step")])
    with bus.register_event_listeners([ToolPolicy(deny="refund")]), pytest.raises(ToolDenied):
        flow.start_conversation().execute()


def test_a_programs_own_span_is_refused_before_its_body_runs(refund):
    from wayflowcore.tools import ToolRequest
    from wayflowcore.tracing.span import ToolExecutionSpan

    policy = ToolPolicy(confirm={"refund": lambda request: False})
    span = ToolExecutionSpan(tool=refund, tool_request=ToolRequest("refund", {}, "c1"))
    with bus.register_event_listeners([policy]), pytest.raises(ToolDenied), span:
        pytest.fail("the tool ran")
