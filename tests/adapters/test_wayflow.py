"""What is particular to WayFlow. The shared scenarios cover the rest."""

import asyncio
import dataclasses

import pytest

import eventbus as bus
from eventbus.listeners import Budget, BudgetExceeded, RunStats
from tests.adapters.drivers.wayflow import model_at
from tests.adapters.sdk_samples import listening
from tests.ledger import Reply
from tests.ledger_formats import FORMATS


@pytest.fixture(autouse=True)
def wayflow(caplog):
    library = pytest.importorskip("wayflowcore")
    with bus.instrument(libraries=["wayflow"]):
        yield library
    assert not [record.getMessage() for record in caplog.get_records("call") if record.name == "eventbus"]


@pytest.fixture
def converse(wayflow, ledger):
    """A conversation with an agent whose model calls its one tool, if it has one, and then answers."""

    def start(*tools):
        calling = Reply(tool_calls=[(each.name, {"city": "Lima"}) for each in tools])
        ledger.script = lambda request: calling if tools and not request.tool_results else "It is sunny"
        agent = wayflow.Agent(model_at(ledger.url), name="main", tools=list(tools))
        return agent.start_conversation(messages="Lima?", conversation_id="c1")

    return start


def server_tool(function, **options):
    from wayflowcore.tools import ServerTool

    return ServerTool(
        name="weather", description="d", func=function, parameters={"city": {"type": "string"}}, **options
    )


def endings(heard):
    return [(end.span.name, end.outcome, end.execution_status) for end in heard if hasattr(end, "execution_status")]


def test_each_of_wayflows_events_is_heard_as_ours_in_its_order(converse):
    from wayflowcore.events import register_event_listeners

    async def weather(city):
        yield "sun"
        yield "sunny"

    theirs = []
    with listening() as heard, register_event_listeners([lambda event: theirs.append(type(event).__name__)]):
        converse(server_tool(weather)).execute()
    ours = [type(event).__name__ for event in heard]
    assert [name for name in ours if not name.startswith("ConversationExecution")] == theirs
    assert "ToolExecutionStreamingChunkReceivedEvent" in ours
    assert {event.span.conversation_id for event in heard if event.span} == {"c1"}
    assert endings(heard) == [(name, "ok", "user_message_request") for name in ("main", "conversation")]
    assert (heard[-2].output, "".join(heard.chunks)) == ("It is sunny", "It is sunny")


def test_a_flow_has_steps_and_context_providers(wayflow, ledger):
    from wayflowcore.contextproviders.constantcontextprovider import ConstantContextProvider
    from wayflowcore.property import StringProperty
    from wayflowcore.steps import PromptExecutionStep

    step = PromptExecutionStep("Weather in {{city}}?", llm=model_at(ledger.url), name="ask")
    city = ConstantContextProvider("Lima", StringProperty("city"), name="place")
    flow = wayflow.Flow.from_steps([step], context_providers=[city], name="forecast")
    with listening() as heard:
        flow.start_conversation().execute()
    result = next(event for event in heard.of(bus.StepInvocationResultEvent) if event.step.name == "ask")
    assert heard.response.span.parent_span_id == result.span.span_id
    assert result.step_result.outputs == heard[-2].output == {"output": "It is sunny in Lima."}
    assert [event.output for event in heard.of(bus.ContextProviderExecutionResultEvent)] == ["Lima"]
    assert heard.of(bus.FlowExecutionIterationFinishedEvent)[-1].execution_state.step_history[-1] == "ask"
    assert endings(heard)[0] == ("forecast", "ok", "finished")


def test_a_confirmation_is_a_pause_and_then_an_answer(converse):
    conversation = converse(server_tool(lambda city: pytest.fail("it ran"), requires_confirmation=True))
    with listening() as paused:
        status = conversation.execute()
    status.reject_tool_execution(status.tool_requests[0], reason="No")
    with listening() as resumed:
        conversation.execute()
    assert endings(paused)[0] == ("main", "interrupted", "tool_execution_confirmation")
    [asked], [answered] = (
        paused.of(bus.ToolConfirmationRequestStartEvent),
        resumed.of(bus.ToolConfirmationRequestEndEvent),
    )
    assert answered.tool_request == bus.ToolRequest(
        "weather", {"city": "Lima"}, asked.tool_request.tool_request_id, False, "No"
    )


def test_a_client_tool_counts_once_over_two_runs(converse):
    from wayflowcore.tools import ClientTool, ToolResult

    conversation = converse(ClientTool(name="weather", description="d", parameters={"city": {"type": "string"}}))
    with listening(stats := RunStats(prices=False)) as heard:
        status = conversation.execute()
        status.submit_tool_result(ToolResult("sunny", status.tool_requests[0].tool_request_id))
        conversation.execute()
    assert endings(heard)[0] == ("main", "interrupted", "tool_request")
    assert (stats.tool_calls.total, len(heard.of(bus.ToolExecutionStartEvent))) == (1, 1)


def test_wayflows_own_interrupt_is_a_pause(converse):
    from wayflowcore.executors.interrupts.tokenlimitexecutioninterrupt import SoftTokenLimitExecutionInterrupt

    with listening(stats := RunStats(prices=False)) as heard:
        conversation = converse(server_tool(lambda city: "sunny"))
        conversation.execute(
            [SoftTokenLimitExecutionInterrupt(total_tokens=1, all_models=[conversation.component.llm])]
        )
    assert [outcome for _, outcome, _ in endings(heard)] == ["interrupted"] * 2
    assert (stats.usage.total_tokens, heard.of(bus.ExceptionRaisedEvent)) == (110, [])


@pytest.mark.parametrize("api", ["CHAT_COMPLETIONS", "RESPONSES"])
def test_usage_has_the_parts_that_wayflow_drops(ledger, api):
    from wayflowcore.models import OpenAIAPIType

    ledger.script = lambda request: Reply(cached_tokens=4, reasoning_tokens=30, model="gpt-4o-2024-08-06")
    with listening() as heard:
        model_at(ledger.url, api_type=OpenAIAPIType[api]).generate("hi")
    reply = heard.response.completion
    usage = reply.token_usage
    assert (usage.total_tokens, usage.cached_tokens, usage.reasoning_tokens) == (110, 4, 30)
    assert reply.model_id == "gpt-4o-2024-08-06"


@pytest.mark.parametrize("is_exact", [True, False])
def test_a_models_own_counts_are_used_and_wayflows_guess_is_a_gap(wayflow, ledger, is_exact):
    from wayflowcore.models import LlmCompletion
    from wayflowcore.tokenusage import TokenUsage

    async def generate(prompt):
        return LlmCompletion(wayflow.Message("hello"), TokenUsage(7, 3, 2, 1, 10, True) if is_exact else None)

    model = model_at(ledger.url)
    model._generate_impl = generate
    with listening() as heard:
        model.generate("hi")
    assert heard.response.completion.token_usage == (bus.TokenUsage(7, 3, 2, None, 1) if is_exact else None)


def test_an_embedding_is_a_paid_call(ledger):
    from wayflowcore.embeddingmodels import OpenAICompatibleEmbeddingModel

    model = OpenAICompatibleEmbeddingModel(model_id="text-embedding-3-large", base_url=ledger.url, api_key="k")
    with listening(Budget(tokens=10)) as heard:
        model.embed(["a", "b"])
        with pytest.raises(BudgetExceeded):
            model.embed(["c"])
    end = heard.of(bus.ModelCallEndEvent)[0]
    assert (end.token_usage, end.output["vectors"], len(ledger.requests)) == (bus.TokenUsage(10, 0), 2, 1)


def test_a_cancelled_token_stops_a_stream(converse):
    token = bus.CancellationToken()
    cancel = bus.GenericEventListener(bus.ConversationMessageStreamChunkEvent, lambda event: token.cancel())
    with listening(token, cancel) as heard, pytest.raises(bus.RunCancelled):
        converse().execute()
    assert [end.stopped_by for end in heard.of(bus.EndSpanEvent)] == ["cancellation"] * 3


def test_a_refusal_inside_a_tool_is_not_shown_to_the_model(converse, ledger):
    def weather(city):
        with bus.register_event_listeners([Budget(llm_calls=0)]):
            return model_at(ledger.url).generate("hi")

    conversation = converse(server_tool(weather))
    conversation.component.raise_exceptions = False
    with listening() as heard, pytest.raises(BudgetExceeded):
        conversation.execute()
    assert (heard.of(bus.ToolExecutionResultEvent)[0].outcome, len(ledger.requests)) == ("cancelled", 1)


@pytest.mark.filterwarnings("ignore:You are calling an asynchronous method")
def test_a_synchronous_call_under_a_running_loop_is_heard(ledger):
    async def cell():
        model_at(ledger.url).generate("hi")

    with listening() as heard:
        asyncio.run(cell())
    assert heard.response.outcome == "ok"


def test_spans_that_are_open_when_the_adapter_goes_off_still_end(converse):
    with listening() as heard:
        converse(server_tool(lambda city: bus.uninstrument() or "sunny")).execute()
    ends = [(end.span.name, end.outcome) for end in heard.of(bus.EndSpanEvent)]
    assert ends == [(name, "ok") for name in ("gpt-4o", "weather", "main", "conversation")]


def test_a_synchronous_stream_is_heard(ledger):
    with listening() as heard:
        list(model_at(ledger.url).stream_generate("hi"))
    assert ("".join(heard.chunks), heard.response.completion.token_usage.total_tokens) == ("It is sunny in Lima.", 110)


def test_a_users_own_wayflow_event_is_a_masked_custom_event():
    from wayflowcore.events import Event, record_event

    @dataclasses.dataclass(frozen=True)
    class CacheHit(Event):
        key: str = ""

    with listening() as heard:
        record_event(CacheHit(key="hush"))
    assert [(event.name, event.data) for event in heard] == [("CacheHit", {"key": "hush"})]
    assert "hush" not in str(heard[0].to_tracing_info())


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize(("api", "fees"), [("chat_completions", {}), ("responses", {"web_searches": 1})])
def test_a_replys_tier_model_and_fees_are_kept(ledger, api, fees, is_streamed):
    from wayflowcore.models import OpenAIAPIType

    def script(request):
        whole, events = FORMATS[request.api](request, Reply(model="gpt-5"))
        whole.get("output", []).append({"type": "web_search_call", "id": "s", "status": "completed"})
        for body in [whole, *(event.get("response", event) for event in events if event != "[DONE]")]:
            body["service_tier"] = "flex"
        return Reply(raw=events if is_streamed else whole)

    ledger.script, model = script, model_at(ledger.url, api_type=OpenAIAPIType(api))
    with listening() as heard:
        list(model.stream_generate("hi")) if is_streamed else model.generate("hi")
    reply = heard.response.completion
    assert (reply.service_tier, reply.model_id, reply.token_usage.details) == ("flex", "gpt-5", fees)
    assert reply.finish_reason in ("stop", "completed")
