"""Adds outcomes to their individuals' open period."""

import numpy as np

from stream_rita.core.arrays import Columns, Floats, Ints, grouped, starts_of
from stream_rita.core.events.decoding import NO_ARM
from stream_rita.core.events.timeline import Timeline
from stream_rita.core.state.population import Population

_OPEN_PERIOD = ("total", "count", "uncredited_total", "uncredited_count")


def credit(
    population: Population, timeline: Timeline, rows: Ints, values: Floats, times_s: Floats, arms: Ints | None
) -> tuple[int, int]:
    """Takes valid outcomes in log order, and returns how many named the wrong arm and how many were late."""
    uncredited = late = times_s < population["switched_at_s"].take(rows)
    if arms is not None:
        late = late & (arms == NO_ARM)
        uncredited = late | ((arms != NO_ARM) & (arms != population["arm"].take(rows)))
    late_count, uncredited_count = int(np.count_nonzero(late)), int(np.count_nonzero(uncredited))

    seen = rows
    if timeline.experiment.measure == "level":
        positions, values = _level_changes(population, timeline.discarded, rows, values, times_s)
        rows, uncredited = rows[positions], uncredited[positions]
    if uncredited_count:
        _add(population, "uncredited_", rows[uncredited], values[uncredited])
        rows, values = rows[~uncredited], values[~uncredited]
    _add(population, "", rows, values)
    population["last_period"][seen] = timeline.period
    population["changed"][seen] = True
    return uncredited_count - late_count, late_count


def _add(population: Population, prefix: str, rows: Ints, values: Floats) -> None:
    # `add.at` goes one by one in log order, so where a batch ends cannot change a sum's last bit.
    np.add.at(population[prefix + "total"], rows, values)
    np.add.at(population[prefix + "count"], rows, np.uint32(1))


def _level_changes(
    population: Population, discarded: int, rows: Ints, values: Floats, times_s: Floats
) -> tuple[Ints, Floats]:
    """Moves each level, and returns the positions that changed one, with the size of each change."""
    positions = grouped(rows)
    rows, times_s = rows[positions], times_s[positions]
    has_baseline = population["last_period"][rows] > discarded

    # Complex numbers order by real part first, so this running maximum starts again at each row.
    newest = np.maximum.accumulate(rows + 1j * times_s).imag
    fresh = (times_s >= newest) & (~has_baseline | (times_s >= population["level_at_s"][rows]))
    positions, rows, times_s, has_baseline = (
        positions[fresh],
        rows[fresh],
        times_s[fresh],
        has_baseline[fresh],
    )

    values, first = values[positions], starts_of(rows)
    changes = values - np.where(first, population["level"][rows], np.roll(values, 1))
    last = np.roll(first, -1)
    population.scatter({"level": values[last], "level_at_s": times_s[last]}, rows[last])
    counted = has_baseline | ~first
    return positions[counted], changes[counted]


def drop_responses(population: Population, rows: Ints) -> None:
    """Keeps these rows' open outcomes from the policy, though not from their lifetime totals."""
    for name in ("total", "count"):
        population["uncredited_" + name][rows] += population[name][rows]
        population[name][rows] = 0


def open_totals(population: Population, rows: Ints) -> Columns:
    """What these rows have brought in the open period, as `.history` keeps it."""
    return population.gather(("serial", *_OPEN_PERIOD), rows)


def add_to_lifetime(population: Population, rows: Ints, totals: Columns) -> None:
    population["lifetime_total"][rows] += totals["total"] + totals["uncredited_total"]
    population["lifetime_count"][rows] += totals["count"] + totals["uncredited_count"]
    population["lifetime_uncredited"][rows] += totals["uncredited_count"]
    population["changed"][rows] = True


def empty_open_period(population: Population, rows: Ints) -> None:
    for name in _OPEN_PERIOD:
        population[name][rows] = 0
    population["changed"][rows] = True
