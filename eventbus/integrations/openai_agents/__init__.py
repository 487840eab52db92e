"""Records the runs of the OpenAI Agents SDK, whether or not its own tracing is on.

Its tracing falls silent when disabled, and its hooks hear of no errors and run in tasks of their own. So this wraps.
"""

import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any

from eventbus._support.patches import require, through
from eventbus.adapters import Adapter, Patches, around, contained
from eventbus.integrations._frameworks import hear_requests_beneath
from eventbus.integrations.openai_agents import _models, _runs

__all__ = ["instrument", "uninstrument"]

_agents = require("agents", "openai-agents", __name__)
_ACTIONS = ("ApplyPatchAction", "ComputerAction", "CustomToolAction", "LocalShellAction", "ShellAction")
_GUARDRAILS = {
    "InputGuardrail": "input_guardrail",
    "OutputGuardrail": "output_guardrail",
    "ToolInputGuardrail": "tool_input_guardrail",
    "ToolOutputGuardrail": "tool_output_guardrail",
}


def _is_in_run() -> bool:
    return _runs.current_run() is not None and _adapter.is_heard


def _choosing_model(patches: Patches, /, *args: Any, **kwargs: Any) -> Iterator[Any]:
    """Models are made by subclassing, so the class in use is known only now."""

    @contained("an Agents SDK model")
    def wrap_class(model: Any) -> None:
        patches.wrap(type(model), "get_response", around(_models.responding, _is_in_run))
        if getattr(type(model), "stream_response", None):
            patches.wrap(type(model), "stream_response", through(_models.streamed, when=_is_in_run))

    yield wrap_class


def _install(patches: Patches) -> None:
    hear_requests_beneath(patches)

    def wrap(owner: object, name: str, hook: Callable[..., Iterator[Any]]) -> None:
        patches.wrap(owner, name, around(hook, _is_in_run))

    def internal(name: str) -> Any:
        return importlib.import_module(f"agents.run_internal.{name}")

    run, loop, actions = _agents.run, internal("run_loop"), internal("tool_actions")
    _adapter._hook(run.AgentRunner, "run", _runs.running)
    _adapter._hook(run, "start_streaming", _runs.streaming)
    for module, turn in ((run, "run_single_turn"), (loop, "run_single_turn_streamed")):
        wrap(module, turn, _runs.taking_turn)
        wrap(module, "resolve_interrupted_turn", _runs.resuming)
    wrap(internal("turn_resolution"), "execute_handoffs", _runs.handing_off)
    wrap(internal("turn_resolution"), "process_model_response", _runs.finding)
    wrap(_agents.RunContextWrapper, "get_approval_status", _runs.checking_approval)
    for name, kind in _GUARDRAILS.items():
        wrap(getattr(_agents, name), "run", functools.partial(_runs.guarding, kind))

    wrap(loop, "get_model", functools.partial(_choosing_model, patches))
    wrap(internal("model_retry"), "_evaluate_retry", _models.deciding_on_retry)

    invoking = through(_runs.invoking, _agents.tool._FunctionToolInvocationResult, when=_is_in_run)
    patches.wrap(internal("tool_execution"), "_invoke_function_tool_with_metadata", invoking)
    wrap(_agents.tool, "maybe_invoke_function_tool_failure_error_function", _runs.failing)
    wrap(actions, "log_tool_action_error", _runs.failing)
    for name in _ACTIONS:
        patches.wrap(getattr(actions, name), "execute", through(_runs.built_in, actions, when=_is_in_run))


_adapter = Adapter("openai-agents", _install, floor="0.24")
instrument, uninstrument = _adapter.instrument, _adapter.uninstrument
