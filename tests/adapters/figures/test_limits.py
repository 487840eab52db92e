"""No paid call passes a limit by, and a reservation covers all that the model is sent."""

import asyncio
import json
from datetime import timedelta

import pytest

from eventbus.listeners import Budget, BudgetExceeded
from tests.adapters.driver import API_KEY
from tests.adapters.figures import stacks
from tests.adapters.figures.stacks import exactly, figure, stack, through
from tests.adapters.test_litellm import finish
from tests.ledger import Request
from tests.ledger_formats import FORMATS

pytestmark = stacks.MARKS
LONG = "word " * 6000
GPT = "openai/gpt-4o"
QUESTIONS = [{"type": "predicate", "name": "sunny", "instructions": "Is it sunny?"}]


def litellm_call(path, **arguments):
    @stack("litellm")
    def call():
        import litellm

        function = litellm
        for name in path.split("."):
            function = getattr(function, name)
        finish(function(**arguments, api_key=API_KEY))

    call.__name__ = f"litellm.{path}"
    return call


@stack("google.genai")
def genai_decisions(is_async=False):
    question = {"sunny": {"type": "noul", "instructions": "Is it sunny?"}}
    with stacks.gemini_client() as client:
        decisions = (client.aio if is_async else client).decisions
        finish(decisions.create(model="gemini-decision-1", input="hi", questions=question))


@stack("google.genai")
def genai_decisions_async():
    genai_decisions(is_async=True)


def openai_provider():
    from pydantic_ai.providers.openai import OpenAIProvider

    return OpenAIProvider(api_key=API_KEY)


@stack("pydantic_ai.images", "openai")
def pydantic_ai_image():
    from pydantic_ai.images.openai import OpenAIImageGenerationModel

    asyncio.run(OpenAIImageGenerationModel("gpt-image-1", provider=openai_provider()).generate("A llama"))


@stack("pydantic_ai.models.batch", "anthropic")
def pydantic_ai_batch(stream=False):
    from pydantic_ai.capabilities import BatchModelRequests

    batching = BatchModelRequests(max_requests=1, poll_interval=timedelta(milliseconds=1))
    stacks.run_pydantic_ai(stacks.pydantic_ai_claude("claude-haiku-4-5"), stream, capabilities=[batching])


@stack("pydantic_ai.models.batch", "anthropic")
def pydantic_ai_direct_batch(ids="a"):
    from pydantic_ai.direct import model_request_batch
    from pydantic_ai.messages import ModelRequest
    from pydantic_ai.models.batch import BatchRequest

    messages, model = [ModelRequest.user_text_prompt("hi")], stacks.pydantic_ai_claude("claude-haiku-4-5")
    requests = [BatchRequest(custom_id=each, messages=messages) for each in ids]
    asyncio.run(model_request_batch(model, requests, poll_interval=timedelta(milliseconds=1)))


def other_apis(providers):
    """The replies of the APIs that the ledger does not speak."""
    usage, queued = {"input_tokens": 100_000, "output_tokens": 10_000}, []

    def answer(request):
        if b"gemini-decision" in request.body:
            return {"answers": {}, "usage": {"total_input_tokens": 110_000, "total_output_tokens": 0}}
        if request.path.endswith("/decisions"):
            answers = [{"type": "predicate", "name": "sunny", "probability": 0.5}]
            return {"model": "gpt-4o", "answers": answers, "usage": usage | {"total_tokens": 110_000}}
        if "/images/" in request.path:
            details = {"total_tokens": 110_000, "input_tokens_details": {"text_tokens": 100_000, "image_tokens": 0}}
            return {"created": 1, "data": [{"b64_json": "iVBORw0KGgo="}], "usage": usage | details}
        if request.path.endswith("/v1/completions"):
            choices = [{"index": 0, "text": "Sun", "finish_reason": "stop", "logprobs": None}]
            counts = {"prompt_tokens": 100_000, "completion_tokens": 10_000, "total_tokens": 110_000}
            return {"id": "c", "object": "text_completion", "created": 1, "choices": choices, "usage": counts}
        if request.path.endswith("/results"):
            return b"\n".join(json.dumps(result_of(each)).encode() for each in queued)
        if "/batches" in request.path:
            queued.extend(request.json["requests"] if request.body else ())
            counts = {"processing": 0, "succeeded": len(queued), "errored": 0, "canceled": 0, "expired": 0}
            times = dict.fromkeys(["created_at", "expires_at", "ended_at"], "2026-12-20T12:00:00Z")
            results = "https://api.anthropic.com/v1/messages/batches/b/results"
            head = {"id": "b", "type": "message_batch", "processing_status": "ended", "results_url": results}
            return head | times | {"request_counts": counts}
        return None

    def result_of(entry):
        request = Request("messages", "", json.dumps(entry["params"]).encode(), {})
        message = FORMATS["messages"](request, providers.reply)[0]
        return {"custom_id": entry["custom_id"], "result": {"type": "succeeded", "message": message}}

    providers.other = answer


@through(
    *(litellm_call(f"{a}compact_responses", input="hi", model=GPT) for a in ("", "a")),
    *(litellm_call(f"{a}decisions", input="hi", model=GPT, questions=QUESTIONS) for a in ("", "a")),
    *(litellm_call(f"{a}image_generation", prompt="hi", model="openai/gpt-image-1") for a in ("", "a")),
    *(litellm_call(f"{a}text_completion", prompt="hi", model="gpt-3.5-turbo-instruct") for a in ("", "a")),
    litellm_call(
        "google_genai.generate_content", model="gemini/gemini-2.5-flash", contents=[{"parts": [{"text": "a"}]}]
    ),
    genai_decisions,
    genai_decisions_async,
    pydantic_ai_image,
    pydantic_ai_batch,
    pydantic_ai_direct_batch,
)
def test_every_paid_api_is_refused_past_a_limit_and_counted_within_it(providers, call):
    other_apis(providers)
    with providers.observing(call, Budget(tokens=0)), pytest.raises(BudgetExceeded):
        call()
    if "image" not in call.__name__:
        with providers.observing(call, Budget(llm_calls=0)), pytest.raises(BudgetExceeded):
            call()
    assert providers.requests == []
    stats = providers.bill(call)
    assert (stats.usage.total_tokens, stats.calls_missing_usage) == (110_000, 0)
    assert stats.llm_calls.total == ("image" not in call.__name__)


def test_geminis_decisions_have_their_own_price(providers):
    other_apis(providers)
    assert figure(providers.bill(genai_decisions)) == exactly("0.011")


@pytest.mark.parametrize("stream", [False, True])
def test_a_batched_request_costs_the_batch_rate(providers, stream):
    other_apis(providers)
    assert figure(providers.bill(pydantic_ai_batch, stream)) == exactly("0.075")


def test_equal_requests_in_one_batch_each_count(providers):
    other_apis(providers)
    stats = providers.bill(pydantic_ai_direct_batch, "abc")
    assert (stats.llm_calls.total, figure(stats)) == (3, exactly("0.225"))


def reply_class(description):
    from pydantic import Field, create_model

    return create_model("Forecast", sky=(str, Field(description=description)))


def as_native_output(description):
    from pydantic_ai import NativeOutput

    return {"output_type": NativeOutput(reply_class(description))}


def as_prompted_output(description):
    from pydantic_ai import PromptedOutput

    return {"output_type": PromptedOutput(reply_class(description))}


def as_wayflow_tool(description):
    from wayflowcore.property import StringProperty
    from wayflowcore.tools import ClientTool

    return {"tools": [ClientTool("look", "Looks.", input_descriptors=[StringProperty("sky", description)])]}


def as_wayflow_reply(description):
    from wayflowcore.property import ObjectProperty, StringProperty

    return {"response_format": ObjectProperty("forecast", properties={"sky": StringProperty("sky", description)})}


def as_response_format(description):
    return {"response_format": reply_class(description)}


def as_output_type(description):
    return {"output_type": reply_class(description)}


@pytest.mark.parametrize(
    ("call", "options"),
    [
        (stacks.wayflow_chat, as_wayflow_tool),
        (stacks.wayflow_chat, as_wayflow_reply),
        (stacks.litellm_chat, as_response_format),
        (stacks.langchain_chat, as_response_format),
        (stacks.agents_chat, as_output_type),
        (stacks.pydantic_ai_chat, as_output_type),
        (stacks.pydantic_ai_chat, as_native_output),
        (stacks.pydantic_ai_chat, as_prompted_output),
    ],
    ids=lambda each: each.__name__,
)
def test_a_reservation_covers_a_schema(providers, call, options):
    heard = []
    # 4,096 tokens are reserved for the reply, so only the schema can pass this limit.
    with providers.observing(call, heard.append, Budget(tokens=6000, reserve=True)), pytest.raises(BudgetExceeded):
        call("gpt-4o", **options(LONG))
    [size] = [event.input_size for event in heard if hasattr(event, "prompt")]
    assert len(LONG) < size < 1.1 * len(LONG)
    assert providers.requests == []
