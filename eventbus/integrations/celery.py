"""A Celery task inherits the blocks that were open where it was sent, as an asyncio task does."""

import weakref
from contextlib import ExitStack
from typing import Any

from eventbus import MASKED, MaskingPolicy, Undo, report_dropped
from eventbus._carry.reported import mark_if_reported
from eventbus._core.errors import interruptions
from eventbus._masking.policy import check_masking
from eventbus._spend.stores.ledger import flush_all
from eventbus._support.optional import require
from eventbus._support.patches import Function
from eventbus._support.switch import Switch, lock
from eventbus.adapters import Patches
from eventbus.workers import RedisTransport, invite, join

__all__ = ["instrument", "uninstrument"]

_celery = require("celery", "celery", "eventbus.integrations.celery")
_signals = require("celery.signals", "celery", "eventbus.integrations.celery")
_HEADER = "eventbus_ticket"
_JOB = "_eventbus_job"


class _ObservedApp:
    def __init__(self) -> None:
        self.switch = Switch()
        self.transport: RedisTransport | None = None
        self.masking = MASKED


_apps: "weakref.WeakKeyDictionary[Any, _ObservedApp]" = weakref.WeakKeyDictionary()
_patches = Patches()


def instrument(app: Any, transport: RedisTransport | None = None, *, masking: MaskingPolicy = MASKED) -> Undo:
    """Carry blocks to this app's tasks. Call it both where tasks are sent and in the workers.

    Events go over the app's Redis broker, or else its Redis result backend, under `masking`. With neither, or to use
    another Redis, pass a `transport`.
    """
    if not isinstance(app, _celery.Celery):
        raise TypeError(f"expected a Celery app, not {type(app).__name__}")
    if not isinstance(transport, RedisTransport | None):
        raise TypeError(f"transport is a RedisTransport(client), not {type(transport).__name__}")
    if transport and check_masking(masking) is not MASKED:
        raise TypeError("a transport has its own masking: write RedisTransport(client, masking=...)")
    app = _unwrapped(app)
    # An app with no broker may yet be configured.
    if transport is None and app.conf.broker_url:
        transport = _transport_of(app, masking)
    with lock:
        observed = _apps.setdefault(app, _ObservedApp())
        observed.transport, observed.masking = transport, check_masking(masking)
        _patches.wrap(_celery.Celery, "send_task", _with_ticket)
        _patches.wrap(require("celery.backends.base", "celery", __name__).Backend, "meta_from_decoded", _marking)
        # A soft time limit often strikes inside a listener, where it must not be taken for that listener's bug.
        interruptions.add(require("celery.exceptions", "celery", __name__).SoftTimeLimitExceeded)
        _signals.task_prerun.connect(_begin_job, weak=False)
        _signals.task_postrun.connect(_end_job, weak=False)
        return observed.switch.turn_on()


def uninstrument(app: Any = None) -> None:
    """Undo every `instrument` call for this app, or for all."""
    for each, observed in list(_apps.items()):
        if app is None or each is _unwrapped(app):
            observed.switch.reset()


def _unwrapped(app: Any) -> Any:
    return app._get_current_object() if type(app).__module__ == "celery.local" else app


def _transport_of(app: Any, masking: MaskingPolicy) -> RedisTransport:
    redis, urls = require("redis", "redis", "eventbus.integrations.celery"), app.conf.broker_url
    broker = str(urls[0] if isinstance(urls, list | tuple) else urls).partition(";")[0]
    if broker.startswith("redis://") and not app.conf.broker_use_ssl:
        return RedisTransport(redis.Redis.from_url(broker.partition("?")[0]), masking)
    if str(app.conf.result_backend).startswith("redis"):
        return RedisTransport(app.backend.client, masking)
    raise ValueError("this app has no redis:// broker and no Redis result backend; pass RedisTransport(client)")


def _transport_for(app: Any) -> RedisTransport | None:
    observed = _apps.get(_unwrapped(app))
    if observed is None or not observed.switch.is_on:
        return None
    try:
        observed.transport = observed.transport or _transport_of(app, observed.masking)
    except ValueError as error:
        report_dropped(observed, 1, f"a whole task goes unheard: {error}")
    return observed.transport


def _with_ticket(send_task: Function) -> Function:
    def send(app: Any, *args: Any, **options: Any) -> Any:
        headers = options.get("headers") or {}
        # A retry brings the headers of the attempt before it.
        if _HEADER in headers:
            options["headers"] = headers = {name: value for name, value in headers.items() if name != _HEADER}
        if (transport := _transport_for(app)) and (ticket := invite(transport)):
            options["headers"] = {**headers, _HEADER: ticket}
        return send_task(app, *args, **options)

    return send


def _begin_job(task: Any, **details: object) -> None:
    request = task.request
    ticket = request.get(_HEADER) or (request.headers or {}).get(_HEADER)
    if ticket and not request.is_eager and (transport := _transport_for(task.app)):
        # Celery stores the result before it says that the task has ended.
        for name in ("mark_as_done", "store_result"):
            _patches.wrap(type(task.backend), name, _after_catching_up)
        setattr(request, _JOB, (block := ExitStack(), block.enter_context(join(ticket, transport))))


def _end_job(task: Any, **details: object) -> None:
    if joined := vars(task.request).pop(_JOB, None):
        joined[0].close()
    flush_all()  # the task may have a quota of its own, and a recycled child runs no exit handlers


def _after_catching_up(store: Function) -> Function:
    def stored(backend: Any, task_id: str, result: object, *args: Any, **kwargs: Any) -> Any:
        if joined := getattr(getattr(_celery.current_task, "request", None), _JOB, None):
            if isinstance(result, BaseException):
                joined[1]._name_failure(result, task_id)
            joined[1].flush()
        return store(backend, task_id, result, *args, **kwargs)

    return stored


def _marking(meta_from_decoded: Function) -> Function:
    def decoded(backend: Any, meta: dict[str, Any]) -> Any:
        meta = meta_from_decoded(backend, meta)
        if isinstance(error := meta.get("result"), BaseException):
            mark_if_reported(error, str(meta.get("task_id")))
        return meta

    return decoded
