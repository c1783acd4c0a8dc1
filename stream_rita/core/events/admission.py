"""Finds the row for each event of a chunk, and follows enrolments, forgets and attributes in log order."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import lru_cache

import msgspec
import numpy as np

from stream_rita.core.arrays import Ints
from stream_rita.core.events import fields
from stream_rita.core.events.decoding import Events, packed_attributes
from stream_rita.core.events.fields import Problem, Refused
from stream_rita.core.state.index import NO_ROW
from stream_rita.core.state.population import Population

Owns = Callable[[str], bool]  # Whether an individual belongs to this shard.
_WRONG_PARTITION = Problem(
    "wrong_partition",
    "this partition belongs to another shard; key each record by its individual and use Java's "
    "partitioner (in librdkafka, partitioner=murmur2_random)",
)


@dataclass
class Admission:
    """What a chunk of events does to the population, which all experiments share."""

    population: Population
    rows: Ints  # NO_ROW for a forget, for an event that is rejected whole, and for someone forgotten.
    newcomers: list[str] = field(default_factory=list)  # In the order of the rows that they are to get.
    leavers: list[int] = field(default_factory=list)  # Rows to remove once the chunk is credited.
    dropped: int = 0  # How many events came from forgotten individuals.
    # For each row whose attributes changed: from which positions on it had which.
    described: dict[int, tuple[list[int], list[bytes]]] = field(default_factory=dict)

    def attributes_at(self, positions: Ints) -> list[bytes]:
        """Each event's own attributes, on top of those that were stored when it came."""

        def at(position: int, row: int) -> bytes:
            if row not in self.described:
                return self.population.attributes.get(row, b"")
            starts, versions = self.described[row]
            return versions[bisect_right(starts, position) - 1]

        return list(map(at, positions.tolist(), self.rows[positions].tolist()))


def admit(population: Population, events: Events, owns: Owns | None) -> Admission:
    """Adds to `events.problems` the newcomers that do not belong on this shard."""
    names, moved = events.individuals, dict[str, int]()  # The rows that this chunk has given and taken.
    admission = Admission(population, population.find(names))

    # Nearly all events come from known individuals. Only the others are settled one by one.
    unsettled = admission.rows == NO_ROW
    if events.forgets:
        leaving = {names[position] for position in events.forgets}
        unsettled |= np.fromiter(map(leaving.__contains__, names), bool, len(names))
    unsettled[list(events.problems)] = False
    positions = np.flatnonzero(unsettled)

    def settle(position: int, found: int) -> int:
        name = names[position]
        row = moved.get(name, found)
        if row == NO_ROW and (owns or len(name) > fields.NAME_LIMIT) and (problem := _problem_of(name, owns)):
            events.problems[position] = problem
            return NO_ROW
        if position in events.forgets:
            population.bury(name, int(events.timestamps_ms[position]))
            if row != NO_ROW:
                admission.leavers.append(row)
                moved[name] = NO_ROW
            return NO_ROW
        if row == NO_ROW:
            enrolled_at_ms = int(events.timestamps_ms[position]) if events.enrolls.get(position) else None
            if not population.may_enter(name, enrolled_at_ms):
                admission.dropped += 1
                return NO_ROW
            row = moved[name] = population.size + len(admission.newcomers)
            admission.newcomers.append(name)
        return row

    admission.rows[positions] = list(map(settle, positions.tolist(), admission.rows[positions].tolist()))
    admission.rows[list(events.problems)] = NO_ROW
    _describe(admission, events)
    return admission


def _problem_of(newcomer: str, owns: Owns | None) -> Problem | None:
    try:
        fields.individual_of(newcomer)
    except Refused as refused:
        return refused.problem
    return _WRONG_PARTITION if owns and not owns(newcomer) else None


def _describe(admission: Admission, events: Events) -> None:
    """A plain enrolment replaces an individual's attributes, and any other event merges its own by key."""
    stored, rows = admission.population.attributes, admission.rows[list(events.attributes)].tolist()
    for (position, given), row in zip(events.attributes.items(), rows, strict=True):
        if row == NO_ROW or given == (before := stored.get(row, b"")):
            continue
        after = _merged(before, given) if before and not events.enrolls.get(position) else given
        if isinstance(after, Problem):  # Together they are past a limit, so this event's own stand alone.
            after = given
        if after != before:
            starts, versions = admission.described.setdefault(row, ([0], [before]))
            starts.append(position)
            versions.append(after)
            stored[row] = after


@lru_cache(maxsize=4096)
def _merged(stored: bytes, given: bytes) -> bytes | Problem:
    return packed_attributes(msgspec.json.encode(msgspec.json.decode(stored) | msgspec.json.decode(given)))
