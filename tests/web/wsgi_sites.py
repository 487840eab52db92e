"""One small service in Flask and in Django, for gunicorn to load. Each request checks whose events it hears."""

import itertools
import os
import time

import django.conf
import django.core.wsgi
import django.http
import django.urls
import flask

from eventbus import LlmCompletion, TextEvent, TokenUsage, iter_events, llm_span, record_event, tool_span
from eventbus.integrations.wsgi import EventBusMiddleware
from eventbus.recording import Recorder


def work(name):
    with llm_span("m", "hi") as call:
        time.sleep(0.002)  # lets other requests run
        record_event(TextEvent(text=name))
        call.set_result(LlmCompletion("ok", TokenUsage(3, 1)))


def answer(environ, name):
    work(name)

    def body():
        with tool_span("streaming"):
            for _ in range(2):
                yield " "
                work(name)
        yield ",".join(event.text for event in environ["heard"] if isinstance(event, TextEvent))

    return body()


def endless():
    def run():
        with tool_span("endless"):
            for _ in itertools.count():
                work("x" * 1000)

    with iter_events(run) as events:
        for event in events:
            yield getattr(event, "text", "")


def flask_site():
    app, api = flask.Flask(__name__), flask.Blueprint("api", __name__, url_prefix="/api")
    api.add_url_rule("/ask/<name>", "ask", lambda name: answer(flask.request.environ, name))
    app.add_url_rule("/endless", "endless", lambda: endless())
    app.add_url_rule("/broken", "broken", lambda: 1 / 0)
    app.register_blueprint(api)
    return app


_API = [django.urls.path("ask/<name>", lambda r, name: django.http.StreamingHttpResponse(answer(r.META, name)))]
urlpatterns = [
    django.urls.path("api/", django.urls.include(_API)),
    django.urls.re_path("^endless$", lambda request: django.http.StreamingHttpResponse(endless())),
    django.urls.path("broken", lambda request: 1 / 0),
]


def django_site():
    django.conf.settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["127.0.0.1"])
    return django.core.wsgi.get_wsgi_application()


def observed(framework):
    recorder = Recorder(os.environ["RECORDING"])

    def listeners(environ):
        return [recorder, environ.setdefault("heard", []).append]

    return EventBusMiddleware({"flask": flask_site, "django": django_site}[framework](), listeners)
