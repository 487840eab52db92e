"""What a provider's stream says of its bill, kept from where LangChain makes a chunk and drops it.

A chunk belongs to the application and must not change, so its bill waits here for the callback that is given it.
"""

from contextvars import ContextVar
from typing import Any

from eventbus._reading.usage import field_at
from eventbus._support.patches import Function
from eventbus.adapters import Adapter, contained

# The latest chunk that had a bill, and that bill, under the keys of a whole reply's `response_metadata`.
# A chunk is known by its message's `additional_kwargs`, which the copies that LangChain makes of it share.
_latest: ContextVar[tuple[object, dict[str, Any]] | None] = ContextVar("eventbus.langchain_bill", default=None)


def keeping_openai(adapter: Adapter, convert: Function) -> Function:
    def observed(model: Any, chunk: Any, *args: Any, **kwargs: Any) -> Any:
        made = convert(model, chunk, *args, **kwargs)
        if made is not None and field_at(chunk, "usage") and adapter.is_heard:
            with contained("the usage in a LangChain stream"):
                said = {"model_name": chunk.get("model"), "service_tier": chunk.get("service_tier")}
                _keep(made.message, {"token_usage": chunk["usage"], **said})
        return made

    return observed


def keeping_anthropic(adapter: Adapter, convert: Function) -> Function:
    def observed(*args: Any, **kwargs: Any) -> Any:
        made = convert(*args, **kwargs)
        event = args[-1] if args else None
        if getattr(event, "type", None) in ("message_start", "message_delta") and adapter.is_heard:
            with contained("the usage in a LangChain stream"):
                usage = field_at(event, "usage") or field_at(event, "message", "usage")
                # Without `stream_usage` the first event makes no chunk, and the last has only part of the bill.
                if usage and made[0] is not None and kwargs.get("stream_usage", True):
                    _keep(made[0], {"usage": usage.model_dump(exclude_none=True, warnings=False)})
        return made

    return observed


def _keep(message: Any, bill: dict[str, Any]) -> None:
    _latest.set((message.additional_kwargs, bill))


def add_bill(so_far: dict[str, Any], chunk: object) -> None:
    """A stream's counts are running totals, and one that is absent has not changed."""
    if (latest := _latest.get()) and latest[0] is field_at(chunk, "message", "additional_kwargs"):
        for name, value in latest[1].items():
            if value:
                so_far[name] = {**so_far.get(name, {}), **value} if name == "usage" else value
