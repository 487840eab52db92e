from tests.adapters.driver import API_KEY, Driver


def client(url, kind="OpenAI"):
    import openai

    return getattr(openai, kind)(base_url=f"{url}/v1", api_key=API_KEY)


class Chat(Driver):
    adapter, needs, lacks = "openai", ("openai",), frozenset({"agents", "tools"})

    def create(self, url, prompt, **options):
        messages = [{"role": "user", "content": prompt}]
        return self.shared(client, url).chat.completions.create(model="gpt-4o", messages=messages, **options)

    def run(self, url, prompt, lookup):
        return self.create(url, prompt).choices[0].message.content

    def stream(self, url, prompt):
        with self.create(url, prompt, stream=True, stream_options={"include_usage": True}) as chunks:
            yield from (choice.delta.content for chunk in chunks for choice in chunk.choices)


class AsyncResponses(Chat):
    is_benchmarked = False

    def create(self, url, prompt, **options):
        return self.shared(client, url, "AsyncOpenAI").responses.create(model="gpt-4o", input=prompt, **options)

    async def run(self, url, prompt, lookup):
        return (await self.create(url, prompt)).output_text

    async def stream(self, url, prompt):
        async with await self.create(url, prompt, stream=True) as events:
            async for event in events:
                if event.type == "response.output_text.delta":
                    yield event.delta
