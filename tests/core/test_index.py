"""The row index and the remembered ids, each against the plain structure that it stands in for."""

import random
from collections import defaultdict

import numpy as np
import pytest

from stream_rita.core.events import repeats
from stream_rita.core.state import index
from stream_rita.core.state.index import NO_ROW
from stream_rita.core.state.population import Population
from stream_rita.core.state.serials import SerialIndex
from tests.support import reference
from tests.support.streams import DAY_MS, START_MS


@pytest.mark.parametrize("hashes", [2**32, 3])
def test_individuals_are_found_as_in_a_dict_even_when_hashes_collide(hashes, monkeypatch):
    monkeypatch.setattr(index, "hash", lambda name: int(name) * 2654435761 % hashes - 2 << 31, raising=False)
    rng, present, everyone = random.Random(0), set(), list(map(str, range(400)))
    population = Population("salt")
    for _ in range(60):
        joining = [name for name in rng.sample(everyone, rng.randrange(40)) if name not in present]
        rows = population.extend(joining)
        population["serial"][rows] = list(map(int, joining))
        population.attributes.update(
            (row, name) for row, name in zip(rows.tolist(), joining, strict=True) if int(name) % 2
        )
        present.update(joining)
        leaving = rng.sample(range(len(present)), len(present) // 10)
        present -= set(population["individual"][leaving])
        population.remove(leaving)
        if rng.random() < 0.7:  # Otherwise the next to leave include rows that are not indexed yet.
            found = dict(zip(everyone, population.find(everyone).tolist(), strict=True))
            assert {name for name, row in found.items() if row != NO_ROW} == present
            assert all(population["serial"][found[name]] == int(name) for name in present)
            assert population.attributes == {found[name]: name for name in present if int(name) % 2}
        assert len(population) == len(present)


@pytest.mark.parametrize("seed", range(10))
def test_repeats_are_those_among_the_remembered_ids_in_any_batches(seed, monkeypatch):
    for module in (repeats, reference):
        monkeypatch.setattr(module, "MOST_IDS", 150)
    rng, remembered, now_ms = random.Random(seed), np.full(8, b"", object), START_MS
    plain = defaultdict(lambda: reference.Person("A", 0.5, False))
    choices = [None, "", *range(rng.choice([70, 200, 10_000]))]
    for _ in range(25):
        rows = rng.choices([NO_ROW, 0, 1, 7], k=rng.choice([1, 20, 300]))
        ids, expected = rng.choices(choices, k=len(rows)), []
        stamps_ms = [now_ms := now_ms + DAY_MS * rng.choice([*[0] * 50, 1, 5]) for _ in rows]
        for position, (row, event_id) in enumerate(zip(rows, ids, strict=True)):
            if event_id in plain[row].ids:
                expected.append(position)
            elif row != NO_ROW and event_id not in (None, ""):
                plain[row].remember(event_id, stamps_ms[position] // DAY_MS)
        valid = {"value": np.array(rows) != NO_ROW}
        assert (
            repeats.find_repeats(remembered, np.array(rows), ids, np.array(stamps_ms), valid, 1)[
                "value"
            ].tolist()
            == expected
        )


def test_serial_numbers_lead_to_their_positions_or_to_nobody():
    serials = np.array([64 * 5 + 1, 0, 64 * 2 + 63, 64], np.uint64)
    asked = np.array([*serials, 1, 64 * 6 + 1, 64 * 2, 7], np.uint16)
    assert SerialIndex(serials).find(asked).tolist() == [0, 1, 2, 3, *[NO_ROW] * 4]
    assert SerialIndex(serials[:0]).find(asked[:1]).tolist() == [NO_ROW]
