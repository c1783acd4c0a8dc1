"""Applies a chunk of events to one experiment: who enters it, and what each event counts as."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from stream_rita.core.arrays import Ints, Mask, grouped, starts_of
from stream_rita.core.events.admission import Admission
from stream_rita.core.events.crediting import credit, watch
from stream_rita.core.events.decoding import (
    ABSENT,
    INVALID,
    NO_ARM,
    REPEAT,
    UNKNOWN_ARM,
    VALID,
    Events,
    Values,
)
from stream_rita.core.experiment.part import ExperimentPart
from stream_rita.core.formats.outputs import Decisions
from stream_rita.core.state.counts import plus
from stream_rita.core.state.gate import CAUSES, INSIDE, OVERRIDDEN, UNEXPOSED, Attributes, decoded_attributes
from stream_rita.core.state.index import NO_ROW
from stream_rita.core.state.members import NO_SLOT, Group, guardrail_prefixes


class SortedEvents:
    """Holds a chunk's events in the order of their rows, and each individual's in log order.

    Every experiment then walks its columns forward, which misses the cache far less than log order does.
    An event that `admission` gives no row is blank.
    """

    def __init__(self, events: Events, admission: Admission) -> None:
        self.admission, self.positions = admission, grouped(admission.rows)
        order = self.positions
        self.rows, self.times_s = admission.rows.take(order), events.times_s.take(order)
        self.values = {
            name: Values(statuses.take(order), numbers.take(order))
            for name, (statuses, numbers) in events.values.items()
        }
        self.arms = {name: arms.take(order) for name, arms in events.arms.items()}
        rowless = slice(int(self.rows.searchsorted(0)))
        for values in self.values.values():
            values.statuses[rowless] = ABSENT
        for arms in self.arms.values():
            arms[rowless] = NO_ARM
        self.enrolls: Mask | None = None
        if events.enrolls:
            self.enrolls = np.isin(order, list(events.enrolls), kind="table") & (self.rows != NO_ROW)


def take_events(part: ExperimentPart, events: SortedEvents) -> list[Decisions]:
    lifecycle, experiment, state = part.lifecycle, part.experiment, part.state
    part.follow_attributes(events.admission.described)
    own, arms = events.values.get(experiment.metric), events.arms.get(experiment.name)
    watched = {
        prefix: events.values[name]
        for name, prefix in guardrail_prefixes(lifecycle).items()
        if name in events.values
    }
    any_event_enters = experiment.enroll == "outcome"
    enrolls = events.enrolls if any_event_enters else None
    if own is None and arms is None and enrolls is None and not watched:
        return []

    # An event's fate follows the experiment's own metric, or else the first guardrail that it has.
    statuses = own.statuses if own else np.zeros(len(events.rows), np.uint8)
    entering = (statuses == VALID) & any_event_enters
    for values in watched.values():
        statuses = np.where(statuses == ABSENT, values.statuses, statuses)
    left, rejected = statuses != ABSENT, statuses == INVALID  # `left` is what has no fate yet.
    if enrolls is not None:
        left |= enrolls
        entering |= enrolls
    if arms is not None:
        left |= arms != NO_ARM
        entering |= (arms >= 0) & (statuses != REPEAT)
        rejected |= arms == UNKNOWN_ARM
    off = lifecycle.while_off(events.times_s)
    fates = {"rejected": _take_out(left, rejected), "off": _take_out(left, off)}

    slots, causes, decisions = _enter(part, events, entering & left)
    if (outside := left & (slots == NO_SLOT)).any():
        fates["outside"] = _take_out(left, outside)
        counts = np.bincount(causes[outside], minlength=len(CAUSES)).tolist()
        state.outside = plus(state.outside, dict(zip(CAUSES, counts, strict=True)))
        if arms is not None:
            unexpected = outside & (arms >= 0) & (arms != lifecycle.default_arm) & (causes != OVERRIDDEN)
            state.misexposed += int(np.count_nonzero(unexpected & (statuses != REPEAT)))
    fates["repeat"] = _take_out(left, statuses == REPEAT)

    if own:
        at = _where(left & (own.statuses == VALID))
        named = None if arms is None else arms[at]
        fates["wrong_arm"], fates["late"] = credit(
            part.members, lifecycle, slots[at], own.numbers[at], events.times_s[at], named
        )
    for prefix, values in watched.items():  # A bad or repeated value of another metric costs them nothing.
        counted = (values.statuses == VALID) & (slots != NO_SLOT) & np.logical_not(off)
        at = _where(counted if arms is None else counted & (arms != UNKNOWN_ARM))
        watch(part.members, lifecycle, prefix, slots[at], values.numbers[at], events.times_s[at])
    fates["applied"] = int(np.count_nonzero(left)) - fates.get("wrong_arm", 0) - fates.get("late", 0)
    state.events = plus(state.events, fates)
    return decisions


def _take_out(left: Mask, some: Mask | bool) -> int:
    """Clears `some` events from the mask `left`, and returns how many were in it."""
    if some is False or not (count := int(np.count_nonzero(left & some))):
        return 0
    left &= np.logical_not(some)
    return count


def _where(mask: Mask) -> slice | Ints:
    return slice(None) if mask.all() else np.flatnonzero(mask)


def _enter(part: ExperimentPart, events: SortedEvents, entering: Mask) -> tuple[Ints, Ints, list[Decisions]]:
    """Lets in those whom the gate allows.

    Returns each event's slot, and why it has none where it does not.
    """
    members, rows, decisions = part.members, events.rows, []
    slots, causes = members.slots_of(rows), np.full(len(rows), UNEXPOSED, np.uint8)
    if len(asking := np.flatnonzero(entering & (slots == NO_SLOT))):

        def attributes_of(places: Ints, some: Ints) -> Sequence[Attributes]:
            return list(
                map(decoded_attributes, events.admission.attributes_at(events.positions[places[some]]))
            )

        individuals = members.population["individual"][rows[asking]]
        causes[asking] = part.gate.causes(
            np.zeros(len(asking), np.intp), individuals, partial(attributes_of, asking)
        )
        inside = asking[causes[asking] == INSIDE]
        if len(entries := inside[starts_of(rows[inside])]):
            entries = entries[np.argsort(events.positions[entries])]  # They get their slots in log order.
            first_new_slot = members.size
            decisions.append(part.enter(rows[entries], partial(attributes_of, entries)))
            slots = members.slots_of(rows)
            new = np.flatnonzero(slots >= first_new_slot)
            slots[new[new < entries[slots[new] - first_new_slot]]] = NO_SLOT  # They were still outside then.
    if part.state.outsiders:
        overridden = (slots != NO_SLOT) & (members["group"].take(slots) == Group.outsider)
        slots[overridden], causes[overridden] = NO_SLOT, OVERRIDDEN
    return slots, causes, decisions
