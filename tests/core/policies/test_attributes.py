"""What the pooled policy learns from attributes, and what that gains."""

from functools import cache

import numpy as np
import pytest

from stream_rita.core.policies.pooled.model import Model
from stream_rita.core.policies.pooled.term_fitting import MOST_VALUES
from stream_rita.core.policies.pooled.terms import stored_terms
from stream_rita.study.simulation import CorePolicy, Simulator, experiment_for, run
from stream_rita.study.worlds import Attribute, Effect, Realisation, World

ATTRIBUTES = {
    "course": Attribute(values=5, explains=0.2, missing=0.1),
    "age": Attribute(explains=0.2),
    "id": Attribute(values=10**9),
    "town": Attribute(values=100),
    "height": Attribute(),
}
SHORT_LIVES = World(
    arms=dict.fromkeys("AB", Effect(mean=0, sd=0.5)),
    attributes=ATTRIBUTES,
    individuals=5000,
    periods=12,
    noise_sd=0.8,
    dropout=0.3,
    late_joiners=0.9,
)


@cache
def played(*context):
    experiment = experiment_for(SHORT_LIVES, policy="pooled", context=context)
    return run(Realisation(SHORT_LIVES, 7), experiment, {"": CorePolicy})[""]


def terms_of(simulator):
    return list(stored_terms(simulator.part.state.common[Model.stored_size(2) :], 2))


def test_an_attribute_explains_its_share_of_a_worlds_effects():
    realisation = Realisation(SHORT_LIVES.but(individuals=50_000), 0)
    difference, courses = np.subtract(*next(realisation.effects())), realisation.places["course"]
    means = [difference[courses == course].mean() for course in np.unique(courses)]
    assert (difference.var(), np.var(means)) == pytest.approx((0.5, 0.1), rel=0.1)


@pytest.mark.parametrize("attribute", ["course", "age"])
def test_a_category_or_a_number_lowers_regret(attribute):
    assert played(attribute).regret < 0.9 * played().regret


def test_useless_attributes_cost_little_and_take_limited_room():
    track = played(*ATTRIBUTES)
    assert track.regret < 1.02 * played("course", "age").regret
    sizes = [len(term.keys) for term in terms_of(track.system.simulator)]
    assert sizes == [6, 8, MOST_VALUES, 8]  # The id has no term at all.


def test_an_id_changes_no_decision():
    assert played("id").counts == played().counts


def lasting_one_period(attributes_of, suits_b, periods):
    """Plays 300 newcomers a period.

    Returns the share of each period's who began on the arm that suits them.
    """
    simulator = Simulator(experiment_for(SHORT_LIVES, policy="pooled", context=["x"]))
    random, shares = np.random.default_rng(0), []
    for period in range(periods):
        values = attributes_of(period, random.random(300))
        names = [f"{period}-{number}" for number in range(300)]
        rows = simulator.enroll(names, [{"x": value} for value in values.tolist()]).slots
        suited = simulator.arms(rows) == suits_b(period, values)
        simulator.send(rows, suited + random.normal(0, 0.5, 300))
        simulator.close()
        shares.append(suited.mean())
    return shares


@pytest.mark.parametrize(
    ("attributes_of", "suits_b"),
    [
        (lambda period, u: np.where(u < 0.5, "a", "new" if period >= 5 else "b"), lambda _, x: x == "new"),
        (lambda _, u: np.where(u < 0.5, "a", "b"), lambda period, x: (x == "a") == (period >= 5)),
        (lambda period, u: u + 1e6 * (period >= 5), lambda _, x: x % 1 < 0.5),
    ],
    ids=["a new value", "effects swap", "numbers move"],
)
def test_it_follows_a_change_in_mid_run(attributes_of, suits_b):
    shares = lasting_one_period(attributes_of, suits_b, 10)
    assert shares[4] > 0.85 and shares[5] < 0.7 and shares[9] > 0.85


def test_own_responses_take_over_from_attributes():
    world = SHORT_LIVES.but(dropout=0, late_joiners=0, individuals=1000, periods=25, noise_sd=0.3)
    experiment, realisation = experiment_for(world, policy="pooled", context=["age"]), Realisation(world, 7)
    members = run(realisation, experiment, {"": CorePolicy})[""].system.simulator.part.members
    lead, places = np.subtract(*next(realisation.effects())), realisation.places["age"]
    exceptions = np.flatnonzero((places > 0.8) & (lead > 0.2))  # At their age, B is far better for most.
    assert len(exceptions) > 10 and members["ppm"][exceptions, 0].mean() > 800_000
