"""Puts the hooks on an SDK's classes, and decides which calls are observed."""

import functools
import re
import sys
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
from eventbus._formats import media
from eventbus._formats.chat import ChatReply, CompletionsReply
from eventbus._formats.messages import MessagesReply, TextCompletionReply
from eventbus._formats.reply import Reply
from eventbus._formats.responses import DecisionsReply, ResponsesReply
from eventbus._support.optional import check_release, when_imported
from eventbus._support.patches import Switch, lock
from eventbus._wire.late import fetch_at
from eventbus._wire.outside import check_inside_a_block
from eventbus._wire.switches import is_beneath_an_adapter
from eventbus.adapters import AwaitedStarts, Patches, contained, field_at, provider_of
from eventbus.integrations._sdk import hooks
from eventbus.integrations._sdk.call import SdkCall
from eventbus.integrations._sdk.hooks import Method
from eventbus.integrations._sdk.streams import open_exchanges

_RECORDED = (
    LlmGenerationResponseEvent,
    LlmGenerationRequestEvent,
    ConversationMessageStreamChunkEvent,
    ModelCallEndEvent,
    ModelCallStartEvent,
    RetryEvent,
    ExceptionRaisedEvent,
)
_VIDEO_ID = re.compile(r"(?<=^/videos/)[^/]+(?=/)")
# Attributes of a client: its own switch, and those of the clients that it was copied from.
_OWN, _INHERITED = "_eventbus_switch", "_eventbus_inherited_switches"


class SdkAdapter:
    """`replies` is by URL path. `providers`, for an unknown host, is by a word in the name of the client's class."""

    def __init__(self, name: str, replies: Mapping[str, type[Reply]], providers: Mapping[str, str], floor: str) -> None:
        self._name = name
        self._replies = replies
        self._providers = providers
        self._floor = floor
        self._everywhere = Switch(self._unhook_if_idle, name)
        self._standing_by = Switch(self._unhook_if_idle)
        self._switches = weakref.WeakSet([self._everywhere])
        self._patches = Patches()

    @property
    def _sdk(self) -> Any:
        return sys.modules[self._name]

    def stand_by(self) -> Undo:
        """Observe only the requests inside another adapter's model span, from when the SDK is imported."""
        handle = self._standing_by.turn_on()
        when_imported(self._name, self._hook_if_standing_by)
        return handle

    def _hook_if_standing_by(self, sdk: Any) -> None:
        with lock, contained(f"this version of {self._name}"):
            if self._standing_by.is_on:
                self._hook_sdk()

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

    def _begin(self, client: object, options: Any) -> SdkCall | None:
        if not (self._everywhere.is_on or _switches_on(client) or is_beneath_an_adapter()):
            return None
        path = "/" + str(options.url).partition("?")[0].removeprefix("/")
        reply_class = self._replies.get(_VIDEO_ID.sub("*", path)) if options.method.lower() == "post" else None
        if reply_class:
            check_inside_a_block()
            # A block that fetches a background response hears what it cost, even if none heard it queued.
            is_heard = any(map(has_listeners, _RECORDED)) or any(
                field_at(fields, "background") is True for fields in (options.json_data, options.extra_json)
            )
            call = SdkCall(client, self._provider_of(client), reply_class, options) if is_heard else None
        else:
            # A fetch is observed even if nobody listens here, as the blocks that heard it queued may still be open.
            fetch = "/responses/" in path and fetch_at(provider := self._provider_of(client), path)
            call = SdkCall(client, provider, ResponsesReply, options, fetch) if fetch else None
        if call and isinstance(client, self._sdk._base_client.AsyncAPIClient):
            self._hook(type(client), "_prepare_request", hooks.prepare_request)  # cloud clients override it
            call.starts = AwaitedStarts()
        return call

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
            (base.AsyncAPIClient, "_prepare_request", hooks.prepare_request),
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
        # This hook is optional. Without it, a retry is reported when its wait is over.
        wait_method = "_retry_plan" if hasattr(base.BaseClient, "_retry_plan") else "_calculate_retry_timeout"
        for cls, name, wrap in [*needed, (base.BaseClient, wait_method, hooks.plan_wait)]:
            self._hook(cls, name, wrap)

    def _hook(self, cls: type, name: str, wrap: Callable[[Method], Method]) -> None:
        with lock:
            if hasattr(cls, name):
                self._patches.wrap(cls, name, wrap)

    def _unhook_if_idle(self) -> None:
        """Hooks that must stay, for a stream that is still open or under another library's patch, are inert."""
        if not (open_exchanges or self._standing_by.is_on or any(switch.is_on for switch in self._switches)):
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


OPENAI = SdkAdapter(
    "openai",
    replies={
        "/chat/completions": ChatReply,
        "/completions": CompletionsReply,
        "/responses": ResponsesReply,
        "/responses/compact": ResponsesReply,
        "/decisions": DecisionsReply,
        "/embeddings": media.EmbeddingsReply,
        "/images/generations": media.ImagesReply,
        "/images/edits": media.ImagesReply,
        "/images/variations": media.ImagesReply,
        "/audio/speech": media.SpeechReply,
        "/audio/transcriptions": media.TranscriptionReply,
        "/audio/translations": media.TranscriptionReply,
        "/videos": media.VideoReply,
        "/videos/edits": media.VideoReply,
        "/videos/extensions": media.VideoReply,
        "/videos/*/remix": media.VideoReply,
    },
    providers={"Azure": "azure.ai.openai", "Bedrock": "aws.bedrock"},
    floor="1.76",
)


ANTHROPIC = SdkAdapter(
    "anthropic",
    replies={"/v1/messages": MessagesReply, "/v1/complete": TextCompletionReply},
    providers={"Bedrock": "aws.bedrock", "Vertex": "gcp.vertex_ai"},
    floor="0.50",
)
