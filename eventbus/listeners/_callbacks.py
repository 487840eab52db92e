"""LangChain-style hooks on top of events."""

import inspect
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, TypeVar

from eventbus import EndSpanEvent, Event, EventListener, StartSpanEvent, events
from eventbus._core.flat import catalogued_base

_Method = TypeVar("_Method")
# What LangChain calls the first parameter of its hooks.
_LANGCHAIN_PARAMETERS = frozenset(
    "serialized token response error outputs output text retry_state action finish documents name".split()
)


class Hook(NamedTuple):
    name: str
    classes: tuple[type[Event], ...]
    ignored_by: str | None
    #: Takes the handler and the event.
    applies: Callable[[Any, Any], bool] | None


#: In the order in which hooks are called for one event.
HOOKS: dict[str, Hook] = {}


def hook(
    *classes: type[Event], ignored_by: str | None = None, when: Callable[[Any, Any], bool] | None = None
) -> Callable[[_Method], _Method]:
    """Enter a method in the table. It hears these classes and users' subclasses, but no other catalogue class."""

    def enter(method: Any) -> Any:
        HOOKS[method.__name__] = Hook(method.__name__, classes, ignored_by, when)
        return method

    return enter


def overridden_hooks(handler: type, base: type) -> Iterator[Hook]:
    for name, found in HOOKS.items():
        if getattr(handler, name) is not getattr(base, name):
            _check_signature(handler, found)
            yield found


def warn_of_near_misses(handler: type, base: type) -> None:
    """Look at the class and its mixins. A parent that is a handler has had its own warnings."""
    checked = {cls for parent in handler.__bases__ if issubclass(parent, base) for cls in parent.__mro__}
    names = {name for cls in handler.__mro__ if cls not in checked for name in vars(cls)}
    for name in sorted(names - HOOKS.keys()):
        if name.startswith("on_") and callable(getattr(handler, name)):
            import difflib

            (nearest,) = difflib.get_close_matches(name, HOOKS, n=1, cutoff=0)
            message = f"{handler.__name__}.{name} is not a hook, so it is never called. Did you mean {nearest}?"
            warnings.warn(message, stacklevel=4)  # past __init_subclass__ and ABCMeta, to the class statement


def _check_signature(handler: type, found: Hook) -> None:
    method = getattr(handler, found.name)
    wanted = " | ".join(cls.__name__ for cls in found.classes)
    ours = f"def {found.name}(self, event: {wanted})"
    if not callable(method) or inspect.isgeneratorfunction(method) or inspect.isasyncgenfunction(method):
        raise TypeError(f"{handler.__name__}.{found.name} must be a method that does not yield: {ours}")
    if not inspect.isfunction(inspect.getattr_static(handler, found.name)):
        return  # a static method or a callable object, which is given no `self`
    signature = inspect.signature(method)
    parameters = list(signature.parameters.values())[1:]
    # `on_llm_end(self, response, **kwargs)` could be called, but would take our event for something else.
    is_langchains = "run_id" in signature.parameters or (
        len(parameters) > 1
        and parameters[0].name in _LANGCHAIN_PARAMETERS
        and parameters[-1].kind is inspect.Parameter.VAR_KEYWORD
    )
    if is_langchains or not _takes_one_event(signature):
        fault = "has LangChain's signature" if is_langchains else "has the wrong parameters"
        raise TypeError(f"{handler.__name__}.{found.name} {fault}. A hook takes one typed event: {ours}")


def _takes_one_event(signature: inspect.Signature) -> bool:
    try:
        signature.bind("self", "event")
    except TypeError:
        return False
    return True


_CHAIN_STARTS = events.StepInvocationStartEvent, events.FlowExecutionStartedEvent, StartSpanEvent
_CHAIN_ENDS = events.StepInvocationResultEvent, events.FlowExecutionFinishedEvent, EndSpanEvent


def _ok(handler: object, event: EndSpanEvent) -> bool:
    return event.outcome == "ok"


def _not_ok(handler: object, event: EndSpanEvent) -> bool:
    return event.outcome != "ok"


def _is_left_to_llm_start(handler: "CallbackHandler", event: events.LlmGenerationRequestEvent) -> bool:
    return not event.prompt.is_chat or not (handler.ignore_chat_model or HOOKS["on_chat_model_start"] in handler._hooks)


class CallbackHandler(EventListener):
    """Override the hooks that you need, as `def` or `async def`. The others cost nothing.

    One async hook makes the whole handler async, so that all of its hooks are heard in order.
    """

    ignore_llm: bool = False
    ignore_chat_model: bool = False
    ignore_chain: bool = False
    #: Covers tools too, as in LangChain.
    ignore_agent: bool = False
    ignore_retriever: bool = False
    ignore_retry: bool = False
    ignore_custom_event: bool = False

    _hooks: ClassVar[tuple[Hook, ...]] = ()
    _hooks_by_class: ClassVar[dict[type, tuple[Hook, ...]]] = {}

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        cls._hooks = tuple(overridden_hooks(cls, CallbackHandler))
        cls._hooks_by_class = {}
        warn_of_near_misses(cls, CallbackHandler)
        if cls.__call__ in (CallbackHandler.__call__, CallbackHandler._call_async):
            is_async = any(inspect.iscoroutinefunction(getattr(cls, found.name)) for found in cls._hooks)
            # A plain `with` refuses a listener whose class has an async __call__.
            setattr(cls, "__call__", CallbackHandler._call_async if is_async else CallbackHandler.__call__)  # noqa: B010

    @property
    def event_classes(self) -> Sequence[type[Event]]:  # type: ignore[override]
        """The classes of the hooks that are overridden and not ignored."""
        return tuple(dict.fromkeys(cls for found in self._hooks if self._is_on(found) for cls in found.classes))

    def __call__(self, event: Event) -> object:
        return _call_each(self._methods_for(event), event)

    async def _call_async(self, event: Event) -> None:
        await _await_each(self._methods_for(event), event)

    def _is_on(self, found: Hook) -> bool:
        return not (found.ignored_by and getattr(self, found.ignored_by))

    def _methods_for(self, event: Event) -> list[Callable[[Event], object]]:
        hooks = self._hooks_by_class.get(type(event))
        if hooks is None:
            known_as = catalogued_base(type(event))
            hooks = self._hooks_by_class[type(event)] = tuple(each for each in self._hooks if known_as in each.classes)
        return [
            getattr(self, found.name)
            for found in hooks
            if self._is_on(found) and (found.applies is None or found.applies(self, event))
        ]

    @hook(events.LlmGenerationRequestEvent, ignored_by="ignore_llm")
    def on_prompt_formatted(self, event: events.LlmGenerationRequestEvent) -> Any:
        """The final prompt, chat or text, just before the model is called."""

    @hook(events.LlmGenerationRequestEvent, ignored_by="ignore_chat_model", when=lambda _, event: event.prompt.is_chat)
    def on_chat_model_start(self, event: events.LlmGenerationRequestEvent) -> Any:
        """A model is about to be sent a list of messages."""

    @hook(events.LlmGenerationRequestEvent, ignored_by="ignore_llm", when=_is_left_to_llm_start)
    def on_llm_start(self, event: events.LlmGenerationRequestEvent) -> Any:
        """A model is about to be sent text, or a chat if `on_chat_model_start` is not overridden."""

    @hook(events.ConversationMessageStreamChunkEvent, ignored_by="ignore_llm")
    def on_llm_new_token(self, event: events.ConversationMessageStreamChunkEvent) -> Any:
        """The next piece of a reply."""

    @hook(events.LlmGenerationResponseEvent, ignored_by="ignore_llm", when=_ok)
    def on_llm_returned(self, event: events.LlmGenerationResponseEvent) -> Any:
        """The raw reply, before it is parsed."""

    @hook(events.LlmGenerationResponseEvent, ignored_by="ignore_llm", when=_ok)
    def on_llm_end(self, event: events.LlmGenerationResponseEvent) -> Any:
        """A model call succeeded."""

    @hook(events.LlmGenerationResponseEvent, ignored_by="ignore_llm", when=_not_ok)
    def on_llm_error(self, event: events.LlmGenerationResponseEvent) -> Any:
        """A model call failed, or was cancelled or interrupted."""

    @hook(events.LlmOutputParsedEvent, ignored_by="ignore_llm")
    def on_result_cleaned(self, event: events.LlmOutputParsedEvent) -> Any:
        """What was parsed out of a reply."""

    @hook(events.LlmOutputParseErrorEvent, ignored_by="ignore_llm")
    def on_llm_parse_error(self, event: events.LlmOutputParseErrorEvent) -> Any:
        """A reply, or a tool call's arguments, could not be parsed."""

    @hook(*_CHAIN_STARTS, ignored_by="ignore_chain")
    def on_chain_start(self, event: StartSpanEvent) -> Any:
        """A step, a flow or a plain span began."""

    @hook(*_CHAIN_ENDS, ignored_by="ignore_chain", when=_ok)
    def on_chain_end(self, event: EndSpanEvent) -> Any:
        """A step, a flow or a plain span succeeded."""

    @hook(*_CHAIN_ENDS, ignored_by="ignore_chain", when=_not_ok)
    def on_chain_error(self, event: EndSpanEvent) -> Any:
        """A step, a flow or a plain span failed, or was cancelled or interrupted."""

    @hook(events.ToolExecutionStartEvent, ignored_by="ignore_agent")
    def on_tool_start(self, event: events.ToolExecutionStartEvent) -> Any:
        """A tool is about to run."""

    @hook(events.ToolExecutionResultEvent, ignored_by="ignore_agent", when=_ok)
    def on_tool_end(self, event: events.ToolExecutionResultEvent) -> Any:
        """A tool succeeded."""

    @hook(events.ToolExecutionResultEvent, ignored_by="ignore_agent", when=_not_ok)
    def on_tool_error(self, event: events.ToolExecutionResultEvent) -> Any:
        """A tool failed, or was cancelled or interrupted."""

    @hook(events.ToolNotFoundEvent, ignored_by="ignore_agent")
    def on_tool_not_found(self, event: events.ToolNotFoundEvent) -> Any:
        """A model asked for a tool that does not exist."""

    @hook(events.RetrievalStartEvent, ignored_by="ignore_retriever")
    def on_retriever_start(self, event: events.RetrievalStartEvent) -> Any:
        """A retriever is about to search."""

    @hook(events.RetrievalResultEvent, ignored_by="ignore_retriever", when=_ok)
    def on_retriever_end(self, event: events.RetrievalResultEvent) -> Any:
        """A search succeeded."""

    @hook(events.RetrievalResultEvent, ignored_by="ignore_retriever", when=_not_ok)
    def on_retriever_error(self, event: events.RetrievalResultEvent) -> Any:
        """A search failed, or was cancelled or interrupted."""

    @hook(events.AgentExecutionStartedEvent, ignored_by="ignore_agent")
    def on_agent_start(self, event: events.AgentExecutionStartedEvent) -> Any:
        """An agent began to run."""

    @hook(events.AgentDecidedNextActionEvent, ignored_by="ignore_agent", when=lambda _, event: not event.should_yield)
    def on_agent_action(self, event: events.AgentDecidedNextActionEvent) -> Any:
        """An agent decided to call tools."""

    @hook(events.AgentExecutionFinishedEvent, ignored_by="ignore_agent", when=_ok)
    def on_agent_finish(self, event: events.AgentExecutionFinishedEvent) -> Any:
        """An agent returned."""

    @hook(events.AgentExecutionFinishedEvent, ignored_by="ignore_agent", when=_not_ok)
    def on_agent_error(self, event: events.AgentExecutionFinishedEvent) -> Any:
        """An agent failed, or was cancelled or interrupted."""

    @hook(events.RetryEvent, ignored_by="ignore_retry")
    def on_retry(self, event: events.RetryEvent) -> Any:
        """An attempt failed, and another follows."""

    @hook(events.TextEvent)
    def on_text(self, event: events.TextEvent) -> Any:
        """Some text for whoever is watching."""

    @hook(events.ProgressEvent)
    def on_progress(self, event: events.ProgressEvent) -> Any:
        """How long work is getting on."""

    @hook(events.CustomEvent, ignored_by="ignore_custom_event")
    def on_custom_event(self, event: events.CustomEvent) -> Any:
        """The application's own data."""


def _call_each(methods: list[Callable[[Event], object]], event: Event) -> object:
    """A hook that fails does not silence the next. What a plain hook returns for awaiting goes to the bus."""
    for index, method in enumerate(methods):
        rest = methods[index + 1 :]
        try:
            result = method(event)
        except Exception:
            _call_each(rest, event)
            raise
        if inspect.iscoroutine(result):
            return _await_each([lambda _: result, *rest], event) if rest else result  # noqa: B023
    return None


async def _await_each(methods: list[Callable[[Event], object]], event: Event) -> None:
    for index, method in enumerate(methods):
        try:
            if inspect.isawaitable(result := method(event)):
                await result
        except Exception:
            await _await_each(methods[index + 1 :], event)
            raise
