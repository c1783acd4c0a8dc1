import numpy as np
import pytest
import statsmodels.api as sm
from scipy import stats

from benchmarks import coverage
from stream_rita.core.estimates.diagnosis import diagnose
from stream_rita.core.estimates.estimates import POLICY, against_holdout, alpha_at, arm_effects, is_balanced

GROUPS = np.repeat([POLICY, 0, 1], [400, 40, 60])


def test_all_looks_together_spend_no_more_than_five_percent():
    assert sum(map(alpha_at, range(1, 31))) == pytest.approx(0.025)
    assert 0.0499 < sum(map(alpha_at, range(1, 100_001))) < 0.05


def test_without_skew_the_interval_is_welchs_at_this_looks_alpha():
    half = np.random.default_rng(0).normal(size=250)
    values = np.stack([half, -half], axis=1).ravel() * (GROUPS + 2) + (GROUPS == POLICY)
    for arm, interval in enumerate(against_holdout(values, GROUPS, 2, period=7)):
        welch = stats.ttest_ind(values[:400], values[arm == GROUPS], equal_var=False)
        assert (interval.low, interval.high) == pytest.approx(welch.confidence_interval(1 - alpha_at(7) / 2))


def test_a_long_tail_in_a_small_holdout_stretches_the_interval_on_that_side():
    interval = against_holdout(np.random.default_rng(0).lognormal(0, 1, 500), GROUPS, 2, 1)[0]
    assert interval.estimate - interval.low > 1.3 * (interval.high - interval.estimate)


@pytest.mark.parametrize("unit", [1e-100, 1e104])
def test_the_unit_changes_nothing(unit):
    values = np.random.default_rng(0).lognormal(size=500)
    plain, scaled = (against_holdout(values * u, GROUPS, 2, 3)[1] for u in (1, unit))
    assert (scaled.low / unit, scaled.high / unit) == pytest.approx((plain.low, plain.high))


def test_small_or_constant_groups_get_no_interval_but_full_retention_does():
    values = np.arange(500.0)
    assert against_holdout(values[:469], GROUPS[:469], 2, 1)[1] is None
    assert against_holdout(values[:470], GROUPS[:470], 2, 1)[1] is not None
    assert against_holdout(np.where(GROUPS == 0, 0, values), GROUPS, 2, 1)[0] is None
    retention = against_holdout(np.ones(500, bool), GROUPS, 2, 1)[0]
    assert retention.low < retention.estimate == 0 < retention.high


def trial(arm_count, size=300, periods=8):
    random = np.random.default_rng(0)
    who = np.repeat(np.arange(size), periods)
    chances = random.dirichlet(np.full(arm_count, 4), len(who))
    arms = (random.random((len(who), 1)) > chances.cumsum(axis=1)).sum(axis=1)
    responses = 5 + arms * random.normal(0.3, 1, size)[who] + random.normal(size=len(who))
    row_weights = 1 / chances[np.arange(len(who)), arms]
    weights, sums = np.zeros((2, size, arm_count))
    np.add.at(weights, (who, arms), row_weights)
    np.add.at(sums, (who, arms), row_weights * responses)
    return (np.bincount(who), weights, sums), (who, arms, row_weights, responses)


def test_sums_give_what_regressions_on_the_rows_give():
    summed, (who, arms, weights, responses) = trial(3)
    clustered = {"cov_type": "cluster", "cov_kwds": {"groups": who}}
    fit = sm.WLS(responses, sm.add_constant(np.eye(3)[arms][:, 1:]), weights).fit(**clustered)
    for arm, contrast in enumerate(arm_effects(*summed).contrasts, 1):
        normalised = contrast.normalised_difference
        assert normalised.estimate == pytest.approx(fit.params[arm])
        reach = stats.t.isf(0.05 / 4, 299) * fit.bse[arm]
        assert normalised.high - normalised.estimate == pytest.approx(reach, rel=0.002)
        signed = responses * weights * (1.0 * (arms == arm) - (arms == 0))
        mean = sm.OLS(signed, np.ones(len(who))).fit(**clustered)
        assert (contrast.difference.estimate, contrast.standard_error) == pytest.approx(
            (*mean.params, *mean.bse)
        )


def test_there_is_no_ratio_of_means_near_zero_and_no_effect_without_variation():
    (counts, weights, sums), _ = trial(2)
    assert arm_effects(counts, weights, sums - 5 * weights).contrasts[0].ratio is None
    assert arm_effects(counts, weights, 0.1 * weights) is None
    assert arm_effects(counts, weights, 0 * weights) is None


def test_weights_that_do_not_add_up_alike_are_noticed():
    (_, weights, _), _ = trial(2)
    assert is_balanced(weights)
    assert not is_balanced(weights * (1, 0.7))


def test_intervals_cover_on_ritas_own_logs_where_an_unweighted_one_fails():
    study = coverage.STUDIES["rita-logs"]
    small = coverage.Study(study.world.but(individuals=500, periods=15), holdout=0.2, leaving=(0.005, 0.03))
    found = coverage.coverage(small, range(100), reference_individuals=30_000)
    assert found["withheld"] == 0
    assert found["holdout"] >= 0.95
    assert min(found["difference"], found["normalised"]) >= 0.9
    assert found["unweighted"] < 0.5


def test_world_4s_gain_is_detected():
    assert coverage.power(coverage.POWER, range(3))["period 60"] == 1


def test_the_diagnosis_finds_the_attributes_that_matter_among_many():
    random = np.random.default_rng(0)
    age, grade = random.uniform(6, 18, 2000), random.integers(0, 2, 2000)
    arms = (random.random(2000) < 0.2 + 0.3 * grade + 0.3 * (age > 15)).astype(int)
    attributes = {f"noise{n}": random.integers(0, 3, 2000) for n in range(60)} | {"age": age, "grade": grade}
    attributes |= {"same": np.zeros(2000), "email": np.array([f"u{n}@x" for n in range(2000)], object)}
    found = {association.attribute: association for association in diagnose(["A", "B"], arms, attributes)}
    assert [name for name, association in found.items() if association.significant] == ["grade", "age"]
    assert sum(association.p_value < 0.05 for association in found.values()) > 2
    assert [level.leans_to for level in found["age"].levels] == ["A", "A", "A", "B"]
    assert [level.individuals for level in found["age"].levels] == [500] * 4
    assert not {"same", "email"} & found.keys()


def test_small_cells_get_a_shuffle_test_and_a_missing_value_is_a_level():
    values = np.array(["x"] * 6 + [None] * 6, object)
    (found,) = diagnose(["A", "B", "unused"], np.array([0] * 5 + [1] * 6 + [0]), {"v": values})
    assert found.p_value == pytest.approx(stats.fisher_exact([[5, 1], [1, 5]]).pvalue, abs=0.01)
    assert {level.value: level.leans_to for level in found.levels} == {"x": "A", "(not given)": "B"}
