"""The pooled policy: estimates each individual's effects, and shrinks them toward the population's.

    score = the period's level + the arm's mean + the individual's ability + their effect of the arm + noise

For each arm, an individual's memory holds a weighted mean of their scores less the first two terms. The
population's parameters are fitted to how well that memory predicts each new score. The predictions use
everything that the arm was chosen by, so adaptive assignment does not bias the fit. See docs/policies.md.

Tables here have a row for each arm and a column for each individual. Every shard must get the same bits,
however rows are grouped. So code that runs on a shard's rows uses only arithmetic and square roots, and adds
arms up with `_total`. The arithmetic is stored format: a recovery must reproduce it exactly.
"""

import math
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, NamedTuple, Self

import numpy as np

from stream_rita.core.arrays import Columns, Floats, Ints
from stream_rita.core.policies.base import Cohort, Common, Policy, PolicySettings

MOST_ARMS = 8

# Choosing an arm. Both are measured in SDs of the arm's estimate.
OPTIMISM = 0.5  # Added to the estimate, so that an uncertain arm gets tried.
SHARPNESS = 12.0  # How fast an arm's probability falls as its estimate trails the best.

# Extreme values. A width is a typical distance from the median: 0.67 SD of a normal, or 1 for 0s and 1s.
CLIP_SDS, CLIP_WIDTHS = 3.5, 2.0  # A prediction error is clipped to the larger of these.
OUTLIER_WIDTHS, OUTLIER_SHARE = 8.0, 0.02  # The fit leaves out up to this share, if they are this far out.
FARTHEST = 1e4  # Scores are clipped to this many units, so that they fit a float32.

# Change over time. An upheaval is a period in which everyone's effects change at once.
UPHEAVAL_VARIANCES = 16.0  # It adds this multiple of the effects' variance to older memory.
UPHEAVAL_EVIDENCE = 10.0  # It is assumed only if it raises the log-likelihood by this much.
MEAN_JUMP_SDS = 3.0  # An arm's mean that seems to have moved further than this is learned afresh.
MEAN_WANDER = 1e-5  # The variance that an arm's mean gains each period, in units.
RELAXATION = 0.005  # How far the fitted variances' covariance moves back to the prior's each period.

# The population's parameters, in order: the level, the logs of three variances, then for each arm the log
# of its effects' variance, then each arm's mean.
LEVEL, NOISE, ABILITY, DRIFT, PER_ARM = range(5)
LOG_VARIANCES = (-14.0, 10.0)  # The lowest and highest allowed.
ARM_SPREAD = 0.3  # The prior variance of one arm's log variance around the others'.
NUDGE = 1e-4  # The step for numerical derivatives.


@dataclass(frozen=True)
class Model:
    """Holds the population's parameters, their covariance, and the scale of the scores.

    Parameters and memory are measured in `unit`s from `origin`. The order of the fields is stored format.
    """

    parameters: Floats
    covariance: Floats
    origin: float = 0.0  # The median score of the last sample.
    unit: float = 0.0  # Follows `width`. It is zero until scores have differed.
    width: float = 0.0  # On the scale of the scores.
    surveyed: float = 0.0  # How many scores it has seen.
    repeats: float = 0.0  # How many of them were not an individual's first.
    upheaval: float = 0.0  # The period of the last one.
    centre: float = 0.0  # The mean of the last sample, less the level.
    scatter: float = 1.0  # The SD of the last sample.

    @classmethod
    def prior(cls, arms: int) -> Self:
        effects, means = slice(PER_ARM, PER_ARM + arms), slice(PER_ARM + arms, None)
        parameters = np.concatenate(([0], np.log([0.8, 0.4, 0.001] + [0.8] * arms), np.zeros(arms)))
        covariance = np.diag([100.0, 2, 3, 3] + [ARM_SPREAD] * arms + [0] * arms)
        covariance[effects, effects] += 2  # Arms probably differ little in how much their effects vary.
        covariance[means, means] = np.eye(arms) - 1 / arms  # They add up to 0, which pins down the level.
        return cls(parameters, covariance)

    @classmethod
    def of(cls, common: Common, arms: int) -> Self:
        if not common:
            return cls.prior(arms)
        size = PER_ARM + 2 * arms
        table = np.reshape(common[: size * (size + 1)], (size + 1, size))
        return cls(table[0], table[1:], *common[table.size :])

    def common(self) -> Common:
        parameters, covariance, *numbers = vars(self).values()
        return [*parameters.tolist(), *covariance.ravel().tolist(), *map(float, numbers)]

    @property
    def arm_count(self) -> int:
        return (len(self.parameters) - PER_ARM) // 2

    @property
    def at_variances(self) -> slice:
        return slice(NOISE, PER_ARM + self.arm_count)

    @property
    def at_means(self) -> slice:
        return slice(PER_ARM + self.arm_count, None)

    @property
    def means(self) -> Floats:
        return self.parameters[self.at_means]

    @property
    def effect_variances(self) -> Floats:
        """The variance of each arm's effects, as a column."""
        return np.array([[self.variance(PER_ARM + arm)] for arm in range(self.arm_count)])

    def variance(self, at: int) -> float:
        return math.exp(self.parameters[at])

    def moved(self, at: int, by: float) -> Self:
        parameters = self.parameters.copy()
        parameters[at] += by
        return replace(self, parameters=parameters)

    def rearranged(self, sources: list[int | None]) -> Self:
        """For other arms.

        A new one starts as the average of those that stay, with the prior's uncertainty.
        """
        arms, kept = len(sources), [at for at in sources if at is not None]
        taking = np.zeros((arms, self.arm_count))  # Each arm from the earlier ones.
        for arm, at in enumerate(sources):
            taking[arm, kept if at is None else at] = 1 / len(kept) if at is None else 1
        prior, is_new = self.prior(arms), np.array([at is None for at in sources])
        effects, centring = slice(PER_ARM, PER_ARM + arms), np.eye(arms) - 1 / arms
        mapping = np.zeros((len(prior.parameters), len(self.parameters)))
        mapping[:PER_ARM, :PER_ARM] = np.eye(PER_ARM)
        mapping[effects, PER_ARM : PER_ARM + self.arm_count] = taking
        # The means must add up to 0 again, so the level takes up their average.
        mapping[prior.at_means, self.at_means] = _products(centring, taking.T)
        mapping[LEVEL, self.at_means] = _total(taking) / arms
        covariance = _products(_products(mapping, self.covariance), mapping)
        covariance[effects, effects] += np.diag(ARM_SPREAD * is_new)
        covariance[prior.at_means, prior.at_means] += _products(centring * is_new, centring)
        return replace(self, parameters=_products(mapping, self.parameters), covariance=covariance)

    def relaxed(self, share: float) -> Self:
        """Resets the level's covariance to the prior's, and moves the variances' by this share."""
        prior, shares = self.prior(self.arm_count).covariance, np.zeros(len(self.parameters))
        shares[LEVEL], shares[self.at_variances] = 1, min(share, 1)
        kept, renewed = np.sqrt(1 - shares), np.sqrt(shares)
        covariance = self.covariance * np.outer(kept, kept) + prior * np.outer(renewed, renewed)
        return replace(self, covariance=covariance)

    def in_units(self, scores: Floats) -> Floats:
        reach = FARTHEST * self.unit
        return np.clip(scores - self.origin, -reach, reach) / self.unit

    def clipped(self, errors: Floats, variances: Floats) -> tuple[Floats, Floats]:
        """Prediction errors with the extreme ones clipped, and the share of each that was kept."""
        tolerance = np.maximum(CLIP_SDS * np.sqrt(variances), CLIP_WIDTHS * self.width / self.unit)
        kept = tolerance / np.maximum(np.abs(errors), tolerance)
        return errors * kept, kept


class Memory(NamedTuple):
    """Holds the policy's stored columns, as tables."""

    weight: Floats  # How many responses the mean was worth, when the arm was last tried.
    mean: Floats
    tried_in: Floats  # The period in which it was last tried.

    @classmethod
    def of(cls, columns: Columns) -> Self:
        return cls(*(columns[name].T.astype(np.float64, order="C") for name in cls._fields))


class Posterior:
    """Holds each individual's estimated score on each arm in one period, and how uncertain it is."""

    def __init__(self, model: Model, memory: Memory, period: int | Floats) -> None:
        self.noise, effect_variances = model.variance(NOISE), model.effect_variances
        # Effects drift, so the older a mean is, the more variance is added to it.
        staleness = model.variance(DRIFT) * (period - memory.tried_in)
        if model.upheaval:
            staleness += (memory.tried_in < model.upheaval) * (UPHEAVAL_VARIANCES * effect_variances)
        self.precisions = memory.weight / (self.noise + memory.weight * staleness)
        # How far each estimate moves from the arm's own mean toward the individual's ability.
        self._shrinkage = 1 / (1 + self.precisions * effect_variances)
        on_ability = self.precisions * self._shrinkage
        self._ability_variance = 1 / (1 / model.variance(ABILITY) + _total(on_ability))
        ability = self._ability_variance * _total(on_ability * memory.mean)
        self.expected = memory.mean + self._shrinkage * (ability - memory.mean) + model.means[:, None]
        self.variances = self._shrinkage * effect_variances  # Given the ability.

    def predict(self, cells: Ints) -> tuple[Floats, Floats]:
        """The mean and variance of each individual's next score, less the level."""
        shrinkage = self._shrinkage.take(cells)
        variances = self.variances.take(cells) + shrinkage * shrinkage * self._ability_variance
        return self.expected.take(cells), variances + self.noise


def _total(table: Floats) -> Floats:
    """Adds the arms up in a fixed order. numpy's order, and so its rounding, depends on the table's shape."""
    total: Floats = reduce(np.add, table)
    return total


def _cells(arms: Ints) -> Ints:
    """Where each individual, on their arm, is in a flattened table."""
    return arms.astype(np.intp) * len(arms) + np.arange(len(arms))


class PopulationFit:
    """Holds one period's sample, less its outliers, and updates a `Model` from it."""

    def __init__(self, model: Model, sample: Cohort) -> None:
        scores, memory = model.in_units(sample.scores), Memory.of(sample.memory)
        distances = np.maximum(np.abs(scores), np.abs(memory.mean).max(axis=0))
        usual = np.sort(distances)[max(math.floor((1 - OUTLIER_SHARE) * len(scores)) - 1, 0)]
        rows = np.flatnonzero(distances <= max(usual, OUTLIER_WIDTHS * model.width / model.unit))
        self._period, self._arms, self._scores = sample.period, sample.arms[rows], scores[rows]
        self._memory, self._cells = Memory(*(table.take(rows, 1) for table in memory)), _cells(self._arms)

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
            repeats=model.repeats + int(np.count_nonzero(_total(self._memory.weight))),
            centre=self._scores.mean() - model.parameters[LEVEL],
            scatter=max(self._scores.std(), math.sqrt(model.variance(NOISE))),
        )

    def _errors(self, model: Model) -> tuple[Floats, Floats]:
        """How far each score is from its prediction, and the variance expected of that."""
        predicted, variances = Posterior(model, self._memory, self._period).predict(self._cells)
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
        covariance[at, at] += _products(centring * (np.maximum(excess, 0) + MEAN_WANDER), centring)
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
            gradient, information = _products(weighted, errors), _products(weighted, slopes)
            gradient[at_variances] += _products(varied, errors * errors / variances - free) / 2
            information[at_variances, at_variances] += _products(varied, varied) * free / 2

            gain = _inverse(np.eye(size) + _products(information, past.covariance))
            pull = _products(gain, gradient + _products(information, model.parameters - past.parameters))
            shift, covariance = _products(past.covariance, pull), _products(past.covariance, gain.T)
            step = past.parameters + shift - model.parameters
            parameters = model.parameters + step / max(np.abs(step[at_variances]).max(), 1)
            parameters[at_variances] = parameters[at_variances].clip(*LOG_VARIANCES)
            moved = np.abs(parameters - model.parameters).max()
            model = replace(model, parameters=parameters, covariance=(covariance + covariance.T) / 2)
            if moved < 0.3:
                break
        return model, self._likelihood(model) - float(np.sum(pull * shift)) / 2


# BLAS and LAPACK round differently on each kind of processor, and workers on any mix of them must agree.
def _products(rows: Floats, others: Floats) -> Floats:
    """`rows @ others.T`"""
    return np.array([(row * others).sum(axis=-1) for row in rows])


def _inverse(matrix: Floats) -> Floats:
    table = np.hstack((matrix, np.eye(len(matrix))))
    for at in range(len(matrix)):
        largest = at + np.abs(table[at:, at]).argmax()
        pivot, table[largest] = table[largest] / table[largest, at], table[at]
        table -= table[:, at, None] * pivot
        table[at] = pivot
    return table[:, len(matrix) :]


def _rescaled(model: Model, scores: Floats) -> Model:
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


class Pooled(Policy):
    """Fits the population in `survey`, and sets each individual's probabilities in `learn`."""

    sample_size = 2048

    def __init__(self, experiment: PolicySettings) -> None:
        self._arms = arms = len(experiment.arms)
        low, high = experiment.bounds
        if arms > MOST_ARMS:
            raise ValueError(
                f"the pooled policy takes up to {MOST_ARMS} arms, and arms names {arms}; drop some"
            )
        if not low <= 1 / arms <= high:
            raise ValueError(
                f"no {arms} probabilities within bounds [{low:g}, {high:g}] add up to 1; "
                f"keep the lower bound at or below 1/{arms}, and the upper at or above it"
            )
        super().__init__(experiment)

    def columns(self) -> list[tuple[Any, ...]]:
        return [("weight", "<f4", self._arms), ("mean", "<f4", self._arms), ("tried_in", "<u4", self._arms)]

    def rearranged(
        self, common: Common, memory: Columns, sources: list[int | None]
    ) -> tuple[Common, Columns]:
        if common:
            common = Model.of(common, memory["mean"].shape[1]).rearranged(sources).common()
        return common, super().rearranged([], memory, sources)[1]

    def survey(self, common: Common, sample: Cohort) -> Common:
        model = _rescaled(Model.of(common, self._arms), sample.scores)
        return PopulationFit(model, sample).update(model).common() if model.unit else common

    def learn(self, common: Common, cohort: Cohort) -> Floats:
        model, memory = Model.of(common, self._arms), Memory.of(cohort.memory)
        if model.unit:
            _remember(model, memory, cohort)
            for name, table in memory._asdict().items():
                cohort.memory[name].T[:] = table
        posterior = Posterior(model, memory, cohort.period + 1)
        sds = np.sqrt(posterior.variances + np.abs(model.covariance.diagonal()[model.at_means, None]))
        return self._probabilities(posterior.expected + OPTIMISM * sds, sds).T

    def merits(self, common: Common, memory: Columns) -> Floats:
        model, tables = Model.of(common, self._arms), Memory.of(memory)
        expected = Posterior(model, tables, tables.tried_in.max(axis=0)).expected
        sds = (expected - model.centre) / model.scatter
        cubic = sds * (1 + 0.2 * sds * sds)  # With the next line, this is the normal CDF to within 0.01.
        shares: Floats = 0.5 + 0.5 * cubic / np.sqrt(cubic * cubic + math.pi / 2)
        return shares.T

    def staying(self) -> Floats:
        return self._probabilities(np.eye(self._arms), np.array(1e-9)).T

    def _probabilities(self, estimates: Floats, sds: Floats) -> Floats:
        """Gives each arm the lower bound, and shares out the rest, up to the upper bound."""
        low, high = self.experiment.bounds
        spare, room = max(1 - self._arms * low, 0), high - low
        extra = spare * _shares(estimates, sds)
        if spare > room + 1e-12:
            full = np.zeros(estimates.shape, bool)
            for _ in range(self._arms - 1):  # Shares what is left among the arms below the bound.
                full |= extra > room + 1e-12
                left = np.maximum(spare - room * full.sum(axis=0), 0)
                extra = np.where(full, room, left * _shares(np.where(full, -np.inf, estimates), sds))
        return low + extra


def _shares(estimates: Floats, sds: Floats) -> Floats:
    """A softmax over the arms."""
    weights: Floats = 1 / (1 + (estimates.max(axis=0) - estimates) * (SHARPNESS / 16) / sds)
    for _ in range(4):  # The 16th power stands in for an exponential.
        weights *= weights
    return weights / _total(weights)


def _remember(model: Model, memory: Memory, cohort: Cohort) -> None:
    """Adds each score to the mean of the arm that it came from."""
    posterior, cells = Posterior(model, memory, cohort.period), _cells(cohort.arms)
    predicted, variances = posterior.predict(cells)
    errors = model.in_units(cohort.scores) - model.parameters[LEVEL] - predicted
    errors, kept = model.clipped(errors, variances)
    own = predicted + errors - model.means.take(cohort.arms)
    weight, mean = posterior.precisions.take(cells) * posterior.noise + 1, memory.mean.take(cells)
    memory.mean.put(cells, mean + (own - mean) / weight)
    # A clipped score is a fluke or a real change. A lower weight lets the next responses tell which.
    memory.weight.put(cells, weight * np.maximum(kept, 0.5))
    memory.tried_in.put(cells, cohort.period)


POLICY = Pooled
