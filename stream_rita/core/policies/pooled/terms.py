"""What attributes say of an individual's scores, before any response of their own.

Individuals are grouped by each attribute in two ways: by its common values, and by ranges of its numbers.
Each grouping is a term of the model, as a categorical variable is in a regression.
A group has an effect on each arm, which is shrunk toward zero as an individual's effects are.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from stream_rita.core.arrays import Floats, Ints
from stream_rita.core.policies.base import Common
from stream_rita.core.policies.context import are_numbers, hashed
from stream_rita.core.policies.pooled.algebra import total

_HEAD = 5  # How many of a stored term's numbers come before its keys.


@dataclass(frozen=True)
class Term:
    """Holds the evidence on one attribute's groups, with a row for each arm and a column for each group."""

    attribute: float  # The hash of its name.
    ranged: bool  # Whether its groups are ranges of numbers, and not single values.
    keys: Floats  # Ascending: the code of each group, or where each range starts.
    precisions: Floats  # One over the variance of each of `means`.
    means: Floats  # The effects as they were observed, before they are shrunk.
    shared_variance: float = 0.0  # Over the groups, of the part of an effect that is the same on every arm.
    arm_variance: float = 0.0  # The same for the part that differs between arms.

    @classmethod
    def blank(cls, attribute: float, ranged: bool, keys: Floats, arms: int) -> Self:
        return cls(attribute, ranged, keys, np.zeros((arms, len(keys))), np.zeros((arms, len(keys))))

    @property
    def matters(self) -> bool:
        """Whether there is evidence that its groups differ. If not, all its effects are zero."""
        return bool(self.shared_variance or self.arm_variance)

    @cached_property
    def effects(self) -> Floats:
        """The posterior means, and a last column of zeros for whoever has no group."""
        shrinkage = 1 / (1 + self.precisions * self.arm_variance)
        weights, variance = self.precisions * shrinkage, self.shared_variance
        shared = variance * total(weights * self.means) / (1 + variance * total(weights))
        effects = np.zeros((len(self.means), len(self.keys) + 1))
        effects[:, :-1] = self.means + shrinkage * (shared - self.means)
        return effects

    def groups(self, codes: Floats) -> Ints:
        """Each code's column in `effects`."""
        if len(self.keys) > 16:
            at = np.searchsorted(self.keys[1:], codes, "right")
        else:  # With few keys, this is several times quicker than a search.
            counts = np.zeros(len(codes), np.uint8)
            for key in self.keys[1:]:
                counts += codes >= key
            at = counts.astype(np.intp)
        if len(self.keys):
            at[~are_numbers(codes) if self.ranged else self.keys.take(at) != codes] = len(self.keys)
        return at

    def rearranged(self, sources: list[int | None]) -> Self:
        """The term after a change of arms. Nothing is known of a new arm."""
        known = np.array([[at is not None] for at in sources])
        rows = [at or 0 for at in sources]
        return replace(self, precisions=self.precisions[rows] * known, means=self.means[rows] * known)

    def common(self) -> Common:
        head = (self.attribute, self.ranged, self.shared_variance, self.arm_variance, len(self.keys))
        evidence = np.ravel((self.precisions, self.means))
        return [*map(float, head), *self.keys.tolist(), *evidence.tolist()]


def stored_terms(common: Common, arms: int) -> Iterator[Term]:
    """Reads what `Term.common` wrote, for any number of terms in a row."""
    start = 0
    while start < len(common):
        attribute, ranged, shared_variance, arm_variance, count = common[start : start + _HEAD]
        first, start = start + _HEAD, start + _HEAD + int(count) * (1 + 2 * arms)
        table = np.reshape(common[first:start], (1 + 2 * arms, int(count)))
        precisions, means = table[1 : 1 + arms], table[1 + arms :]
        yield Term(attribute, bool(ranged), table[0], precisions, means, shared_variance, arm_variance)


def terms_for(context: Sequence[str], common: Common, arms: int) -> list[tuple[int, Term]]:
    """The stored terms of the attributes in `context`, each with its attribute's position there."""
    positions = {hashed(name): at for at, name in enumerate(context)}
    terms = stored_terms(common, arms)
    return [(positions[term.attribute], term) for term in terms if term.attribute in positions]


def offsets_of(terms: list[tuple[int, Term]], codes: Floats, arms: int) -> Floats:
    """What each individual's attributes add to their expected score on each arm."""
    offsets = np.zeros((arms, len(codes)))
    for position, term in terms:
        if term.matters:
            offsets += term.effects.take(term.groups(codes[:, position].copy()), axis=1)
    return offsets
