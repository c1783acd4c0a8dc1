from collections import Counter

import pytest

from tests.simulated.simulation import FAULTS, RISK, simulate


def test_every_promise_holds_under_every_fault_at_every_effect():
    injected = sum(map(simulate, range(200)), Counter())
    assert {(fault, effect) for fault in FAULTS for effect in RISK} <= injected.keys()
    assert injected["verify", "beside"] and injected["erasure", "checked"] and injected["upgrade", "checked"]
    assert all(injected["expiry", topic] for topic in ("outcomes", "decisions", "rejected"))


FOUND = {
    "verify on an old checkpoint": 449,
    "recreated under a read": 610,
    "expired under verify": 646,
    "a partition added since the checkpoint has expired": 5803,
}


@pytest.mark.parametrize("fault", FOUND)
def test_a_seed_that_found_a_fault(fault):
    simulate(FOUND[fault])


def test_a_seed_repeats_its_run():
    assert list(map(simulate, range(4))) == list(map(simulate, range(4)))
