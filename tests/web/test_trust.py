"""Whose `traceparent` the two middlewares continue. The addresses are only values in a scope or an environ."""

import asyncio

import pytest

from eventbus.integrations import asgi, wsgi

TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"
HEADER = f"00-{TRACE}-00f067aa0ba902b7-00"
PRIVATE = ["127.0.0.1", "10.1.2.3", "172.31.0.9", "192.168.1.1", "::1", "fd00::7", "::ffff:10.0.0.1"]
OTHER = ["203.0.113.9", "172.32.0.1", "2001:db8::1", "::ffff:203.0.113.9", "localhost", "", None]
FORWARDING = "Forwarded X-Forwarded-For X-Forwarded-Proto X-Real-IP Via CF-Connecting-IP True-Client-IP".split()


def through_asgi(listeners, address, headers, options):
    async def app(scope, receive, send):
        pass

    pairs = [(name.lower().encode(), value.encode()) for name, value in headers.items()]
    scope = {"type": "http", "method": "GET", "headers": pairs, "client": address and (address, 1234)}
    asyncio.run(asgi.EventBusMiddleware(app, listeners, **options)(scope, None, None))


def through_wsgi(listeners, address, headers, options):
    environ = {"HTTP_" + name.upper().replace("-", "_"): value for name, value in headers.items()}
    wsgi.EventBusMiddleware(lambda *request: [], listeners, **options)(environ | {"REMOTE_ADDR": address}, None)


@pytest.fixture(params=[through_asgi, through_wsgi])
def continues(request):
    def ask(address, header="Accept", **options):
        request.param([(heard := []).append], address, {"traceparent": HEADER, header: "10.0.0.2"}, options)
        assert (heard[0].span.trace_id == TRACE) is not heard[0].span.sampled
        return heard[0].span.trace_id == TRACE

    return ask


def test_only_a_private_address_is_trusted(continues):
    assert list(filter(continues, PRIVATE + OTHER)) == PRIVATE


def test_what_a_proxy_passes_on_is_not_trusted(continues):
    assert [header for header in FORWARDING if continues("10.0.0.1", header)] == []


def test_the_argument_trusts_all_or_none(continues):
    assert continues("203.0.113.9", "Via", trust_traceparent=True)
    assert not continues("127.0.0.1", trust_traceparent=False)
