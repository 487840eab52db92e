import contextlib

from tests.adapters.driver import API_KEY, Driver
from tests.adapters.drivers.litellm import CLAUDE, route
from tests.ledger import Reply


def openai_model(url):
    import smolagents

    return smolagents.OpenAIModel("gpt-4o", f"{url}/v1", API_KEY)


def litellm_model(url):
    import smolagents

    options = route(url, CLAUDE)
    return smolagents.LiteLLMModel(options.pop("model"), **options)


def lookup_tool(lookup):
    import smolagents

    class Lookup(smolagents.Tool):
        name, description, output_type = "lookup", "Look up the weather.", "string"
        inputs = {"city": {"type": "string", "description": "Where."}}  # noqa: RUF012

        def forward(self, city):
            return lookup(city)

    return Lookup()


class Code(Driver):
    starts_threads = True
    adapter, needs = "smolagents", ("smolagents", "openai")
    kind, make_model = "CodeAgent", staticmethod(openai_model)

    def agent(self, url, name="planner", tools=(), **options):
        import smolagents
        from rich.console import Console

        logger = smolagents.AgentLogger(smolagents.LogLevel.OFF, Console(quiet=True))
        options = {"model": self.shared(self.make_model, url), "name": name, "description": "Helps."} | options
        return getattr(smolagents, self.kind)(list(tools), logger=logger, **options)

    def run(self, url, prompt, lookup):
        team = [self.agent(url, "researcher")]
        return self.agent(url, tools=[self.shared(lookup_tool, lookup)], managed_agents=team).run(prompt)

    def stream(self, url, prompt):
        import smolagents

        items = self.agent(url, stream_outputs=True).run(prompt, stream=True)
        try:
            for item in items:
                if isinstance(item, smolagents.ChatMessageStreamDelta):
                    yield item.content
        finally:
            with contextlib.suppress(RuntimeError):  # smolagents yields once more as it is closed
                items.close()

    def call(self, tool, **args):
        return Reply(f"Thought: go on.\n<code>\nprint({tool}(**{args!r}))\n</code>")

    def call_lookup(self, city):
        return self.call("lookup", city=city)

    def call_researcher(self, task):
        return self.call("researcher", task=task)

    def answer(self, text):
        return Reply(f"Thought: done.\n<code>\nfinal_answer({text!r})\n</code>")


class ToolCalling(Code):
    kind = "ToolCallingAgent"

    def call(self, tool, **args):
        return Reply(tool_calls=[(tool, args)])

    def answer(self, text):
        return Reply(text, tool_calls=[("final_answer", {"answer": text})])


class OverLiteLLM(ToolCalling):
    needs, is_benchmarked = ("smolagents", "litellm"), False
    make_model = staticmethod(litellm_model)
