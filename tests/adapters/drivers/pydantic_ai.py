from tests.adapters.driver import API_KEY, Driver


def openai_model(url, name="gpt-4o"):
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    return OpenAIChatModel(name, provider=OpenAIProvider(base_url=f"{url}/v1", api_key=API_KEY))


def google_model(url):
    from pydantic_ai.models.google import GoogleModel
    from pydantic_ai.providers.google import GoogleProvider

    return GoogleModel("gemini-2.5-flash", provider=GoogleProvider(base_url=url, api_key=API_KEY))


def agents(model, lookup):
    from pydantic_ai import Agent

    helper = Agent(model, name="researcher")

    async def researcher(task: str) -> str:
        return (await helper.run(task)).output

    return Agent(model, name="planner", tools=[lookup, researcher])


class OverOpenAI(Driver):
    adapter, needs = "pydantic-ai", ("openai", "pydantic_ai")
    model = staticmethod(openai_model)

    def planner(self, url, lookup):
        return self.shared(lambda lookup: agents(self.shared(self.model, url), lookup), lookup)

    async def run(self, url, prompt, lookup):
        return (await self.planner(url, lookup).run(prompt)).output

    async def stream(self, url, prompt):
        from pydantic_ai import Agent

        async with Agent(self.shared(self.model, url), name="planner").run_stream(prompt) as result:
            async for text in result.stream_text(delta=True, debounce_by=None):
                yield text


class StreamedOverGoogle(OverOpenAI):
    needs, is_benchmarked = ("google.genai", "pydantic_ai"), False
    model = staticmethod(google_model)

    async def run(self, url, prompt, lookup):
        async with self.planner(url, lookup).run_stream(prompt) as result:
            return await result.get_output()
