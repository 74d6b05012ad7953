import pytest

from rankrun.report.terminal import format_localized_duration
from rankrun.utils.formatting import format_duration


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [
        (-1, "0 s"),
        (0.254, "0.25 s"),
        (7.54, "7.5 s"),
        (42.4, "42 s"),
        (59.9, "1 min"),
        (71, "1 min 11 s"),
        (3601, "1 h"),
        (90061, "1 d 1 h"),
    ],
)
def test_duration_has_at_most_two_adjacent_units(seconds, expected):
    assert format_duration(seconds) == expected


def test_duration_units_are_localized():
    assert format_localized_duration(3900, "zh") == "1 小时 5 分"
