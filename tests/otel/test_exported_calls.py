"""What real libraries' calls become in OpenTelemetry and AG-UI."""

import openai
import pytest
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult

import eventbus
from eventbus.integrations import langchain
from eventbus.integrations.openai import instrument
from tests.ledger import Ledger, Reply
from tests.otel.test_otel_context import Backend
from tests.web.agui_rules import texts
from tests.web.test_agui import run


def through_openai(url, stream):
    with openai.OpenAI(base_url=url + "/v1", api_key="none") as client, instrument(client):
        list(client.chat.completions.create(model="m", messages=[{"role": "user", "content": "hi"}], stream=stream))


@pytest.mark.parametrize("stream", [False, True])
def test_a_stream_of_only_tool_calls_is_a_stream(stream):
    backend = Backend()
    with Ledger(lambda request: Reply(tool_calls=[("search", {})])) as ledger, backend.listening():
        through_openai(ledger.url, stream)
    assert backend["chat m"].attributes.get("gen_ai.request.stream") == (stream or None)


def test_langchains_choices_keep_their_finish_reasons():
    class TwoChoices(BaseChatModel):
        @property
        def _llm_type(self):
            return "two"

        def _generate(self, messages, **options):
            infos = [{"finish_reason": reason} for reason in ("stop", "length")]
            return ChatResult(
                generations=[ChatGeneration(message=AIMessage("a"), generation_info=each) for each in infos]
            )

    backend = Backend()
    with langchain.instrument(), backend.listening():
        TwoChoices().invoke("hi")
    assert backend.spans[0].attributes["gen_ai.response.finish_reasons"] == ("stop", "length")


def test_an_sdk_stream_that_outlives_the_users_span_counts_once_at_both_destinations(caplog):
    def work():
        with openai.OpenAI(base_url=ledger.url + "/v1", api_key="none") as client, instrument(client):
            with eventbus.llm_span("m", "hi"):
                request = {"messages": [{"role": "user", "content": "hi"}], "stream_options": {"include_usage": True}}
                stream = client.chat.completions.create(model="m", stream=True, **request)
            list(stream)

    backend = Backend()
    with Ledger() as ledger, backend.listening():
        events = run(work)
    assert (texts(events), [each["outputTokens"] for each in events[-1]["usage"]]) == (["It is sunny in Lima."], [100])
    exported = [(span.name, span.attributes.get("gen_ai.usage.output_tokens")) for span in backend.spans]
    assert (exported, caplog.records) == ([("chat m", None), ("late_usage m", ledger.output_tokens)], [])
