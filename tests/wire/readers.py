"""Each way in which a program posts JSON and reads the reply's bytes. A reader adds them to `got` as they come."""

import asyncio
import inspect
import io

import pytest


def httpx_whole(url, body, got):
    got.append(pytest.importorskip("httpx").post(url, json=body, timeout=60).content)


def httpx_streamed(url, body, got, library="httpx"):
    with pytest.importorskip(library).stream("POST", url, json=body, timeout=60) as response:
        for piece in response.iter_bytes():
            got.append(piece)


def httpx2_streamed(url, body, got):
    httpx_streamed(url, body, got, "httpx2")


async def httpx_undecoded(url, body, got):
    client = pytest.importorskip("httpx").AsyncClient(timeout=60)
    async with client, client.stream("POST", url, json=body) as response:
        async for piece in response.aiter_raw():
            got.append(piece)


def requests_whole(url, body, got):
    got.append(pytest.importorskip("requests").post(url, json=body).content)


def requests_streamed(url, body, got):
    with pytest.importorskip("requests").post(url, json=body, stream=True) as response:
        for piece in response.iter_content(50):
            got.append(piece)


def requests_undecoded(url, body, got):
    with pytest.importorskip("requests").post(url, json=body, stream=True) as response:
        while piece := response.raw.read(50):
            got.append(piece)


def requests_as_file(url, body, got):
    with pytest.importorskip("requests").post(url, json=body, stream=True) as response:
        response.raw.decode_content, response.raw.auto_close = True, False
        for line in io.BufferedReader(response.raw, 50):
            got.append(line)


async def aiohttp_whole(url, body, got):
    async with pytest.importorskip("aiohttp").ClientSession() as session, session.post(url, json=body) as response:
        got.append(await response.read())


async def aiohttp_streamed(url, body, got):
    async with pytest.importorskip("aiohttp").request("POST", url, json=body) as response:
        async for piece, _ in response.content.iter_chunks():
            got.append(piece)


async def aiohttp_undecoded(url, body, got):
    root, _, path = url.partition("/v1/")
    session = pytest.importorskip("aiohttp").ClientSession(root, auto_decompress=False)
    async with session, session.post(f"/v1/{path}", json=body) as response:
        async for piece in response.content.iter_chunked(50):
            got.append(piece)


WHOLE = [httpx_whole, requests_whole, aiohttp_whole]
STREAMED = [httpx_streamed, httpx2_streamed, httpx_undecoded, requests_streamed, requests_undecoded, requests_as_file]
STREAMED += [aiohttp_streamed, aiohttp_undecoded]
for_each_library = pytest.mark.parametrize("reader", WHOLE)
for_each_reader = pytest.mark.parametrize("reader", WHOLE + STREAMED)


def read(reader, url, body, got=None):
    got = [] if got is None else got
    if inspect.iscoroutine(work := reader(url, body, got)):
        asyncio.run(work)
    return b"".join(got)


def outcome(reader, url, body):
    """The bytes that a reader gets, or else the class of its error."""
    try:
        return read(reader, url, body)
    except Exception as error:
        return type(error)
