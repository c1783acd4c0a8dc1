"""Adds outcomes to the open period of an experiment's members.

A guardrail's columns are named like the metric's own, after a prefix.
"""

import numpy as np

from stream_rita.core.arrays import Columns, Floats, Ints, grouped, starts_of
from stream_rita.core.events.decoding import NO_ARM
from stream_rita.core.events.lifecycle import Lifecycle
from stream_rita.core.state.members import Members

_OPEN_PERIOD = ("total", "count", "uncredited_total", "uncredited_count")


def credit(
    members: Members, lifecycle: Lifecycle, slots: Ints, values: Floats, times_s: Floats, arms: Ints | None
) -> tuple[int, int]:
    """Takes each member's valid outcomes in log order. Counts those with the wrong arm, and the late ones."""
    uncredited = late = times_s < members["switched_at_s"].take(slots)
    if arms is not None:
        late = late & (arms == NO_ARM)
        uncredited = late | ((arms != NO_ARM) & (arms != members["arm"].take(slots)))
    late_count, uncredited_count = int(np.count_nonzero(late)), int(np.count_nonzero(uncredited))

    seen = slots
    if "level" in members:
        positions, values = _level_changes(members, "", lifecycle, slots, values, times_s)
        slots, uncredited = slots[positions], uncredited[positions]
    if uncredited_count:
        _add(members, "uncredited_", slots[uncredited], values[uncredited])
        slots, values = slots[~uncredited], values[~uncredited]
    _add(members, "", slots, values)
    members["last_period"][seen] = lifecycle.period
    return uncredited_count - late_count, late_count


def watch(
    members: Members, lifecycle: Lifecycle, prefix: str, slots: Ints, values: Floats, times_s: Floats
) -> None:
    """Takes a guardrail's valid outcomes. No policy learns from them, so they count under any arm."""
    seen = slots
    if prefix + "level" in members:
        positions, values = _level_changes(members, prefix, lifecycle, slots, values, times_s)
        slots = slots[positions]
    _add(members, prefix, slots, values)
    members[prefix + "last_period"][seen] = lifecycle.period


def _add(members: Members, prefix: str, slots: Ints, values: Floats) -> None:
    # `add.at` goes one by one in log order, so where a chunk ends cannot change a sum's last bit.
    np.add.at(members[prefix + "total"], slots, values)
    np.add.at(members[prefix + "count"], slots, np.uint32(1))


def _level_changes(
    members: Members, prefix: str, lifecycle: Lifecycle, slots: Ints, values: Floats, times_s: Floats
) -> tuple[Ints, Floats]:
    """Moves each level, and returns the positions that changed one, with the size of each change."""
    levels, levels_at_s, positions = members[prefix + "level"], members[prefix + "level_at_s"], grouped(slots)
    slots, times_s = slots[positions], times_s[positions]
    has_baseline = (members[prefix + "last_period"][slots] > lifecycle.discarded) & ~np.isnan(levels[slots])

    # Complex numbers order by real part first, so this running maximum starts again at each member.
    newest = np.maximum.accumulate(slots + 1j * times_s).imag
    fresh = (times_s >= newest) & (~has_baseline | (times_s >= levels_at_s[slots]))
    if lifecycle.on_s is not None:  # A baseline from before `on` would count what was gained while off.
        fresh &= times_s >= lifecycle.on_s
        levels[slots[~has_baseline]] = np.nan
    positions, slots = positions[fresh], slots[fresh]
    times_s, has_baseline = times_s[fresh], has_baseline[fresh]

    values, first = values[positions], starts_of(slots)
    changes = values - np.where(first, levels[slots], np.roll(values, 1))
    last = np.roll(first, -1)
    levels[slots[last]], levels_at_s[slots[last]] = values[last], times_s[last]
    counted = has_baseline | ~first
    return positions[counted], changes[counted]


def drop_responses(members: Members, slots: Ints) -> None:
    """Keeps these members' open outcomes from the policy, though not from their lifetime totals."""
    for name in ("total", "count"):
        members["uncredited_" + name][slots] += members[name][slots]
        members[name][slots] = 0
    members.touch(slots)


def open_totals(members: Members, slots: Ints, prefix: str = "") -> Columns:
    """What these members have brought in the open period, as `.history` keeps it."""
    names = [name for name in _OPEN_PERIOD if prefix + name in members]
    return {"serial": members.serials(slots)} | {name: members[prefix + name].take(slots) for name in names}


def add_to_lifetime(members: Members, slots: Ints, totals: Columns, prefix: str = "") -> None:
    members[prefix + "lifetime_total"][slots] += totals["total"] + totals.get("uncredited_total", 0)
    members[prefix + "lifetime_count"][slots] += totals["count"] + totals.get("uncredited_count", 0)
    if not prefix:
        members["lifetime_uncredited"][slots] += totals["uncredited_count"]
    members.touch(slots)


def empty_open_period(members: Members, slots: Ints, prefix: str = "") -> None:
    for name in _OPEN_PERIOD:
        if prefix + name in members:
            members[prefix + name][slots] = 0
    members.touch(slots)
