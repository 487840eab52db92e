"""One job on several stacks: pay some bills, one for each model call. Each library is imported when it is used."""

import asyncio
import json
import re

import eventbus as bus
from tests.ledger import Reply
from tests.playback.asking import httpx


def bills(request):
    """The server's script. A prompt such as "Pay 3 from 10" asks for the bills 10, 11 and 12."""
    count, first = map(int, re.search(r"Pay (\d+) from (\d+)", request.text).groups())
    paid = len(request.tool_results)
    return Reply(tool_calls=[("pay", {"bill": first + paid})]) if paid < count else Reply("All paid.")


def by_hand(url, prompts, pay, stream):
    pay = bus.traced(pay, kind="tool")
    offered = [{"type": "function", "function": {"name": "pay"}}]

    async def run(client, prompt):
        messages = [{"role": "user", "content": prompt}]
        while True:
            body = {"model": "gpt-4o", "messages": messages, "tools": offered}
            body |= {"stream": True, "stream_options": {"include_usage": True}} if stream else {}
            reply = (await client.post(f"{url}/v1/chat/completions", json=body)).raise_for_status()
            if stream:
                chunks = [json.loads(line[5:]) for line in reply.iter_lines() if line.startswith("data: {")]
                parts = [choice["delta"] for chunk in chunks for choice in chunk["choices"]]
            else:
                parts = [reply.json()["choices"][0]["message"]]
            if not (calls := [call for part in parts for call in part.get("tool_calls", ())]):
                return "".join(part.get("content") or "" for part in parts)
            messages.append({"role": "assistant", "tool_calls": calls})
            for call in calls:
                result = pay(**json.loads(call["function"]["arguments"]))
                messages.append({"role": "tool", "tool_call_id": call["id"], "content": json.dumps(result)})

    async def main():
        async with httpx.AsyncClient() as client:
            return await asyncio.gather(*(run(client, prompt) for prompt in prompts))

    return asyncio.run(main())


def langgraph(url, prompts, pay, stream):
    from langchain.agents import create_agent
    from langchain_openai import ChatOpenAI

    async def run(prompt):
        question = {"messages": [("user", prompt)]}
        if not stream:
            return (await agent.ainvoke(question))["messages"][-1].text
        parts = [part async for part in agent.astream(question, stream_mode=["messages", "values"])]
        return parts[-1][1]["messages"][-1].text

    async def main():
        async with client:
            return await asyncio.gather(*map(run, prompts))

    client = httpx.AsyncClient()
    model = ChatOpenAI(model="gpt-4o", base_url=url, api_key="none", stream_usage=True, http_async_client=client)
    agent = create_agent(model, [pay])
    return asyncio.run(main())


def openai_agents(url, prompts, pay, stream):
    import agents
    import openai

    async def run(agent, prompt):
        options = {"max_turns": 99, "run_config": agents.RunConfig(tracing_disabled=True)}
        if not stream:
            return (await agents.Runner.run(agent, prompt, **options)).final_output
        result = agents.Runner.run_streamed(agent, prompt, **options)
        async for _ in result.stream_events():
            pass
        return result.final_output

    async def main():
        async with openai.AsyncOpenAI(base_url=url, api_key="none") as client:
            model = agents.OpenAIResponsesModel("gpt-4o", client)
            agent = agents.Agent("clerk", model=model, tools=[agents.function_tool(pay)])
            return await asyncio.gather(*(run(agent, prompt) for prompt in prompts))

    return asyncio.run(main())


def pydantic_ai(url, prompts, pay, stream):
    import openai
    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider

    async def listen(context, events):
        async for _ in events:
            pass

    async def main():
        async with openai.AsyncOpenAI(base_url=url, api_key="none") as client:
            agent = Agent(OpenAIChatModel("gpt-4o", provider=OpenAIProvider(openai_client=client)), tools=[pay])
            runs = (agent.run(prompt, event_stream_handler=listen if stream else None) for prompt in prompts)
            return [result.output for result in await asyncio.gather(*runs)]

    return asyncio.run(main())


#: Each with the modules that it needs.
STACKS = {
    by_hand: (),
    langgraph: ("langchain.agents", "langchain_openai"),
    openai_agents: ("agents",),
    pydantic_ai: ("openai", "pydantic_ai"),
}
