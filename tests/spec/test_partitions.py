from datetime import UTC, date, datetime
from zoneinfo import ZoneInfo

import pytest

from grimp_ops.errors import InputError
from grimp_ops.spec.partitions import PartitionSpec, Window


@pytest.mark.parametrize(
    ("text", "start", "end"),
    [
        ("2027-01-31", datetime(2027, 1, 31), datetime(2027, 2, 1)),
        ("2027-12", datetime(2027, 12, 1), datetime(2028, 1, 1)),
        ("2027-01-31T23", datetime(2027, 1, 31, 23), datetime(2027, 2, 1)),
        (
            "2027-01-01T02:00Z/2027-01-08T00:00Z",
            datetime(2027, 1, 1, 2, tzinfo=UTC),
            datetime(2027, 1, 8, tzinfo=UTC),
        ),
    ],
)
def test_parse_round_trips_through_str(text, start, end):
    assert Window.parse(text) == Window(start, end) == Window.parse(str(Window(start, end)))


@pytest.mark.parametrize(
    ("text", "cause"),
    [("2027-01-01/2027-01-01", "no width"), ("2027-01-02/2027-01-01", "no width"), ("2027-13", "not a day")],
)
def test_parse_rejects_empty_or_invalid_window(text, cause):
    with pytest.raises(InputError, match=cause):
        Window.parse(text)


def test_get_date_bounds_returns_whole_days():
    berlin = ZoneInfo("Europe/Berlin")
    window = Window(datetime(2027, 1, 1, 0, 30, tzinfo=berlin), datetime(2027, 1, 2, 0, 30, tzinfo=berlin))
    assert PartitionSpec(column="day").get_date_bounds(window) == (date(2027, 1, 1), date(2027, 1, 2))
    with pytest.raises(InputError, match="under a day wide"):
        PartitionSpec(column="day").get_date_bounds(Window.parse("2027-01-01T05"))
