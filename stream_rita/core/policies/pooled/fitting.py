"""Fits the population's parameters to how well each individual's memory predicts their new score.

The predictions use everything that the arm was chosen by, so adaptive assignment does not bias the fit.
"""

import math
from dataclasses import replace

import numpy as np

from stream_rita.core.arrays import Floats
from stream_rita.core.policies.base import Cohort
from stream_rita.core.policies.pooled.algebra import cells_of, inverse, products, total
from stream_rita.core.policies.pooled.model import LEVEL, NOISE, Model
from stream_rita.core.policies.pooled.posterior import Memory, Posterior
from stream_rita.core.policies.pooled.term_fitting import TermFit

OUTLIER_WIDTHS, OUTLIER_SHARE = 8.0, 0.02  # The fit leaves out up to this share, if they are this far out.
UPHEAVAL_EVIDENCE = 10.0  # How far an upheaval must raise the log-likelihood to be assumed.
MEAN_JUMP_SDS = 3.0  # An arm's mean that seems to have moved further than this is learned afresh.
MEAN_WANDER = 1e-5  # The variance that an arm's mean gains each period, in units.
RELAXATION = 0.005  # How far the fitted variances' covariance moves back to the prior's each period.
LOG_VARIANCES = (-14.0, 10.0)  # The lowest and highest allowed.
NUDGE = 1e-4  # The step for numerical derivatives.


class PopulationFit:
    """Holds one period's sample, less its outliers, and updates a `Model` from it."""

    def __init__(self, model: Model, sample: Cohort, offsets: Floats | None) -> None:
        scores, memory = model.in_units(sample.scores), Memory.of(sample.memory)
        distances = np.maximum(np.abs(scores), np.abs(memory.mean).max(axis=0))
        usual = np.sort(distances)[max(math.floor((1 - OUTLIER_SHARE) * len(scores)) - 1, 0)]
        rows = np.flatnonzero(distances <= max(usual, OUTLIER_WIDTHS * model.width / model.unit))
        self._period, self._arms, self._scores = sample.period, sample.arms[rows], scores[rows]
        self._memory, self._cells = Memory(*(table.take(rows, 1) for table in memory)), cells_of(self._arms)
        self.rows, self._offsets = rows, None if offsets is None else offsets.take(rows, 1)

    def update(self, model: Model) -> Model:
        count = len(self._scores)
        # First responses show only the sum of the variances, so early fits are soon forgotten.
        early = (count / (model.repeats + count)) ** 4
        model = model.relaxed(early + RELAXATION * count / (count + 100))
        model = self._allowing_jumps(model.moved(LEVEL, float(np.median(self._errors(model)[0]))))
        upheaved = replace(model, upheaval=self._period)
        # Upheavals in consecutive periods could not be told from noise, so they are ruled out.
        possible = model.repeats and model.upheaval < self._period - 1
        if possible and self._likelihood(upheaved) > self._likelihood(model) + UPHEAVAL_EVIDENCE:
            # A rise in the noise looks much the same, so fit both explanations with a looser prior.
            (steady, steady_peak), (upheaved, peak) = (self._fit(m.relaxed(0.05)) for m in (model, upheaved))
            model = upheaved if peak > steady_peak + UPHEAVAL_EVIDENCE else steady
        else:
            model, _ = self._fit(model)
        return replace(
            model,
            repeats=model.repeats + int(np.count_nonzero(total(self._memory.weight))),
            centre=self._scores.mean() - model.parameters[LEVEL],
            scatter=max(self._scores.std(), math.sqrt(model.variance(NOISE))),
        )

    def term_fit(self, model: Model) -> TermFit:
        """For learning the attributes from what this model leaves unexplained."""
        slopes = self._posterior(model).slopes(self._cells)
        return TermFit(self._arms, *self._centred_errors(model), slopes)

    def _posterior(self, model: Model) -> Posterior:
        return Posterior(model, self._memory, self._period, self._offsets)

    def _errors(self, model: Model) -> tuple[Floats, Floats]:
        """How far each score is from its prediction, and the variance expected of that."""
        predicted, variances = self._posterior(model).predict(self._cells)
        return self._scores - model.parameters[LEVEL] - predicted, variances

    def _centred_errors(self, model: Model) -> tuple[Floats, Floats]:
        """`_errors`, clipped, and centred so that a wrong level does not count against the model."""
        errors, variances = self._errors(model)
        errors, _ = model.clipped(errors - np.median(errors), variances)
        return errors - np.average(errors, weights=1 / variances), variances

    def _likelihood(self, model: Model) -> float:
        errors, variances = self._centred_errors(model)
        return -0.5 * float(np.sum(errors * errors / variances + np.log(variances)))

    def _allowing_jumps(self, model: Model) -> Model:
        """Widens the uncertainty of an arm's mean, as far as this period contradicts it."""
        (errors, variances), at, arms = self._centred_errors(model), model.at_means, model.arm_count
        precisions = np.bincount(self._arms, 1 / variances, arms) + 1e-9
        moves = np.bincount(self._arms, errors / variances, arms) / precisions
        excess = moves * moves - MEAN_JUMP_SDS**2 * (1 / precisions + model.covariance.diagonal()[at])
        covariance, centring = model.covariance.copy(), np.eye(arms) - 1 / arms
        covariance[at, at] += products(centring * (np.maximum(excess, 0) + MEAN_WANDER), centring)
        return replace(model, covariance=covariance)

    def _fit(self, past: Model) -> tuple[Model, float]:
        """Fisher scoring, with the past as a normal prior. Also returns the log of the posterior's peak."""
        model, size, at_variances = past, len(past.parameters), past.at_variances
        free = 1 - 1 / len(self._scores)  # The level uses up one score, which matters when there are few.
        slopes, log_slopes = np.zeros((2, size, len(self._scores)))  # Of predictions, and log variances.
        slopes[LEVEL], slopes[past.at_means] = 1, np.eye(past.arm_count)[:, self._arms]
        for _ in range(10):
            errors, variances = self._errors(model)
            for at in range(size)[at_variances]:
                new_errors, new_variances = self._errors(model.moved(at, NUDGE))
                slopes[at] = (errors - new_errors) / NUDGE
                log_slopes[at] = (new_variances / variances - 1) / NUDGE
            errors, _ = model.clipped(errors, variances)
            weighted, varied = slopes / variances, log_slopes[at_variances]
            gradient, information = products(weighted, errors), products(weighted, slopes)
            gradient[at_variances] += products(varied, errors * errors / variances - free) / 2
            information[at_variances, at_variances] += products(varied, varied) * free / 2

            gain = inverse(np.eye(size) + products(information, past.covariance))
            pull = products(gain, gradient + products(information, model.parameters - past.parameters))
            shift, covariance = products(past.covariance, pull), products(past.covariance, gain.T)
            step = past.parameters + shift - model.parameters
            parameters = model.parameters + step / max(np.abs(step[at_variances]).max(), 1)
            parameters[at_variances] = parameters[at_variances].clip(*LOG_VARIANCES)
            moved = np.abs(parameters - model.parameters).max()
            model = replace(model, parameters=parameters, covariance=(covariance + covariance.T) / 2)
            if moved < 0.3:
                break
        return model, self._likelihood(model) - float(np.sum(pull * shift)) / 2


def rescaled(model: Model, scores: Floats) -> Model:
    """Updates the origin, width and unit. Medians without ties keep them robust to outliers and to 0s."""
    count, median = len(scores), np.sort(scores)[len(scores) // 2]
    distances = np.sort(np.abs(scores[scores != median] - median))
    model = replace(model, origin=median)
    if len(distances) < (2 if count > 2 else 1):
        return model
    width = distances[(len(distances) - 1) // 2]
    if model.unit:  # Limits how far a small sample can move the width.
        change = min(max(math.log(width / model.width), -count), count)
        width = model.width * math.exp(change * count / (count + min(model.surveyed, 30)))
    # Memory is in units, so the unit changes only when the width is over three times off.
    unit = min(max(model.unit or width, width / 3), width * 3)
    return replace(model, width=width, unit=unit, surveyed=model.surveyed + count)
