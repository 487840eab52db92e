"""A small tool-calling loop: the worked example of a producer."""

from eventbus.agent._loop import AgentExecutor, AgentResult, Model, ScriptedModel
from eventbus.agent._tools import needs_confirmation

__all__ = ["AgentExecutor", "AgentResult", "Model", "ScriptedModel", "needs_confirmation"]
