"""What a provider's stream says of its bill, kept from where LangChain makes a chunk and drops it.

A chunk belongs to the application and must not change, so its bill waits here for the callback that is given it.
"""

import weakref
from typing import Any

from eventbus._support.patches import Function
from eventbus.adapters import Adapter, contained, field_at

# By the id of a chunk's message, while that lives. The keys are those of a whole reply's `response_metadata`.
_bills: dict[int, dict[str, Any]] = {}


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


def _keep(message: object, bill: dict[str, Any]) -> None:
    weakref.finalize(message, _bills.pop, id(message), None)
    _bills[id(message)] = bill


def add_bill(so_far: dict[str, Any], chunk: object) -> None:
    """A stream's counts are running totals, and one that is absent has not changed."""
    if _bills and (bill := _bills.pop(id(getattr(chunk, "message", None)), None)):
        for name, value in bill.items():
            if value:
                so_far[name] = {**so_far.get(name, {}), **value} if name == "usage" else value
