from tests.adapters.driver import API_KEY, Driver


def chat_openai(url):
    from langchain_openai import ChatOpenAI

    return ChatOpenAI(model="gpt-4o", base_url=f"{url}/v1", api_key=API_KEY, max_retries=0, stream_usage=True)


def responses_openai(url):
    return chat_openai(url).model_copy(update={"use_responses_api": True})


def question(text):
    return {"messages": [("user", text)]}


class Agent(Driver):
    adapter = "langchain"
    needs = ("langchain.agents", "langchain_openai")
    make_model = staticmethod(chat_openai)

    def make_agent(self, url, name, tools):
        from langchain.agents import create_agent

        return create_agent(self.shared(self.make_model, url), tools, name=name)

    def planner(self, url, lookup):
        inner = self.make_agent(url, "researcher", [])

        def researcher(task: str) -> str:
            """Ask the researcher."""
            return inner.invoke(question(task))["messages"][-1].text

        return self.make_agent(url, "planner", [lookup, researcher])

    def run(self, url, prompt, lookup):
        return self.shared(self.planner, url, lookup).invoke(question(prompt))["messages"][-1].text

    def stream(self, url, prompt):
        for chunk in self.shared(self.make_model, url).stream(prompt):
            yield chunk.text


class AsyncAgent(Agent):
    is_benchmarked = False

    async def run(self, url, prompt, lookup):
        return (await self.shared(self.planner, url, lookup).ainvoke(question(prompt)))["messages"][-1].text

    async def stream(self, url, prompt):
        async for chunk in self.shared(self.make_model, url).astream(prompt):
            yield chunk.text


class ReactAgentOnResponses(Agent):
    needs = ("langgraph.prebuilt", "langchain_openai")
    make_model = staticmethod(responses_openai)
    is_benchmarked = False

    def make_agent(self, url, name, tools):
        from langgraph.prebuilt import create_react_agent

        return create_react_agent(self.shared(self.make_model, url), tools, name=name)
