from tests.adapters.driver import API_KEY, Driver

CLAUDE, GPT, GEMINI = "anthropic/claude-haiku-4-5", "openai/gpt-4o", "gemini/gemini-2.5-flash"


def route(url, model):
    """LiteLLM's arguments for a model on the server at `url`."""
    return {"model": model, "api_key": API_KEY, "api_base": url if model.startswith("anthropic/") else f"{url}/v1"}


def router(url, *models, **settings):
    """The groups are "0", "1" and so on, and the first falls back on the others."""
    import litellm

    groups = [{"model_name": str(place), "litellm_params": route(url, model)} for place, model in enumerate(models)]
    fallbacks = [{"0": [group["model_name"] for group in groups[1:]]}] if groups[1:] else []
    return litellm.Router(model_list=groups, fallbacks=fallbacks, **settings)


def ask(prompt):
    return [{"role": "user", "content": prompt}]


class Anthropic(Driver):
    """On LiteLLM's own HTTP client."""

    adapter, needs, lacks = "litellm", ("litellm",), frozenset({"agents", "tools"})
    model = CLAUDE

    def create(self, url, prompt, **options):
        import litellm

        return litellm.completion(messages=ask(prompt), **route(url, self.model), **options)

    def run(self, url, prompt, lookup):
        return self.create(url, prompt).choices[0].message.content

    def stream(self, url, prompt):
        for chunk in self.create(url, prompt, stream=True, stream_options={"include_usage": True}):
            yield from (choice.delta.content for choice in chunk.choices)


class OverOpenAI(Anthropic):
    model, is_benchmarked = GPT, False


class Gemini(Anthropic):
    model, is_benchmarked = GEMINI, False


class AsyncRouter(Anthropic):
    is_benchmarked = False

    def create(self, url, prompt, **options):
        return self.shared(router, url, GPT).acompletion("0", ask(prompt), **options)

    async def run(self, url, prompt, lookup):
        return (await self.create(url, prompt)).choices[0].message.content

    async def stream(self, url, prompt):
        chunks = await self.create(url, prompt, stream=True, stream_options={"include_usage": True})
        try:
            async for chunk in chunks:
                for choice in chunk.choices:
                    yield choice.delta.content
        finally:
            await chunks.aclose()

    def close(self):
        self.runner.close()


class AsyncResponses(Driver):
    adapter, needs, lacks = "litellm", ("litellm",), frozenset({"agents", "tools"})
    model, is_benchmarked = GPT, False

    def create(self, url, prompt, **options):
        import litellm

        return litellm.aresponses(prompt, **route(url, self.model), **options)

    async def run(self, url, prompt, lookup):
        return (await self.create(url, prompt)).output_text

    async def stream(self, url, prompt):
        async for event in await self.create(url, prompt, stream=True):
            if event.type == "response.output_text.delta":
                yield event.delta


class BridgedResponses(AsyncResponses):
    """LiteLLM serves this with a completion call of its own."""

    model = CLAUDE
