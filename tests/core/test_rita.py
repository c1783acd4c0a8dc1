"""The rank, the update and the caliper, by example."""

import pytest

from tests.support.driver import Driver
from tests.support.reference import Change


def first_on(arm):
    """Someone whose first arm this is."""
    driver = Driver()
    driver.send(*({"type": "enroll", "individual": f"u{number}"} for number in range(20)))
    return next(d["individual"] for d in driver.decisions if d["arm"] == arm)


def rank_on(driver, arm, rank, of=10):
    """The decision for "u" after a period on `arm` at this rank."""
    driver.command("override", individual="u", arm=arm)
    driver.command("override", individual="u", arm=None)
    others = {f"other{place}": place for place in range(1, of + 1) if place != rank}
    driver.send(*({"individual": name, "value": value} for name, value in others.items()))
    return driver.close({"u": rank})["u"]


def ranks(responses, **settings):
    decisions = Driver(**settings).close(dict(zip("abcdef", responses, strict=False)))
    return [decisions[name]["previous"]["rank"] for name in sorted(decisions)]


def test_the_worked_example():
    driver = Driver()
    assert rank_on(driver, "A", 600, of=1000)["probabilities"] == {"A": 0.6, "B": 0.4}
    assert rank_on(driver, "A", 600, of=1000)["probabilities"] == {"A": 0.72, "B": 0.28}


def test_doing_well_on_the_second_arm_keeps_you_there():
    driver = Driver()
    assert rank_on(driver, "B", 8)["probabilities"]["A"] == 0.2
    assert rank_on(driver, "B", 8)["probabilities"]["A"] == 0.125  # 0.2 * (0.5 / 0.8)


def test_the_other_arms_mean_rank_is_the_yardstick_whatever_the_number_ranked():
    driver = Driver()
    rank_on(driver, "B", 2, of=10)
    rank_on(driver, "B", 3, of=5)
    assert rank_on(driver, "A", 9)["probabilities"]["A"] == 0.9
    assert rank_on(driver, "A", 2, of=4)["probabilities"]["A"] == 0.625  # 0.5 * (0.5 / 0.4)
    assert rank_on(driver, "B", 7)["probabilities"]["A"] == 0.3  # 0.3 * (0.7 / 0.7) ** 2
    assert driver.profile("u").merits == {"A": 0.7, "B": 0.5}


def test_a_whole_decision():
    driver, name = Driver(bounds=[0, 1]), first_on("A")
    driver.outcome(name, 0.5)
    assert driver.close({name: 1, "other": 0})[name] == {
        "individual": name,
        "period": 2,
        "arm": "A",
        "probability": 1,
        "probabilities": {"A": 1, "B": 0},
        "reason": "policy",
        "switched": False,
        "previous": {"period": 1, "arm": "A", "probability": 0.5, "response": 0.75, "rank": 1, "outcomes": 2},
        "experiment": "hints",
    }


def test_a_whole_summary():
    driver, on_a, on_b = Driver(bounds=[1, 1]), first_on("A"), first_on("B")
    driver.send(b"junk", {"individual": on_a, "value": 9, "arm": "B"})
    driver.close({on_a: 1, on_b: 3}, time="2020-01-02T00:00:00+01:00")
    (summary,) = driver.summaries
    expected = {
        "period": 1,
        "time": "2020-01-01T23:00:00.000Z",
        "status": "ranked",
        "enrolled": 2,
        "ranked": 2,
        "switched": 1,
        "switch_rate": 0.5,
        "uncredited": {"wrong_arm": 1, "late": 0},
        "events": {"applied": 2, "wrong_arm": 1, "late": 0, "repeat": 0, "forgotten": 0, "rejected": 1},
    }
    assert {key: summary[key] for key in expected} == expected
    arms = {name: (a["count"], a["mean_response"], a["enrolled"]) for name, a in summary["arms"].items()}
    assert arms == {"A": (1, 1, 2), "B": (1, 3, 0)}
    assert summary["settings"]["bounds"] == [1, 1]


@pytest.mark.parametrize(
    ("arm", "rank", "expected"), [("A", 100, 0.8), ("A", 1, 0.1), ("B", 100, 0.1), ("B", 1, 0.8)]
)
def test_bounds_clip_the_first_arms_probability(arm, rank, expected):
    assert rank_on(Driver(bounds=[0.1, 0.8]), arm, rank, of=100)["probabilities"]["A"] == expected


@pytest.mark.parametrize(
    ("bounds", "lowest", "highest"), [([0.1, 1], (0.1, 0), (1, 0.9)), ([0, 0.9], (0, 0.1), (0.9, 1))]
)
def test_one_sided_bounds_hold_for_the_first_arm_and_the_second_gets_the_rest(bounds, lowest, highest):
    driver = Driver(bounds=bounds)
    for _ in range(12):
        driver.close({f"u{number}": number for number in range(100)})
    columns = list(zip(*(decision["probabilities"].values() for decision in driver.decisions), strict=True))
    assert tuple(map(min, columns)) == pytest.approx(lowest, abs=1e-4)
    assert tuple(map(max, columns)) == pytest.approx(highest, abs=1e-4)


def test_ties_share_their_average_rank():
    assert ranks([5, 1, 5, 9]) == [0.625, 0.25, 0.625, 1]
    assert ranks([3, 3, 3, 3]) == [0.625] * 4
    assert ranks([0.0, -0.0]) == [0.75, 0.75]


def test_floating_point_error_breaks_no_tie():
    assert ranks([0.1 + 0.2, 0.3]) == [0.75, 0.75]
    assert ranks([0.300000001, 0.3]) == [1, 0.5]


def test_minimize_reverses_ranks_but_not_responses():
    assert ranks([5, 1, 5, 9], goal="minimize") == [0.625, 1, 0.625, 0.25]
    driver = Driver(goal="minimize")
    driver.close({first_on("A"): 2, first_on("B"): 7})
    assert [arm["mean_response"] for arm in driver.summaries[0]["arms"].values()] == [2, 7]


def test_absence_is_not_a_zero():
    driver = Driver()
    driver.close({"u": 3, "v": 2, "w": 1})
    before = driver.profile("u")
    decisions = driver.close({"v": 2, "w": 1})
    assert {name: d["previous"]["rank"] for name, d in decisions.items()} == {"v": 1, "w": 0.5}
    assert driver.profile("u") == before


@pytest.mark.parametrize("responses", [{}, {"u": 1}, {"u": 1, "v": 2}])
def test_too_few_responses_close_the_period_and_teach_nothing(responses):
    driver = Driver(min_ranked=3)
    decisions = driver.close(responses)
    assert decisions.keys() == responses.keys()
    for name, d in decisions.items():
        assert (d["reason"], d["probability"], d["switched"]) == ("unranked", 1, False)
        assert (d["previous"]["response"], d["previous"]["rank"]) == (responses[name], None)
        assert driver.profile(name).merits == {"A": 0.5, "B": 0.5}
    (summary,) = driver.summaries
    assert (summary["status"], summary["ranked"], summary["switch_rate"]) == ("too_few", 0, None)
    assert f"{len(responses)} responses to rank, and min_ranked is 3" in summary["detail"]


def test_min_ranked_counts_over_all_shards():
    assert ranks([1, 2, 3, 4], min_ranked=4, shards=4) == [0.25, 0.5, 0.75, 1]


@pytest.mark.parametrize(
    ("arm", "rank", "expected"), [("A", 9, 0.95), ("A", 1, 0.05), ("B", 9, 0.05), ("B", 1, 0.95)]
)
def test_large_counts_stay_within_bounds_without_a_warning(arm, rank, expected):
    driver = Driver()
    rank_on(driver, arm, 5)
    members, row = driver.part.members, driver.shards[0].population.find(["u"])
    members["times_ranked"][members.slots_of(row)] = 1_000_000
    members["rank_sum"][members.slots_of(row)] = 500_000
    assert rank_on(driver, arm, rank)["probabilities"]["A"] == expected


@pytest.mark.parametrize(
    ("caliper", "arm", "rank", "of_a", "reason"),
    [
        (None, "A", 6, 0.6, "policy"),
        (0, "A", 6, 0.95, "caliper"),  # Zero is not off.
        (0, "A", 4, 0.4, "policy"),
        (0.1, "A", 4, 0.95, "caliper"),  # The untried arm leads by exactly the caliper.
        (0.2, "A", 3, 0.95, "caliper"),
        (0.1, "A", 3, 0.3, "policy"),
        (0.1, "B", 4, 0.05, "caliper"),
        (0.1, "A", 10, 0.95, "policy"),  # It changed nothing.
    ],
)
def test_caliper(caliper, arm, rank, of_a, reason):
    decision = rank_on(Driver(caliper=caliper), arm, rank)
    assert (decision["probabilities"]["A"], decision["reason"]) == (of_a, reason)


def test_the_papers_caliper_forbids_the_switch():
    driver = Driver(caliper=1, bounds=[0, 1])
    decisions = driver.close({f"u{number}": number for number in range(200)})
    assert {(d["switched"], d["probability"]) for d in decisions.values()} == {(False, 1)}
    assert driver.summaries[0]["caliper_holds"] == 199


def test_changed_settings_hold_from_the_next_boundary():
    driver = Driver()
    driver.play([Change(driver.now_ms, {"range": [0, 1], "bounds": [0.4, 0.6]})])
    name = first_on("A")
    assert driver.close({name: 5, "other": 0})[name]["probabilities"]["A"] == 0.6
    assert driver.outcome(name, 5) == "rejected"


def test_floating_point_error_does_not_beat_the_caliper():
    assert 0.5 - 0.35 > 0.15
    assert rank_on(Driver(caliper=0.15), "A", 35, of=100)["reason"] == "caliper"


def test_a_summarys_figures_follow_from_the_decisions():
    driver, responses = Driver(shards=2), {f"u{number}": min(number, 70) for number in range(100)}
    first, second = driver.close(responses), driver.close(responses)
    summary, on_a = driver.summaries[1], [d["probabilities"]["A"] for d in first.values()]
    back = sum(first[name]["switched"] and second[name]["switched"] for name in responses)
    assert 0 < summary["switched_back"] == back < summary["switched"]
    assert summary["tied"] == 30
    assert summary["arms"]["A"]["expected"] == pytest.approx(sum(on_a))
    assert summary["arms"]["A"]["variance"] == pytest.approx(sum(p * (1 - p) for p in on_a), abs=1e-4)
    tenths = [int(d["probabilities"]["A"] * 10) for d in second.values()]
    assert summary["arms"]["A"]["probability_spread"] == [tenths.count(tenth) for tenth in range(10)]
