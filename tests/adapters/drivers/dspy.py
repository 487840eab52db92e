import contextlib
import functools
import re

from tests.adapters.driver import API_KEY, Driver
from tests.ledger import Reply


def model(url, name="openai/gpt-4o", **options):
    import dspy

    return dspy.LM(name, api_base=f"{url}/v1", api_key=API_KEY, **{"cache": False, "model_type": "chat"} | options)


@functools.cache
def named(name):
    """An agent is known by its class."""
    import dspy

    return type(name, (dspy.ReAct,), {})


class ReAct(Driver):
    adapter, needs = "dspy", ("dspy",)

    def context(self, url):
        import dspy

        return dspy.context(lm=self.shared(model, url), adapter=dspy.ChatAdapter(use_native_function_calling=True))

    def planner(self, lookup):
        inner = named("researcher")("question -> answer", [])

        def researcher(task: str) -> str:
            """Ask the researcher."""
            return inner(question=task).answer

        return named("planner")("question -> answer", [lookup, researcher])

    def run(self, url, prompt, lookup):
        with self.context(url):
            return self.shared(self.planner, lookup)(question=prompt).answer

    def answer(self, text):
        return Reply(text, [("submit", {"answer": text})])

    def bytes_of(self, request):
        """The model is shown a failed tool's traceback, which has no frame of a tool that did not run."""
        return re.sub(rb"Traceback \(most.*?(?=\\n\w+Error)", b"", request.body)

    async def stream(self, url, prompt):
        import dspy

        shared = self.shared

        class Asking(dspy.Module):
            async def aforward(self):
                return dspy.Prediction(texts=await shared(model, url).acall(prompt))  # which ends DSPy's stream

        async with contextlib.aclosing(dspy.streamify(Asking(), is_async_program=True)()) as chunks:
            async for chunk in chunks:
                if hasattr(chunk, "choices"):
                    yield chunk.choices[0].delta.content


class AsyncReAct(ReAct):
    is_benchmarked, lacks = False, frozenset({"streams"})

    async def run(self, url, prompt, lookup):
        with self.context(url):
            return (await self.shared(self.planner, lookup).acall(question=prompt)).answer
