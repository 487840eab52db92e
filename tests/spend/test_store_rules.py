"""The rules are written once for SQLite and once as a Redis script, and the two must agree."""

import random

import pytest

import eventbus as bus
from eventbus.listeners import Quota, QuotaExceeded
from tests.spend.calls import PRICES, USAGE, Rejected, begin, finish
from tests.support import Heard


def story(store, seed):
    draw, in_flight, told = random.Random(seed), [], []
    limits = {
        "tokens": draw.randrange(300, 3000),
        "cost": draw.randrange(1, 9) / 1000,
        "llm_calls": draw.randrange(5, 25),
    }
    options = {"reserve": seed % 3 > 0, "on_unknown": ("allow", "refuse")[seed % 2], "warn_at": [0.3, 0.8]}
    quota = Quota(str(seed), period=None, store=store, prices=PRICES, **limits, **options)
    with bus.register_event_listeners([quota, heard := Heard()], raise_errors=True):
        for _ in range(60):
            if in_flight and draw.random() < 0.5:
                block, usage = in_flight.pop(draw.randrange(len(in_flight))), draw.choice([USAGE] * 5 + [None])
                block.end(Rejected()) if draw.random() < 0.2 else finish(block, usage)
            else:
                try:
                    in_flight.append(begin())
                except QuotaExceeded as refusal:
                    told.append(refusal.args)
            told.append((quota.spent, quota.estimated, quota.reserved))
        for block in in_flight:
            finish(block)
    return told, [(event.limit, event.share, event.spent) for event in heard.of(bus.LimitWarningEvent)]


@pytest.mark.parametrize("seed", range(6))
def test_both_stores_give_the_same_answers(seed, tmp_path, redis_server):
    told, warnings = story(tmp_path / "q.db", seed)
    assert (told, warnings) == story(redis_server.client(), seed)
    assert len(told) > 60  # some calls were refused
