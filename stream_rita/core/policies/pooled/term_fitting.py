"""Learns the attributes' terms from the errors that the model made in predicting one period's sample."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from stream_rita.core.arrays import Floats, Ints
from stream_rita.core.policies.context import are_numbers, hashed
from stream_rita.core.policies.pooled.algebra import cells_of, total
from stream_rita.core.policies.pooled.terms import Term

MOST_VALUES = 64  # How many of one attribute's values can have a group.
LEAST_SHARING = 3  # A value gets a group once this many in one sample share it, so an id gets none.
RANGES, LEAST_NUMBERS = 8, 24  # Numbers are cut into ranges once a sample has enough of them.
WANDER = 1e-4  # The variance that a group's effect gains each period, in units.
JUMP_SDS = 3.5  # An effect that seems to have moved further than this is learned afresh.
VARIANCES = np.array([0] + [3.0**power for power in range(-6, 3)])  # Those that a term may have, in units.
# How far a variance must raise the log-likelihood to be above zero. It keeps useless attributes out.
SHARED_EVIDENCE, ARM_EVIDENCE = 2.0, 2.5


class TermFit:
    """Holds a sample's prediction errors, which shrink as each term in turn takes its part of them."""

    def __init__(self, arms: Ints, errors: Floats, variances: Floats, slopes: Floats) -> None:
        """`slopes` say how far each prediction moves with that individual's offset on each arm."""
        self._arms, self._errors, self._slopes = arms.astype(np.intp), errors, slopes
        self._own_slopes = slopes.take(cells_of(arms))
        self._weights = self._own_slopes / variances

    def update(self, context: Sequence[str], known: list[tuple[int, Term]], codes: Floats) -> list[Term]:
        """The new terms. `known` has the stored ones, each with its attribute's position in `context`."""
        by_place, fits = {(at, term.ranged): term for at, term in known}, []
        for at, name in enumerate(context):
            for ranged, with_groups in ((True, _with_ranges), (False, _with_values)):
                blank = Term.blank(hashed(name), ranged, np.zeros(0), len(self._slopes))
                old, column = by_place.get((at, ranged), blank), codes[:, at].copy()
                if len((past := with_groups(old, column)).keys):
                    groups = past.groups(column)
                    # The errors were made with the old groups' effects, and some groups may have gone.
                    self._shift(past.effects.take(groups, 1) - old.effects.take(old.groups(column), 1))
                    fits.append((past, groups))
        terms = [past for past, _ in fits]
        for _ in range(2):  # The second round lets attributes that overlap settle their shares.
            terms = [self._refit(term, *fit) for term, fit in zip(terms, fits, strict=True)]
        return terms

    def _shift(self, offsets: Floats) -> None:
        """Makes the errors what they would have been with this much more in each individual's offsets."""
        self._errors = self._errors - total(self._slopes * offsets)

    def _refit(self, term: Term, past: Term, groups: Ints) -> Term:
        """Adds this sample's evidence to the past's. The errors so far allow for the effects of `term`."""
        effects = term.effects
        cells = self._arms * effects.shape[1] + groups
        information, pull = (
            np.bincount(cells, self._weights * each, effects.size).reshape(effects.shape)[:, :-1]
            for each in (self._own_slopes, self._errors)
        )
        fresh = information + 1e-12  # The precision of this sample's evidence.
        observed = effects[:, :-1] + pull / fresh
        # Past evidence counts for less as effects wander, and for much less where this sample contradicts it.
        excess = (observed - past.means) ** 2 - JUMP_SDS**2 * (1 / fresh + 1 / (past.precisions + 1e-12))
        precisions = fresh + past.precisions / (1 + past.precisions * (WANDER + np.maximum(excess, 0)))
        means = past.means + (observed - past.means) * fresh / precisions
        # Rounded, so that they compress in a snapshot.
        precisions, means = (each.astype(np.float32).astype(float) for each in (precisions, means))
        fitted = Term(
            past.attribute, past.ranged, past.keys, precisions, means, *_variances(precisions, means)
        )
        if term.matters or fitted.matters:
            self._shift((fitted.effects - effects).take(groups, axis=1))
        return fitted


def _variances(precisions: Floats, means: Floats) -> tuple[float, float]:
    """The shared variance and the arms' variance under which these means are likeliest."""
    precisions, means = precisions[:, None], means[:, None]  # The new axis is for the arms' variance.
    widening = 1 + precisions * VARIANCES[:, None]
    weights = precisions / widening
    shared = VARIANCES[:, None, None]
    pull, shared_widening = total(weights * means), 1 + shared * total(weights)
    misfit = total(weights * means * means + np.log(widening)) + np.log(shared_widening)
    likelihood = (shared * pull * pull / shared_widening - misfit).sum(axis=-1) / 2
    likelihood[1:] -= SHARED_EVIDENCE
    likelihood[:, 1:] -= ARM_EVIDENCE
    row, column = divmod(int(likelihood.argmax()), len(VARIANCES))
    return float(VARIANCES[row]), float(VARIANCES[column])


def _with_values(term: Term, codes: Floats) -> Term:
    """Gives groups to values that have become common.

    Past the limit, the rarest in this sample lose theirs.
    """
    values, counts = np.unique(codes, return_counts=True)
    keys = np.union1d(term.keys, values[counts >= LEAST_SHARING])
    if len(keys) == len(term.keys):
        return term
    at = np.searchsorted(values, keys).clip(max=len(values) - 1)
    seen = np.where(values[at] == keys, counts[at], 0)
    # Those that have a group count for more, or values of equal size would keep replacing each other.
    claims = np.where(np.isin(keys, term.keys), 3 * seen + LEAST_SHARING, seen)
    keys = np.sort(keys[np.argsort(-claims, kind="stable")[:MOST_VALUES]])
    groups, blank = term.groups(keys), ((0, 0), (0, 1))
    precisions, means = (np.pad(table, blank).take(groups, 1) for table in (term.precisions, term.means))
    return replace(term, keys=keys, precisions=precisions, means=means)


def _with_ranges(term: Term, codes: Floats) -> Term:
    """Cuts the numbers into ranges with equally many in each. Old ranges stay until they are too uneven."""
    numbers = np.sort(codes[are_numbers(codes)])
    if len(numbers) < LEAST_NUMBERS or np.count_nonzero(np.diff(numbers)) < RANGES:
        return term  # A few different numbers do better with a group each.
    cuts = np.arange(RANGES) * len(numbers) // RANGES
    starts = np.unique((numbers[cuts] + numbers[cuts + 1]) / 2)
    fresh = Term.blank(term.attribute, True, starts, len(term.means))
    old_share, share = (np.bincount(each.groups(numbers)).max() / len(numbers) for each in (term, fresh))
    return fresh if not len(term.keys) or old_share > share + 0.2 + 1 / math.sqrt(len(numbers)) else term
