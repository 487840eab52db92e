"""What the real SDKs' calls become in OpenTelemetry."""

import openai
import pytest
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult

from eventbus.integrations import langchain
from eventbus.integrations.openai import instrument
from tests.integrations.test_otel_context import Backend
from tests.ledger import Ledger, Reply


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
