import numpy as np
import pytest

from stream_rita.core.estimates.immediate import ImmediateEffect

SIZE, PERIODS = 2000, 15


def play(ability_sd=1.0, offset=0.0, trend=0.0, seed=0):
    """A policy that mostly gives each individual their better arm: its estimates, and the truth."""
    random, who = np.random.default_rng(seed), np.arange(SIZE)
    effects = random.normal([[0.2], [0]], 0.5, (2, SIZE))
    expected = effects + ability_sd * random.standard_normal(SIZE)
    of_second, immediate, gains = np.where(effects[1] > effects[0], 0.9, 0.2), ImmediateEffect(SIZE, 2), []
    for period in range(PERIODS):
        arms = (random.random(SIZE) < of_second).astype(int)
        responses = expected[arms, who] + random.normal(offset + trend * period, 0.5, SIZE)
        immediate.add(who, arms, np.where(arms, of_second, 1 - of_second), responses)
        gains.append((expected[arms, who] - expected).mean(axis=1))
    return immediate, np.mean(gains, axis=0)


def test_it_finds_the_gain_over_each_arm_although_people_are_sorted_into_arms():
    misses = [
        (estimate.value - true) / estimate.error
        for immediate, truths in (play(seed=seed) for seed in range(20))
        for estimate, true in zip(immediate.estimates(), truths, strict=True)
    ]
    assert abs(np.mean(misses)) < 0.4
    assert 0.5 < np.std(misses) < 1.3


def test_a_constant_changes_nothing_and_a_shared_trend_next_to_nothing():
    plain, shifted, rising = (
        play(**change)[0].estimates()[0] for change in ({}, {"offset": 100}, {"trend": 3})
    )
    assert (shifted.value, shifted.error) == pytest.approx((plain.value, plain.error))
    assert (rising.value, rising.error) == pytest.approx((plain.value, plain.error), rel=0.01)


def test_an_individuals_past_takes_out_most_of_their_ability():
    unpredicted = 5 * np.sqrt(4 / (SIZE * PERIODS))  # The weights have a variance of about 4.
    assert play(ability_sd=5)[0].estimates()[0].error < unpredicted / 2


def test_responses_without_a_draw_are_left_out():
    immediate, _ = play()
    before = immediate.estimates()[0].value
    immediate.add(np.arange(SIZE), np.ones(SIZE, int), np.ones(SIZE), np.arange(SIZE) * 1.0)
    assert immediate.estimates()[0].value == before
    assert ImmediateEffect(0, 2).estimates() == [None, None]
