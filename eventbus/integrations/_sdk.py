"""The adapter of the OpenAI, Anthropic and Groq SDKs. It tells the wire which requests are one call, and reads none."""

import functools
import inspect
import sys
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from eventbus import RunStopped, Undo
from eventbus._support.patches import Function, Switch, check_release, lock, through, when_imported
from eventbus._wire import switches
from eventbus._wire.sending import OneCall, SdkCall, one_call_var
from eventbus.adapters import Patches, contained, read_or, refusals_unwrapped

# Attributes of a client: its own switch, and those of the clients that it was copied from.
_OWN, _INHERITED = "_eventbus_switch", "_eventbus_inherited_switches"


class SdkAdapter:
    """`home` is the API's own host. `providers` is for an unknown host, by a word in the client's class name."""

    def __init__(self, name: str, home: str, floor: str, **providers: str) -> None:
        self._name, self._home, self._providers, self._floor = name, home, providers, floor
        self._everywhere = Switch(self._unhook_if_idle, name)
        self._standing_by = Switch(self._unhook_if_idle)
        self._switches = weakref.WeakSet([self._everywhere])
        self._patches = Patches()

    def stand_by(self) -> Undo:
        """Observe only the requests inside another adapter's model span, from when the SDK is imported."""
        handle = self._standing_by.turn_on()
        when_imported(self._name, self._hook_if_standing_by)
        return handle

    def _hook_if_standing_by(self, sdk: Any) -> None:
        with lock, contained(f"this version of {self._name}"):
            if self._standing_by.is_on:
                self._hook_sdk()

    def instrument(self, client: object = None) -> Undo:
        """Observe this client and the copies made of it from now on, or else every client of the SDK."""
        with lock:
            switch = self._everywhere if client is None else self._switch_of(client)
            self._hook_sdk()
            if client is not None:
                for name in ("copy", "with_options"):
                    self._patches.wrap(type(client), name, through(_pass_on_switches))
            return switch.turn_on()

    def uninstrument(self, client: object = None) -> None:
        """Undo every `instrument(client)` call for this client, or with no client every `instrument` call."""
        with lock:
            for switch in list(self._switches) if client is None else [self._switch_of(client)]:
                switch.reset()
            if client is not None:
                vars(client).pop(_INHERITED, None)

    def _switch_of(self, client: object) -> Switch:
        if not isinstance(client, sys.modules[self._name]._base_client.BaseClient):
            raise TypeError(f"expected a client of the {self._name} SDK, not {type(client).__name__}")
        switch: Switch = vars(client).setdefault(_OWN, Switch(self._unhook_if_idle))
        self._switches.add(switch)
        return switch

    def _hook_sdk(self) -> None:
        if self._patches._undos:
            return
        base = (sdk := sys.modules[self._name])._base_client
        check_release(self._name, sdk.__version__, self._floor)
        requesting = functools.partial(as_one_call, self._call_of)
        hooks: list[tuple[type, str, Callable[[Function], Function]]] = []
        for cls in (base.SyncAPIClient, base.AsyncAPIClient):
            hooks += [(cls, "request", requesting), (cls, "_sleep_for_retry", through(_retrying, sdk))]
        if missing := [f"{cls.__name__}.{name}" for cls, name, _ in hooks if not hasattr(cls, name)]:
            raise RuntimeError(f"cannot observe {self._name} {sdk.__version__}, which has no {missing[0]}")
        # This hook is optional. Without it, a retry is reported when its wait is over.
        planners = [name for name in ("_retry_plan", "_calculate_retry_timeout") if hasattr(base.BaseClient, name)]
        for cls, name, wrap in [*hooks, *((base.BaseClient, name, through(_planning)) for name in planners[:1])]:
            self._patches.wrap(cls, name, wrap)
        self._patches._undos.append(switches.turn_on())

    def _unhook_if_idle(self) -> None:
        if not (self._standing_by.is_on or any(switch.is_on for switch in self._switches)):
            self._patches.undo()

    def _call_of(self, client: object, cast_to: object, options: Any, *args: Any, **arguments: Any) -> SdkCall | None:
        if not (self._everywhere.is_on or _switches_on(client) or switches.is_beneath_an_adapter()):
            return None
        fields = options.json_data if isinstance(options.json_data, dict) else {}
        if isinstance(options.extra_json, Mapping):
            fields = {**fields, **options.extra_json}
        path = "/" + str(options.url).partition("?")[0].removeprefix("/")
        classes = " ".join(cls.__name__ for cls in type(client).__mro__)
        provider = next((name for word, name in self._providers.items() if word in classes), self._name)
        # A copy of the fields, as cloud clients move the model from there to the URL.
        return SdkCall(self._name, provider, self._home, path, fields.copy(), bool(arguments.get("stream")))


def as_one_call(call_of: Callable[..., SdkCall | None], send: Function) -> Function:
    """`send` holds an SDK's loop of retries. `call_of` takes its arguments, and gives None to leave a call alone."""

    def observed(*args: Any, **kwargs: Any) -> Any:
        if (call := call_of(*args, **kwargs)) is None:
            return send(*args, **kwargs)
        with OneCall(call), refusals_unwrapped():
            return send(*args, **kwargs)

    async def observed_async(*args: Any, **kwargs: Any) -> Any:
        if (call := call_of(*args, **kwargs)) is None:
            return await send(*args, **kwargs)
        async with OneCall(call):
            with refusals_unwrapped():
                return await send(*args, **kwargs)

    return observed_async if inspect.iscoroutinefunction(send) else observed


def _switches_on(client: object) -> list[Switch]:
    state = vars(client)
    return [switch for switch in (state.get(_OWN), *state.get(_INHERITED, ())) if switch and switch.is_on]


def _pass_on_switches(original: Function, /, client: object, *args: Any, **kwargs: Any) -> Any:
    copied = original(client, *args, **kwargs)
    if inherited := _switches_on(client):
        setattr(copied, _INHERITED, inherited)
    return copied


def _retrying(sdk: Any, sleep: Function, /, client: Any, *args: Any, **kwargs: Any) -> Any:
    """The SDK is about to wait and retry. A guard's refusal is raised here, which spares that wait."""
    call = one_call_var.get()
    try:
        if call and call.refusal:
            raise call.refusal
        if call and (exchange := call.exchange):
            if isinstance(exchange.error, RunStopped):
                raise exchange.error
            exchange.block.check_guards()
            response = kwargs.get("response")
            exchange.retry_error = read_or(None, "a failed attempt", _attempt_error, sdk, client, response)
    except RunStopped as stop:
        raise stop from None  # the SDK is handling an error that quotes the URL
    return sleep(client, *args, **kwargs)


def _attempt_error(sdk: Any, client: Any, response: Any) -> Any:
    """What the SDK would raise with no retries left. The HTTP library's own errors quote the URL."""
    error: Any = sys.exception()
    if response is None and isinstance(error, sdk.APIError):
        return error
    response = getattr(error, "response", None) if response is None else response
    if response is not None:
        return client._make_status_error(f"Error code: {response.status_code}", body=None, response=response)
    error_class = sdk.APITimeoutError if "Timeout" in type(error).__name__ else sdk.APIConnectionError
    return error and error_class(request=getattr(error, "_request", None))


def _planning(plan_wait: Function, /, client: Any, *args: Any, **kwargs: Any) -> Any:
    plan = plan_wait(client, *args, **kwargs)
    if (call := one_call_var.get()) and call.exchange and call.exchange.retry_error:
        seconds = plan[0] if isinstance(plan, tuple) else plan
        call.exchange.tell_retry(float(seconds) if isinstance(seconds, int | float) else None)
    return plan


OPENAI = SdkAdapter("openai", "api.openai.com", "1.76", Azure="azure.ai.openai", Bedrock="aws.bedrock")
ANTHROPIC = SdkAdapter("anthropic", "api.anthropic.com", "0.50", Bedrock="aws.bedrock", Vertex="gcp.vertex_ai")
GROQ = SdkAdapter("groq", "api.groq.com", "1.0")
