from datetime import UTC, date, datetime

import pytest

from kiln.core.drift.times import AmbiguousDateError, TimeError, time_of

TEN = datetime(2025, 3, 14, 10, tzinfo=UTC).timestamp()
MIDNIGHT = TEN - 36_000
AT_TEN = [
    *("2025-03-14T12:00:00+02:00", "2025-03-14 10:00:00 UTC", "2025-03-14 10:00:00,000", "2025/03/14 10:00:00"),
    *("14/03/2025 10:00", "03/14/2025 10:00:00 AM", "3/14/2025, 10:00\u202fAM", "14.03.2025 10:00", "14-03-2025 10:00"),
    *("2025.03.14 10:00", "March 14, 2025 10:00", "14 Mar 2025 11:00 CET", "14-Mar-25 10:00", "20250314T100000Z"),
    *("Fri, 14 Mar 2025 10:00:00 GMT", "14/Mar/2025:10:00:00 +0000", "[14/Mar/2025:03:00:00 -0700]"),
    *("Fri Mar 14 2025 11:00:00 GMT+0100 (Central European Standard Time)", "Fri Mar 14 06:00:00 EDT 2025"),
    *("2025-03-14 18:00:00 +0800 CST", "2025-03-14T11:00:00+01:00[Europe/Berlin]", "2025-03-14 12:00 UTC+2"),
    *(TEN, int(TEN) * 10**9, str(TEN), 20250314100000, "202503141000", 45730 + 10 / 24, "45730,416667"),
    *({"$date": "2025-03-14T10:00:00Z"}, {"$date": {"$numberLong": str(int(TEN) * 1000)}}, {"seconds": TEN}),
    datetime(2025, 3, 14, 10),
]


@pytest.mark.parametrize("spelling", AT_TEN, ids=str)
def test_a_time_however_it_is_spelt(spelling):
    assert time_of({"timestamp": spelling}, None) == pytest.approx(TEN, abs=1)


@pytest.mark.parametrize("spelling", ["20250314", 20250314, 45730, "14 March 2025", date(2025, 3, 14)], ids=str)
@pytest.mark.parametrize("key", ["createdAt", "Created At", "@timestamp", "date"])
def test_a_day_under_any_key(key, spelling):
    assert time_of({key: spelling}, None) == MIDNIGHT


def test_a_date_and_its_hour_in_two_columns():
    assert time_of({"Date": "14.03.2025", "Time": "10:00"}, None) == TEN


@pytest.mark.parametrize("spelling", ["03/04/2025", "3.4.2025 0:00", "03-04-25", "Thu 03/04/2025"])
def test_day_and_month_are_never_guessed(spelling):
    with pytest.raises(AmbiguousDateError):
        time_of({"ts": spelling}, None)
    for order, (month, day) in {"dmy": (4, 3), "mdy": (3, 4)}.items():
        assert time_of({"ts": spelling}, order) == datetime(2025, month, day, tzinfo=UTC).timestamp()


@pytest.mark.parametrize(
    "record",
    [
        *({"ts": spelling} for spelling in ("soon", "Mar 14 10:00:00", "2025-03-14 10:00 IST", 12.5, "2099-01-01")),
        *({"ts": "14/03/2025"}, {"ts": {"at": TEN}}, {"time": "10:00:00"}, {"time": 45730}),
    ],
    ids=str,
)
def test_what_is_not_a_whole_time_is_refused(record):
    with pytest.raises(TimeError):
        time_of(record, "mdy")


@pytest.mark.parametrize("record", [{"time": 0.3}, {"time": "12ms"}, {"ts": None}, {"created": " "}, "text"], ids=str)
def test_a_record_may_state_no_time(record):
    assert time_of(record, None) is None
