"""The less common shapes of prompts and replies in each API."""

import pytest

from eventbus import Message, TokenUsage, Tool, ToolRequest, ToolResult
from eventbus.integrations import instrument
from tests.integrations import sdk_samples as samples
from tests.integrations.sdk_samples import CHAT, DONE, MESSAGES, RESPONSES, Server, chat_chunk, listening, sse

SCHEMA = {"type": "object"}
FUNCTION = {"name": "weather", "arguments": '{"city": "Lima"}'}
DESCRIBED = {"name": "weather", "description": "Look it up."}


def observe(api, reply, **options):
    with instrument(), listening() as heard:
        list(api.create(api.client(Server(reply)), stream=isinstance(reply, list), **options))
    return heard


@pytest.mark.parametrize(
    ("api", "options"),
    [
        (
            CHAT,
            {
                "messages": [
                    {"role": "system", "content": "Be brief."},
                    {"role": "assistant", "tool_calls": [{"id": "c1", "type": "function", "function": FUNCTION}]},
                    {"role": "tool", "tool_call_id": "c1", "content": "sunny"},
                ],
                "tools": [{"type": "function", "function": {**DESCRIBED, "parameters": SCHEMA}}],
            },
        ),
        (
            RESPONSES,
            {
                "instructions": "Be brief.",
                "input": [
                    {"type": "function_call", "call_id": "c1", **FUNCTION},
                    {"type": "function_call_output", "call_id": "c1", "output": "sunny"},
                ],
                "tools": [{"type": "function", **DESCRIBED, "parameters": SCHEMA}],
            },
        ),
        (
            MESSAGES,
            {
                "system": [{"type": "text", "text": "Be brief."}],
                "messages": [
                    {
                        "role": "assistant",
                        "content": [{"type": "tool_use", "id": "c1", "name": "weather", "input": {"city": "Lima"}}],
                    },
                    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c1", "content": "sunny"}]},
                ],
                "tools": [{**DESCRIBED, "input_schema": SCHEMA}],
            },
        ),
    ],
    ids=["chat", "responses", "messages"],
)
def test_every_api_gives_the_same_prompt(api, options):
    prompt = observe(api, api.body(), **options)[0].prompt
    assert [(each.role, str(each), each.tool_requests, each.tool_result) for each in prompt.messages] == [
        ("system", "Be brief.", (), None),
        ("assistant", "", (ToolRequest("weather", {"city": "Lima"}, "c1"),), None),
        ("tool", "sunny", (), ToolResult("sunny", "c1")),
    ]
    assert prompt.tools == (Tool("weather", "Look it up.", SCHEMA),)


def test_a_prompt_of_an_unknown_shape_does_not_stop_the_call():
    heard = observe(CHAT, CHAT.body(), messages=[5], tools=[5])
    assert (heard[0].prompt.messages, heard.response.completion.token_usage) == ((), samples.USAGE)


def test_several_choices_stream_the_first_and_keep_the_rest():
    parts = [(1, "B"), (0, "a"), (1, "b"), (0, "A")]
    events = [chat_chunk({"content": text}, index=index) for index, text in parts]
    heard = observe(CHAT, sse([*events, chat_chunk({}, "length", 1), chat_chunk({}, "stop")], DONE), n=2)
    completion = heard.response.completion
    assert (heard.chunks, str(completion), completion.finish_reason) == (["a", "A"], "aA", "stop")
    assert completion.alternative_finish_reasons == ("length",)
    assert (completion.alternatives, completion.token_usage) == ((Message("Bb", "assistant"),), None)


def test_several_choices_in_one_body():
    body = CHAT.body()
    body["choices"].append({"index": 1, "message": {"role": "assistant", "content": None, "refusal": "No."}})
    completion = observe(CHAT, body).response.completion
    assert completion.alternatives == (Message("", "assistant", extra={"refusal": "No."}),)


def call_part(arguments, request_id=None, **fields):
    named = {"name": "weather"} if request_id else {}
    return chat_chunk({"tool_calls": [{"id": request_id, "function": {**named, "arguments": arguments}, **fields}]})


@pytest.mark.parametrize(
    "events",
    [
        [call_part('{"n"', "a", index=0), call_part("{bad", "b", index=1), call_part(": 1}", index=0)],
        [call_part('{"n"', "a"), call_part(": 1}"), call_part("{bad", "b")],
        [call_part('{"n"', "a", index=0), call_part(": 1}", index=0), call_part("{bad", "b", index=0)],
    ],
    ids=["interleaved", "not numbered", "all numbered 0"],
)
def test_tool_calls_are_put_together_and_bad_arguments_kept(events):
    message = observe(CHAT, sse(events, DONE)).response.completion.message
    assert message.tool_requests == (
        ToolRequest("weather", {"n": 1}, "a"),
        ToolRequest("weather", {"arguments": "{bad"}, "b"),
    )


@pytest.mark.parametrize(
    ("usage", "expected"),
    [
        ({"prompt_tokens": 5, "completion_tokens": 0, "prompt_tokens_details": None}, TokenUsage(5, 0)),
        ({"prompt_tokens": "5", "completion_tokens": -1}, None),
        (None, None),
    ],
)
def test_a_count_that_is_missing_or_absurd_is_unknown(usage, expected):
    assert observe(CHAT, {**CHAT.body(), "usage": usage}).response.completion.token_usage == expected


def test_compaction_is_counted():
    body = MESSAGES.body()
    compaction = {"type": "compaction", "input_tokens": 100, "cache_creation_input_tokens": 1000, "output_tokens": 50}
    body["usage"]["iterations"] = [compaction, {**body["usage"], "output_tokens_details": None}]
    assert observe(MESSAGES, body).response.completion.token_usage == TokenUsage(1130, 59, 12, 1008, 4)


@pytest.mark.above_floor
def test_openais_compaction_is_a_call():
    body = {"id": "c", "output": [{"type": "compaction", "id": "i"}], "usage": RESPONSES.body()["usage"]}
    with instrument(), listening() as heard:
        RESPONSES.client(Server(body)).responses.compact(**RESPONSES.request)
    assert (heard.response.outcome, heard.response.completion.token_usage) == ("ok", samples.USAGE)


def test_thinking_and_the_providers_own_tools_are_not_the_reply():
    search = {"type": "server_tool_use", "id": "s1", "name": "web_search", "input": {}}
    hidden = [
        {"type": "content_block_start", "index": 8, "content_block": {"type": "thinking", "thinking": ""}},
        {"type": "content_block_delta", "index": 8, "delta": {"type": "thinking_delta", "thinking": "Hmm"}},
        {"type": "content_block_start", "index": 9, "content_block": search},
        {"type": "content_block_delta", "index": 9, "delta": {"type": "input_json_delta", "partial_json": "{}"}},
    ]
    first, *rest = MESSAGES.stream()
    heard = observe(MESSAGES, [first, *sse(hidden), *rest])
    assert heard.chunks == samples.WORDS
    assert [request.name for request in heard.response.completion.message.tool_requests] == ["weather"]
