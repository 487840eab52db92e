from tests.adapters.driver import API_KEY, WireDriver


class _Sdk(WireDriver):
    def request(self, prompt):
        return {"model": self.model, "messages": [{"role": "user", "content": prompt}]}


class Mistral(_Sdk):
    needs, model = ("mistralai.client",), "mistral-small-latest"

    @staticmethod
    def client(url):
        from mistralai.client import Mistral

        return Mistral(api_key=API_KEY, server_url=url)

    def run(self, url, prompt, lookup):
        return self.shared(self.client, url).chat.complete(**self.request(prompt)).choices[0].message.content

    def stream(self, url, prompt):
        with self.shared(self.client, url).chat.stream(**self.request(prompt)) as events:
            yield from (choice.delta.content for event in events for choice in event.data.choices)


class Groq(_Sdk):
    needs, model, wraps_refusals = ("groq",), "llama-3.3-70b-versatile", True

    @staticmethod
    def client(url):
        import groq

        return groq.Groq(api_key=API_KEY, base_url=url)

    def run(self, url, prompt, lookup):
        return self.shared(self.client, url).chat.completions.create(**self.request(prompt)).choices[0].message.content

    def stream(self, url, prompt):
        with self.shared(self.client, url).chat.completions.create(**self.request(prompt), stream=True) as chunks:
            yield from (choice.delta.content for chunk in chunks for choice in chunk.choices)


class Cohere(_Sdk):
    needs, model, provider = ("cohere",), "command-a-03-2025", "cohere"

    @staticmethod
    def client(url):
        import cohere

        return cohere.ClientV2(api_key=API_KEY, base_url=url)

    def run(self, url, prompt, lookup):
        return self.shared(self.client, url).chat(**self.request(prompt)).message.content[0].text

    def stream(self, url, prompt):
        for event in self.shared(self.client, url).chat_stream(**self.request(prompt)):
            if event.type == "content-delta":
                yield event.delta.message.content.text


class Ollama(_Sdk):
    needs, model, provider = ("ollama",), "llama3.2", "ollama"

    @staticmethod
    def client(url, kind="Client"):
        import ollama

        return getattr(ollama, kind)(host=url)

    def run(self, url, prompt, lookup):
        return self.shared(self.client, url).chat(**self.request(prompt)).message.content

    def stream(self, url, prompt):
        yield from (
            line.message.content for line in self.shared(self.client, url).chat(**self.request(prompt), stream=True)
        )


class AsyncOllamaGenerate(Ollama):
    async def run(self, url, prompt, lookup):
        return (await self.shared(self.client, url, "AsyncClient").generate(self.model, prompt)).response

    async def stream(self, url, prompt):
        async for line in await self.shared(self.client, url, "AsyncClient").generate(self.model, prompt, stream=True):
            yield line.response
