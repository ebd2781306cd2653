import pytest

from grimp_ops.spec import PartitionSpec, Window


@pytest.mark.parametrize(
    ("window", "expected_starts"),
    [
        ("2027-03-01", ["2027-02-27T00:00:00", "2027-02-28T00:00:00"]),
        ("2027-02", ["2026-12-01T00:00:00", "2027-01-01T00:00:00"]),
        ("2027-03-01/2027-03-11", ["2027-02-27T00:00:00", "2027-02-28T00:00:00"]),
        ("2027-03-01T01", ["2027-02-28T23:00:00", "2027-03-01T00:00:00"]),
        ("2027-03-01T01:00/2027-03-01T01:15", ["2027-03-01T00:30:00", "2027-03-01T00:45:00"]),
        ("2027-03-29T00:00+02:00/2027-03-30T00:00+02:00", ["2027-03-27T00:00:00+01:00", "2027-03-28T00:00:00+01:00"]),
    ],
)
def test_list_lookback_windows_follows_the_calendar(window, expected_starts):
    window = Window.parse(window)
    windows = PartitionSpec(column="day", timezone="Europe/Berlin", lookback=2).list_lookback_windows(window)
    assert [part.start.isoformat() for part in windows] == expected_starts
    assert [part.end for part in windows] == [windows[1].start, window.start]
