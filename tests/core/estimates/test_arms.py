import numpy as np
import pytest
import statsmodels.api as sm
from scipy import stats

from stream_rita.core.estimates.arms import arm_effects, is_balanced


def trial(arm_count, size=300, periods=8):
    random = np.random.default_rng(0)
    who = np.repeat(np.arange(size), periods)
    probabilities = random.dirichlet(np.full(arm_count, 4), len(who))
    arms = (random.random((len(who), 1)) > probabilities.cumsum(axis=1)).sum(axis=1)
    responses = 5 + arms * random.normal(0.3, 1, size)[who] + random.normal(size=len(who))
    row_weights = 1 / probabilities[np.arange(len(who)), arms]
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
