"""One instance of every catalogue class, with a given value planted in each sensitive field."""

import inspect

import eventbus as bus

CATALOGUE = [cls for cls in vars(bus.events).values() if isinstance(cls, type) and issubclass(cls, bus.Event)]


def raised(error):
    try:
        raise error
    except Exception as caught:
        return caught


def sample(cls, secret):
    tool = bus.Tool("search", secret, {"title": secret})
    request = bus.ToolRequest("search", {"q": secret}, confirmed=False, rejection_reason=secret)
    message = bus.Message(secret, "assistant", [request], bus.ToolResult(secret, "call_1"), {"name": secret})
    agent_state = bus.AgentExecutionState(2, secret, secret, [request], request, [tool])
    values = {
        "span": bus.Span("s", tags=["t"], metadata={"user": secret}, conversation_id="c", agent_path=["a"]),
        "llm": bus.LlmModel("gpt-4o", "openai"),
        "prompt": bus.Prompt([message], [tool], {"user": secret}),
        "completion": bus.LlmCompletion(
            message, bus.TokenUsage(3, 2, 1), "stop", "gpt-4o-1", "r1", [message], "flex", 0.5, secret, [request]
        ),
        "conversational_component": bus.ConversationalComponent("helper", "id-1"),
        "conversation": bus.Conversation("c", "chat"),
        "message": secret if cls is bus.ProgressEvent else message,
        "messages": [message],
        "tool": tool,
        "tool_request": request,
        "tool_result": bus.ToolResult({"found": secret}, "call_1"),
        "step": "step",
        "step_result": bus.StepResult({"out": secret}, "left", "Branch"),
        "context_provider": "clock",
        "retriever": "index",
        "documents": [secret, secret],
        "execution_state": agent_state
        if "Agent" in cls.__name__
        else bus.FlowExecutionState("a", ["b"], {"v": secret}),
        "exception": raised(ValueError(secret)),
        "inputs": {"in": secret},
        "should_yield": True,
        "operation": "embeddings",
        "model": bus.LlmModel("text-embedding-3-small", "openai"),
        "token_usage": bus.TokenUsage(3, 0, details={"input_audio_tokens": 1}),
        "cost": "0.25",
        "limit": "tokens",
        "share": 0.8,
        "spent": 880,
        "allowed": 1000,
        "key": secret,
        "score": 0.5,
        "attempt": 1,
        "wait_seconds": 0.5,
        "title": "title",
        "reason": "a worker was lost",
        **dict.fromkeys(["chunk", "content", "output", "query", "text", "data", "input", "comment"], secret),
    }
    return cls(**{name: values[name] for name in inspect.signature(cls).parameters if name in values})
