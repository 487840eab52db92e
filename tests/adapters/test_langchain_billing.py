"""What a call through LangChain costs, with only LangChain's adapter on."""

import asyncio
from decimal import Decimal

import httpx
import pytest
from langchain_anthropic import ChatAnthropic
from langchain_core.caches import InMemoryCache
from langchain_core.embeddings import Embeddings, FakeEmbeddings
from langchain_core.messages import AIMessage, HumanMessage
from langchain_openai import OpenAIEmbeddings

import eventbus
from eventbus import ModelCallEndEvent, TokenUsage
from eventbus.integrations.langchain import EventBusCallbackHandler
from eventbus.listeners import Budget, BudgetExceeded, RunStats
from tests.adapters import sdk_samples as samples
from tests.adapters.langchain_samples import Scripted, chat_model
from tests.adapters.sdk_samples import CHAT, MESSAGES, RESPONSES, USAGE, Server, listening, read_all, sse

whole_or_streamed = pytest.mark.parametrize("is_streamed", [False, True], ids=["whole", "streamed"])
TEXT = {"type": "text", "text": "Sunny"}
OPENROUTER = {"base_url": "https://openrouter.ai/api/v1"}  # only a name: the mock transport answers


@pytest.fixture(autouse=True)
def observed():
    with eventbus.instrument(libraries=["langchain"]):
        yield


def ask(model, is_streamed=False, prompt="hi"):
    with listening(stats := RunStats()) as heard:
        list(model.stream(prompt)) if is_streamed else model.invoke(prompt)
    return heard, stats


def gpt(is_streamed, usage, *, model="gpt-5", options=None, **head):
    head["model"] = model
    last = [samples.chat_chunk({"role": "assistant", "content": "Sunny"}, "stop") | head]
    stream = sse([*last, {**last[0], "choices": [], "usage": usage}], samples.DONE)
    body = samples.chat_body(calls_tool=False) | head | {"usage": usage}
    return chat_model(Server(stream if is_streamed else body), model=model, stream_usage=True, **options or {})


def tokens(prompt, completion, **more):
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion, **more}


def claude_on(server, model="claude-sonnet-4-5"):
    chat = ChatAnthropic(model=model, max_tokens=1000, api_key="k", base_url="http://127.0.0.1:9")
    vars(chat)["_client"] = MESSAGES.client(server)  # it takes no HTTP client
    return chat


def claude(is_streamed, usage, blocks=(TEXT,), model="claude-sonnet-4-5"):
    body = samples.messages_body() | {
        "model": model,
        "content": list(blocks),
        "usage": usage,
        "stop_reason": "end_turn",
    }
    last = {key: value for key, value in usage.items() if key != "cache_creation"}
    events = [{"type": "message_start", "message": body | {"content": [], "stop_reason": None}}]
    for index, block in enumerate(blocks):
        kind = block["type"]
        is_delta = kind in ("text", "thinking")
        events.append(
            {"type": "content_block_start", "index": index, "content_block": block | ({kind: ""} if is_delta else {})}
        )
        if is_delta:
            events.append(
                {"type": "content_block_delta", "index": index, "delta": {"type": f"{kind}_delta", kind: block[kind]}}
            )
        events.append({"type": "content_block_stop", "index": index})
    events += [{"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": last}, {"type": "message_stop"}]
    return claude_on(Server(sse(events) if is_streamed else body), model)


def cached_for(*lifetimes):
    return [HumanMessage([TEXT | {"cache_control": {"type": "ephemeral", "ttl": ttl}} for ttl in lifetimes])]


def written(short, long):
    split = {"ephemeral_5m_input_tokens": short, "ephemeral_1h_input_tokens": long}
    return {"input_tokens": 0, "output_tokens": 0, "cache_creation_input_tokens": short + long, "cache_creation": split}


@whole_or_streamed
@pytest.mark.parametrize(("tier", "cost"), [("flex", "0.1125"), ("priority", "0.45"), ("default", "0.225")])
def test_the_service_tier_sets_the_price(is_streamed, tier, cost):
    heard, stats = ask(gpt(is_streamed, tokens(100_000, 10_000), service_tier=tier), is_streamed)
    assert (heard.response.completion.service_tier, stats.cost) == (tier, Decimal(cost))


@whole_or_streamed
def test_audio_tokens_are_kept(is_streamed):
    usage = tokens(100, 50, prompt_tokens_details={"audio_tokens": 80}, completion_tokens_details={"audio_tokens": 40})
    _, stats = ask(gpt(is_streamed, usage), is_streamed)
    assert stats.usage.details == {"input_audio_tokens": 80, "output_audio_tokens": 40}


@whole_or_streamed
def test_thinking_that_is_only_in_the_total_counts(is_streamed):
    _, stats = ask(gpt(is_streamed, tokens(100, 10, total_tokens=610)), is_streamed)
    assert (stats.usage.total_tokens, stats.usage.reasoning_tokens) == (610, 500)


def test_a_count_that_the_provider_left_out_is_a_gap():
    _, stats = ask(gpt(False, {"prompt_tokens": 100}))
    assert (stats.usage.output_tokens, stats.calls_missing_usage) == (None, 1)


def test_an_input_count_that_only_starts_a_stream_is_read():
    pieces = MESSAGES.stream()
    pieces[-2:-1] = sse(
        [{"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 9}}]
    )
    _, stats = ask(claude_on(Server(pieces)), is_streamed=True)
    assert (stats.usage.input_tokens, stats.calls_missing_usage) == (23, 0)


def test_the_providers_own_cost_counts_once_though_the_reply_is_cached():
    model = gpt(False, tokens(10, 1, cost=0.0123), options={"cache": InMemoryCache()})
    assert [ask(model)[1].cost for _ in range(2)] == [Decimal("0.0123"), 0]


@pytest.mark.parametrize("from_environment", [False, True])
def test_the_provider_is_the_one_at_the_host(from_environment, monkeypatch):
    url = "https://api.cerebras.ai/v1"  # only a name: the mock transport answers
    if from_environment:
        monkeypatch.setenv("OPENAI_BASE_URL", url)
    heard, _ = ask(gpt(False, tokens(10, 1), options={"base_url": None if from_environment else url}))
    assert [event.llm.provider for event in (heard[0], heard.response)] == ["cerebras"] * 2


@whole_or_streamed
@pytest.mark.parametrize(
    ("ttl", "usage", "cost"), [("1h", written(0, 100_000), "0.6"), ("5m", written(100_000, 0), "0.375")]
)
def test_the_caches_lifetime_sets_the_price(is_streamed, ttl, usage, cost):
    _, stats = ask(claude(is_streamed, usage), is_streamed, cached_for(ttl))
    assert (stats.cost, stats.calls_partly_priced) == (Decimal(cost), 0)


@whole_or_streamed
def test_mixed_lifetimes_are_priced(is_streamed):
    _, stats = ask(claude(is_streamed, written(50_000, 50_000)), is_streamed, cached_for("1h", "5m"))
    assert (stats.cost, stats.calls_partly_priced) == (Decimal("0.4875"), 0)


@whole_or_streamed
def test_the_providers_own_cost_is_kept(is_streamed):
    _, stats = ask(gpt(is_streamed, tokens(10, 1, cost=0.0123), options=OPENROUTER), is_streamed)
    assert (stats.cost, stats.calls_partly_priced) == (Decimal("0.0123"), 0)


@pytest.mark.parametrize("has_usage", [True, False], ids=["at its usage", "at its first word"])
def test_an_async_stream_that_is_left_is_settled_before_its_block_ends(has_usage):
    async def leave_early():
        with listening(stats := RunStats()) as heard:
            async for chunk in chat_model(Server(CHAT.stream()), stream_usage=True).astream("hi"):
                if chunk.usage_metadata if has_usage else chunk.text:
                    return heard, stats

    heard, stats = asyncio.run(leave_early())
    assert heard.response.completion.token_usage == (USAGE if has_usage else None)
    assert stats.calls_missing_usage == (not has_usage)
    assert str(heard.response.completion) == (samples.TEXT if has_usage else samples.WORDS[0])


def test_a_streams_running_totals_are_not_added_up():
    chunks = [
        samples.chat_chunk({"role": "assistant", "content": "Sun"}),
        samples.chat_chunk({"content": "ny"}, "stop"),
    ]
    stream = sse([chunk | {"usage": tokens(10, count)} for count, chunk in enumerate(chunks, 1)], samples.DONE)
    assert ask(chat_model(Server(stream)), is_streamed=True)[1].usage == TokenUsage(10, 2)


@pytest.mark.parametrize("how", ["stream", "astream"])
@pytest.mark.parametrize("version", ["v0", "v1"])
def test_the_bill_is_kept_without_changing_a_chunk(how, version):
    def chunks():
        model = gpt(True, tokens(10, 1, cost=0.0123), options={"output_version": version})
        return [chunk.model_dump(exclude={"id"}) for chunk in asyncio.run(read_all(getattr(model, how)("hi")))]

    with listening(stats := RunStats()):
        observed = chunks()
    assert (observed, stats.cost) == (chunks(), Decimal("0.0123"))


@whole_or_streamed
@pytest.mark.parametrize("version", ["v0", "v1"])
def test_anthropics_tier_is_kept(is_streamed, version):
    usage = {"input_tokens": 10, "output_tokens": 1, "service_tier": "priority"}
    model = claude(is_streamed, usage)
    model.output_version = version
    heard, stats = ask(model, is_streamed)
    assert (heard.response.completion.service_tier, stats.calls_partly_priced) == ("priority", 1)


def test_the_handler_alone_gets_the_whole_bill_and_leaves_nothing_patched():
    def cost(model, prompt="hi"):
        with listening(stats := RunStats()):
            list(model.stream(prompt, {"callbacks": [EventBusCallbackHandler()]}))
        return stats.cost

    eventbus.uninstrument()
    send = httpx.Client.send
    assert cost(claude(True, written(50_000, 50_000)), cached_for("1h", "5m")) == Decimal("0.4875")
    assert cost(gpt(True, tokens(10, 1, cost=0.0123), model="openai/gpt-5", options=OPENROUTER)) == Decimal("0.0123")
    assert httpx.Client.send is send


@whole_or_streamed
def test_web_searches_are_billed_unless_they_failed(is_streamed):
    failure = {"type": "web_search_tool_result_error", "error_code": "unavailable"}
    blocks = []
    for number in range(6):
        blocks += [
            {"type": "server_tool_use", "id": f"s{number}", "name": "web_search", "input": {}},
            {"type": "web_search_tool_result", "tool_use_id": f"s{number}", "content": [] if number else failure},
        ]
    usage = {"input_tokens": 1000, "output_tokens": 100, "server_tool_use": {"web_search_requests": 5}}
    heard, stats = ask(claude(is_streamed, usage, blocks), is_streamed)
    assert stats.cost == Decimal("0.0545")
    assert [call.name for call in heard.response.completion.hosted_tool_calls] == ["web_search"] * 6


def test_the_responses_api_gives_searches_reasoning_and_why_it_stopped():
    body = samples.responses_body() | {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
    search = {"type": "web_search_call", "status": "completed"}
    body["output"][1:] = [
        {"type": "reasoning", "id": "r", "summary": [{"type": "summary_text", "text": "Hmm."}]},
        search | {"id": "s1", "action": {"type": "search", "query": "Lima"}},
        search | {"id": "s2", "action": {"type": "open_page", "url": "http://127.0.0.1/"}},
    ]
    reply = ask(chat_model(Server(body), use_responses_api=True))[0].response.completion
    assert (reply.token_usage.details, reply.reasoning) == ({"web_searches": 1}, "Hmm.")
    assert reply.finish_reason == "length"


@whole_or_streamed
def test_reasoning_is_kept_apart_and_masked(is_streamed):
    thought = {"type": "thinking", "thinking": "hush", "signature": "s"}
    heard, _ = ask(claude(is_streamed, {"input_tokens": 1, "output_tokens": 1}, [thought, TEXT]), is_streamed)
    assert (heard.response.completion.reasoning, str(heard.response.completion)) == ("hush", "Sunny")
    assert "hush" not in str(heard.response.to_tracing_info())


@whole_or_streamed
def test_an_advisors_share_is_priced(is_streamed):
    own = {"input_tokens": 1000, "output_tokens": 100}
    advice = {"type": "advisor_message", "model": "claude-opus-4-6", "input_tokens": 50_000, "output_tokens": 2000}
    result = {"type": "advisor_tool_result", "tool_use_id": "a", "content": {"type": "advisor_result", "text": "Go"}}
    usage = own | {"iterations": [own | {"type": "message"}, advice]}
    _, stats = ask(claude(is_streamed, usage, [result, TEXT], "claude-haiku-4-5"), is_streamed)
    assert (stats.cost, len(stats.by_model), stats.llm_calls.total) == (Decimal("0.3015"), 2, 1)


@pytest.mark.parametrize("api", [CHAT, RESPONSES, MESSAGES], ids=lambda api: api.name)
def test_a_stream_that_ends_mid_reply_is_an_error(api):
    server = Server(api.stream()[: api.to_first_word])
    model = claude_on(server) if api is MESSAGES else chat_model(server, use_responses_api=api is RESPONSES)
    heard, stats = ask(model, is_streamed=True)
    assert (heard.response.outcome, str(heard.response.completion)) == ("error", "Sunny ")
    assert isinstance(heard.response.exception, ConnectionError)
    assert (stats.calls_missing_usage, len(heard.of(eventbus.ExceptionRaisedEvent))) == (1, 1)


def test_a_stream_with_its_end_marker_is_whole_without_a_reason_or_usage():
    model = chat_model(Server([*CHAT.stream()[: CHAT.to_first_word], samples.DONE.encode()]))
    assert ask(model, is_streamed=True)[0].response.outcome == "ok"


@pytest.mark.parametrize("how", ["invoke", "ainvoke", "stream", "astream"])
def test_a_call_inside_the_users_own_span_counts_once(how):
    call = getattr(chat_model(Server(CHAT.stream() if "stream" in how else CHAT.body())), how)

    async def work():
        with eventbus.llm_span("mine", "hi") as mine:
            await (read_all if "stream" in how else samples.result)(call("hi"))
            mine.set_result(eventbus.LlmCompletion("done", USAGE))

    with listening(stats := RunStats(prices=False), Budget(llm_calls=1)) as heard:
        asyncio.run(work())
    assert (stats.llm_calls.total, stats.usage, heard.response.span.name) == (1, USAGE, "mine")
    assert heard.chunks == (samples.WORDS if "stream" in how else [])


@pytest.mark.parametrize("through", ["sdk", "langchain"])
@pytest.mark.parametrize("is_in_chain", [False, True])
def test_a_block_under_detach_in_a_model_keeps_its_call_to_itself(through, is_in_chain):
    def aside():
        server = Server(CHAT.body())
        with listening(inner):
            CHAT.create(CHAT.client(server)) if through == "sdk" else chat_model(server).invoke("hi")
        return AIMessage("done", usage_metadata={"input_tokens": 1, "output_tokens": 2, "total_tokens": 3})

    inner, model = RunStats(prices=False), Scripted(reply=lambda messages: eventbus.detach(aside)())
    with eventbus.instrument():
        _, outer = ask(model | str if is_in_chain else model)
    assert [(stats.llm_calls.total, stats.usage) for stats in (inner, outer)] == [(1, USAGE), (1, TokenUsage(1, 2))]


def embedder(**options):
    usage = {"prompt_tokens": 1_000_000, "total_tokens": 1_000_000}
    model = "text-embedding-3-large"
    server = Server({"model": model, "data": [{"index": 0, "embedding": [0.5, 0.25]}], "usage": usage})
    clients = {"http_client": server.http_client(), "http_async_client": server.http_client(is_async=True)}
    options |= {"base_url": "http://127.0.0.1:9", "check_embedding_ctx_length": False}  # that would fetch a tokenizer
    return server, OpenAIEmbeddings(model=model, api_key="k", **clients, **options)


@pytest.mark.parametrize("how", ["embed_query", "aembed_query", "embed_documents", "aembed_documents"])
def test_embeddings_are_priced(how):
    server, model = embedder(chunk_size=1)
    with listening(stats := RunStats()):
        asyncio.run(samples.result(getattr(model, how)("a" if "query" in how else ["a", "b"])))
    requests = len(server.requests)
    expected = (requests, 0, Decimal("0.13") * requests)
    assert (stats.model_calls.total, stats.calls_missing_usage, stats.cost or 0) == expected


def test_a_budget_refuses_an_embedding():
    server, model = embedder()
    with listening(Budget(tokens=0)), pytest.raises(BudgetExceeded):
        model.embed_query("a")
    assert server.requests == []


def test_an_embedding_class_defined_later_is_observed_if_it_names_a_model():
    with listening() as heard:

        class Own(Embeddings):
            model = "own"

            def embed_documents(self, texts):
                return [[0.5] for _ in texts]

            def embed_query(self, text):
                return self.embed_documents([text])[0]

        assert (asyncio.run(Own().aembed_query("a")), Own().embed_documents([])) == ([0.5], [])
        FakeEmbeddings(size=2).embed_query("a")
    assert [event.model.model_id for event in heard.of(ModelCallEndEvent)] == ["own"]
    eventbus.uninstrument()
    assert not hasattr(Own.embed_query, "__wrapped__")


@whole_or_streamed
def test_the_prompt_says_whether_the_call_streams(is_streamed):
    heard, _ = ask(gpt(is_streamed, tokens(10, 1)), is_streamed)
    assert heard[0].prompt.generation_config["stream"] is is_streamed


@whole_or_streamed
@pytest.mark.parametrize("usage", [dict.fromkeys(["prompt_tokens", "completion_tokens"]), {"words": 7}])
def test_the_zeros_that_langchain_makes_of_unreadable_usage_are_a_gap(is_streamed, usage):
    _, stats = ask(gpt(is_streamed, usage), is_streamed)
    assert (stats.usage.total_tokens, stats.cost, stats.calls_missing_usage) == (None, None, 1)
