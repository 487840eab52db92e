"""What the shared scenarios need to know of a library. Each file in `drivers/` subclasses `Driver`, once or more.

The story: the agent "planner" is asked a question, calls the tool `lookup(city)`, gives a task to the agent
"researcher", and answers. A library that lacks a feature is told the story without it.
"""

import asyncio
import contextlib
import importlib
import inspect
import pkgutil
import re
from contextvars import copy_context
from itertools import islice
from pathlib import Path

from tests.ledger import Reply

# Every text is a canary, which no default recording may hold.
QUESTION, CITY, WEATHER, TASK, FINDING = (f"canary-{word}" for word in "question city weather task finding".split())
ANSWER = "canary-answer is sunny"
API_KEY = "canary-key"


def lookup(city: str) -> str:
    """Look up the weather.

    Args:
        city: Where.
    """
    return WEATHER


class Driver:
    """Import the library inside the methods, so that collecting the tests loads none."""

    #: The adapter's name in `instrument(libraries=[...])`.
    adapter: str
    #: The modules to import. If one is missing, the scenarios skip.
    needs: tuple[str, ...]
    #: Of "agents", "tools" and "streams", what the library does not have.
    lacks: frozenset[str] = frozenset()
    #: False for a driver that only adds a call style or a stack, and needs no row in the benchmark.
    is_benchmarked = True
    #: True for a client with no adapter that raises an error of its own around a guard's refusal.
    wraps_refusals = False
    #: True if the library calls the model from a thread of its own, into which only its adapter carries the block.
    starts_threads = False

    def run(self, url, prompt, lookup):
        """Build the story's agents on the server at `url`, with `API_KEY`, run them, and return the answer's text.

        `lookup` is a plain function with a docstring. This may be `async def`. It is called from several threads or
        tasks at once, and in the benchmark's loop, so keep a client that is slow to make (`shared`).
        """
        raise NotImplementedError

    def stream(self, url, prompt):
        """A generator, plain or async, of the text of one streamed reply. Closing it leaves the library's stream."""
        raise NotImplementedError

    # How the model must speak to this library.

    def call_lookup(self, city):
        return Reply(tool_calls=[("lookup", {"city": city})])

    def call_researcher(self, task):
        return Reply(tool_calls=[("researcher", {"task": task})])

    def answer(self, text):
        return Reply(text)

    def is_from_researcher(self, request):
        return QUESTION not in request.text

    def bytes_of(self, request):
        """Override this only to blank what differs between two runs with no adapter, such as a random id."""
        return request.body

    # The rest is for the scenarios.

    def story(self, request):
        """The server's script. A prompt's "run-7" is passed on to the researcher."""
        if "tools" in self.lacks or self.is_from_researcher(request):
            return self.answer(ANSWER if "tools" in self.lacks else FINDING)
        if CITY not in request.text:
            return self.call_lookup(CITY)
        if "agents" not in self.lacks and FINDING not in request.text:
            return self.call_researcher(" ".join([TASK, *re.findall(r"run-\d+", request.text)[:1]]))
        return self.answer(ANSWER)

    @property
    def calls_in_story(self):
        return 1 if "tools" in self.lacks else 2 if "agents" in self.lacks else 4

    @property
    def is_async(self):
        return inspect.iscoroutinefunction(self.run)

    def __init__(self):
        self._shared = {}
        self.runner = asyncio.Runner()

    def shared(self, make, *args):
        """`make(*args)`, made once for each test. All of a test's async runs are on one event loop."""
        key = make.__qualname__, args
        return self._shared[key] if key in self._shared else self._shared.setdefault(key, make(*args))

    def wait_for(self, work):
        """Await `work` if it is a coroutine, in the caller's context."""
        return self.runner.run(work, context=copy_context()) if inspect.iscoroutine(work) else work

    def tell(self, url, prompt=QUESTION, lookup=lookup):
        return self.wait_for(self.run(url, prompt, lookup))

    def read(self, url, limit=None):
        """The pieces of a streamed reply, leaving it after `limit` of them."""
        stream = self.stream(url, QUESTION)

        async def read_async():
            pieces = []
            async with contextlib.aclosing(stream):
                async for piece in stream:
                    pieces += [piece] if piece else []
                    if len(pieces) == limit:
                        break
            return pieces

        if inspect.isasyncgen(stream):
            return self.wait_for(read_async())
        with contextlib.closing(stream):
            return list(islice(filter(None, stream), limit))

    def close(self):
        for client in self._shared.values():
            if close := getattr(client, "aclose", None) or getattr(client, "close", None):
                self.wait_for(close())
        self.runner.close()


class WireDriver(Driver):
    """A client that has no adapter, and is heard through its HTTP library."""

    adapter, lacks, is_benchmarked = "http", frozenset({"agents", "tools"}), False
    #: The model that it asks for, and the provider that its format implies.
    model: str
    provider: str | None = None


def all_drivers():
    """Each driver's class, by a name such as "openai.AsyncResponses"."""
    found = {}
    for file in pkgutil.iter_modules([str(Path(__file__).with_name("drivers"))]):
        module = importlib.import_module(f"tests.adapters.drivers.{file.name}")
        for name, value in vars(module).items():
            is_own_class = isinstance(value, type) and value.__module__ == module.__name__
            if is_own_class and issubclass(value, Driver) and not name.startswith("_"):
                found[f"{file.name}.{name}"] = value
    return found
