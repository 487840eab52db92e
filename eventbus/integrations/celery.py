"""A Celery task inherits the blocks that were open where it was sent, as an asyncio task does."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from eventbus import MASKED, JobLostEvent, MaskingPolicy, Undo, has_listeners, record_event, report_dropped
from eventbus._core.errors import interruptions, is_interruption, mark_if_reported
from eventbus._records.masking.policy import check_masking
from eventbus._spend.stores.ledger import flush_all
from eventbus._support.patches import Function, Switch, lock, require, through
from eventbus.adapters import Patches
from eventbus.workers import RedisTransport, invite, join, settle

__all__ = ["instrument", "uninstrument"]

_celery = require("celery", "celery", __name__)
_signals = require("celery.signals", "celery", __name__)
_HEADER = "eventbus_ticket"
_JOB = "_eventbus_job"
# Where `send_task` takes a task's id among its positional arguments.
_TASK_ID_POSITION = 5


@dataclass(eq=False)
class _ObservedApp:
    switch: Switch
    transport: RedisTransport | None = None
    masking: MaskingPolicy = MASKED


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
        _choose_redis(app)
    with lock:
        observed = _apps.setdefault(app, _ObservedApp(Switch()))
        observed.transport, observed.masking = transport, check_masking(masking)
        _patches.wrap(_celery.Celery, "send_task", through(_with_ticket))
        _patches.wrap(
            require("celery.backends.base", "celery", __name__).Backend, "meta_from_decoded", through(_marking)
        )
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


def _choose_redis(app: Any) -> Callable[[Any], Any]:
    """The function that gives a client of this app's Redis. Raises `ValueError` if it has none."""
    require("redis", "redis", __name__)
    broker = app.connection_for_write(app.conf.broker_url)
    if broker.transport_cls in ("redis", "rediss", "sentinel"):
        return _client_of_broker
    if str(app.conf.result_backend).startswith(("redis", "sentinel")):
        return lambda app: app.backend.client
    raise ValueError("this app has no Redis broker and no Redis result backend; pass RedisTransport(client)")


def _client_of_broker(app: Any) -> Any:
    """Only a channel of kombu's knows every setting, such as the login. Opening one needs the broker to answer."""
    kombu_transport = app.connection_for_write(app.conf.broker_url).transport
    with kombu_transport.create_channel(kombu_transport) as channel:
        return require("redis", "redis", __name__).Redis(connection_pool=channel.pool)


def _transport_for(app: Any) -> RedisTransport | None:
    """The app's transport, made at its first use. None if the app is not observed, or its Redis cannot be had."""
    observed = _apps.get(_unwrapped(app))
    if observed is None or not observed.switch.is_on:
        return None
    try:
        observed.transport = observed.transport or RedisTransport(_choose_redis(app)(app), observed.masking)
    except Exception as error:
        if is_interruption(error):
            raise
        cause = f"the app's Redis could not be had ({type(error).__name__}); pass RedisTransport(client) if it has none"
        report_dropped(observed, 1, f"a whole task goes unheard: {cause}")
        record_event(JobLostEvent(reason=cause))
    return observed.transport


def _with_ticket(send_task: Function, /, app: Any, *args: Any, **options: Any) -> Any:
    headers = options.get("headers") or {}
    # A retry brings the headers of the attempt before it.
    if _HEADER in headers:
        options["headers"] = headers = {name: value for name, value in headers.items() if name != _HEADER}
    if not (has_listeners() and (transport := _transport_for(app))):
        return send_task(app, *args, **options)
    if len(args) <= _TASK_ID_POSITION:
        options["task_id"] = options.get("task_id") or _celery.uuid()
    task_id = options.get("task_id") or args[_TASK_ID_POSITION] or _celery.uuid()
    if ticket := invite(transport, job_id=task_id):
        options["headers"] = {**headers, _HEADER: ticket}
    try:
        return send_task(app, *args, **options)
    except BaseException:
        settle(task_id, has_run=False)
        raise


def _begin_job(task: Any, **details: object) -> None:
    request = task.request
    ticket = request.get(_HEADER) or (request.headers or {}).get(_HEADER)
    if ticket and not request.is_eager and (transport := _transport_for(task.app)):
        # Celery stores the result before it says that the task has ended.
        for name in ("mark_as_done", "store_result"):
            _patches.wrap(type(task.backend), name, through(_after_catching_up))
        setattr(request, _JOB, join(ticket, transport).__enter__())


def _end_job(task: Any, **details: object) -> None:
    if job := vars(task.request).pop(_JOB, None):
        job.__exit__()
    flush_all()  # the task may have a quota of its own, and a recycled child runs no exit handlers


def _after_catching_up(
    store: Function, /, backend: Any, task_id: str, result: object, *args: Any, **kwargs: Any
) -> Any:
    if job := getattr(getattr(_celery.current_task, "request", None), _JOB, None):
        if isinstance(result, BaseException):
            job._name_failure(result, task_id)
        job.flush()
    return store(backend, task_id, result, *args, **kwargs)


def _marking(meta_from_decoded: Function, backend: Any, meta: dict[str, Any]) -> Any:
    meta = meta_from_decoded(backend, meta)
    if isinstance(error := meta.get("result"), BaseException):
        mark_if_reported(error, str(meta.get("task_id")))
    if meta.get("status") in ("SUCCESS", "FAILURE", "REVOKED"):
        settle(str(meta.get("task_id")), has_run=meta["status"] != "REVOKED")
    return meta
