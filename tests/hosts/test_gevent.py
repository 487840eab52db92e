import pytest

from tests.support import run_program

pytest.importorskip("gevent")

SET_UPS = {
    "patched first": "from gevent import monkey; monkey.patch_all(); import eventbus as bus",
    "patched after the import": "import eventbus as bus; from gevent import monkey; monkey.patch_all()",
    "without threads": "from gevent import monkey; monkey.patch_all(thread=False); import eventbus as bus",
    "not patched": "import eventbus as bus",
}


@pytest.mark.parametrize("set_up", SET_UPS.values(), ids=SET_UPS)
def test_greenlets_that_switch_inside_listeners_keep_their_own_events_and_guards(set_up):
    program = f"""
        {set_up}
        import logging, gevent
        from eventbus.listeners import Budget, BudgetExceeded
        logging.disable()

        def slow(event):
            gevent.sleep(0.001)
            if event.name == "fails":
                raise ValueError

        def report(listener, **details):
            gevent.sleep(0.001)
            failures.append(listener)

        def request(number):
            heard, guards = [], [Budget(llm_calls=0)] * (number % 2)
            with bus.register_event_listeners([slow, *guards, heard.append]):
                bus.record_event(bus.Event(name="fails"))
                try:
                    with bus.llm_span(str(number), "hi"):
                        refused = False
                except BudgetExceeded:
                    refused = True
            return refused == bool(guards) and [event.llm.model_id for event in heard[1:]] == [str(number)] * 2

        failures = []
        bus.listener_failed.connect(report)
        results = [job.get() for job in [gevent.spawn(request, number) for number in range(400)]]
        print(results.count(True), len(failures), request(0))
    """
    assert run_program(program) == "400 400 True"


@pytest.mark.parametrize("set_up", SET_UPS.values(), ids=SET_UPS)
def test_a_quota_in_redis_holds_across_greenlets_and_loses_no_spend(set_up, redis_server):
    program = f"""
        {set_up}
        import gevent, redis
        from eventbus.listeners import Quota, QuotaExceeded

        def quota():
            return Quota("acme", llm_calls=50, period=None, store=redis.Redis.from_url({redis_server.url!r}))

        def request(number):
            gevent.sleep(number // 10 * 0.02)
            try:
                with bus.register_event_listeners([quota()]), bus.llm_span("m", "hi") as call:
                    gevent.sleep(0.001 * (number % 10))
                    call.set_result(bus.LlmCompletion("", bus.TokenUsage(1, 2)))
            except QuotaExceeded:
                return False
            return True

        results = [job.get() for job in [gevent.spawn(request, number) for number in range(200)]]
        print(results.count(True), quota().spent.tokens, quota().reserved.tokens)
    """
    # The price list loads pydantic, whose logfire plugin waits for a thread pool that gevent has half patched.
    assert run_program(program, PYDANTIC_DISABLE_PLUGINS="1") == "50 150 0"
