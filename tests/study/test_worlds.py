import numpy as np
import pytest

from stream_rita.core.errors import RitaError
from stream_rita.study.worlds import PAPER_WORLDS, Attendance, Realisation, World
from stream_rita.study.worlds.files import load_world

FLAT = World(arms={"A": {"mean": 0}, "B": {"mean": 0}}, individuals=20_000, periods=3, noise_sd=0)


def periods(world, seed=0):
    return list(Realisation(world, seed).periods())


@pytest.mark.parametrize(
    ("number", "means_by_group"),
    [
        (1, [[0.8, 0.6], [0.8, 0.6]]),
        (2, [[0.8, 0.6], [0.8, 0.6]]),
        (3, [[0.7, 0.7], [0.9, 0.5]]),
        (4, [[0.7, 0.9], [0.9, 0.7]]),
    ],
)
def test_the_papers_worlds_have_the_means_in_its_text(number, means_by_group):
    realisation = Realisation(PAPER_WORLDS[number].but(individuals=40_000), 0)
    first = next(realisation.periods())
    for group, means in enumerate(means_by_group):
        assert first.expected[:, realisation.groups == group].mean(axis=1) == pytest.approx(means, abs=0.01)
    assert realisation.groups.mean() == 0.5
    assert (first.responses - first.expected).std() == pytest.approx(0.1, abs=0.002)


def test_a_seed_repeats_and_another_differs():
    world = PAPER_WORLDS[2].but(periods=4, presence=0.5, drift=0.1, outliers=0.1)
    realisation = Realisation(world, 1)
    for first, again, other in zip(realisation.periods(), periods(world, 1), periods(world, 2), strict=True):
        assert np.array_equal(first.responses, again.responses)
        assert not np.array_equal(first.present, other.present)
    assert np.array_equal(next(realisation.periods()).responses, periods(world, 1)[0].responses)
    assert not set(realisation.names) & set(Realisation(world, 2).names)


def test_every_arm_gets_the_same_noise():
    period = periods(PAPER_WORLDS[1].but(periods=1, outliers=0.1, noise_df=3))[0]
    arms = np.arange(1000) % 2
    assert period.under(arms) - period.under(1 - arms) == pytest.approx(np.where(arms, -0.2, 0.2))


def test_late_joiners_respond_only_once_joined():
    found = periods(FLAT.but(periods=5, late_joiners=0.8, presence=0.3))
    assert [period.joining for period in found] == [range(n, n + 4000) for n in range(0, 20_000, 4000)]
    for period in found:
        assert period.present.max() < period.joining.stop
        assert len(period.present) / period.joining.stop == pytest.approx(0.3, abs=0.02)


def test_a_given_attendance_is_kept_with_individuals_in_order_of_arrival():
    matrix = np.array([[0, 0, 1, 0], [0, 0, 0, 0], [1, 0, 1, 1], [1, 0, 0, 0], [0, 0, 0, 0]], bool)
    attendance = Attendance.from_matrix(matrix)
    found = periods(FLAT.attending(attendance))
    assert [attendance.original[period.present].tolist() for period in found] == [[2], [], [2, 0, 3], [0], []]
    assert [len(period.joining) for period in found] == [1, 0, 2, 0, 0]


def test_effects_swap_slope_and_drift():
    before, after, _ = periods(PAPER_WORLDS[4].but(periods=3, swap_at=2))
    assert np.array_equal(before.expected, after.expected[::-1])

    fading = FLAT.but(arms={"A": {"mean": 1, "slope": -0.25}, "B": {"mean": 0}}, trend=2)
    assert [period.expected[:, 0].tolist() for period in periods(fading)] == [[1, 0], [2.75, 2], [4.5, 4]]

    first, _, last = periods(PAPER_WORLDS[2].but(individuals=20_000, periods=3, drift=0.3))
    assert np.corrcoef(first.expected[0], last.expected[0])[0, 1] == pytest.approx(0.7, abs=0.02)
    assert last.expected[0].std() == pytest.approx(0.4, abs=0.01)


def test_heavy_tails_keep_their_sd():
    noisy = FLAT.but(noise_sd=1, noise_df=5)
    varied = FLAT.but(arms={"A": {"mean": 0, "sd": 1}, "B": {"mean": 0}}, effect_df=5)
    for world in (noisy, varied):
        values = periods(world)[0].responses[0]
        assert values.std() == pytest.approx(1, abs=0.04)
        assert np.mean(np.abs(values) > 3) == pytest.approx(0.0117, abs=0.003)  # A normal has 0.0027.


def test_outliers_shocks_and_abilities():
    wild = periods(FLAT.but(outliers=0.1))[0].responses[0]
    assert np.mean(wild != 0) == pytest.approx(0.1, abs=0.01)
    assert wild[wild != 0].std() == pytest.approx(100, rel=0.05)
    assert len(np.unique([period.responses for period in periods(FLAT.but(shock_sd=1))])) == 3
    first, second, _ = periods(FLAT.but(ability_sd=2))
    assert np.array_equal(first.responses[0], second.responses[1])
    assert first.responses.std() == pytest.approx(2, rel=0.02)


def test_answers_are_shares_right_at_the_given_log_odds():
    period = periods(FLAT.but(arms={"A": {"mean": np.log(3)}, "B": {"mean": 0}}, answers=4))[0]
    assert set(period.responses.flat) == {0, 0.25, 0.5, 0.75, 1}
    assert period.responses.mean(axis=1) == pytest.approx([0.75, 0.5], abs=0.01)
    assert (period.responses[0] >= period.responses[1]).all()


def test_a_file_can_spell_out_a_world_of_the_paper(tmp_path):
    path = tmp_path / "world.toml"
    path.write_text("\ufeff[arms]\r\nA = {mean = 0.8, sd = 0.4}\r\nB = {mean = 0.6, sd = 0.3}\r\n", "utf-8")
    assert load_world(str(path), periods=5, noise_sd=None) == load_world("2", periods=5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("noise = 1\n{arms}", "the nearest is noise_sd"),
        ("arms.C = {{meen = 1}}\n{arms}", "arms.C.meen is not a setting; the nearest is arms.NAME.mean"),
        ("presence = 30\n{arms}", "presence: .* less than or equal to 1"),
        ("noise_sd = nan\n{arms}", "noise_sd"),
        ("drift = true\n{arms}", "drift: .* number"),
        ("swap_at = 61\n{arms}", "after the last of 60 periods"),
        ("individuals = 1000000000\n{arms}", "individuals: .* 10000000"),
        ("switch.loses_week = 0.3\n{arms}", "the nearest is switch.loses_weak"),
        ("switch.loses_weak = 0.3\n{arms}", "set ability_sd"),
        ("arms.A.dropout_factor = 2\n{arms}", "set dropout"),
        ("practice = 0.5\n{arms}", "practice: .* greater than or equal to 1"),
        ("arms.A.mean = 1", "at least 2"),
        ("arms = ", "not valid TOML"),
    ],
)
def test_a_bad_file_gets_its_cause_named(tmp_path, text, message):
    path = tmp_path / "world.toml"
    path.write_text(text.format(arms="arms.A.mean = 1\narms.B.mean = 2"))
    with pytest.raises(RitaError, match=message):
        load_world(str(path))


def test_an_unknown_world_lists_the_choices():
    with pytest.raises(RitaError, match="1, 2, 3 or 4, or a TOML file"):
        load_world("5")
