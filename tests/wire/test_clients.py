"""What is heard of each real client that has no adapter. The shared scenarios have their totals and budgets."""

import contextlib
import json

import pytest

import eventbus as bus
from eventbus.listeners import Budget, BudgetExceeded, RunStats
from eventbus.recording import Recorder
from tests.adapters.driver import ANSWER, QUESTION, WireDriver, all_drivers
from tests.adapters.drivers import bedrock, plain, vendors
from tests.adapters.run import Run
from tests.ledger import Reply

pytestmark = pytest.mark.usefixtures("wire")
DRIVERS = {name: driver for name, driver in all_drivers().items() if issubclass(driver, WireDriver)}
CALLS = [("lookup", {"city": "Lima"}), ("convert", {"degrees": 20})]
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
ACCOUNT = "123456789012"


@pytest.fixture
def driver(request):
    for module in request.param.needs:
        pytest.importorskip(module)
    with contextlib.closing(request.param()) as driver:
        yield driver


@pytest.fixture
def runtime(ledger):
    pytest.importorskip("boto3")
    with contextlib.closing(bedrock.client(ledger.url)) as client:
        yield client


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("driver", DRIVERS.values(), ids=DRIVERS, indirect=True)
def test_the_prompt_the_reply_its_tool_calls_and_its_chunks_are_right(driver, ledger, is_streamed):
    calls = [] if isinstance(driver, vendors.AsyncOllamaGenerate) else CALLS
    ledger.script = lambda request: Reply(ANSWER, calls, input_tokens=17, output_tokens=5)
    with Run().listening() as run:
        assert ("".join(driver.read(ledger.url)) if is_streamed else driver.tell(ledger.url)) == ANSWER

    [start], [end] = run.of(bus.LlmGenerationRequestEvent), run.of(bus.LlmGenerationResponseEvent)
    assert (start.llm.model_id, start.llm.provider) == (driver.model, driver.provider)
    assert [(message.role, str(message)) for message in start.prompt.messages] == [("user", QUESTION)]
    assert (end.outcome, str(end.completion), run.totals) == ("ok", ANSWER, (1, 17, 5))
    assert [(call.name, call.args) for call in end.completion.message.tool_requests] == calls
    chunks = [event.chunk for event in run.of(bus.ConversationMessageStreamChunkEvent)]
    assert chunks == (Reply(ANSWER).pieces if is_streamed else [])


def test_a_mixed_stack_stops_at_its_budget(ledger, runtime):
    client = pytest.importorskip("openai").OpenAI(base_url=f"{ledger.url}/v1", api_key="none")
    with bus.instrument(libraries="all"), Run().listening(Budget(llm_calls=2)) as run, pytest.raises(BudgetExceeded):
        client.responses.create(model="gpt-4o", input="Hello")
        for _ in range(9):
            runtime.converse(**bedrock.conversation("Hello"))

    assert run.totals == ledger.totals == (2, 20, 200)


def test_a_converse_history_with_tools_and_a_cache_is_read(ledger, runtime):
    ledger.script = lambda request: Reply(input_tokens=50, cached_tokens=30)
    with Run().listening() as run:
        runtime.converse(
            modelId=bedrock.MODEL,
            system=[{"text": "Be brief."}, {"cachePoint": {"type": "default"}}],
            messages=[
                {"role": "user", "content": [{"text": "Weather?"}]},
                {
                    "role": "assistant",
                    "content": [{"toolUse": {"toolUseId": "a", "name": "lookup", "input": {"n": 1}}}],
                },
                {"role": "user", "content": [{"toolResult": {"toolUseId": "a", "content": [{"text": "sunny"}]}}]},
            ],
            toolConfig={"tools": [{"toolSpec": {"name": "lookup", "inputSchema": {"json": SCHEMA}}}]},
            inferenceConfig={"maxTokens": 70},
        )

    [start] = run.of(bus.LlmGenerationRequestEvent)
    said = [(message.role, str(message)) for message in start.prompt.messages]
    assert said == [("system", "Be brief."), ("user", "Weather?"), ("assistant", ""), ("tool", "sunny")]
    assert start.prompt.messages[2].tool_requests[0].args == {"n": 1}
    assert ([tool.name for tool in start.prompt.tools], start.max_output_tokens) == (["lookup"], 70)
    assert (run.stats.usage.input_tokens, run.stats.usage.cached_tokens) == (50, 30)


@pytest.mark.parametrize("driver", [vendors.Cohere, vendors.Ollama], indirect=True)
def test_a_history_with_tools_is_read(driver, ledger):
    arguments = '{"n": 1}' if isinstance(driver, vendors.Cohere) else {"n": 1}
    call = {"id": "a", "type": "function", "function": {"name": "lookup", "arguments": arguments}}
    messages = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "tool_call_id": "a", "content": "sunny"}]
    tools = [{"type": "function", "function": {"name": "lookup", "parameters": SCHEMA}}]
    with Run().listening() as run:
        driver.client(ledger.url).chat(model=driver.model, messages=messages, tools=tools)

    prompt = run.of(bus.LlmGenerationRequestEvent)[0].prompt
    asked, told = prompt.messages
    assert (asked.tool_requests[0].args, str(told), prompt.tools[0].name) == ({"n": 1}, "sunny", "lookup")


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize(
    ("model", "body"),
    [
        ("meta.llama3-8b-instruct-v1:0", {"prompt": "Hi", "max_gen_len": 9}),
        ("amazon.titan-text-express-v1", {"inputText": "Hi"}),
        ("amazon.nova-micro-v1:0", {"messages": [{"role": "user", "content": [{"text": "Hi"}]}]}),
        ("openai.gpt-oss-20b-1:0", {"messages": [{"role": "user", "content": "Hi"}]}),
    ],
)
def test_each_vendors_body_under_invoke_model_is_read(ledger, runtime, model, body, is_streamed):
    invoke = runtime.invoke_model_with_response_stream if is_streamed else runtime.invoke_model
    with Run().listening() as run:
        assert list(invoke(modelId=model, body=json.dumps(body))["body"])

    [end] = run.of(bus.LlmGenerationResponseEvent)
    assert (end.llm.model_id, end.outcome, str(end.completion)) == (model, "ok", Reply().content)
    assert run.totals == ledger.totals


def test_an_invoked_body_that_is_never_read_has_the_bill_of_its_headers(ledger, runtime):
    with Run().listening() as run:
        runtime.invoke_model(**bedrock.invocation("Hi"))["body"].close()

    assert run.totals == ledger.totals


@pytest.mark.parametrize("model", ["amazon.titan-embed-text-v2:0", "cohere.embed-english-v3"])
def test_langchains_bedrock_embeddings_are_counted_and_stopped(ledger, runtime, model):
    embeddings = pytest.importorskip("langchain_aws").BedrockEmbeddings(client=runtime, model_id=model)
    with bus.instrument(libraries="all"), Run().listening() as run:
        assert embeddings.embed_documents(["a", "b"]) == [[0.25, 0.5, 0.75]] * 2
        with bus.register_event_listeners([Budget(tokens=0)]), pytest.raises(BudgetExceeded):
            embeddings.embed_query("c")

    assert (run.stats.model_calls.total, *run.totals[1:]) == ledger.totals
    assert len(ledger.requests) == (2 if "titan" in model else 1)
    assert {(event.operation, event.model.model_id) for event in run.of(bus.ModelCallStartEvent)} == {
        ("embeddings", model)
    }


@pytest.mark.parametrize(
    ("driver", "embed"),
    [
        (
            vendors.Cohere,
            lambda client: client.embed(
                model="m", texts=["a", "b"], input_type="search_query", embedding_types=["float"]
            ),
        ),
        (vendors.Ollama, lambda client: client.embed("m", ["a", "b"])),
        (vendors.Mistral, lambda client: client.embeddings.create(model="m", inputs=["a", "b"])),
    ],
    indirect=["driver"],
)
def test_an_sdks_embeddings_are_counted(driver, embed, ledger):
    usage = {"prompt_tokens": 10, "completion_tokens": 0, "total_tokens": 10}
    data = [{"object": "embedding", "index": index, "embedding": [0.1, 0.2, 0.3]} for index in range(2)]
    mistrals = {"id": "e", "object": "list", "model": "m", "data": data, "usage": usage}
    ledger.script = lambda request: Reply(raw=mistrals if request.api == "embeddings" else None)
    with Run().listening() as run:
        embed(driver.client(ledger.url))

    [start], [end] = run.of(bus.ModelCallStartEvent), run.of(bus.ModelCallEndEvent)
    assert (start.operation, list(start.input), end.output) == (
        "embeddings",
        ["a", "b"],
        {"vectors": 2, "dimensions": 3},
    )
    assert (run.stats.model_calls.total, *run.totals[1:]) == ledger.totals == (1, 10, 0)


@pytest.mark.parametrize("driver", [bedrock.Converse, bedrock.Invoke, bedrock.AsyncConverse], indirect=True)
def test_an_exception_in_a_bedrock_stream_ends_the_call_at_once(driver, ledger):
    ledger.script = lambda request: Reply(raw=[{"throttlingException": {"message": f"account {ACCOUNT}"}}])
    with Run().listening() as run, pytest.raises(Exception, match="throttlingException"):
        driver.read(ledger.url)

    [end] = run.of(bus.LlmGenerationResponseEvent)
    assert (end.outcome, str(end.exception), run.stats.calls_missing_usage) == ("error", "throttlingException", 1)


@pytest.mark.parametrize(
    ("resource", "name"),
    [(f"inference-profile/{bedrock.MODEL}", bedrock.MODEL), ("application-inference-profile/a1",) * 2],
)
@pytest.mark.parametrize("driver", [bedrock.Converse, bedrock.AsyncConverse], indirect=True)
def test_an_arns_account_number_reaches_no_recording(driver, ledger, resource, name, tmp_path):
    client = (
        driver.wait_for(driver.client(ledger.url)) if driver.is_async else driver.shared(bedrock.client, ledger.url)
    )
    request = bedrock.conversation("Hi", f"arn:aws:bedrock:us-east-1:{ACCOUNT}:{resource}")
    with Recorder(tmp_path / "run.jsonl", masking=bus.UNMASKED) as recorder, Run().listening(recorder) as run:
        driver.wait_for(client.converse(**request))
        ledger.script = lambda request: Reply(f"{request.model} is not allowed", status=403)
        with pytest.raises(Exception, match=ACCOUNT):
            driver.wait_for(client.converse(**request))

    assert [event.llm.model_id for event in run.of(bus.LlmGenerationRequestEvent)] == [name, name]
    assert ACCOUNT not in (tmp_path / "run.jsonl").read_text()


@pytest.mark.parametrize("driver", [bedrock.Anthropic], indirect=True)
def test_nor_does_it_under_anthropics_client_or_in_a_reply(driver, ledger, tmp_path):
    arn = f"arn:aws:bedrock:us-east-1:{ACCOUNT}:inference-profile/{bedrock.MODEL}"
    ledger.script = lambda request: Reply(model=arn)
    request = {"model": arn, "max_tokens": 9, "messages": [{"role": "user", "content": "Hi"}]}
    with (
        bus.instrument(libraries="all"),
        Recorder(tmp_path / "run.jsonl") as recorder,
        Run().listening(recorder) as run,
    ):
        driver.shared(bedrock.anthropic_client, ledger.url).messages.create(**request)
        pytest.importorskip("httpx").post(f"{ledger.url}/v1/chat/completions", json=request, timeout=60)

    assert run.totals == ledger.totals
    assert ACCOUNT not in (tmp_path / "run.jsonl").read_text()


@pytest.mark.parametrize("driver", [bedrock.Converse, bedrock.Invoke, bedrock.LangChainConverse], indirect=True)
def test_a_bedrock_call_is_priced(driver, ledger):
    pytest.importorskip("genai_prices")
    with bus.instrument(libraries="all"), bus.register_event_listeners([stats := RunStats()]):
        driver.tell(ledger.url)

    assert float(stats.cost) == pytest.approx((10 * 1.1 + 100 * 5.5) / 1e6)


def test_the_requests_of_a_real_model_are_counted(llm_url):
    ask = {"model": "local", "messages": [{"role": "user", "content": "Name a colour."}], "max_tokens": 4}
    requests = pytest.importorskip("requests")
    with Run().listening() as run:
        whole = requests.post(f"{llm_url}/v1/chat/completions", json=ask).json()
        with bus.instrument(libraries=["http"], ask_for_usage=True):
            lines = list(
                requests.post(f"{llm_url}/v1/chat/completions", json=ask | {"stream": True}, stream=True).iter_lines()
            )

    first, second = (event.completion for event in run.of(bus.LlmGenerationResponseEvent))
    assert (str(first), first.token_usage.total_tokens) == (plain.answer_in(whole), whole["usage"]["total_tokens"])
    assert str(second) == "".join(map(plain.text_in, lines))
    assert second.token_usage.input_tokens == whole["usage"]["prompt_tokens"]
    assert not any(b"prompt_tokens" in line for line in lines)
