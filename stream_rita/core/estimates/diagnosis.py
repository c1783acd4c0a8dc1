"""Which attributes go with ending up on which arm: a test an attribute, corrected by Holm's method."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
from scipy import stats
from statsmodels.stats.multitest import multipletests

from stream_rita.core.arrays import Array, Floats, Ints
from stream_rita.core.estimates.intervals import ALPHA

MOST_LEVELS = 12
FEWEST_IN_LEVEL = 5  # Rarer values are pooled, which also keeps one person's value out of a report.
NOT_GIVEN, OTHER = "(not given)", "(other)"
_FEWEST_EXPECTED = 5  # In a cell, for the chi-square distribution to be trusted.
_SHUFFLES = 9_999


@dataclass(frozen=True)
class Level:
    """The individuals who share one value of an attribute, or one range of them."""

    value: str
    individuals: int
    shares: dict[str, float]  # By arm.
    leans_to: str  # The arm whose share here is furthest above its share overall.


@dataclass(frozen=True)
class Association:
    attribute: str
    levels: list[Level]
    strength: float  # Cramér's V: 0 for none, 1 where the attribute settles the arm.
    p_value: float
    adjusted_p_value: float  # For all the attributes tested together.
    significant: bool


def diagnose(arm_names: Sequence[str], arms: Ints, attributes: Mapping[str, Array]) -> list[Association]:
    """Tests each attribute against each individual's final arm, and puts the clearest first.

    An attribute has a value for each individual, None if not given. One that does not vary is left out.
    """
    tested = []
    for name, values in attributes.items():
        labels, codes = _levels(values)
        table = np.bincount(codes * len(arm_names) + arms, minlength=len(labels) * len(arm_names))
        table = table.reshape(len(labels), len(arm_names))
        used = table[:, table.any(axis=0)]
        if min(used.shape) > 1:
            tested.append((name, _describe(labels, table, arm_names), *_test(used)))
    if not tested:
        return []
    adjusted = multipletests([test[-1] for test in tested], method="holm")[1].tolist()
    found = [Association(*test, p, p <= ALPHA) for test, p in zip(tested, adjusted, strict=True)]
    return sorted(found, key=lambda association: (association.p_value, -association.strength))


def _levels(values: Array) -> tuple[list[str], Ints]:
    """The labels of an attribute's levels, none of them empty, and each individual's level."""
    texts = [NOT_GIVEN if value is None else str(value) for value in values.tolist()]
    counts = Counter(texts)
    label_of = _quarters(counts) if len(counts) > MOST_LEVELS else None
    if label_of is None:
        kept = sorted(text for text, count in counts.most_common(MOST_LEVELS) if count >= FEWEST_IN_LEVEL)
        label_of = {text: text for text in kept} | dict.fromkeys(counts.keys() - set(kept), OTHER)
    numbers = {label: number for number, label in enumerate(dict.fromkeys(label_of.values()))}
    return list(numbers), np.array([numbers[label_of[text]] for text in texts], np.int64)


def _quarters(counts: Counter[str]) -> dict[str, str] | None:
    """For an attribute that is a number, the quarter of the individuals that each value falls in."""
    with suppress(ValueError):
        texts = sorted(counts.keys() - {NOT_GIVEN}, key=float)
        sizes = np.array([counts[text] for text in texts])
        quarters = (4 * (sizes.cumsum() - sizes / 2) / sizes.sum()).astype(int)
        label_of: dict[str, str] = {}
        for part in np.split(np.array(texts, object), np.flatnonzero(np.diff(quarters)) + 1):
            ends = dict.fromkeys(f"{float(text):.6g}" for text in (part[0], part[-1]))
            label_of |= dict.fromkeys(part.tolist(), " to ".join(ends))
        return label_of | ({NOT_GIVEN: NOT_GIVEN} if NOT_GIVEN in counts else {})
    return None


def _describe(labels: list[str], table: Ints, arm_names: Sequence[str]) -> list[Level]:
    sizes, overall = table.sum(axis=1), table.sum(axis=0) / table.sum()
    shares = table / sizes[:, None]
    return [
        Level(
            label, size, dict(zip(arm_names, row.tolist(), strict=True)), arm_names[(row - overall).argmax()]
        )
        for label, size, row in zip(labels, sizes.tolist(), shares, strict=True)
    ]


def _test(table: Ints) -> tuple[float, float]:
    """Cramér's V and the p-value of Pearson's test, from shuffled tables where cells are small."""
    statistic, p_value, _, expected = stats.chi2_contingency(table, correction=False)
    if expected.min() < _FEWEST_EXPECTED:
        shuffled = stats.random_table(table.sum(axis=1), table.sum(axis=0), seed=0).rvs(_SHUFFLES)
        statistics: Floats = ((shuffled - expected) ** 2 / expected).sum(axis=(1, 2))
        p_value = (1 + np.count_nonzero(statistics >= statistic - 1e-9)) / (1 + _SHUFFLES)
    return float(stats.contingency.association(table)), float(p_value)
