"""Records the calls of the `openai` SDK, and gives the reference agent a model that uses it."""

import asyncio
import json
import os
from collections.abc import Callable
from typing import Any

from eventbus import LlmCompletion, LlmModel, Message, Prompt, Tool, ToolRequest
from eventbus._formats.chat import ChatReply
from eventbus._formats.reply import ReplyCutOffError
from eventbus._support.patches import require
from eventbus.adapters import provider_of
from eventbus.integrations._sdk import OPENAI

__all__ = ["OpenAIModel", "instrument", "uninstrument"]

_openai = require("openai", "openai", __name__)
instrument, uninstrument = OPENAI.instrument, OPENAI.uninstrument
# The SDK insists on a key, which a local server ignores.
_NO_KEY = "none"


class OpenAIModel:
    """Streams replies from OpenAI or a compatible server. `generation_options` go into every request.

    With `base_url`, the only key sent is `api_key`. Each call opens its own connection, so that any
    event loop can use the model. Pass an `AsyncOpenAI` as `client` to keep connections on one loop.
    """

    def __init__(
        self,
        model: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        client: Any = None,
        **generation_options: Any,
    ) -> None:
        if not isinstance(model, str) or not model:
            raise TypeError(f"model must be a model's name, not {model!r}")
        if taken := generation_options.keys() & {"messages", "tools", "stream"}:
            raise TypeError(f"{min(taken)} is not a generation option: the model sets it from the agent's prompt")
        if client is None:
            self._connection = _connection(base_url, api_key)
        elif base_url is not None or api_key is not None:
            raise TypeError("pass either client, or base_url and api_key; a client has its own")
        elif not isinstance(client, _openai.AsyncOpenAI):
            raise TypeError(f"client must be an openai.AsyncOpenAI, not {type(client).__name__}")
        url = client.base_url if client else base_url or os.environ.get("OPENAI_BASE_URL")
        by_class = "azure.ai.openai" if isinstance(client, _openai.AsyncAzureOpenAI) else "openai"
        self.llm = LlmModel(model, provider_of(url) or by_class)
        self._client = client
        self._options = generation_options

    async def generate(self, prompt: Prompt, on_chunk: Callable[[str], None]) -> LlmCompletion:
        """Return the reply, passing its text to `on_chunk` as it arrives."""
        if self._client is not None:
            return await self._generate(self._client, prompt, on_chunk)
        # In a thread, because loading the certificates would hold up the loop.
        async with await asyncio.to_thread(_openai.AsyncOpenAI, **self._connection) as client:
            return await self._generate(client, prompt, on_chunk)

    async def _generate(self, client: Any, prompt: Prompt, on_chunk: Callable[[str], None]) -> LlmCompletion:
        stream = await client.chat.completions.create(**self._request(prompt))
        reply = ChatReply()
        async with stream:
            async for chunk in stream:
                if text := reply.read_event(chunk.to_dict(warnings=False)):
                    on_chunk(text)
        if not reply.is_complete():
            raise ReplyCutOffError("the stream ended before the reply did")
        return reply.completion()

    def _request(self, prompt: Prompt) -> dict[str, Any]:
        request = {"stream_options": {"include_usage": True}, **self._options, **(prompt.generation_config or {})}
        request.update(model=self.llm.model_id, messages=list(map(_message, prompt.messages)), stream=True)
        if prompt.tools:
            request["tools"] = list(map(_tool, prompt.tools))
        else:  # OpenAI refuses these without tools
            request.pop("tool_choice", None)
            request.pop("parallel_tool_calls", None)
        return {name: value for name, value in request.items() if value is not None}


def _connection(base_url: str | None, api_key: str | None) -> dict[str, Any]:
    if base_url is None:
        api_key = api_key or os.environ.get("OPENAI_API_KEY")
        if not api_key and not os.environ.get("OPENAI_BASE_URL"):
            raise ValueError("OpenAIModel needs api_key or OPENAI_API_KEY, or base_url for a server without keys")
        return {"api_key": api_key or _NO_KEY}
    if not str(base_url).lower().startswith(("http://", "https://")):
        raise ValueError("base_url must start with http:// or https://, as in http://127.0.0.1:8080/v1")
    # The SDK also fills these headers from the environment, where they are meant for OpenAI.
    custom = [line.partition(":")[0].strip() for line in os.environ.get("OPENAI_CUSTOM_HEADERS", "").splitlines()]
    ambient = [name for name in (*custom, "OpenAI-Organization", "OpenAI-Project") if name.lower() != "authorization"]
    headers = {**dict.fromkeys(filter(None, ambient), _openai.Omit()), "Authorization": f"Bearer {api_key or _NO_KEY}"}
    return {"base_url": base_url, "api_key": api_key or _NO_KEY, "default_headers": headers}


def _message(message: Message) -> dict[str, Any]:
    if result := message.tool_result:
        content = message.content or result.content
        text = content if isinstance(content, str) else _as_json(content)
        return {"role": "tool", "tool_call_id": result.tool_request_id, "content": text}
    fields: dict[str, Any] = {"role": message.role, "content": message.content}
    if message.tool_requests:
        fields["tool_calls"] = list(map(_tool_call, message.tool_requests))
    return fields


def _tool_call(request: ToolRequest) -> dict[str, Any]:
    function = {"name": request.name, "arguments": _as_json(dict(request.args))}
    return {"id": request.tool_request_id, "type": "function", "function": function}


def _tool(tool: Tool) -> dict[str, Any]:
    schema = dict(tool.parameters or {"type": "object", "properties": {}})
    described = {"description": tool.description} if tool.description else {}
    return {"type": "function", "function": {"name": tool.name, **described, "parameters": schema}}


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
