from tests.adapters.driver import API_KEY, Driver


def client(url):
    import anthropic

    return anthropic.Anthropic(base_url=url, api_key=API_KEY)


def request(prompt):
    return {"model": "claude-haiku-4-5", "max_tokens": 200, "messages": [{"role": "user", "content": prompt}]}


class Messages(Driver):
    adapter, needs, lacks = "anthropic", ("anthropic",), frozenset({"agents", "tools"})

    def run(self, url, prompt, lookup):
        return self.shared(client, url).messages.create(**request(prompt)).content[0].text

    def stream(self, url, prompt):
        with self.shared(client, url).messages.stream(**request(prompt)) as stream:
            yield from stream.text_stream
