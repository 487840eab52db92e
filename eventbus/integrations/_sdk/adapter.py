"""Puts the hooks on an SDK's classes, and decides which calls are observed."""

import functools
import re
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from eventbus import (
    ConversationMessageStreamChunkEvent,
    ExceptionRaisedEvent,
    LlmGenerationRequestEvent,
    LlmGenerationResponseEvent,
    ModelCallEndEvent,
    ModelCallStartEvent,
    RetryEvent,
    Undo,
    has_listeners,
)
from eventbus._reading.usage import field_at
from eventbus._support.releases import check_release
from eventbus._support.switch import Switch, lock
from eventbus.adapters import Patches, provider_of
from eventbus.integrations._sdk import hooks
from eventbus.integrations._sdk.call import Call
from eventbus.integrations._sdk.exchange import open_exchanges
from eventbus.integrations._sdk.hooks import Method
from eventbus.integrations._sdk.late import is_queued
from eventbus.integrations._sdk.reply import Reply

_RECORDED = (
    LlmGenerationResponseEvent,
    LlmGenerationRequestEvent,
    ConversationMessageStreamChunkEvent,
    ModelCallEndEvent,
    ModelCallStartEvent,
    RetryEvent,
    ExceptionRaisedEvent,
)
_FETCH = re.compile(r"/responses/([^/]+)(/cancel)?")
_VIDEO_ID = re.compile(r"(?<=^/videos/)[^/]+(?=/)")
# Attributes of a client: its own switch, and those of the clients that it was copied from.
_OWN, _INHERITED = "_eventbus_switch", "_eventbus_inherited_switches"


class Adapter:
    """`replies` is by URL path. `providers`, for an unknown host, is by a word in the name of the client's class."""

    def __init__(self, sdk: Any, replies: Mapping[str, type[Reply]], providers: Mapping[str, str], floor: str) -> None:
        self._sdk = sdk
        self._replies = replies
        self._providers = providers
        self._floor = floor
        self._everywhere = Switch(self._unhook_if_idle, sdk.__name__)
        self._switches = weakref.WeakSet([self._everywhere])
        self._patches = Patches()

    def instrument(self, client: object) -> Undo:
        with lock:
            switch = self._everywhere if client is None else self._switch_of(client)
            self._hook_sdk()
            if client is not None:
                for name in ("copy", "with_options"):
                    self._hook(type(client), name, _pass_on_switches)
            return switch.turn_on()

    def uninstrument(self, client: object) -> None:
        with lock:
            for switch in list(self._switches) if client is None else [self._switch_of(client)]:
                switch.reset()
            if client is not None:
                vars(client).pop(_INHERITED, None)

    def _switch_of(self, client: object) -> Switch:
        if not isinstance(client, self._sdk._base_client.BaseClient):
            raise TypeError(f"expected a client of the {self._sdk.__name__} SDK, not {type(client).__name__}")
        switch: Switch = vars(client).setdefault(_OWN, Switch(self._unhook_if_idle))
        self._switches.add(switch)
        return switch

    def _begin(self, client: object, options: Any) -> Call | None:
        if not (self._everywhere.is_on or _switches_on(client)):
            return None
        path = "/" + str(options.url).partition("?")[0].removeprefix("/")
        reply_class = self._replies.get(_VIDEO_ID.sub("*", path)) if options.method.lower() == "post" else None
        if reply_class:
            # A block that fetches a background response hears what it cost, even if none heard it queued.
            is_heard = any(map(has_listeners, _RECORDED)) or any(
                field_at(fields, "background") is True for fields in (options.json_data, options.extra_json)
            )
            return Call(client, self._provider_of(client), reply_class, options) if is_heard else None
        # Whether or not anybody listens here: the blocks that heard it queued may still be open.
        fetch = _FETCH.fullmatch(path) if "/responses" in self._replies else None
        if fetch and is_queued(provider := self._provider_of(client), fetch[1]):
            return Call(client, provider, self._replies["/responses"], options, fetch[1])
        return None

    def _provider_of(self, client: Any) -> str:
        if known := provider_of(client.base_url):
            return known
        names = " ".join(cls.__name__ for cls in type(client).__mro__)
        return next((name for word, name in self._providers.items() if word in names), str(self._sdk.__name__))

    def _hook_sdk(self) -> None:
        sdk = self._sdk
        check_release(sdk.__name__, sdk.__version__, self._floor)
        base = sdk._base_client
        needed: list[tuple[type, str, Callable[[Method], Method]]] = [
            (base.BaseClient, "_build_request", hooks.build_request),
            (base.BaseClient, "_process_response_data", hooks.process_response_data),
            (sdk.Stream, "__stream__", hooks.stream_items),
            (sdk.AsyncStream, "__stream__", hooks.stream_items),
        ]
        for cls in (base.SyncAPIClient, base.AsyncAPIClient):
            needed += [
                (cls, "request", functools.partial(hooks.request, self._begin)),
                (cls, "_process_response", hooks.process_response),
                (cls, "_sleep_for_retry", functools.partial(hooks.sleep_for_retry, sdk)),
            ]
        if missing := [f"{cls.__name__}.{name}" for cls, name, _ in needed if not hasattr(cls, name)]:
            raise RuntimeError(f"cannot observe {sdk.__name__} {sdk.__version__}, which has no {missing[0]}")
        # Without this one, a retry is reported when its wait is over.
        wait_method = "_retry_plan" if hasattr(base.BaseClient, "_retry_plan") else "_calculate_retry_timeout"
        for cls, name, wrap in [*needed, (base.BaseClient, wait_method, hooks.plan_wait)]:
            self._hook(cls, name, wrap)

    def _hook(self, cls: type, name: str, wrap: Callable[[Method], Method]) -> None:
        if hasattr(cls, name):
            self._patches.wrap(cls, name, wrap)

    def _unhook_if_idle(self) -> None:
        """Hooks that must stay, for a stream that is still open or under another library's patch, are inert."""
        if not (open_exchanges or any(switch.is_on for switch in self._switches)):
            self._patches.undo()


def _switches_on(client: object) -> list[Switch]:
    state = vars(client)
    return [switch for switch in (state.get(_OWN), *state.get(_INHERITED, ())) if switch and switch.is_on]


def _pass_on_switches(original: Method) -> Method:
    def copy(client: object, *args: Any, **kwargs: Any) -> Any:
        copied = original(client, *args, **kwargs)
        if switches := _switches_on(client):
            setattr(copied, _INHERITED, switches)
        return copied

    return copy
