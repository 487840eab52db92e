"""The rules are written once for SQLite and once as a Redis script. Both must pass one table, and agree at random."""

import random

import eventbus as bus
from eventbus._spend.estimates import Tally
from eventbus._spend.stores.base import Account, Ask, Change, Threshold
from eventbus._spend.stores.redis import RedisStore
from eventbus._spend.stores.sqlite import SqliteStore
from eventbus.listeners import Quota
from tests.spend.calls import ESTIMATE, begin
from tests.spend.quotas import admitted, at
from tests.support import Heard

ACCOUNT, NOW, LATER = Account(b"acme", "always", 0), 1000, 2000
TOKENS, CALLS = {"tokens": 100}, {"llm_calls": 2}
HALVES = [Threshold("tokens:0.5", "tokens", 50), Threshold("llm_calls:0.5", "llm_calls", 2)]


def spent(tokens=0, calls=0, hold="", **others):
    return Change(ACCOUNT, hold, Tally(0, tokens, calls), **others)


def held(tokens, expires=LATER, name="other"):
    return Change(ACCOUNT, name, held=(0, tokens, 1, expires))


def ask(limits, tokens=0, hold="this", now=NOW, **others):
    return Ask(ACCOUNT, now, limits, hold, Tally(0, tokens, 1), LATER, **others)


# What came before, the ask, whether it is granted, the settled and the reserved tokens, and the warnings that are news.
CASES = {
    "fits exactly": ([spent(60)], ask(TOKENS, 40), True, 60, 0, []),
    "one too many": ([spent(60)], ask(TOKENS, 41), False, 60, 0, []),
    "no estimate still needs room": ([spent(100)], ask(TOKENS), False, 100, 0, []),
    "estimates count": ([spent(estimated=Tally(0, 70, 1))], ask(TOKENS, 40), False, 70, 0, []),
    "holds count": ([held(70)], ask(TOKENS, 40), False, 0, 70, []),
    "a grant holds": ([ask(TOKENS, 70, "other")], ask(TOKENS, 40), False, 0, 70, []),
    "a refusal holds nothing": ([ask(TOKENS, 101, "other")], ask(TOKENS, 100), True, 0, 0, []),
    "a read is never granted": ([held(70)], ask(None, hold=""), False, 0, 70, []),
    "an ask replaces its own hold": ([held(70, name="this")], ask(TOKENS, 90), True, 0, 0, []),
    "and its own expired hold": ([held(70, NOW, "this")], ask(TOKENS, 90), True, 0, 0, []),
    "a refusal leaves its old hold": ([held(70), ask(TOKENS, 101, "other")], ask(TOKENS, 40), False, 0, 70, []),
    "an end drops the hold": ([held(70), spent(10, 1, "other")], ask(TOKENS, 90), True, 10, 0, []),
    "an expired hold is settled": ([held(30, NOW)], ask(TOKENS, 40), True, 30, 0, []),
    "one that expires later": ([held(30), ask(None)], ask(TOKENS, 40, now=LATER), True, 30, 0, []),
    "a shorter one after it": ([held(30), ask(None), held(5, NOW, "short")], ask(TOKENS), True, 5, 30, []),
    "calls in flight are calls": ([spent(calls=1), held(0)], ask(CALLS), False, 0, 0, []),
    "an expired call is one call": ([held(0, NOW)], ask(CALLS), True, 0, 0, []),
    "an estimated call is one call": ([spent(calls=1, estimated=Tally(0, 5, 1))], ask(CALLS), True, 5, 0, []),
    "nothing goes below zero": ([spent(-50, estimated=Tally(0, -9, 0))], ask(TOKENS, 101), False, 0, 0, []),
    "unknown spend is allowed": ([spent(unknown=Tally(1, 1))], ask(TOKENS), True, 0, 0, []),
    "or refused": ([spent(unknown=Tally(0, 1))], ask(TOKENS, refuses_unknown=True), False, 0, 0, []),
    "by its own limit alone": ([spent(unknown=Tally(1, 0))], ask(TOKENS, refuses_unknown=True), True, 0, 0, []),
    "spend warns": ([spent(50)], ask(TOKENS, thresholds=HALVES), True, 50, 0, ["tokens:0.5"]),
    "once": ([spent(50), ask({}, hold="", thresholds=HALVES)], ask(TOKENS, thresholds=HALVES), True, 50, 0, []),
    "a hold warns only of calls": ([held(60)], ask(TOKENS, thresholds=HALVES), True, 0, 60, ["llm_calls:0.5"]),
    "an expired hold warns": ([held(60, NOW)], ask(TOKENS, 50, thresholds=HALVES), False, 60, 0, ["tokens:0.5"]),
}


def decide(backend, steps):
    for number, step in enumerate(steps):
        backend.lock()
        decisions = backend.exchange(*(([step], number, []) if isinstance(step, Change) else ([], number, [step])))
    return decisions[0]


def test_each_store_passes_the_table(store):
    got = {}
    for name, (before, last, *_) in CASES.items():
        backend = RedisStore(store) if hasattr(store, "ping") else SqliteStore(str(store))
        steps = [step._replace(account=ACCOUNT._replace(key=name.encode())) for step in (*before, last)]
        is_granted, standing, reached, *_ = decide(backend, steps)
        news = [threshold.name for threshold in reached if threshold.is_news]
        got[name] = before, last, is_granted, standing.settled.tokens, standing.reserved.tokens, news
    assert got == CASES


def test_both_stores_give_the_same_decisions_at_random(tmp_path, redis_server):
    draw, backends = random.Random(0), (SqliteStore(str(tmp_path / "q.db")), RedisStore(redis_server.client()))
    granted = []
    for number in range(600):
        account, hold = ACCOUNT._replace(key=b"%d" % (number // 20)), draw.choice(["", "a", "b", "c", "d"])
        amounts = [Tally(*(draw.randrange(-5, 20) * (draw.random() < odds) for _ in range(3))) for odds in (1, 0.3)]
        amounts.append(Tally(*draw.choices([-1, 0, 1], [2, 20, 1], k=2)))
        changes = [Change(account, draw.choice("abcd"), *amounts)] if draw.random() < 0.4 else []
        limits = dict.fromkeys(draw.sample(Tally._fields, draw.randrange(4)), 70)
        needed, now = Tally(draw.randrange(30), draw.randrange(30), 1), number + draw.randrange(3)
        asks = [Ask(account, now, limits, hold, needed, now + draw.randrange(9), draw.random() < 0.3, HALVES)]
        backends[0].lock()
        in_file, in_redis = (backend.exchange(changes, number, asks)[0] for backend in backends)
        assert in_file == in_redis
        granted.append(in_file.is_granted)
    assert 100 < sum(granted) < 500


def test_a_reservation_that_expires_past_a_share_gives_its_warning(store):
    quota, heard = Quota("acme", tokens=200, period=None, store=store, warn_at=0.5), Heard()
    with bus.register_event_listeners([quota, heard]):
        with at("2031-03-01T10:00"):
            abandoned = begin()
        with at("2031-03-01T11:00"):
            assert (admitted(quota), [warning.spent for warning in heard.of(bus.LimitWarningEvent)]) == (0, [ESTIMATE])
        abandoned.end()
