"""A small tool-calling loop: the worked example of a producer."""

from eventbus.agent._executor import AgentExecutor, AgentResult
from eventbus.agent._loop import Model, ScriptedModel
from eventbus.agent._tools import needs_confirmation

__all__ = ["AgentExecutor", "AgentResult", "Model", "ScriptedModel", "needs_confirmation"]
