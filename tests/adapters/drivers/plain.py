"""Programs that post to Chat Completions with no SDK."""

import importlib
import json

from tests.adapters.driver import API_KEY, WireDriver


def text_in(line):
    line = line.decode() if isinstance(line, bytes) else line
    choices = json.loads(line[5:])["choices"] if line.startswith("data: {") else ()
    return "".join(choice["delta"].get("content") or "" for choice in choices)


def answer_in(body):
    if "error" in body:
        raise RuntimeError(body["error"]["message"])
    return body["choices"][0]["message"]["content"]


class _Plain(WireDriver):
    model = "gpt-4o"
    #: The name of the client's class.
    kind: str

    def client(self):
        return self.shared(getattr(importlib.import_module(self.needs[0]), self.kind))

    def request(self, url, prompt, stream=False):
        body = {"model": self.model, "messages": [{"role": "user", "content": prompt}]}
        body |= {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
        return {"url": f"{url}/v1/chat/completions?key={API_KEY}", "json": body, "headers": {"authorization": API_KEY}}


class Httpx(_Plain):
    needs, kind = ("httpx",), "Client"

    def run(self, url, prompt, lookup):
        return answer_in(self.client().post(**self.request(url, prompt), timeout=60).json())

    def stream(self, url, prompt):
        with self.client().stream("POST", **self.request(url, prompt, stream=True), timeout=60) as response:
            yield from map(text_in, response.iter_lines())


class AsyncHttpx(_Plain):
    needs, kind = ("httpx",), "AsyncClient"

    async def run(self, url, prompt, lookup):
        return answer_in((await self.client().post(**self.request(url, prompt), timeout=60)).json())

    async def stream(self, url, prompt):
        async with self.client().stream("POST", **self.request(url, prompt, stream=True), timeout=60) as response:
            async for line in response.aiter_lines():
                yield text_in(line)


class Requests(_Plain):
    needs, kind = ("requests",), "Session"

    def run(self, url, prompt, lookup):
        return answer_in(self.client().post(**self.request(url, prompt)).json())

    def stream(self, url, prompt):
        with self.client().post(**self.request(url, prompt, stream=True), stream=True) as response:
            yield from map(text_in, response.iter_lines())


class Aiohttp(_Plain):
    needs, kind = ("aiohttp",), "ClientSession"

    async def run(self, url, prompt, lookup):
        request = self.request(url, prompt)
        async with self.client().post(request.pop("url"), **request) as response:
            return answer_in(await response.json())

    async def stream(self, url, prompt):
        request = self.request(url, prompt, stream=True)
        async with self.client().post(request.pop("url"), **request) as response:
            async for line in response.content:
                yield text_in(line)
