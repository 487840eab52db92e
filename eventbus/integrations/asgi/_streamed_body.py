"""Closes the generator of a Starlette response whose client has left.

Starlette drops it inside a reference cycle, so its `with` blocks would stay open until some later garbage collection.
"""

import inspect
from collections.abc import AsyncGenerator, Generator
from typing import Any

from eventbus._support.log import log_failure, private_field

Body = Generator[Any, Any, Any] | AsyncGenerator[Any, Any]

_SENDER = ("stream_response", "starlette.responses")


def find_body() -> Body | None:
    """Call this from `send`. ASGI does not pass the response along, but its method is among the callers."""
    frame = inspect.currentframe()
    while frame and (frame.f_code.co_name, frame.f_globals.get("__name__")) != _SENDER:
        frame = frame.f_back
    loss = "a response's generator stays open after its client leaves"
    body = private_field(frame.f_locals.get("self"), "body_iterator", loss) if frame else None
    if inspect.isasyncgen(body) and body.ag_frame and body.ag_code.co_name == "iterate_in_threadpool":
        body = body.ag_frame.f_locals.get("iterator")
    return body if inspect.isgenerator(body) or inspect.isasyncgen(body) else None


async def close_body(body: Body) -> None:
    from starlette.concurrency import run_in_threadpool

    try:
        # A sync generator may block as it closes, so it does that where its other steps ran.
        await (body.aclose() if isinstance(body, AsyncGenerator) else run_in_threadpool(body.close))
    except Exception as error:
        log_failure("A response's generator failed to close after its client left.", error=error)
