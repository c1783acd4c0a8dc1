"""Pooled: estimate each individual's effects, shrunk toward a population that is learned as it goes.

    score = the period's level + the arm's mean + the individual's ability + their effect of the arm + noise

An individual's memory is a weighted mean of what the first two terms leave over, for each arm. The population
is fitted to how well that memory predicts each new score. Those predictions condition on everything that the
arm was chosen by, so adaptive assignment does not bias the fit. docs/policies.md has the whole model.

Tables here have a row an arm and a column an individual. What runs on a shard's rows uses only arithmetic and
square roots, and adds arms up with `_total`, so that no grouping of rows can change a bit.
"""

import math
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, NamedTuple, Self

import numpy as np

from stream_rita.core.arrays import Columns, Floats, Ints
from stream_rita.core.policies.base import Cohort, Common, Policy, PolicySettings

MOST_ARMS = 8

# Choosing an arm. Both are in SDs of the doubt about that arm.
OPTIMISM = 0.5  # Credit for what trying it would teach.
SHARPNESS = 12.0  # How fast its odds fall as it trails the best.

# Extreme values. A width is a typical distance from the median: 0.67 SD of a bell curve, 1 for 0 and 1.
SURPRISE_SDS, SURPRISE_WIDTHS = 3.5, 2.0  # A score counts as no further from its prediction than both.
FENCE_WIDTHS, FENCED_SHARE = 8.0, 0.02  # Up to this share, if so far out, have no say in the population.
FARTHEST = 1e4  # In units, so that any score fits a float32.

# Change.
UPHEAVAL_SPREADS = 16.0  # The variance that an upheaval adds to older memory, in variances of the effects.
UPHEAVAL_EVIDENCE = 10.0  # The log-likelihood by which it has to win.
MEAN_JUMP_SDS = 3.0  # An arm's mean that seems to have moved further than this is learned afresh.
MEAN_WANDER = 1e-5  # The variance that an arm's mean gains each period, in units.
RELAXATION = 0.005  # The share of the prior's doubt about the variances that returns each period.

# The population's parameters, in order: the level, the logs of three variances, then for each arm the log
# of its effects' variance, then each arm's mean.
LEVEL, NOISE, ABILITY, DRIFT, PER_ARM = range(5)
LOG_VARIANCES = (-14.0, 10.0)
NUDGE = 1e-4  # Of a parameter, to find a slope.


@dataclass(frozen=True)
class Model:
    """What is known of the population. Parameters and memory are in `unit`s, from `origin`."""

    parameters: Floats
    covariance: Floats
    origin: float = 0.0
    unit: float = 0.0  # Zero until scores have differed.
    width: float = 0.0  # In scores.
    surveyed: float = 0.0  # How many scores it has seen.
    repeats: float = 0.0  # How many of them were not an individual's first.
    upheaval: float = 0.0  # The last period in which everyone's effects changed at once.
    centre: float = 0.0  # This and `scatter` are the mean and SD of the last ranking, from the level.
    scatter: float = 1.0

    @classmethod
    def prior(cls, arms: int) -> Self:
        spreads, means = slice(PER_ARM, PER_ARM + arms), slice(PER_ARM + arms, None)
        parameters = np.concatenate(([0], np.log([0.8, 0.4, 0.001] + [0.8] * arms), np.zeros(arms)))
        covariance = np.diag([100.0, 2, 3, 3] + [0.3] * arms + [0] * arms)
        covariance[spreads, spreads] += 2  # Arms probably differ little in how much their effects vary.
        covariance[means, means] = np.eye(arms) - 1 / arms  # They add up to 0, or the level would be moot.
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
    def spreads(self) -> Floats:
        """The variance of each arm's effects, as a column."""
        return np.array([[self.variance(PER_ARM + arm)] for arm in range(self.arm_count)])

    def variance(self, at: int) -> float:
        return math.exp(self.parameters[at])

    def moved(self, at: int, by: float) -> Self:
        parameters = self.parameters.copy()
        parameters[at] += by
        return replace(self, parameters=parameters)

    def relaxed(self, share: float) -> Self:
        """Forgets the level, and brings back this share of the prior's doubt about the variances."""
        prior, shares = self.prior(self.arm_count).covariance, np.zeros(len(self.parameters))
        shares[LEVEL], shares[self.at_variances] = 1, min(share, 1)
        kept, renewed = np.sqrt(1 - shares), np.sqrt(shares)
        covariance = self.covariance * np.outer(kept, kept) + prior * np.outer(renewed, renewed)
        return replace(self, covariance=covariance)

    def in_units(self, scores: Floats) -> Floats:
        reach = FARTHEST * self.unit
        return np.clip(scores - self.origin, -reach, reach) / self.unit

    def tamed(self, errors: Floats, variances: Floats) -> tuple[Floats, Floats]:
        """Errors of prediction, cut down to what is believable, and the share of each that is left."""
        tolerance = np.maximum(SURPRISE_SDS * np.sqrt(variances), SURPRISE_WIDTHS * self.width / self.unit)
        believed = tolerance / np.maximum(np.abs(errors), tolerance)
        return errors * believed, believed


class Memory(NamedTuple):
    """The stored columns, as tables."""

    weight: Floats  # How many responses the mean was worth, when the arm was last tried.
    mean: Floats
    tried_in: Floats

    @classmethod
    def of(cls, columns: Columns) -> Self:
        return cls(*(columns[name].T.astype(np.float64, order="C") for name in cls._fields))


class Beliefs:
    """What memory says of each individual on each arm, in one period."""

    def __init__(self, model: Model, memory: Memory, period: int | Floats) -> None:
        self.noise, spreads = model.variance(NOISE), model.spreads
        # Memory fades: what has drifted since blurs an old mean just as noise does.
        blur = model.variance(DRIFT) * (period - memory.tried_in)
        if model.upheaval:
            blur += (memory.tried_in < model.upheaval) * (UPHEAVAL_SPREADS * spreads)
        self.precisions = memory.weight / (self.noise + memory.weight * blur)
        self._pooling = 1 / (1 + self.precisions * spreads)  # The share of an estimate that is not its mean.
        on_ability = self.precisions * self._pooling
        self._ability_doubt = 1 / (1 / model.variance(ABILITY) + _total(on_ability))
        ability = self._ability_doubt * _total(on_ability * memory.mean)
        self.expected = memory.mean + self._pooling * (ability - memory.mean) + model.means[:, None]
        self.doubts = self._pooling * spreads  # The variance of each effect, were the ability known.

    def predict(self, cells: Ints) -> tuple[Floats, Floats]:
        """The mean and variance of each individual's next score, less the level."""
        pooling = self._pooling.take(cells)
        doubts = self.doubts.take(cells) + pooling * pooling * self._ability_doubt
        return self.expected.take(cells), doubts + self.noise


def _total(table: Floats) -> Floats:
    """The sum over arms, in their order. numpy's own order depends on the table's shape."""
    total: Floats = reduce(np.add, table)
    return total


def _cells(arms: Ints) -> Ints:
    """Where each individual, on their arm, is in a flattened table."""
    return arms.astype(np.intp) * len(arms) + np.arange(len(arms))


class PopulationFit:
    """One period's sample, as it bears on the population."""

    def __init__(self, model: Model, sample: Cohort) -> None:
        scores, memory = model.in_units(sample.scores), Memory.of(sample.memory)
        distances = np.maximum(np.abs(scores), np.abs(memory.mean).max(axis=0))
        usual = np.sort(distances)[max(math.floor((1 - FENCED_SHARE) * len(scores)) - 1, 0)]
        rows = np.flatnonzero(distances <= max(usual, FENCE_WIDTHS * model.width / model.unit))
        self._period, self._arms, self._scores = sample.period, sample.arms[rows], scores[rows]
        self._memory, self._cells = Memory(*(table.take(rows, 1) for table in memory)), _cells(self._arms)

    def update(self, model: Model) -> Model:
        count = len(self._scores)
        # First responses show only the sum of the variances, so early fits must not bind later ones.
        early = (count / (model.repeats + count)) ** 4
        model = model.relaxed(early + RELAXATION * count / (count + 100))
        model = self._allowing_jumps(model.moved(LEVEL, float(np.median(self._errors(model)[0]))))
        upheaved = replace(model, upheaval=self._period)
        # An upheaval every period would be noise by another name.
        possible = model.repeats and model.upheaval < self._period - 1
        if possible and self._likelihood(upheaved) > self._likelihood(model) + UPHEAVAL_EVIDENCE:
            # A change in the noise looks much the same, so each explanation gets room to fit.
            (calm, calm_peak), (upheaved, peak) = (self._fit(m.relaxed(0.05)) for m in (model, upheaved))
            model = upheaved if peak > calm_peak + UPHEAVAL_EVIDENCE else calm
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
        predicted, variances = Beliefs(model, self._memory, self._period).predict(self._cells)
        return self._scores - model.parameters[LEVEL] - predicted, variances

    def _centred_errors(self, model: Model) -> tuple[Floats, Floats]:
        """The same, tamed, and at the level that suits the model best."""
        errors, variances = self._errors(model)
        errors, _ = model.tamed(errors - np.median(errors), variances)
        return errors - np.average(errors, weights=1 / variances), variances

    def _likelihood(self, model: Model) -> float:
        errors, variances = self._centred_errors(model)
        return -0.5 * float(np.sum(errors * errors / variances + np.log(variances)))

    def _allowing_jumps(self, model: Model) -> Model:
        """Reopens the question of an arm's mean, as far as this period contradicts it."""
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
            errors, _ = model.tamed(errors, variances)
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
    """Follows the scale of the scores, in a way that neither ties nor one individual can upset."""
    count, median = len(scores), np.sort(scores)[len(scores) // 2]
    distances = np.sort(np.abs(scores[scores != median] - median))
    model = replace(model, origin=median)
    if len(distances) < (2 if count > 2 else 1):
        return model
    width = distances[(len(distances) - 1) // 2]
    if model.unit:  # A few scores move it a little, however far out they are.
        change = min(max(math.log(width / model.width), -count), count)
        width = model.width * math.exp(change * count / (count + min(model.surveyed, 30)))
    # Memory is in units, so the unit moves only when the scale is clearly another.
    unit = min(max(model.unit or width, width / 3), width * 3)
    return replace(model, width=width, unit=unit, surveyed=model.surveyed + count)


class Pooled(Policy):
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

    def survey(self, common: Common, sample: Cohort) -> Common:
        model = _rescaled(Model.of(common, self._arms), sample.scores)
        return PopulationFit(model, sample).update(model).common() if model.unit else common

    def learn(self, common: Common, cohort: Cohort) -> Floats:
        model, memory = Model.of(common, self._arms), Memory.of(cohort.memory)
        if model.unit:
            _remember(model, memory, cohort)
            for name, table in memory._asdict().items():
                cohort.memory[name].T[:] = table
        beliefs = Beliefs(model, memory, cohort.period + 1)
        sds = np.sqrt(beliefs.doubts + np.abs(model.covariance.diagonal()[model.at_means, None]))
        return self._probabilities(beliefs.expected + OPTIMISM * sds, sds).T

    def merits(self, common: Common, memory: Columns) -> Floats:
        model, tables = Model.of(common, self._arms), Memory.of(memory)
        expected = Beliefs(model, tables, tables.tried_in.max(axis=0)).expected
        sds = (expected - model.centre) / model.scatter
        bent = sds * (1 + 0.2 * sds * sds)  # With the next line, within 0.01 of the normal distribution.
        shares: Floats = 0.5 + 0.5 * bent / np.sqrt(bent * bent + math.pi / 2)
        return shares.T

    def staying(self) -> Floats:
        return self._probabilities(np.eye(self._arms), np.array(1e-9)).T

    def _probabilities(self, hopes: Floats, sds: Floats) -> Floats:
        """Gives each arm the lower bound, and shares out the rest, up to the upper bound."""
        low, high = self.experiment.bounds
        spare, room = max(1 - self._arms * low, 0), high - low
        extra = spare * _shares(hopes, sds)
        if spare > room + 1e-12:
            full = np.zeros(hopes.shape, bool)
            for _ in range(self._arms - 1):  # The arms with room compete afresh for what is left.
                full |= extra > room + 1e-12
                left = np.maximum(spare - room * full.sum(axis=0), 0)
                extra = np.where(full, room, left * _shares(np.where(full, -np.inf, hopes), sds))
        return low + extra


def _shares(hopes: Floats, sds: Floats) -> Floats:
    odds: Floats = 1 / (1 + (hopes.max(axis=0) - hopes) * (SHARPNESS / 16) / sds)
    for _ in range(4):  # The 16th power stands in for an exponential.
        odds *= odds
    return odds / _total(odds)


def _remember(model: Model, memory: Memory, cohort: Cohort) -> None:
    """Adds each score to the mean of the arm that it came from."""
    beliefs, cells = Beliefs(model, memory, cohort.period), _cells(cohort.arms)
    predicted, variances = beliefs.predict(cells)
    errors = model.in_units(cohort.scores) - model.parameters[LEVEL] - predicted
    errors, believed = model.tamed(errors, variances)
    own = predicted + errors - model.means.take(cohort.arms)
    weight, mean = beliefs.precisions.take(cells) * beliefs.noise + 1, memory.mean.take(cells)
    memory.mean.put(cells, mean + (own - mean) / weight)
    # A surprise is a slip or a real change. Trusting the mean less lets the next responses tell which.
    memory.weight.put(cells, weight * np.maximum(believed, 0.5))
    memory.tried_in.put(cells, cohort.period)


POLICY = Pooled
