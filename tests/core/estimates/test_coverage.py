"""A small run of the benchmark, on the worker's own decisions."""

import pytest

from benchmarks import coverage


@pytest.mark.parametrize("name", ["switch-loses-weak", "zero-on-delivery", "short-lives"])
def test_the_intervals_cover_and_drop_out_is_not_called_help(name):
    study = coverage.STUDIES[name].but(individuals=4000, periods=6, late_joiners=0.3)
    found = coverage.measure(study, range(30), 60_000)
    assert (found["helped at any look"], found["worse in the end"]) == (0, 0)
    assert found["looks withheld"] == 0
    assert min(found["holdout"], found["between arms"], found["immediate"]) >= 0.9
    assert found["arms within a period"] >= 0.85


def test_world_4s_gain_is_detected():
    study = coverage.STUDIES["world-4"].but(individuals=5000, periods=10)
    assert coverage.measure(study, range(3), 1000)["helped in the end"] == 1
