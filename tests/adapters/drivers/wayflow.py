import contextlib

from tests.adapters.driver import API_KEY, Driver
from tests.ledger import Reply


def model_at(url, **options):
    from wayflowcore.models import OpenAICompatibleModel

    return OpenAICompatibleModel(model_id="gpt-4o", base_url=f"{url}/v1", api_key=API_KEY, **options)


def planner(url, lookup):
    from wayflowcore import Agent
    from wayflowcore.tools import tool

    llm = model_at(url)
    researcher = Agent(llm, name="researcher", description="Finds things out.")
    tools = [tool(lookup, description_mode="only_docstring")]
    return Agent(llm, name="planner", tools=tools, agents=[researcher])


class Agent(Driver):
    adapter = "wayflow"
    needs = ("wayflowcore",)

    def conversation(self, url, prompt, lookup):
        conversation = self.shared(planner, url, lookup).start_conversation()
        conversation.append_user_message(prompt)
        return conversation

    def run(self, url, prompt, lookup):
        return self.conversation(url, prompt, lookup).execute().message.content

    async def stream(self, url, prompt):
        async with contextlib.aclosing(self.shared(model_at, url).stream_generate_async(prompt)) as stream:
            async for kind, message in stream:
                if kind.name == "TEXT_CHUNK":
                    yield message.content

    def call_researcher(self, task):
        return Reply(tool_calls=[("researcher", {"context": task})])


class AsyncAgent(Agent):
    is_benchmarked = False

    async def run(self, url, prompt, lookup):
        return (await self.conversation(url, prompt, lookup).execute_async()).message.content
