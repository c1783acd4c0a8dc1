"""Draws are stored format, and must pass for independent coins."""

from itertools import combinations

import numpy as np
import pytest

from stream_rita.backends.partitioning import shard_of
from stream_rita.core import draws
from tests.support.driver import Driver

COUNT = 100_000
NAMES = [f"u{number}" for number in range(COUNT)]
STANDARD_ERRORS = 4


@pytest.fixture(scope="module")
def seeds():
    return draws.seeds_of("hints", NAMES)


def draw(seeds, period, *probabilities):
    return draws.draw_arms(seeds, period, draws.to_ppm(np.tile(probabilities, (len(seeds), 1))))


def assert_share(happened, expected):
    error = (expected * (1 - expected) / len(happened)) ** 0.5
    assert abs(np.mean(happened) - expected) <= STANDARD_ERRORS * error


def digits(arms):
    return "".join(map(str, arms))


def test_frozen_values(seeds):
    """A change here would reassign the individuals of every running experiment."""
    assert draws.seeds_of("hints", ["u123", "42", "é"]).tolist() == [
        11056536468154514859,
        2916260874825919726,
        6935044958932945541,
    ]
    assert draws.tombstone_of("hints", "u123").hex() == "55aef9f07b49e1ec28601275f2e384b9"
    assert digits(draws.first_arms(seeds[:24], 2)) == "100110011110110101100000"
    assert digits(draw(seeds[:24], 7, 0.72, 0.28)) == "001001001100000000000010"
    assert np.flatnonzero(draws.held_out(seeds[:24], 0.2)).tolist() == [0, 3, 6, 9, 10, 15, 19]


def test_the_mix_is_splitmix64():
    outputs = [int(draws.mix(np.array([1234567], np.uint64), number)[0]) for number in range(3)]
    assert outputs == [6457827717110365317, 3203168211198807973, 9817491932198370423]


@pytest.mark.parametrize(
    ("key", "java_hash"), [("21", -973932308), ("foobar", -790332482), ("abc", 479470107)]
)
def test_shards_follow_javas_partitioner(key, java_hash):
    for shards in (1, 2, 3, 4, 6):
        assert shard_of(key, shards) == (java_hash & 0x7FFFFFFF) % 12 % shards


def test_a_decision_uses_the_draw_of_the_period_it_holds_for(seeds):
    driver = Driver(bounds=[0.72, 0.72])
    for _ in range(5):
        driver.close()
    driver.close(dict.fromkeys(NAMES[:24], 1))
    for turn, expected in enumerate([draws.first_arms(seeds[:24], 2), draw(seeds[:24], 7, 0.72, 0.28)]):
        assert ["AB".index(driver.histories[name][turn]["arm"]) for name in NAMES[:24]] == expected.tolist()


@pytest.mark.parametrize("probabilities", [(0, 1), (1, 0), (0.05, 0.95), (0.72, 0.28), (0.2, 0, 0.3, 0.5)])
def test_proportions(seeds, probabilities):
    arms = draw(seeds, 3, *probabilities)
    for arm, probability in enumerate(probabilities):
        assert_share(arms == arm, probability)


def test_periods_salts_holdout_shards_and_neighbours_are_independent(seeds):
    first = draws.first_arms(seeds, 2)
    coins = [
        first,
        np.roll(first, 1),
        *(draw(seeds, period, 0.5, 0.5) for period in (2, 3, 4, 1000)),
        draws.first_arms(draws.seeds_of("hints2", NAMES), 2),
        draws.held_out(seeds, 0.5),
        np.array([shard_of(name, 2) for name in NAMES]),
    ]
    for one, other in combinations(coins, 2):
        assert_share((one == 1) & (other == 1), 0.25)


def test_the_holdout_has_its_share_and_splits_evenly(seeds):
    held = draws.held_out(seeds, 0.1)
    assert_share(held, 0.1)
    assert_share(draws.first_arms(seeds[held], 2), 0.5)
    assert not draws.held_out(seeds, 0).any()


def test_salt_and_individual_do_not_run_together():
    assert draws.seeds_of("a", ["bc"])[0] != draws.seeds_of("ab", ["c"])[0]


def test_chances_are_millionths_that_add_up():
    ppm = draws.to_ppm(np.array([[1 / 3, 1 / 3, 1 / 3], [0.1234564, 0, 0.8765436]]))
    assert ppm.tolist() == [[333_333, 333_334, 333_333], [123_456, 0, 876_544]]
