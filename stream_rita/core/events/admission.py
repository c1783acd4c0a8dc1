"""Finds the row for each event of a batch, following enrolments and forgets in log order."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from stream_rita.core.arrays import Ints
from stream_rita.core.events import fields
from stream_rita.core.events.decoding import Events
from stream_rita.core.events.fields import Problem, Refused
from stream_rita.core.state.index import NO_ROW
from stream_rita.core.state.population import Population

Owns = Callable[[str], bool]  # Whether an individual belongs to this shard.


@dataclass
class Admission:
    """What a batch of events does to the set of rows."""

    rows: Ints  # NO_ROW for everything but an outcome to credit.
    newcomers: list[str] = field(default_factory=list)  # In the order of the rows that they are to get.
    leavers: list[int] = field(default_factory=list)  # Rows to remove once the batch is credited.
    dropped: int = 0  # How many events came from forgotten individuals.
    described: list[int] = field(default_factory=list)  # Rows with new attributes.


def admit(population: Population, events: Events, timestamps_ms: Ints, owns: Owns | None) -> Admission:
    """Adds to `events.problems` the newcomers that do not belong on this shard."""
    names, moved = events.individuals, dict[str, int]()  # The rows that this batch has given and taken.
    admission = Admission(population.find(names))

    # Nearly all events are outcomes of known individuals. Only the others are settled one by one.
    unsettled = admission.rows == NO_ROW
    if events.forgets:
        leaving = {names[position] for position in events.forgets}
        unsettled |= np.fromiter(map(leaving.__contains__, names), bool, len(names))
    unsettled[list(events.enrolls)] = True
    unsettled[list(events.problems)] = False
    positions = np.flatnonzero(unsettled)

    def settle(position: int, found: int) -> int:
        name = names[position]
        row = moved.get(name, found)
        if row == NO_ROW and (owns or len(name) > fields.NAME_LIMIT):
            try:
                _check_newcomer(name, owns)
            except Refused as refused:
                events.problems[position] = refused.problem
                return NO_ROW
        if position in events.forgets:
            population.bury(name, int(timestamps_ms[position]))
            if row != NO_ROW:
                admission.leavers.append(row)
                moved[name] = NO_ROW
            return NO_ROW
        enrolling = position in events.enrolls
        if row == NO_ROW:
            if not population.may_enter(name, int(timestamps_ms[position]) if enrolling else None):
                admission.dropped += 1
                return NO_ROW
            row = moved[name] = population.size + len(admission.newcomers)
            admission.newcomers.append(name)
        if enrolling and events.enrolls[position]:
            population.attributes[row] = events.enrolls[position]
            admission.described.append(row)
        return NO_ROW if enrolling else row

    admission.rows[positions] = list(map(settle, positions.tolist(), admission.rows[positions].tolist()))
    admission.rows[list(events.problems)] = NO_ROW
    return admission


def _check_newcomer(name: str, owns: Owns | None) -> None:
    fields.individual_of(name)
    if owns and not owns(name):
        raise Refused(
            Problem(
                "wrong_partition",
                "this partition belongs to another shard; key each record by its individual and use Java's "
                "partitioner (in librdkafka, partitioner=murmur2_random)",
            )
        )
