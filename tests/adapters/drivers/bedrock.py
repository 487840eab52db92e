import functools
import importlib.util
import json

from tests.adapters.driver import API_KEY, WireDriver

MODEL = "us.anthropic.claude-haiku-4-5-20251001-v1:0"
KEYS = {"aws_access_key_id": API_KEY, "aws_secret_access_key": API_KEY, "region_name": "us-east-1"}


@functools.cache
def _session():
    """A session takes long to load the services' descriptions."""
    import boto3

    return boto3.Session(**KEYS)


def client(url, **config):
    from botocore.config import Config

    return _session().client("bedrock-runtime", endpoint_url=url, config=Config(max_pool_connections=50, **config))


def conversation(prompt, model=MODEL):
    return {"modelId": model, "messages": [{"role": "user", "content": [{"text": prompt}]}]}


def invocation(prompt):
    messages = [{"role": "user", "content": prompt}]
    body = {"anthropic_version": "bedrock-2023-05-31", "max_tokens": 200, "messages": messages}
    return {"modelId": MODEL, "body": json.dumps(body)}


def conversed_text(event):
    return event.get("contentBlockDelta", {}).get("delta", {}).get("text")


def invoked_text(event):
    return json.loads(event["chunk"]["bytes"]).get("delta", {}).get("text")


class _Bedrock(WireDriver):
    needs, model, provider = ("boto3",), MODEL, "aws.bedrock"


class Converse(_Bedrock):
    def run(self, url, prompt, lookup):
        return self.shared(client, url).converse(**conversation(prompt))["output"]["message"]["content"][0]["text"]

    def stream(self, url, prompt):
        events = self.shared(client, url).converse_stream(**conversation(prompt))["stream"]
        try:
            yield from map(conversed_text, events)
        finally:
            events.close()


class Invoke(_Bedrock):
    def run(self, url, prompt, lookup):
        return json.load(self.shared(client, url).invoke_model(**invocation(prompt))["body"])["content"][0]["text"]

    def stream(self, url, prompt):
        yield from map(
            invoked_text, self.shared(client, url).invoke_model_with_response_stream(**invocation(prompt))["body"]
        )


class _Async(_Bedrock):
    needs = ("aiobotocore",)
    _client = None

    @staticmethod
    def opening(url):
        return _async_clients()("bedrock-runtime", endpoint_url=url, **KEYS)

    async def client(self, url):
        self._client = self._client or await self.opening(url).__aenter__()
        return self._client

    def close(self):
        if self._client:
            self.wait_for(self._client.close())
        super().close()


@functools.cache
def _async_clients():
    """aioboto3 pins an old botocore, so only a row of `.ci/floors` has it."""
    if importlib.util.find_spec("aioboto3"):
        return importlib.import_module("aioboto3").Session().client
    from aiobotocore.session import get_session

    return get_session().create_client


class AsyncConverse(_Async):
    async def run(self, url, prompt, lookup):
        reply = await (await self.client(url)).converse(**conversation(prompt))
        return reply["output"]["message"]["content"][0]["text"]

    async def stream(self, url, prompt):
        events = (await (await self.client(url)).converse_stream(**conversation(prompt)))["stream"]
        try:
            async for event in events:
                yield conversed_text(event)
        finally:
            events.close()


class AsyncInvoke(_Async):
    async def run(self, url, prompt, lookup):
        reply = await (await self.client(url)).invoke_model(**invocation(prompt))
        return json.loads(await reply["body"].read())["content"][0]["text"]

    async def stream(self, url, prompt):
        events = (await (await self.client(url)).invoke_model_with_response_stream(**invocation(prompt)))["body"]
        try:
            async for event in events:
                yield invoked_text(event)
        finally:
            events.close()


def anthropic_client(url):
    import anthropic

    return anthropic.AnthropicBedrock(
        base_url=url, aws_access_key=API_KEY, aws_secret_key=API_KEY, aws_region="us-east-1"
    )


class Anthropic(_Bedrock):
    needs, wraps_refusals = ("anthropic", "boto3"), True

    def create(self, url, prompt, **options):
        messages = [{"role": "user", "content": prompt}]
        return self.shared(anthropic_client, url).messages.create(
            model=MODEL, max_tokens=200, messages=messages, **options
        )

    def run(self, url, prompt, lookup):
        return self.create(url, prompt).content[0].text

    def stream(self, url, prompt):
        with self.create(url, prompt, stream=True) as events:
            yield from (getattr(event.delta, "text", "") for event in events if event.type == "content_block_delta")


def chat_model(url, kind):
    import langchain_aws

    runtime = client(url)
    return getattr(langchain_aws, kind)(model=MODEL, client=runtime, bedrock_client=runtime, region_name="us-east-1")


class LangChainConverse(_Bedrock):
    needs, kind = ("langchain_aws",), "ChatBedrockConverse"

    def run(self, url, prompt, lookup):
        return self.shared(chat_model, url, self.kind).invoke(prompt).text

    def stream(self, url, prompt):
        yield from (chunk.text for chunk in self.shared(chat_model, url, self.kind).stream(prompt))


class LangChainInvoke(LangChainConverse):
    kind = "ChatBedrock"
