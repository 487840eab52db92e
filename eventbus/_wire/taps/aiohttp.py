"""The tap on aiohttp."""

import functools
import io
from types import SimpleNamespace
from typing import Any

from eventbus._support.patches import Function, Patches
from eventbus._wire.sending import intercept_url
from eventbus._wire.taps.aiohttp_body import played_response, watch_response, without_usage
from eventbus._wire.usage_chunk import headers_for


def install(aiohttp: Any, patches: Patches) -> None:
    patches.wrap(aiohttp.ClientSession, "_request", functools.partial(_requesting, aiohttp))
    for name in ("post", "request"):
        patches.wrap(aiohttp.ClientSession, name, functools.partial(_above_mocks, aiohttp))


def _above_mocks(aiohttp: Any, call: Function) -> Function:
    """A mock such as vcrpy replaces `_request`, and the tap with it. These methods use only that of their session."""

    def observed(session: Any, /, *args: Any, **kwargs: Any) -> Any:
        if getattr(aiohttp.ClientSession._request, "__code__", None) is _TAP_CODE:
            return call(session, *args, **kwargs)
        request = _requesting(aiohttp, lambda _, *args, **options: session._request(*args, **options))
        return call(SimpleNamespace(_request=functools.partial(request, session)), *args, **kwargs)

    return observed


def _requesting(aiohttp: Any, request: Function) -> Function:
    async def observed(session: Any, method: str, str_or_url: Any, **options: Any) -> Any:
        url = str(str_or_url)
        if "://" not in url and session._base_url is not None:
            url = str(session._build_url(str_or_url))
        if (sending := intercept_url("aiohttp", method.upper(), url, lambda: _body_in(session, options))) is None:
            return await request(session, method, str_or_url, **options)
        headers = aiohttp.client.CIMultiDict(options.get("headers") or ())
        with await sending.astart([*session.headers, *headers]):
            if sending.answer:
                response = played_response(sending.answer, method, url)
                await _check_status(response, session, options.get("raise_for_status"))
            else:
                if sending.body:
                    headers.update(headers_for(sending.body))
                    del headers["Content-Length"]  # aiohttp sets it, unless it is told to compress or chunk
                    headers.setdefault("Content-Type", session.headers.get("Content-Type", "application/json"))
                    options |= {"headers": headers, "data": sending.body, "json": None}
                response = await request(session, method, str_or_url, **options)
            is_decoded = session.auto_decompress if (asked := options.get("auto_decompress")) is None else asked
            if exchange := sending.answered(response.status, response.headers):
                watch_response(response, exchange, is_decoded=is_decoded)
            if sending.body and response.ok and "content-encoding" not in response.headers:
                response.content = without_usage(response.content)
            return response

    return observed


_TAP_CODE = _requesting(None, print).__code__


def _body_in(session: Any, options: dict[str, Any]) -> object:
    if (document := options.get("json")) is not None:
        return (getattr(session, "_json_serialize_bytes", None) or session.json_serialize)(document)
    body = options.get("data")
    body = getattr(body, "_value", body)  # a payload
    return body.getvalue()[body.tell() :] if isinstance(body, io.BytesIO) else body


async def _check_status(response: Any, session: Any, asked: Any) -> None:
    check = session.raise_for_status if asked is None else asked
    if callable(check):
        await check(response)
    elif check:
        response.raise_for_status()
