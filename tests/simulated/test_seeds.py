from collections import Counter

import pytest

from tests.simulated.simulation import FAULTS, RISK, simulate


@pytest.mark.parametrize("first", [0, 150])
def test_every_promise_holds_under_every_fault_at_every_effect(first):
    injected = sum(map(simulate, range(first, first + 150)), Counter())
    assert {(fault, effect) for fault in FAULTS for effect in RISK} <= injected.keys()
    assert injected["verify", "beside"]


def test_a_seed_repeats_its_run():
    assert list(map(simulate, range(4))) == list(map(simulate, range(4)))
