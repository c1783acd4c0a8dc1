"""The kinds of fault, by what they strike. Each enters `FAULTS` through `@fault`.

A fault takes a `Trial` that is running under load. After it, the trial must close a period and checkpoint.
"""

from collections.abc import Callable
from typing import NamedTuple


class Fault(NamedTuple):
    inject: Callable
    fits: Callable  # Says whether a `Setup` allows it.
    weight: int  # Its share of the soak. Slow ones have less.
    final: bool  # It must stop the workers, so it comes after the comparison.


FAULTS = {}


def fault(weight, fits=lambda setup: True, final=False):
    def enter(inject):
        FAULTS[inject.__name__] = Fault(inject, fits, weight, final)
        return inject

    return enter


def without_relays(setup):
    return not setup.relays
