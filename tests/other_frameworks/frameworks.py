"""An agent in each framework that has no adapter. Each function runs its tool loop, and gives the answer."""

import asyncio

from tests.adapters.driver import API_KEY


def crewai(url, tools, is_streamed):
    from crewai import LLM, Agent, Crew, Task
    from crewai.tools import tool

    model = LLM(model="openai/gpt-4o", base_url=f"{url}/v1", api_key=API_KEY, stream=is_streamed)
    agent = Agent(role="clerk", goal="Tidy up", backstory="Careful", llm=model, tools=list(map(tool, tools)))
    return (
        Crew(agents=[agent], tasks=[Task(description="Tidy up", expected_output="A word", agent=agent)]).kickoff().raw
    )


def strands(url, tools, is_streamed):
    from strands import Agent, tool
    from strands.models.openai import OpenAIModel

    client = {"base_url": f"{url}/v1", "api_key": API_KEY}
    model = OpenAIModel(client_args=client, model_id="gpt-4o", stream=is_streamed)
    return str(Agent(model, tools=list(map(tool, tools)), callback_handler=None)("Tidy up")).strip()


def llama_index(url, tools, is_streamed):
    from llama_index.core.agent.workflow import FunctionAgent
    from llama_index.llms.openai import OpenAI

    async def run():
        model = OpenAI("gpt-4o", api_base=f"{url}/v1", api_key=API_KEY)
        return str(await FunctionAgent(llm=model, tools=tools, streaming=is_streamed).run("Tidy up"))

    return asyncio.run(run())
