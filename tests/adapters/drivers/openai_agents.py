from tests.adapters.driver import API_KEY, Driver
from tests.adapters.drivers.litellm import GPT, route
from tests.adapters.drivers.openai import client
from tests.ledger import Reply


class Responses(Driver):
    adapter, needs = "openai-agents", ("agents",)

    def model(self, url):
        import agents

        return agents.OpenAIResponsesModel("gpt-4o", self.shared(client, url, "AsyncOpenAI"))

    def agent(self, url, name, **options):
        import agents

        settings = agents.ModelSettings(include_usage=True)
        return agents.Agent(name, model=self.model(url), **{"model_settings": settings} | options)

    def planner(self, url, lookup):
        import agents

        researcher = self.agent(url, "researcher").as_tool("researcher", "Finds things out.")
        return self.agent(url, "planner", tools=[agents.function_tool(lookup), researcher])

    async def run(self, url, prompt, lookup):
        import agents

        return (await agents.Runner.run(self.shared(self.planner, url, lookup), prompt)).final_output

    async def stream(self, url, prompt):
        import agents

        result = agents.Runner.run_streamed(self.agent(url, "planner"), prompt)
        try:
            async for event in result.stream_events():
                if event.type == "raw_response_event" and event.data.type == "response.output_text.delta":
                    yield event.data.delta
        finally:
            result.cancel()

    def call_researcher(self, task):
        return Reply(tool_calls=[("researcher", {"input": task})])


class StreamedChat(Responses):
    is_benchmarked = False

    def model(self, url):
        import agents

        return agents.OpenAIChatCompletionsModel("gpt-4o", self.shared(client, url, "AsyncOpenAI"))

    async def run(self, url, prompt, lookup):
        import agents

        result = agents.Runner.run_streamed(self.shared(self.planner, url, lookup), prompt)
        async for _ in result.stream_events():
            pass
        return result.final_output


class OverLiteLLM(Responses):
    """Three layers see each request: the Agents SDK, LiteLLM and the openai SDK."""

    needs, is_benchmarked = ("agents", "litellm"), False

    def model(self, url):
        from agents.extensions.models.litellm_model import LitellmModel

        return LitellmModel(GPT, route(url, GPT)["api_base"], API_KEY)
