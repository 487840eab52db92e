"""A provider refuses a history whose signed reasoning has changed, so a resumed or played reply must keep it whole."""

import asyncio
import base64
import json
import os
import re
from pathlib import Path

import pytest

import eventbus as bus
from eventbus.recording import Recorder, resume
from eventbus.testing import playback
from tests.ledger import Reply
from tests.playback.asking import httpx

pytestmark = pytest.mark.timeout(300)  # the first test of a heavy library pays for its import


def signed(step):
    return [
        {"type": "thinking", "thinking": f"Bill {step} is next.", "signature": f"signed-{step}"},
        {"type": "redacted_thinking", "data": f"hidden-{step}"},
        {"type": "tool_use", "id": f"toolu_{step}", "name": "pay", "input": {"bill": step}},
    ]


def strict_server(request):
    """Answers as Anthropic does, and with 400 to a history that has lost or moved a signed block."""
    replies = [turn["content"] for turn in request.json["messages"] if turn["role"] == "assistant"]
    if any(blocks[:2] != signed(step)[:2] for step, blocks in enumerate(replies)):
        return Reply("a thinking block was changed", status=400)
    is_done = len(replies) == 3
    blocks = [{"type": "text", "text": "All paid."}] if is_done else signed(len(replies))
    ending = {"stop_reason": "end_turn" if is_done else "tool_use"}
    head = {"id": f"msg_{len(replies)}", "type": "message", "role": "assistant", "model": request.model, "content": []}
    head["usage"] = usage = {"input_tokens": 10, "output_tokens": 100}
    if not request.is_streamed:
        return Reply(raw=head | ending | {"content": blocks})
    events = [{"type": "message_start", "message": head}]
    for index, block in enumerate(blocks):
        deltas = [
            {"type": f"{key}_delta", key: block[key]} for key in ("text", "thinking", "signature") if key in block
        ]
        start = block | {key: "" for key in ("text", "thinking", "signature") if key in block}
        if "input" in block:
            start["input"], deltas = {}, [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
        events.append({"type": "content_block_start", "index": index, "content_block": start})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"type": "content_block_stop", "index": index})
    return Reply(raw=[*events, {"type": "message_delta", "delta": ending, "usage": usage}, {"type": "message_stop"}])


def by_hand(url, pay, stream):
    messages, pay = [{"role": "user", "content": "Pay"}], bus.traced(pay, kind="tool")
    with pytest.importorskip("anthropic").Anthropic(base_url=url, api_key="none") as sdk:
        while True:
            ask = {"model": "claude-sonnet-4-6", "max_tokens": 99, "messages": messages}
            if stream:
                with sdk.messages.stream(**ask) as events:
                    reply = events.get_final_message()
            else:
                reply = sdk.messages.create(**ask)
            if (last := reply.content[-1]).type == "text":
                return last.text
            result = {"type": "tool_result", "tool_use_id": last.id, "content": pay(**last.input)}
            messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": [result]}]


def langgraph(url, pay, stream):
    model = pytest.importorskip("langchain_anthropic").ChatAnthropic(
        model="claude-sonnet-4-6", base_url=url, api_key="none", streaming=stream
    )
    agent = pytest.importorskip("langchain.agents").create_agent(model, [pay])
    return agent.invoke({"messages": [("user", "Pay")]})["messages"][-1].text


def pydantic_ai(url, pay, stream):
    anthropic, library = pytest.importorskip("anthropic"), pytest.importorskip("pydantic_ai")
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.providers.anthropic import AnthropicProvider

    async def listen(context, events):
        async for _ in events:
            pass

    async def main():
        async with anthropic.AsyncAnthropic(base_url=url, api_key="none") as sdk:
            model = AnthropicModel("claude-sonnet-4-6", provider=AnthropicProvider(anthropic_client=sdk))
            agent = library.Agent(model, tools=[pay])
            return (await agent.run("Pay", event_stream_handler=listen if stream else None)).output

    return asyncio.run(main())


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("stack", [by_hand, langgraph, pydantic_ai])
def test_the_provider_takes_a_replayed_reply_back(ledger, path, stack, stream):
    paid = []

    def pay(bill: int) -> str:
        """Pay a bill."""
        paid.append(bill)
        return "paid"

    ledger.script = lambda request: Reply(status=402) if len(request.tool_results) == 2 else strict_server(request)
    with pytest.raises(Exception, match="402"), resume(path):
        stack(ledger.url, pay, stream)
    ledger.script = strict_server
    with resume(path):
        assert stack(ledger.url, pay, stream) == "All paid."
    assert (paid, ledger.calls) == ([0, 1, 2], 4)

    def check(prompt):
        return "All paid." if json.dumps(bus.UNMASKED.apply(prompt)).count("signed-") == 3 else "A signature is lost."

    ledger.reset()
    with bus.instrument(), bus.register_event_listeners([(events := []).append]), bus.span("job"):
        stack(ledger.url, pay, stream)
    with Recorder(played := path.with_name("played.jsonl"), bus.UNMASKED) as recorder:
        last = max(at for at, event in enumerate(events) if isinstance(event, bus.LlmGenerationRequestEvent))
        list(map(recorder, events[:last]))
    with playback(played, tools="recorded", then=[check]):
        assert stack(ledger.url, pay, stream) == "All paid."


def test_every_real_signature_survives_a_resume(path):
    folder = Path(os.environ.get("EVENTBUS_TEST_RECORDINGS") or pytest.skip("EVENTBUS_TEST_RECORDINGS names no folder"))
    lines = [line for name in ("wire", "tool-loops") for line in (folder / f"{name}.jsonl").read_bytes().splitlines()]
    rows = [each for row in map(json.loads, lines) for each in row.get("exchanges", [row])]
    signature = re.compile(rb'"(?:\w*[sS]ignature|encrypted_content)": ?"([^"]+)"')
    for row in rows:
        row["content"] = row["reply"].encode() if "reply" in row else base64.b64decode(row["reply_base64"])
    rows, sent = [row for row in rows if signature.search(row["content"])], []

    def signatures_heard(row):
        def serve(request):
            sent.append(request)
            return httpx.Response(200, headers=row["headers"], content=row["content"])

        with httpx.Client(transport=httpx.MockTransport(serve)) as client:
            return signature.findall(client.post(row["url"], json=row["request"]).content)

    tools = [name for row in rows for name in re.findall(r'"name": "([\w-]+)"', json.dumps(row["request"]))]
    attempts = []
    for _ in range(2):
        with resume(path, rerun=[*tools, "unknown"]):
            attempts.append(list(map(signatures_heard, rows)))
    assert attempts[0] == attempts[1] and len(sent) == len(rows) >= 17
