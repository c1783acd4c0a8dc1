from collections import Counter

import pytest

from tests.simulated.simulation import FAULTS, RISK, simulate


def test_every_promise_holds_under_every_fault_at_every_effect():
    injected = sum(map(simulate, range(200)), Counter())
    assert {(fault, effect) for fault in FAULTS for effect in RISK} <= injected.keys()
    assert injected["verify", "beside"] and injected["erasure", "checked"] and injected["upgrade", "checked"]
    assert all(injected["expiry", topic] for topic in ("outcomes", "decisions", "rejected"))


@pytest.mark.parametrize(
    "seed",
    [449, 610, 646],
    ids=["verify on an old checkpoint", "recreated under a read", "expired under verify"],
)
def test_a_seed_that_found_a_fault(seed):
    simulate(seed)


def test_a_seed_repeats_its_run():
    assert list(map(simulate, range(4))) == list(map(simulate, range(4)))
