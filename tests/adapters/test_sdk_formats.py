"""The less common shapes of prompts and replies in each API."""

import pytest

from eventbus import Message, TokenUsage, Tool, ToolRequest, ToolResult
from eventbus.integrations import instrument
from tests.adapters import sdk_samples as samples
from tests.adapters.sdk_samples import CHAT, DONE, MESSAGES, RESPONSES, Server, chat_chunk, listening, sse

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
    completion = heard.response.completion
    assert (completion.reasoning, completion.hosted_tool_calls) == ("Hmm", (ToolRequest("web_search", {}, "s1"),))


def chat_saying(**fields):
    return {**CHAT.body(), "choices": [{"message": {"content": "Yes", **fields}, "finish_reason": "stop"}]}


THOUGHT = "Let me think"
THINKING_PARTS = [
    {"type": "thinking", "thinking": [{"type": "text", "text": THOUGHT}]},
    {"type": "text", "text": "Yes"},
]
SUMMARY = {"type": "reasoning", "summary": [{"type": "summary_text", "text": THOUGHT}]}


@pytest.mark.parametrize(
    ("api", "reply"),
    [
        (MESSAGES, {**MESSAGES.body(), "content": [{"type": "thinking", "thinking": THOUGHT}, THINKING_PARTS[1]]}),
        (RESPONSES, {**RESPONSES.body(), "output": [SUMMARY, *RESPONSES.body("Yes")["output"]]}),
        (CHAT, chat_saying(reasoning_content=THOUGHT)),
        (CHAT, chat_saying(content=THINKING_PARTS)),
        (CHAT, sse(map(chat_chunk, [{"reasoning": "Let me"}, {"reasoning": " think"}, {"content": "Yes"}]), DONE)),
        (CHAT, sse([chat_chunk({"content": [part]}) for part in THINKING_PARTS], DONE)),
    ],
)
def test_reasoning_is_kept_apart_and_is_sensitive(api, reply):
    end = observe(api, reply).response
    assert (str(end.completion), end.completion.reasoning) == ("Yes", THOUGHT)
    assert THOUGHT not in f"{end!r} {end.to_tracing_info()}"
    assert THOUGHT in str(end.to_tracing_info(mask_sensitive_information=False))


def as_body_and_stream(body):
    return [body, sse([{"type": f"response.{body['status']}", "response": body}])]


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"output": []}, "completed"),
        ({}, "tool_calls"),
        ({"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}, "length"),
        ({"status": "incomplete", "incomplete_details": {"reason": "content_filter"}}, "content_filter"),
        ({"status": "incomplete"}, "incomplete"),
    ],
)
def test_a_response_says_why_it_finished(fields, reason):
    for reply in as_body_and_stream({**RESPONSES.body(), **fields}):
        assert observe(RESPONSES, reply).response.completion.finish_reason == reason


@pytest.mark.parametrize(
    ("tool", "args", "fields", "is_hosted"),
    [
        ("shell", {"action": {"commands": ["ls"]}}, {}, False),
        ("local_shell", {"action": {"command": ["ls"]}}, {}, False),
        ("apply_patch", {"operation": {"type": "delete_file", "path": "a"}}, {}, False),
        ("computer", {"action": {"type": "screenshot"}}, {}, False),
        ("tool_search", {"q": "a"}, {"execution": "client", "arguments": {"q": "a"}}, False),
        ("shell", {"action": {"commands": ["ls"]}}, {"environment": {"type": "container_reference"}}, True),
        ("web_search", {"action": {"type": "search", "query": "a"}}, {}, True),
        ("mcp", {"q": "a"}, {"arguments": '{"q": "a"}'}, True),
    ],
)
def test_a_responses_calls_are_the_clients_or_the_providers(tool, args, fields, is_hosted):
    item, expected = {"type": f"{tool}_call", "call_id": "c1", **args, **fields}, (ToolRequest(tool, args, "c1"),)
    for reply in as_body_and_stream({**RESPONSES.body(), "output": [item]}):
        completion = observe(RESPONSES, reply).response.completion
        found = completion.message.tool_requests, completion.hosted_tool_calls, completion.finish_reason
        assert found == (((), expected, "completed") if is_hosted else (expected, None, "tool_calls"))


def test_a_shell_call_and_its_output_are_paired_in_the_next_prompt():
    call = {"type": "shell_call", "call_id": "c1", "action": {"commands": ["ls"]}}
    output = {"type": "shell_call_output", "call_id": "c1", "output": [{"stdout": "a"}]}
    asked, answered = observe(RESPONSES, RESPONSES.body(), input=[call, output])[0].prompt.messages
    assert asked.tool_requests[0].tool_request_id == answered.tool_result.tool_request_id == "c1"


@pytest.mark.parametrize(
    ("api", "field", "without_id"),
    [
        (RESPONSES, "input", {"type": "function_call_output", "output": "sunny"}),
        (CHAT, "messages", {"role": "tool", "content": "sunny"}),
        (MESSAGES, "messages", {"role": "user", "content": [{"type": "tool_result", "content": "sunny"}]}),
    ],
)
def test_an_item_that_cannot_be_read_costs_only_itself(api, field, without_id):
    prompt = observe(api, api.body(), **{field: [*samples.QUESTION, 5, without_id]})[0].prompt
    assert [(each.role, str(each)) for each in prompt.messages] == [("user", "Weather?"), ("tool", "sunny")]
