from datetime import datetime

import pytest

from eventbus import register_event_listeners
from eventbus.listeners import Quota, QuotaExceeded
from tests.spend.calls import call
from tests.spend.quotas import admitted, at

# The period and the zone, then in UTC: when a window begins, its last second, and when the next begins.
WINDOWS = [
    ("minute", "UTC", "2031-12-31T23:59:00", "2031-12-31T23:59:59", "2032-01-01T00:00"),
    ("week", "UTC", "2031-12-29T00:00", "2032-01-04T23:59:59", "2032-01-05T00:00"),
    ("week", "Asia/Tokyo", "2031-03-02T15:00", "2031-03-09T14:59:59", "2031-03-09T15:00"),
    ("day", "America/New_York", "2031-03-09T05:00", "2031-03-10T03:59:59", "2031-03-10T04:00"),
    ("day", "America/New_York", "2031-11-02T04:00", "2031-11-03T04:59:59", "2031-11-03T05:00"),
    ("hour", "America/New_York", "2031-11-02T05:00", "2031-11-02T05:59:59", "2031-11-02T06:00"),
    ("hour", "Asia/Kolkata", "2031-05-01T10:30", "2031-05-01T11:29:59", "2031-05-01T11:30"),
    ("month", "America/New_York", "2031-03-01T05:00", "2031-04-01T03:59:59", "2031-04-01T04:00"),
    # This day has no midnight: the clocks went from 24:00 to 01:00.
    ("day", "America/Sao_Paulo", "2017-10-15T03:00", "2017-10-16T01:59:59", "2017-10-16T02:00"),
]


def test_a_window_lasts_from_its_first_second_to_its_last_and_says_when_it_resets(store):
    for number, (period, zone, first, last, resets) in enumerate(WINDOWS):
        quota = Quota(str(number), llm_calls=1, period=period, timezone=zone, store=store)
        with at(first):
            assert admitted(quota) == 1
        with at(last), register_event_listeners([quota]), pytest.raises(QuotaExceeded) as refusal:
            call()
        assert refusal.value.resets_at.isoformat() == datetime.fromisoformat(f"{resets}Z").isoformat()
        with at(resets):
            assert admitted(quota, 2) == 1


def test_quotas_share_an_account_when_their_windows_are_the_same(store):
    def quota(zone, period="day"):
        return Quota("acme", llm_calls=1, period=period, timezone=zone, store=store)

    with at("2031-01-06T12:00"):
        zones = "UTC", "Europe/London", "America/New_York", "America/Toronto", "Asia/Tokyo"
        assert [admitted(quota(zone)) for zone in zones] == [1, 0, 1, 0, 1]
        assert [admitted(quota("UTC", period)) for period in ("minute", "hour", "week", "month")] == [1] * 4
