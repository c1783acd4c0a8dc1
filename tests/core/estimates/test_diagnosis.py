import numpy as np
import pytest
from scipy import stats

from stream_rita.core.estimates.diagnosis import diagnose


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
