"""Fits the population's parameters to how well each individual's memory predicts their new score.

The predictions use everything that the arm was chosen by, so adaptive assignment does not bias the fit.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from stream_rita.core.arrays import Floats, Ints, Mask
from stream_rita.core.policies.pooled.algebra import cells_of, dots, each, inverses, matmul, products, total
from stream_rita.core.policies.pooled.model import LEVEL, Model
from stream_rita.core.policies.pooled.posterior import Memory, Posterior, Scored
from stream_rita.core.policies.pooled.term_fitting import TermFit

OUTLIER_WIDTHS, OUTLIER_SHARE = 8.0, 0.02  # The fit leaves out up to this share, if they are this far out.
UPHEAVAL_EVIDENCE = 10.0  # How far an upheaval must raise the log-likelihood to be assumed.
MEAN_JUMP_SDS = 3.0  # An arm's mean that seems to have moved further than this is learned afresh.
MEAN_WANDER = 1e-5  # The variance that an arm's mean gains each period, in units.
RELAXATION = 0.005  # How far the fitted variances' covariance moves back to the prior's each period.
LOG_VARIANCES = (-14.0, 10.0)  # The lowest and highest allowed.
NUDGE = 1e-4  # The step for numerical derivatives.
MOST_STEPS, SETTLED = 10, 0.3  # A fit ends after this many steps, or when no parameter moves this far.


def rescaled(model: Model, scores: Floats) -> Model:
    """Updates the origin, width and unit. Medians without ties keep them robust to outliers and to 0s."""
    count = scores.shape[1]
    median = np.sort(scores)[:, count // 2, None]
    distances = np.sort(np.abs(scores - median))  # The ties come first, as zeros.
    differing = np.count_nonzero(distances, axis=1)
    runs = differing >= (2 if count > 2 else 1)
    model = model._replace(origin=median)
    old, width = model.of_runs(runs), distances[runs, count - 1 - differing[runs] // 2, None]
    known = old.unit[:, 0] > 0  # There, a small sample may move the width only a little.
    change = each(math.log, width[known] / old.width[known]).clip(-count, count)
    change = change * count / (count + np.minimum(old.surveyed[known], 30))
    width[known] = old.width[known] * each(math.exp, change)
    # Memory is in units, so the unit changes only when the width is over three times off.
    unit = np.where(old.unit, old.unit, width).clip(width / 3, width * 3)
    return model.with_runs(runs, old._replace(width=width, unit=unit, surveyed=old.surveyed + count))


def fits_for(model: Model, sample: Scored) -> Iterator[tuple[Mask, "PopulationFit"]]:
    """Leaves out the outliers. Runs that have equally many individuals left share one fit."""
    distances = np.maximum(np.abs(sample.scores), np.abs(sample.memory.mean).max(axis=0))
    usual = np.sort(distances)[:, max(math.floor((1 - OUTLIER_SHARE) * distances.shape[1]) - 1, 0), None]
    kept = (distances <= np.maximum(usual, OUTLIER_WIDTHS * model.in_units(model.width))) & (model.unit > 0)
    counts = np.count_nonzero(kept, axis=1)
    for count in set(counts.tolist()) - {0}:
        runs = counts == count
        yield runs, PopulationFit(sample, np.flatnonzero(kept & runs[:, None]).reshape(-1, count))


class _Fitted(NamedTuple):
    model: Model
    penalty: Floats  # For each run, how far the log of its prior fell from the prior's peak.


class PopulationFit:
    """Holds part of one period's sample, and updates a `Model` from it."""

    def __init__(self, sample: Scored, rows: Ints) -> None:
        """`rows` has a row for each run, with its individuals' places in the flattened sample."""

        def taken(table: Floats) -> Floats:
            return table.reshape(len(table), -1).take(rows, axis=1)

        self._sample, self.rows, self._period = sample, rows, sample.period
        self._arms, self._scores = sample.arms.take(rows), sample.scores.take(rows)
        self._memory, self._cells = Memory(*map(taken, sample.memory)), cells_of(self._arms)
        self._offsets = None if sample.offsets is None else taken(sample.offsets)

    def update(self, model: Model) -> Model:
        count = self.rows.shape[1]
        # First responses show only the sum of the variances, so early fits are soon forgotten.
        early = each(lambda share: share**4, count / (model.repeats + count))
        model = model.relaxed(early + RELAXATION * count / (count + 100))
        model = model.moved(LEVEL, _medians(self._errors(model)[0])[:, 0])
        model = self._allowing_jumps(model)
        # Upheavals in consecutive periods could not be told from noise, so they are ruled out.
        possible = ((model.repeats > 0) & (model.upheaval < self._period - 1))[:, 0]
        likely = self._likelihood(self._upheaved(model)) > self._likelihood(model) + UPHEAVAL_EVIDENCE
        fitted = self._fit(model, model).model
        if (suspect := possible & likely).any():
            fitted = fitted.with_runs(suspect, self._of_runs(suspect)._fit_both_ways(model.of_runs(suspect)))
        return fitted._replace(
            repeats=fitted.repeats + np.count_nonzero(total(self._memory.weight), axis=1, keepdims=True),
            centre=self._scores.mean(axis=1, keepdims=True) - fitted.level,
            scatter=np.maximum(self._scores.std(axis=1, keepdims=True), np.sqrt(fitted.variances().noise)),
        )

    def term_fit(self, model: Model) -> TermFit:
        """For learning the attributes from what this model, of one run, leaves unexplained."""
        (errors,), (variances,) = self._centred_errors(model)
        return TermFit(self._arms[0], errors, variances, self._posterior(model).slopes(self._cells)[:, 0])

    def _of_runs(self, runs: Mask) -> "PopulationFit":
        return self if runs.all() else PopulationFit(self._sample, self.rows[runs])

    def _upheaved(self, model: Model) -> Model:
        return model._replace(upheaval=np.full_like(model.upheaval, self._period))

    def _posterior(self, model: Model) -> Posterior:
        return Posterior(model, self._memory, self._period, self._offsets)

    def _errors(self, model: Model) -> tuple[Floats, Floats]:
        """How far each score is from its prediction, and the variance expected of that."""
        predicted, variances = self._posterior(model).predict(self._cells)
        return self._scores - model.level - predicted, variances

    def _centred_errors(self, model: Model) -> tuple[Floats, Floats]:
        """`_errors`, clipped, and centred so that a wrong level does not count against the model."""
        errors, variances = self._errors(model)
        (errors, _), weights = model.clipped(errors - _medians(errors), variances), 1 / variances
        return errors - ((errors * weights).sum(axis=1) / weights.sum(axis=1))[:, None], variances

    def _likelihood(self, model: Model) -> Floats:
        """The log-likelihood of each run."""
        errors, variances = self._centred_errors(model)
        likelihood: Floats = -0.5 * (errors * errors / variances + np.log(variances)).sum(axis=1)
        return likelihood

    def _allowing_jumps(self, model: Model) -> Model:
        """Widens the uncertainty of an arm's mean, as far as this period contradicts it."""
        (errors, variances), (runs, _), arms = self._centred_errors(model), self.rows.shape, model.arm_count
        bins = (self._arms + arms * np.arange(runs)[:, None]).ravel()
        weights, pulls = (
            np.bincount(bins, (values / variances).ravel(), runs * arms).reshape(runs, arms)
            for values in (1, errors)
        )
        precisions = weights + 1e-9
        moves, uncertainty = pulls / precisions, model.uncertainty_of_means[..., 0].T
        excess = np.maximum(moves * moves - MEAN_JUMP_SDS**2 * (1 / precisions + uncertainty), 0)
        covariance, centring, at = model.covariance.copy(), np.eye(arms) - 1 / arms, model.at_means
        covariance[:, at, at] += products(centring * (excess + MEAN_WANDER)[:, None], centring)
        return model._replace(covariance=covariance)

    def _fit_both_ways(self, model: Model) -> Model:
        """An upheaval looks much like a rise in the noise, so both are fitted with a looser prior."""
        pasts = model.relaxed(0.05), self._upheaved(model).relaxed(0.05)
        steady, upheaved = fits = [self._fit(past, past) for past in pasts]
        steady_peak, peak = (self._likelihood(fit.model) - fit.penalty for fit in fits)
        better = peak > steady_peak + UPHEAVAL_EVIDENCE
        return steady.model.with_runs(better, upheaved.model.of_runs(better))

    def _fit(self, past: Model, start: Model, steps: int = MOST_STEPS) -> _Fitted:
        """Fisher scoring, with the past as a normal prior. A run that has settled takes no more steps."""
        model, penalty = self._step(past, start)
        moving = np.abs(model.parameters - start.parameters).max(axis=1) >= SETTLED
        if steps > 1 and moving.any():
            further = self._of_runs(moving)._fit(past.of_runs(moving), model.of_runs(moving), steps - 1)
            model, penalty[moving] = model.with_runs(moving, further.model), further.penalty
        return _Fitted(model, penalty)

    def _step(self, past: Model, model: Model) -> _Fitted:
        """Moves the parameters to the peak of the posterior, as it looks from `model`."""
        (gradient, information), at_variances = self._gradient_and_information(model), past.at_variances
        gain = inverses(np.eye(gradient.shape[1]) + products(information, past.covariance))
        pull = dots(gain, gradient + dots(information, model.parameters - past.parameters))
        shift, covariance = dots(past.covariance, pull), matmul(past.covariance, gain)
        step = past.parameters + shift - model.parameters
        # No variance changes by more than a factor of e in one step.
        parameters = model.parameters + step / np.abs(step[:, at_variances]).max(axis=1, initial=1)[:, None]
        parameters[:, at_variances] = parameters[:, at_variances].clip(*LOG_VARIANCES)
        stepped = model._replace(parameters=parameters, covariance=(covariance + covariance.mT) / 2)
        return _Fitted(stepped, (pull * shift).sum(axis=1) / 2)

    def _gradient_and_information(self, model: Model) -> tuple[Floats, Floats]:
        """The log-likelihood's gradient in the parameters, and its expected curvature."""
        (runs, count), size, at_variances = self.rows.shape, model.parameters.shape[1], model.at_variances
        free = 1 - 1 / count  # The level uses up one score, which matters when there are few.
        slopes, log_slopes = np.zeros((2, runs, size, count))  # Of predictions, and of log variances.
        slopes[:, LEVEL] = 1
        slopes[:, model.at_means] = self._arms[:, None] == np.arange(model.arm_count)[:, None]
        errors, variances = self._errors(model)
        for at in range(size)[at_variances]:
            new_errors, new_variances = self._errors(model.moved(at, NUDGE))
            slopes[:, at] = (errors - new_errors) / NUDGE
            log_slopes[:, at] = (new_variances / variances - 1) / NUDGE
        errors, _ = model.clipped(errors, variances)
        weighted, varied = slopes / variances[:, None], log_slopes[:, at_variances]
        gradient, information = dots(weighted, errors), products(weighted, slopes)
        gradient[:, at_variances] += dots(varied, errors * errors / variances - free) / 2
        information[:, at_variances, at_variances] += products(varied, varied) * free / 2
        return gradient, information


def _medians(table: Floats) -> Floats:
    """Each row's median, as a column. Sorting is several times quicker than `np.median`."""
    ordered, count = np.sort(table), table.shape[1]
    return (ordered[:, (count - 1) // 2, None] + ordered[:, count // 2, None]) / 2
