from tests.adapters.driver import API_KEY, Driver

MODEL = "gemini-2.5-flash"


def client(url, **options):
    from google import genai

    return genai.Client(vertexai=False, api_key=API_KEY, http_options={"base_url": url, **options})


class Models(Driver):
    adapter, needs, lacks = "google-genai", ("google.genai",), frozenset({"agents"})

    def run(self, url, prompt, lookup):
        models = self.shared(client, url).models
        return models.generate_content(model=MODEL, contents=prompt, config={"tools": [lookup]}).text

    def stream(self, url, prompt):
        for chunk in self.shared(client, url).models.generate_content_stream(model=MODEL, contents=prompt):
            yield chunk.text


class StreamedChat(Models):
    is_benchmarked = False

    def run(self, url, prompt, lookup):
        chat = self.shared(client, url).chats.create(model=MODEL, config={"tools": [lookup]})
        return "".join(part.text or "" for chunk in chat.send_message_stream(prompt) for part in chunk.parts)


class AsyncChat(Models):
    is_benchmarked = False

    async def run(self, url, prompt, lookup):
        chat = self.shared(client, url).aio.chats.create(model=MODEL, config={"tools": [lookup]})
        return (await chat.send_message(prompt)).text

    async def stream(self, url, prompt):
        async for chunk in await self.shared(client, url).aio.chats.create(model=MODEL).send_message_stream(prompt):
            yield chunk.text

    def close(self):
        for each in self._shared.values():
            self.wait_for(each.aio.aclose())
        super().close()
