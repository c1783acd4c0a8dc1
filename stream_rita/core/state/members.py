"""The members of one experiment on one shard: those who entered it, with a slot each in numpy columns."""

from collections.abc import Mapping
from enum import IntEnum
from typing import Any
from weakref import WeakSet

import numpy as np

from stream_rita.core import draws
from stream_rita.core.arrays import Array, Ints, grown
from stream_rita.core.events.lifecycle import Lifecycle
from stream_rita.core.policies import load_policy
from stream_rita.core.policies.context import CODES
from stream_rita.core.settings import Metric
from stream_rita.core.state.frozen import FrozenRows
from stream_rita.core.state.population import Population
from stream_rita.core.state.rows import Rows

NO_SLOT = -1
Layout = np.dtype[np.void]
# The columns in which an event can change someone who is already a member, after any guardrail's prefix.
_CHANGED_BY_EVENTS = {
    *("total", "count", "uncredited_total", "uncredited_count", "last_period", "level", "level_at_s", CODES)
}


class Reason(IntEnum):
    """Why an individual is on their arm. The numbers are stored format."""

    enrolled = 0
    policy = 1
    caliper = 2
    unranked = 3
    holdout = 4
    paused = 5
    discarded = 6
    override = 7
    released = 8
    ended = 9
    off = 10
    redrawn = 11
    outside = 12


class Group(IntEnum):
    """The group that a member is in for comparisons. The numbers are stored format."""

    policy = 0
    holdout = 1
    former_holdout = 2  # Their arm was removed. The policy serves them, but they were not drawn for it.
    outsider = 3  # They have a slot only to hold an override, and are in no figure.


def guardrail_prefixes(lifecycle: Lifecycle) -> dict[str, str]:
    """What the names of each guardrail's columns begin with."""
    return {metric: f"{metric}:" for metric in lifecycle.experiment.guardrails}


def member_layout(lifecycle: Lifecycle, metrics: Mapping[str, Metric]) -> Layout:
    """What is stored of one member."""

    def of_metric(metric: str, prefix: str) -> list[tuple[Any, ...]]:
        level = [("level", "<f8"), ("level_at_s", "<f8")] if metrics[metric].measure == "level" else []
        columns = [
            ("total", "<f8"),  # These two are the open period's.
            ("count", "<u4"),
            ("lifetime_total", "<f8"),  # These two are of closed periods, credited or not.
            ("lifetime_count", "<u4"),
            ("last_period", "<u4"),  # The last period with a valid outcome, or 0.
            *level,  # The level is NaN while a new baseline is due.
        ]
        return [(prefix + name, kind) for name, kind in columns]

    return np.dtype(
        [
            # How they entered.
            ("group", "u1"),
            ("first_arm", "u1"),
            ("first_period", "<u4"),
            *([("removed_arms", "<u4")] if lifecycle.removed_arms else []),  # Those gone by then.
            # The current decision.
            ("arm", "u1"),
            ("reason", "u1"),
            ("period", "<u4"),
            ("ppm", "<u4", len(lifecycle.offers)),
            ("switched_at_s", "<f8"),
            # What led to it. NaN where there was no response or no rank.
            ("previous_arm", "u1"),
            ("response", "<f8"),
            ("rank", "<f4"),
            *of_metric(lifecycle.experiment.metric, ""),
            ("uncredited_total", "<f8"),
            ("uncredited_count", "<u4"),
            ("lifetime_uncredited", "<u4"),
            *load_policy(lifecycle.experiment).columns(),
            *(column for each in guardrail_prefixes(lifecycle).items() for column in of_metric(*each)),
        ]
    )


class Members(Rows):
    """Holds the columns of `layout`, each member's `seed` and population `row`, and each row's slot."""

    def __init__(self, population: Population, salt: str, layout: Layout) -> None:
        super().__init__({"row": np.zeros(0, np.uint32), "seed": np.zeros(0, np.uint64)})
        self.population, self._salt = population, salt
        # Each row's slot plus one. So zero means no slot, and untouched zeros take no memory.
        self._slots = np.zeros(0, np.int32)
        self.layout: Layout = np.dtype([])
        self._frozen = WeakSet[FrozenRows]()
        self.lay_out(layout, {})

    def lay_out(self, layout: Layout, replaced: Mapping[str, Array]) -> None:
        """Changes to this layout.

        A column keeps its values unless it is `replaced`, and a new one is zeros.
        """
        old, room = self._columns, len(self["row"])
        self._columns = {"row": old["row"], "seed": old["seed"]}
        for name in layout.names or ():
            stays = name in old and name not in replaced
            self._columns[name] = old[name] if stays else np.zeros(room, layout[name])
            if name in replaced:
                self[name][: self.size] = replaced[name]
        self.layout = layout
        self.touch(self.everyone)

    def slots_of(self, rows: Ints) -> Ints:
        """NO_SLOT for those who are not members, and for NO_ROW."""
        if not self.size:
            return np.full(len(rows), NO_SLOT)
        self._reach_everyone()
        slots: Ints = np.subtract(self._slots.take(rows), 1, dtype=np.intp)  # Indexing needs this type.
        return slots

    def extend(self, rows: Ints, seeds: Array | None = None) -> Ints:
        """Adds blank slots at the end. Pass the individuals' seeds if they are already known."""
        added = self._add_rows(len(rows))
        if seeds is None:
            seeds = draws.seeds_of(self._salt, self.population["individual"][rows].tolist())
        self["row"][added], self["seed"][added], slots = rows, seeds, np.arange(added.start, added.stop)
        self._reach_everyone()
        self._slots[rows] = slots + 1
        return slots

    def remove(self, slots: Ints) -> None:
        """Frees these slots by moving the last ones into their places."""
        holes, movers = self._moves(slots)
        self.before_change(np.concatenate((slots, movers)))
        self.touch(slots)
        self._slots[self["row"][slots]] = 0
        self._move(holes, movers, self.size - len(slots))
        self._slots[self["row"][holes]] = holes + 1

    def follow(self, holes: Ints, movers: Ints) -> None:
        """Takes note that the population has moved these rows. Call `slots_of` before it does."""
        if self.size:
            self._slots[holes], self._slots[movers] = self._slots[movers], 0
            slots = self._slots[holes] - 1
            self["row"][slots[slots != NO_SLOT]] = holes[slots != NO_SLOT]

    def frozen(self, slots: Ints) -> FrozenRows:
        """The stored columns of these members, which stay as they are now."""
        columns = {name: self[name] for name in self.layout.names or ()}
        changing = [name for name in columns if name.rpartition(":")[2] in _CHANGED_BY_EVENTS]
        self._frozen.add(frozen := FrozenRows(columns, changing, slots))
        return frozen

    def before_change(self, slots: Ints | None = None) -> None:
        """Call it before a command changes these members, or any of them."""
        for frozen in self._frozen:
            frozen.save(slots)

    def touch(self, slots: Ints) -> None:
        """Marks these members for the next checkpoint."""
        self.population["changed"][self["row"].take(slots)] = True

    def individuals(self, slots: Ints) -> Array:
        return self.population["individual"].take(self["row"].take(slots))

    def serials(self, slots: Ints) -> Array:
        return self.population["serial"].take(self["row"].take(slots))

    def _reach_everyone(self) -> None:
        self._slots = grown(self._slots, self.population.size + 1)  # The last place stays zero, for NO_ROW.
