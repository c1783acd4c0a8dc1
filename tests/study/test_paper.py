import pytest

from stream_rita.study.paper.claims import reproduce


def test_100_seeds_agree_with_an_independent_implementation_and_three_rows_do_not_reproduce():
    rows = reproduce(range(100))
    assert [row.mean for row in rows[:-1]] == pytest.approx(
        [11.74, 20.12, 22.04, -1.89, -1.48, 4.75, 5.61], abs=0.25
    )
    assert rows[-1].high <= 4
    assert [row.paper for row in rows if row.reproduces is False] == ["-0.71", "-1.00", "7 to 8"]
