import asyncio
from contextlib import nullcontext

import pytest

import eventbus as bus
from eventbus.listeners import Budget, BudgetExceeded, RunStats, ToolDenied, ToolPolicy
from tests.adapters.driver import API_KEY, lookup
from tests.adapters.drivers.pydantic_ai import openai_model
from tests.adapters.run import Run
from tests.guards.answers import standing_in
from tests.ledger import Reply
from tests.ledger_formats import FORMATS

ai = pytest.importorskip("pydantic_ai")
pytest.importorskip("openai")
Agent = ai.Agent


@pytest.fixture
def run(nothing_logged):
    with bus.instrument(libraries=["pydantic-ai"]), Run().listening() as run:
        yield run
    run.assert_each_span_ended_once()


@pytest.fixture
def model(ledger):
    return openai_model(ledger.url)


def in_turn(ledger, *replies):
    ledger.script = lambda request: replies[len(ledger.requests) - 1]


def calling(name, **args):
    return Reply(tool_calls=[(name, args)])


@pytest.mark.above_floor  # older releases find no name in `iter`
def test_every_way_to_run_is_heard_and_an_agent_still_finds_its_name(model, ledger, run):
    async def main():
        walked, streamed = Agent(model), Agent(model)
        async with walked.iter("Hi") as steps:
            async for _ in steps:
                pass
        async with streamed.run_stream_events("Hi") as events:
            async for _ in events:
                pass

    asyncio.run(main())
    plain = Agent(openai_model(ledger.url), instructions="Be brief.", model_settings={"max_tokens": 50})
    plain.run_sync("Hi")

    ends = run.of(bus.AgentExecutionFinishedEvent)
    assert [(end.span.name, end.output) for end in ends] == [
        (name, "It is sunny in Lima.") for name in ("walked", "streamed", "plain")
    ]
    assert run.totals == ledger.totals
    start = run.of(bus.LlmGenerationRequestEvent)[-1]
    assert [(message.role, message.content) for message in start.prompt.messages] == [
        ("system", "Be brief."),
        ("user", "Hi"),
    ]
    assert start.max_output_tokens == 50


def test_usage_has_its_parts(model, ledger, run):
    ledger.script = lambda request: Reply(cached_tokens=4, reasoning_tokens=60, model="gpt-4o-2024-08-06")
    Agent(model).run_sync("Hi")
    [end] = run.of(bus.LlmGenerationResponseEvent)
    assert end.completion.token_usage == bus.TokenUsage(10, 100, cached_tokens=4, reasoning_tokens=60)
    assert (end.llm, end.completion.model_id) == (bus.LlmModel("gpt-4o", "openai"), "gpt-4o-2024-08-06")


def test_a_reply_without_usage_is_a_gap(model, ledger, run):
    choice = {"index": 0, "message": {"role": "assistant", "content": "Sun"}, "finish_reason": "stop"}
    body = {"id": "1", "object": "chat.completion", "created": 1, "model": "gpt-4o", "choices": [choice]}
    ledger.script = lambda request: Reply(raw=body)
    Agent(model).run_sync("Hi")
    assert (run.stats.usage.total_tokens, run.stats.calls_missing_usage) == (None, 1)


def test_retries_of_tools_and_of_output_are_reported(model, ledger, run):
    def picky(city: str) -> str:
        raise ai.ModelRetry("another city")

    agent = Agent(model, tools=[picky, lookup], retries=3)

    @agent.output_validator
    def check(output: str) -> str:
        if output == "bad":
            raise ai.ModelRetry("again")
        return output

    in_turn(ledger, calling("picky", city="Oslo"), calling("lookup"), calling("guess", city="Lima"), "bad", "good")
    assert agent.run_sync("Hi").output == "good"

    assert (run.stats.retries, run.totals) == (4, ledger.totals)
    assert run.outcomes(bus.ToolExecutionResultEvent) == ["error"]
    [missing] = run.of(bus.ToolNotFoundEvent)
    assert (missing.tool_request.name, missing.tool_request.args) == ("guess", {"city": "Lima"})


@pytest.mark.parametrize("is_approved", [True, False])
def test_an_approval_interrupts_the_run_and_its_answer_is_reported(model, ledger, run, is_approved):
    agent = Agent(model, tools=[ai.Tool(lookup, requires_approval=True)], output_type=[str, ai.DeferredToolRequests])
    in_turn(ledger, calling("lookup", city="Lima"), "done")
    paused = agent.run_sync("Hi")
    [call] = paused.output.approvals
    answers = ai.DeferredToolResults(approvals={call.tool_call_id: is_approved or ai.ToolDenied("not there")})
    agent.run_sync(message_history=paused.all_messages(), deferred_tool_results=answers)

    ends = [(end.outcome, end.execution_status) for end in run.of(bus.AgentExecutionFinishedEvent)]
    assert ends == [("interrupted", "waiting_for_approval"), ("ok", "finished")]
    asked, answered = run.of(bus.ToolConfirmationRequestEndEvent)
    assert (asked.outcome, asked.tool_request.confirmed) == ("interrupted", None)
    reason = None if is_approved else "not there"
    assert answered.tool_request == bus.ToolRequest("lookup", {"city": "Lima"}, call.tool_call_id, is_approved, reason)
    assert run.stats.tool_calls.total == is_approved


@pytest.mark.parametrize("way", ["an external toolset", "the direct API"])
def test_a_tool_that_the_application_runs_is_judged_in_the_reply(model, ledger, run, way):
    from pydantic_ai.direct import model_request_sync

    toolset = ai.ExternalToolset([ai.ToolDefinition(name="erase")])
    agent = Agent(model, tools=[lookup], toolsets=[toolset], output_type=[str, ai.DeferredToolRequests])
    ledger.script = lambda request: calling("erase")
    with bus.register_event_listeners([ToolPolicy(deny="erase")]), pytest.raises(ToolDenied):
        model_request_sync(model, [ai.ModelRequest.user_text_prompt("Hi")]) if "API" in way else agent.run_sync("Hi")
    assert ledger.calls == 1


def test_all_of_a_tool_return_is_recorded_and_can_be_given_back(model, ledger, run):
    def photo():
        return ai.ToolReturn("taken", content="a red door", metadata={"shot": len(ledger.requests)})

    ledger.script = lambda request: "Done." if request.tool_results else calling("photo")
    agent = Agent(model, tools=[photo])
    agent.run_sync("Hi")
    with bus.register_event_listeners([standing_in(run.of(bus.ToolExecutionResultEvent)[0].tool_result.content)]):
        returned = agent.run_sync("Hi").all_messages()[2].parts[0]
    assert (returned.content, returned.metadata) == ("taken", {"shot": 1})
    assert "a red door" in ledger.requests[-1].text


def test_a_deferred_tool_is_no_failure(model, ledger, run):
    def later() -> str:
        raise ai.CallDeferred

    ledger.script = lambda request: calling("later")
    Agent(model, tools=[later], output_type=[str, ai.DeferredToolRequests]).run_sync("Hi")

    assert run.outcomes(bus.ToolExecutionResultEvent) == ["interrupted"]
    assert run.events[-1].execution_status == "waiting_for_tool_results"
    assert not run.of(bus.ExceptionRaisedEvent)


def test_each_try_of_a_fallback_is_a_call_of_its_own_model(model, ledger, run):
    from pydantic_ai.models.fallback import FallbackModel

    agent = Agent(FallbackModel(model, openai_model(ledger.url, "gpt-4o-mini")))
    ledger.script = lambda request: Reply(status=400 if request.model == "gpt-4o" else 200)
    agent.run_sync("Hi")
    ends = [(end.llm.model_id, end.outcome) for end in run.of(bus.LlmGenerationResponseEvent)]
    assert (ends, run.stats.usage.total_tokens) == ([("gpt-4o", "error"), ("gpt-4o-mini", "ok")], 110)

    with bus.register_event_listeners([Budget(llm_calls=0)]), pytest.raises(BudgetExceeded):
        agent.run_sync("Hi")
    assert run.stats.llm_calls.refused == 1

    stubborn = Agent(FallbackModel(model, openai_model(ledger.url, "gpt-4o-mini"), fallback_on=(Exception,)))
    with bus.register_event_listeners([Budget(llm_calls=0)]), pytest.raises(BudgetExceeded):
        stubborn.run_sync("Hi")

    async def stream():
        async with stubborn.run_stream("Hi") as reply:
            return await reply.get_output()

    assert asyncio.run(stream())
    with bus.register_event_listeners([Budget(llm_calls=0)]), pytest.raises(BudgetExceeded):
        asyncio.run(stream())


def test_a_model_class_that_is_defined_later_counts_once_through_the_direct_api(model, ledger, run):
    from pydantic_ai.direct import model_request_sync

    class Polite(type(model)):
        async def request(self, *args):
            return await super().request(*args)

    polite = Polite("gpt-4o", provider=model._provider)
    model_request_sync(polite, [ai.ModelRequest.user_text_prompt("Hi")])
    assert run.totals == ledger.totals == (1, 10, 100)


@pytest.mark.parametrize("kind", ["function", "nested", "override"])
def test_a_tool_is_heard_once_however_capabilities_are_put_together(model, ledger, run, kind):
    tools = ai.capabilities.Toolset(ai.FunctionToolset([lookup]))
    nested = ai.capabilities.WrapperCapability(ai.capabilities.CombinedCapability([tools]))
    agent = Agent(model, capabilities=[nested if kind == "nested" else lambda ctx: tools])
    in_turn(ledger, calling("lookup", city="Lima"), "done")
    with agent.override(spec={"capabilities": ["Thinking"]}, tools=[lookup]) if kind == "override" else nullcontext():
        agent.run_sync("Hi")
    assert (run.stats.agent_calls.total, run.stats.tool_calls.total, run.totals) == (1, 1, ledger.totals)


def test_a_reply_from_a_cache_is_no_call(model, run):
    class Cache(ai.capabilities.AbstractCapability):
        async def wrap_model_request(self, ctx, *, request_context, handler):
            return ai.ModelResponse([ai.TextPart("Sun")], usage=ai.RequestUsage(input_tokens=5, output_tokens=5))

    assert Agent(model).run_sync("Hi", capabilities=[Cache()]).output == "Sun"
    assert (run.totals, run.stats.agent_calls.total) == ((0, 0, 0), 1)


def test_a_request_of_a_streams_consumer_is_its_own_and_its_error_is_not_the_models(model, ledger, run):
    async def main():
        async with Agent(model, name="outer").run_stream("Hi") as result:
            async for _ in result.stream_text(debounce_by=None):
                await Agent(model, name="judge").run("Is it good?")
                raise LookupError

    ledger.script = lambda request: Reply("word " * 2000, pause=0.02)
    with pytest.raises(LookupError):
        asyncio.run(main())
    assert run.outcomes(bus.LlmGenerationResponseEvent) == ["ok", "cancelled"]
    assert (run.totals, run.stats.calls_missing_usage) == ((2, 10, 100), 1)


def test_cancelling_stops_a_stream_at_its_next_chunk(model, ledger, run):
    token = bus.CancellationToken()

    async def main():
        async with Agent(model).run_stream("Hi") as result:
            async for _ in result.stream_text(debounce_by=None):
                token.cancel()

    ledger.script = lambda request: Reply("word " * 2000, pause=0.02)
    with bus.register_event_listeners([token]), pytest.raises(bus.RunCancelled):
        asyncio.run(main())
    assert run.outcomes(bus.EndSpanEvent) == ["cancelled", "cancelled"]


def test_an_embedding_is_a_model_call(ledger, run):
    from pydantic_ai.embeddings.openai import OpenAIEmbeddingModel
    from pydantic_ai.providers.openai import OpenAIProvider

    provider = OpenAIProvider(base_url=f"{ledger.url}/v1", api_key=API_KEY)
    ai.Embedder(OpenAIEmbeddingModel("house-embedder", provider=provider)).embed_query_sync("Lima")
    assert (run.stats.model_calls.total, run.totals, run.stats.calls_missing_usage) == (1, (0, 10, 0), 0)


def test_on_a_real_model_the_totals_are_the_librarys_own(llm_url, run):
    agent = Agent(openai_model(llm_url, "local"), tools=[lookup], model_settings={"max_tokens": 48, "temperature": 0})

    async def main():
        async with agent.run_stream_events("Use the lookup tool for the weather in Lima.") as events:
            return [event async for event in events][-1].result.usage

    usage = asyncio.run(main())
    assert run.totals == (usage.requests, usage.input_tokens, usage.output_tokens)
    assert (run.stats.tool_calls.succeeded, run.stats.calls_missing_usage) == (usage.tool_calls, 0)
    assert usage.output_tokens > 0


def totals_of(agent):
    with bus.instrument(libraries=["pydantic-ai"]), bus.register_event_listeners([stats := RunStats()]):
        asyncio.run(agent.run("Hi"))
    return stats


def test_a_hosted_tools_fee_shows_as_a_gap_without_the_sdks_adapter(ledger):
    from pydantic_ai.models.openai import OpenAIResponsesModel
    from pydantic_ai.providers.openai import OpenAIProvider

    def script(request):
        whole = FORMATS["responses"](request, Reply())[0]
        run = {"type": "code_interpreter_call", "id": "c", "status": "completed", "code": "1", "container_id": "x"}
        return Reply(raw=whole | {"output": [run, *whole["output"]]})

    ledger.script, provider = script, OpenAIProvider(base_url=f"{ledger.url}/v1", api_key=API_KEY)
    stats = totals_of(Agent(OpenAIResponsesModel("gpt-5", provider=provider)))
    assert (stats.usage.details, stats.calls_partly_priced) == ({"code_executions": 1}, 1)


COUNTS = {"input_tokens": 10, "output_tokens": 100, "cache_creation_input_tokens": 0, "cache_read_input_tokens": 0}


@pytest.mark.above_floor
@pytest.mark.parametrize(
    ("usage", "settings", "partly"),
    [
        ({}, {}, 0),
        ({}, {"anthropic_speed": "fast"}, 1),
        ({"inference_geo": "us"}, {"anthropic_inference_geo": "us"}, 1),
        ({"iterations": [COUNTS | {"type": "advisor_message", "model": "claude-opus-4-6"}]}, {}, 0),
    ],
)
def test_anthropics_extra_charges_are_priced_or_a_gap_without_the_sdks_adapter(ledger, usage, settings, partly):
    pytest.importorskip("anthropic")
    from pydantic_ai.models.anthropic import AnthropicModel
    from pydantic_ai.providers.anthropic import AnthropicProvider

    ledger.script = lambda request: Reply(raw=FORMATS["messages"](request, Reply())[0] | {"usage": COUNTS | usage})
    model = AnthropicModel("claude-opus-4-6", provider=AnthropicProvider(base_url=ledger.url, api_key=API_KEY))
    assert totals_of(Agent(model, model_settings={"max_tokens": 9, **settings})).calls_partly_priced == partly


def test_the_prompt_says_whether_the_call_streams(model, run):
    async def main():
        await Agent(model).run("Hi")
        async with Agent(model).run_stream("Hi") as reply:
            await reply.get_output()

    asyncio.run(main())
    assert [start.prompt.generation_config for start in run.of(bus.LlmGenerationRequestEvent)] == [
        None,
        {"stream": True},
    ]
