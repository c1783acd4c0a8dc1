import numpy as np
import pytest

from stream_rita.core.estimates.activity import NO_GROUP, POLICY, Activity
from stream_rita.core.estimates.verdict import Result, between_arms, judge, took_part_less

PERIODS = 12
GROUPS = np.resize([POLICY, POLICY, 0, 1], 4000)
ON_POLICY = GROUPS == POLICY


def judged(responses, present=True, measure="mean", sign=1, groups=GROUPS, joined=1, outcomes=1):
    """`responses` and `present` have a row for each period, and a column for each individual."""
    activity = Activity(measure, groups, np.broadcast_to(joined, groups.shape))
    present, outcomes = np.broadcast_to(present, responses.shape), np.broadcast_to(outcomes, groups.shape)
    for period, row in enumerate(responses, 1):
        who = np.flatnonzero(present[period - 1] & (activity.joined <= period))
        activity.add(period, who, row[who], outcomes[who])
    return judge(activity, 2, sign, len(responses))


def scores(seed=0, size=GROUPS.size):
    """Each individual's ability, and their responses."""
    random = np.random.default_rng(seed)
    abilities = random.standard_normal(size)
    return abilities, abilities + random.standard_normal((PERIODS, size))


def leaving(who, after=2):
    return ~who | (np.arange(PERIODS)[:, None] < after)


def errors(rates, seed=0):
    return np.random.default_rng(seed).poisson(rates, (PERIODS, len(GROUPS))).astype(float)


@pytest.mark.parametrize(("gain", "helped"), [(0.4, True), (0, None), (-0.4, False)])
@pytest.mark.parametrize(("factor", "offset"), [(1, 5), (1, -1e6), (-1, 1), (1e-100, 0), (1e100, 0)])
def test_under_mean_neither_a_constant_nor_the_unit_nor_the_goal_changes_anything(
    gain, helped, factor, offset
):
    responses = scores()[1] + gain * ON_POLICY
    present = np.random.default_rng(1).random(responses.shape) < 0.6
    joined = np.random.default_rng(2).integers(1, PERIODS, len(GROUPS))
    plain = judged(responses, present, joined=joined)
    other = judged(responses * factor + offset, present, sign=int(np.sign(factor)), joined=joined)
    assert (plain.helped, other.helped, other.results) == (helped, helped, plain.results)
    for one, two in zip(plain.comparisons, other.comparisons, strict=True):
        for claim, same in zip([one.gain, *one.guarded_gains], [two.gain, *two.guarded_gains], strict=True):
            assert same.interval(3).low / abs(factor) == pytest.approx(claim.interval(3).low, abs=1e-7)


def test_a_mean_that_rose_because_the_weak_left_is_no_help():
    abilities, responses = scores()
    judgement = judged(responses, leaving(ON_POLICY & (abilities < -0.5)))
    assert all(comparison.gain.interval(judgement.z).low > 0 for comparison in judgement.comparisons)
    assert (judgement.helped, judgement.results) == (None, [Result.took_part_less] * 2)
    assert judgement.nearest_verdict(0.5) == (None, None)


def test_a_fall_in_participation_need_not_be_clear_to_withhold_a_small_gain():
    # A tenth come every period, and the rest only in the last, which leaves participation very uncertain.
    regular = np.arange(len(GROUPS)) % np.where(ON_POLICY, 13, 11) == 0
    present = regular | (np.arange(PERIODS)[:, None] == PERIODS - 1)
    _, responses = scores()
    seen = {judged(responses + gain * ON_POLICY, present).results[0] for gain in np.arange(0, 1.2, 0.03)}
    assert seen == {Result.unclear, Result.may_have_left, Result.better}


def test_a_mean_that_fell_because_the_weak_stayed_is_no_harm():
    abilities, responses = scores()
    present = leaving(~ON_POLICY & (abilities < -0.5))
    assert judged(responses, present).results == [Result.took_part_more] * 2
    assert judged(responses - ON_POLICY, present).helped is False


@pytest.mark.parametrize("zero_on_delivery", [False, True])
def test_fewer_errors_from_people_who_left_are_no_help(zero_on_delivery):
    present = leaving(ON_POLICY & (np.arange(len(GROUPS)) < 1000))
    judgement = judged(errors(3) * present, present | zero_on_delivery, "sum", -1)
    assert judgement.comparisons[0].gain.interval(judgement.z).low > 0
    assert judgement.helped is None
    assert judgement.comparisons[0].retention(3).estimate == pytest.approx(-0.25, abs=0.01)


def test_fewer_errors_from_fewer_exercises_are_no_help():
    exercises = np.where(ON_POLICY, 8, 10)
    judgement = judged(errors(0.3 * exercises), measure="sum", sign=-1, outcomes=exercises)
    assert judgement.results == [Result.may_have_left] * 2


@pytest.mark.parametrize("rate", [0.5, 3])
def test_fewer_errors_from_the_same_work_do_help(rate):
    assert judged(errors(rate * np.where(ON_POLICY, 0.6, 1)), measure="sum", sign=-1).helped is True


def test_knowing_when_people_joined_narrows_the_interval():
    joined = np.random.default_rng(1).integers(1, PERIODS + 1, len(GROUPS))
    responses, present = scores()[1] + 10 + 0.3 * ON_POLICY, np.arange(1, PERIODS + 1)[:, None] >= joined
    adjusted, plain = (
        judged(responses, present, "level", joined=known).comparisons[0].gain for known in (joined, 1)
    )
    assert adjusted.error < plain.error / 3
    assert abs(adjusted.value - 0.3 * 6.5) < 2 * adjusted.error


def test_small_or_constant_groups_get_no_verdict():
    responses = scores()[1] + ON_POLICY
    assert judged(responses[:, :119], groups=GROUPS[:119]).results[1] == Result.too_few
    assert judged(responses[:, :120], groups=GROUPS[:120]).results[1] != Result.too_few
    assert judged(responses[:, :40], groups=GROUPS[:40]).nearest_verdict(0.5) == (None, 120)
    assert judged(np.where(GROUPS == 0, 0.1, responses)).results == [Result.no_variation, Result.better]


def test_the_holdout_arm_that_is_ahead_comes_first():
    for sign, pair in ((1, (1, 0)), (-1, (0, 1))):
        pairs, _ = between_arms(judged(scores()[1] + (GROUPS == 1), sign=sign))
        assert pairs[pair].gain.value == pytest.approx(1, abs=0.1)


def test_the_size_asked_for_gives_the_power_promised():
    def run(size, seed):
        groups = np.resize([POLICY, POLICY, 0, 1], size)
        responses = scores(seed, size)[1] + 0.3 * (groups == POLICY)
        return judged(
            responses, np.random.default_rng([1, seed]).random(responses.shape) < 0.3, groups=groups
        )

    size = run(200_000, 1000).individuals_needed(0.5)
    assert 0.72 <= np.mean([run(size, seed).helped is True for seed in range(200)]) <= 0.88


def test_periods_with_only_uncredited_outcomes_are_no_fall_in_participation():
    responses, activity = scores()[1] + ON_POLICY, Activity("mean", GROUPS, np.ones(GROUPS.size, int))
    for period, row in enumerate(responses, 1):
        who = np.flatnonzero(~ON_POLICY | (period % 4 != 1))
        activity.add(period, who, row[who])
    assert judge(activity, 2, 1, PERIODS).results == [Result.took_part_less] * 2
    activity.complete(responses.sum(axis=0), np.full(GROUPS.size, PERIODS), np.full(GROUPS.size, PERIODS))
    assert judge(activity, 2, 1, PERIODS).helped is True


def test_outcomes_that_made_no_response_still_count():
    activity = Activity("mean", np.full(3, POLICY), np.ones(3, int))
    activity.add(1, np.array([0, 1]), np.array([1.0, 0.5]), np.array([2, 4]))
    activity.add(2, np.array([0, 1]), np.array([1.0, 1.0]), np.array([1, 1]))
    activity.complete(np.array([3.0, 3.0, 0.5]), np.array([4, 5, 2]), np.array([3, 2, 1]))
    assert (activity.response_total / activity.responses).tolist() == [0.75, 0.75, 0.25]
    assert (activity.active.tolist(), activity.last_active.tolist()) == ([2, 2, 1], [3, 2, 1])


@pytest.mark.parametrize("measure", ["mean", "sum"])
@pytest.mark.parametrize("change", ["added", "removed", "ramped"])
def test_no_effect_gives_no_verdict_when_the_arms_or_the_traffic_change_half_way(change, measure):
    size, half, wrong = 3000, PERIODS // 2 + 1, 0
    offers = [
        (1, None),
        (1, None),
        {"added": (half, None), "removed": (1, half), "ramped": (1, None)}[change],
    ]
    offered_from = [first for first, removed_in in offers if removed_in is None]
    for seed in range(40):
        random = np.random.default_rng(seed)
        joined = random.integers(1, PERIODS + 1, size)
        if change == "ramped":
            joined = np.where(random.random(size) < 0.7, random.integers(half, PERIODS + 1, size), joined)
        third = (joined >= offers[2][0]) & (joined < (offers[2][1] or np.inf))
        groups = np.where(random.random(size) < 0.5, POLICY, random.integers(0, 2 + third))
        activity = Activity(measure, np.where(groups < len(offered_from), groups, NO_GROUP), joined)
        activity.weigh(offers)
        # People soon leave, and scores rise with the calendar, so early and late joiners are unlike.
        last, results = joined + random.geometric(0.3, size), set()
        for period, row in enumerate(scores(seed, size)[1], 1):
            who = np.flatnonzero((joined <= period) & (period < last))
            activity.add(period, who, row[who] + period)
            if period % 4 == 0:
                judgement = judge(activity, len(offered_from), 1, period, offered_from)
                results |= set(judgement.results)
        assert Result.too_few not in judgement.results
        fell = any(took_part_less(comparison, judgement.z) for comparison in judgement.comparisons)
        wrong += fell or bool(results - {Result.unclear, Result.too_few})
    assert wrong <= 3
