"""A script for the ledger that counts tokens and caches prompts as OpenAI and Anthropic do, and a chat to run on it."""

import json
from itertools import accumulate

import httpx

from tests.ledger import Reply

MARKER = {"cache_control": {"type": "ephemeral"}}
RULES = "Be brief. " * 800


def _unmarked(value):
    if isinstance(value, list):
        return [_unmarked(item) for item in value]
    return {k: _unmarked(v) for k, v in value.items() if k != "cache_control"} if isinstance(value, dict) else value


class Caching:
    """Four bytes are a token. A cache matches a prefix of the tools, the system prompt and the messages."""

    def __init__(self, least=1024):
        self.least, self.stored, self.usages, self.extra = least, set(), [], {}

    def __call__(self, request):
        body = request.json
        blocks = [body.get("tools", []), *body.get("system", []), *body["messages"]]
        prefixes = list(accumulate(json.dumps(_unmarked(block)) for block in blocks))
        sent, answer = len(prefixes[-1]) // 4, f"Answer {len(self.usages)}."
        # Anthropic looks up and stores only as far as a marker. OpenAI needs none, and reads in blocks of 128.
        is_chat = request.api == "chat"
        marked = [at for at, block in enumerate(blocks) if is_chat or "cache_control" in json.dumps(block)]
        usable = [prefix for prefix in prefixes[: max(marked, default=-1) + 1] if len(prefix) // 4 >= self.least]
        read = max((len(prefix) // 4 for prefix in usable if (request.model, prefix) in self.stored), default=0)
        self.stored |= {(request.model, prefixes[at]) for at in marked}
        read -= read % 128 * is_chat
        self.usages.append((sent, read))
        if is_chat:
            return Reply(answer, input_tokens=sent, cached_tokens=read, output_tokens=5)
        written = len(usable[-1]) // 4 - read if usable else 0
        usage = {"cache_read_input_tokens": read, "cache_creation_input_tokens": written, "output_tokens": 5}
        usage["input_tokens"] = sent - read - written
        message = {"type": "message", "role": "assistant", "model": request.model, "stop_reason": "end_turn"}
        return Reply(raw=message | {"content": [{"type": "text", "text": answer}], "usage": usage} | self.extra)


class Chat:
    """`marks` says where a request to Anthropic has its marker: "last", "system" or nowhere."""

    def __init__(self, url, model, rules=RULES, marks="last"):
        self.url, self.model, self.rules, self.marks = url, model, rules, marks
        self.tools, self.history = ["search"], []

    def say(self, text="And then? " * 150):
        self.history.append(("user", text))
        is_claude = "claude" in self.model
        messages = [{"role": role, "content": [{"type": "text", "text": said}]} for role, said in self.history]
        system = {"type": "text", "text": self.rules}
        if is_claude:
            {"last": messages[-1]["content"][0], "system": system}.get(self.marks, {}).update(MARKER)
            tools = [{"name": name, "input_schema": {"type": "object"}} for name in self.tools]
            body = {"system": [system], "messages": messages, "tools": tools, "max_tokens": 100}
        else:
            tools = [{"type": "function", "function": {"name": name}} for name in self.tools]
            body = {"messages": [{"role": "system", "content": [system]}, *messages], "tools": tools}
        url = self.url + ("/v1/messages" if is_claude else "/v1/chat/completions")
        reply = httpx.post(url, json=body | {"model": self.model}).json()
        answer = reply["content"][0]["text"] if is_claude else reply["choices"][0]["message"]["content"]
        self.history.append(("assistant", answer))
