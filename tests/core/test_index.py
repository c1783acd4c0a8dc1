"""The two columnar structures, each against the plain one that it stands in for."""

import random
from collections import defaultdict, deque

import numpy as np
import pytest

from stream_rita.core.events.repeats import REMEMBERED_IDS, LatestIds
from stream_rita.core.settings import Experiment
from stream_rita.core.state import index
from stream_rita.core.state.index import NO_ROW
from stream_rita.core.state.population import Population


@pytest.mark.parametrize("hashes", [2**32, 3])
def test_individuals_are_found_as_in_a_dict_even_when_hashes_collide(hashes, monkeypatch):
    monkeypatch.setattr(index, "hash", lambda name: int(name) * 2654435761 % hashes - 2 << 31, raising=False)
    rng, rows, everyone = random.Random(0), {}, list(map(str, range(400)))
    population = Population(Experiment(name="x", arms=("A", "B"), measure="sum"))
    for _ in range(30):
        joining = [name for name in rng.sample(everyone, rng.randrange(40)) if name not in rows]
        rows.update(zip(joining, population.extend(joining).tolist(), strict=True))
        population.wipe([rows.pop(name) for name in rng.sample(sorted(rows), len(rows) // 10)])
        assert population.find(everyone).tolist() == [rows.get(name, NO_ROW) for name in everyone]
        assert len(population) == len(rows)


@pytest.mark.parametrize("seed", range(10))
def test_repeats_are_those_among_the_last_ids_in_any_batches_and_after_a_restore(seed):
    rng, latest, plain = random.Random(seed), LatestIds(), defaultdict(lambda: deque(maxlen=REMEMBERED_IDS))
    choices = [None, "", *range(rng.choice([70, 130, 10_000]))]
    for _ in range(15):
        rows = rng.choices([NO_ROW, 0, 1, 7], k=rng.choice([1, 20, 700]))
        ids, expected = rng.choices(choices, k=len(rows)), []
        for position, (row, event_id) in enumerate(zip(rows, ids, strict=True)):
            if event_id in plain[row]:
                expected.append(position)
            elif row != NO_ROW and event_id not in (None, ""):
                plain[row].append(event_id)
        assert latest.find_repeats(np.array(rows), ids).tolist() == expected
        if rng.random() < 0.3:
            packed, latest = latest.gather(np.arange(8)).packed(), LatestIds()
            latest.restore(np.arange(8), packed)
