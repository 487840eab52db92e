"""No billed quantity is dropped or misread."""

import pytest

from tests.adapters.figures import stacks
from tests.adapters.figures.stacks import at_least, exactly, figure, through
from tests.ledger import Reply

pytestmark = stacks.MARKS
FLASH, PRO = "gemini-3-flash-preview", "gemini-3.1-pro-preview"
TWO_SEARCHES = {"webSearchQueries": ["a", "b"]}
CODE = {"executableCode": {"language": "PYTHON", "code": "1"}}


def tool_call(tool, *queries):
    return {"toolCall": {"id": "t", "toolType": tool, "args": {"queries": queries}}}


def answer_with(providers, grounding=None, parts=(), **usage):
    """Gemini's reply, with 20 tokens in and 100 out."""

    def edit(data):
        body = data[-1] if isinstance(data, list) else data
        body["usageMetadata"].update(usage)
        body["candidates"][0]["content"]["parts"][:0] = parts
        body["candidates"][0].update({"groundingMetadata": grounding} if grounding else {})

    providers.reply, providers.edit = Reply(input_tokens=20, output_tokens=100), edit


@through(*stacks.GEMINI)
@pytest.mark.parametrize("stream", [False, True])
def test_each_search_has_its_fee(providers, call, stream):
    answer_with(providers, TWO_SEARCHES)
    assert figure(providers.bill(call, FLASH, stream=stream)) == exactly("0.02831")


@through(*stacks.GEMINI)
@pytest.mark.parametrize(
    ("grounding", "parts", "expected"),
    [
        (TWO_SEARCHES, [], exactly("0.02924")),
        (None, [CODE], exactly("0.02124")),
        (TWO_SEARCHES, [CODE], at_least("0.04924")),
    ],
    ids=["search", "code", "both"],
)
def test_what_a_search_retrieves_is_free_and_other_tools_results_are_not(providers, call, grounding, parts, expected):
    answer_with(providers, grounding, parts, toolUsePromptTokenCount=10_000, totalTokenCount=10_120)
    stats = providers.bill(call, PRO)
    assert (figure(stats), stats.usage.output_tokens) == (expected, 100)


@through(stacks.genai_gemini, stacks.litellm_gemini)
@pytest.mark.parametrize(
    ("grounding", "parts", "expected"),
    [
        (None, [tool_call("GOOGLE_SEARCH_WEB", "a", "b"), tool_call("GOOGLE_SEARCH_WEB", "c")], exactly("0.04231")),
        (TWO_SEARCHES, [tool_call("GOOGLE_SEARCH_WEB", "a site:x", "b")], exactly("0.02831")),
        (TWO_SEARCHES | {"imageSearchQueries": ["a"]}, [], exactly("0.04231")),
        (None, [tool_call("GOOGLE_SEARCH_WEB")], at_least("0.00031")),
        (None, [tool_call("GOOGLE_MAPS", "a")], at_least("0.00031")),
        (TWO_SEARCHES | {"googleMapsWidgetContextToken": "t"}, [], at_least("0.00031")),
        ({"retrievalQueries": ["a"]}, [], at_least("0.00031")),
    ],
    ids=["calls", "calls-repeated", "images", "no-queries", "maps-call", "maps-queries", "retrieval"],
)
def test_grounding_in_any_spelling_is_a_fee_or_a_gap(providers, call, grounding, parts, expected):
    answer_with(providers, grounding, parts)
    assert figure(providers.bill(call, FLASH)) == expected


@stacks.stack("google.genai")
def interaction(model):
    with stacks.gemini_client() as client:
        client.interactions.create(model=model, input="hi")


@pytest.mark.parametrize(
    ("model", "counted", "steps", "expected"),
    [
        (PRO, {"google_search": 2}, [], exactly("0.02924")),
        (
            PRO,
            {},
            [{"type": "google_search_call", "id": "s", "arguments": {"queries": ["a", "b"]}}],
            exactly("0.02924"),
        ),
        ("gemini-2.5-flash", {"google_search": 2}, [], exactly("0.035256")),
        (PRO, {"google_maps": 1}, [], at_least("0.02124")),
        (PRO, {"retrieval": 1}, [], at_least("0.02124")),
    ],
)
def test_an_interactions_grounding_is_billed_alike(providers, model, counted, steps, expected):
    usage = {"total_input_tokens": 20, "total_output_tokens": 100, "total_tool_use_tokens": 10_000}
    usage["grounding_tool_count"] = [{"type": kind, "count": count} for kind, count in counted.items()]
    body = {"id": "i", "status": "completed", "model": model, "usage": usage, "steps": steps}
    providers.other = lambda request: body
    assert figure(providers.bill(interaction, model)) == expected


@through(*stacks.GEMINI_EMBEDDINGS)
@pytest.mark.parametrize(
    ("field", "modality", "cost"),
    [
        ("promptTokensDetails", "VIDEO", "0.096"),
        ("promptTokenDetails", "AUDIO", "0.052"),
        ("promptTokenDetails", "DOCUMENT", "0.0036"),
        ("promptTokenDetails", "TEXT", "0.0016"),
    ],
)
def test_an_embeddings_medium_sets_its_price(providers, call, field, modality, cost):
    usage = {"promptTokenCount": 8000, field: [{"modality": modality, "tokenCount": 8000}]}
    providers.edit = lambda body: body.update(usageMetadata=usage)
    assert figure(providers.bill(call, "gemini-embedding-2")) == exactly(cost)


@through(*stacks.RESPONSES)
@pytest.mark.parametrize(
    ("model", "tool", "expected"),
    [
        ("gpt-4.1", "web_search_preview", at_least("0.28")),
        ("gpt-4.1", "web_search", exactly("0.29")),
        ("gpt-5", "web_search_preview", exactly("0.235")),
    ],
)
def test_a_preview_search_without_reasoning_has_no_listed_rate(providers, searching, call, model, tool, expected):
    assert figure(providers.bill(call, model, tool)) == expected


@through(*stacks.GEMINI)
@pytest.mark.parametrize("modality", ["IMAGE", "VIDEO", "AUDIO"])
def test_media_on_a_model_with_one_flat_rate_leaves_no_gap(providers, call, modality):
    part = [{"modality": modality, "tokenCount": 10}]
    answer_with(providers, cachedContentTokenCount=10, promptTokensDetails=part, cacheTokensDetails=part)
    assert figure(providers.bill(call, "gemini-4-neon")) == exactly("0.0015315")
