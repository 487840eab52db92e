"""A Celery app. Its workers take the address of Redis from the environment."""

import os

from celery import Celery

import eventbus as bus
from eventbus.integrations.celery import instrument
from tests.workers import jobs


def make_app(url, masking=bus.MASKED):
    app = Celery(broker=url, backend=url, set_as_current=False)
    app.conf.update(worker_prefetch_multiplier=1, broker_connection_retry_on_startup=True)
    instrument(app, masking=masking)

    class Result(app.AsyncResult):
        def __del__(self):
            """Celery's finalizer unsubscribes from the task's id, which strands a `get()` on another handle of it."""

    app.AsyncResult = Result

    def task(function, **options):
        return app.task(name=function.__name__, shared=False, lazy=False, **options)(function)

    for job in (jobs.ask, jobs.pay, jobs.count, jobs.fail, jobs.stream, jobs.die, jobs.around_a_pause):
        task(job)

    def flaky(self, url):
        answer = jobs.ask(url)
        if self.request.retries < 2:
            raise self.retry(countdown=0)
        return answer

    def delegate(url):
        with bus.step_span("delegate"):
            return app.tasks["ask"].delay(url).id

    def handle_secrets():
        secret = "planted-" + "zebra"
        with bus.tool_span("tool", {"argument": secret}, metadata={"more": secret}), bus.llm_span("m", secret) as call:
            call.add_chunk(secret)
            try:
                jobs.fail(secret)
            except ValueError:
                call.set_result(secret)
        try:
            jobs.stream()
        except bus.RunCancelled:
            return "cancelled"

    def search_often():
        for _ in range(10):
            with bus.tool_span("search"):
                pass

    task(search_often), task(flaky, bind=True), task(delegate), task(handle_secrets)
    return app


if url := os.environ.get("EVENTBUS_TEST_BROKER"):
    app = make_app(url, getattr(bus, os.environ["EVENTBUS_TEST_MASKING"]))
    app.set_default()
    bus.instrument(libraries=["openai"])
    import openai.resources.chat  # noqa: F401  (once, rather than in each child of the pool)
