"""A small tool-calling loop: the worked example of a producer."""

from eventbus.agent._confirmation import needs_confirmation
from eventbus.agent._executor import AgentExecutor, AgentResult
from eventbus.agent._model import Model, ScriptedModel

__all__ = ["AgentExecutor", "AgentResult", "Model", "ScriptedModel", "needs_confirmation"]
