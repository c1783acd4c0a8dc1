"""What overrides, the end, the kill switch and a change of settings do to an experiment's members."""

from collections.abc import Mapping

import numpy as np

from stream_rita.core import draws
from stream_rita.core.arrays import Ints
from stream_rita.core.events.crediting import drop_responses
from stream_rita.core.events.lifecycle import Lifecycle
from stream_rita.core.experiment.part import ExperimentPart
from stream_rita.core.formats.history import History
from stream_rita.core.formats.outputs import Decisions
from stream_rita.core.policies.context import CODES
from stream_rita.core.settings import BEST, Metric
from stream_rita.core.state.gate import INSIDE, Attributes, decoded_attributes, final_arm
from stream_rita.core.state.members import NO_SLOT, Group, Reason, guardrail_prefixes


def follow(
    part: ExperimentPart, lifecycle: Lifecycle, metrics: Mapping[str, Metric], time_s: float
) -> list[Decisions]:
    """Changes the members as the experiment's new lifecycle requires."""
    before = part.lifecycle
    part.lay_out(lifecycle, metrics)
    decisions = _redraw(part, time_s) if set(before.offered) - set(lifecycle.offered) else []
    if lifecycle.is_off and (not before.is_off or before.default_arm != lifecycle.default_arm):
        drop_responses(part.members, part.members.where("last_period", lifecycle.period))
        for slots in _by_kind(part, part.members.everyone):
            were_on = before.default_arm if before.is_off else part.members["arm"][slots]
            switched = np.full(len(slots), lifecycle.default_arm) != were_on
            decisions.append(part.announce_default(slots, Reason.off, switched))
    elif before.is_off and not lifecycle.is_off:
        decisions += _switch_on(part, time_s)
    return decisions


def _by_kind(part: ExperimentPart, slots: Ints) -> list[Ints]:
    """Splits slots into those who entered and the outsiders, whose decisions stay out of the history."""
    outsiders = part.members["group"][slots] == Group.outsider
    return [some for some in (slots[~outsiders], slots[outsiders]) if len(some)]


def _switch_on(part: ExperimentPart, time_s: float) -> list[Decisions]:
    """Publishes everyone's current decision again, with the probability that it had."""
    members, decisions = part.members, []
    for prefix in ("", *guardrail_prefixes(part.lifecycle).values()):
        if prefix + "level" in members:
            members[prefix + "level"][: members.size] = np.nan
    members["switched_at_s"][: members.size] = time_s
    members["period"][: members.size] = part.lifecycle.period
    members.touch(members.everyone)
    for slots in _by_kind(part, members.everyone):
        arms, ppm, reasons = members.gather(("arm", "ppm", "reason"), slots).values()
        decisions.append(part.announce(slots, arms, ppm, reasons, arms != part.lifecycle.default_arm))
    return decisions


def _redraw(part: ExperimentPart, time_s: float) -> list[Decisions]:
    """Draws again, with equal probabilities, for whoever is on an arm that was removed."""
    members, offered, decisions = part.members, np.array(part.lifecycle.offered, np.uint8), []
    groups = members["group"][: members.size]
    lost_first_arm = ~np.isin(members["first_arm"][: members.size], offered)
    groups[lost_first_arm & (groups == Group.holdout)] = Group.former_holdout
    for slots in _by_kind(part, np.flatnonzero(~np.isin(members["arm"][: members.size], offered))):
        if members["group"][slots[0]] == Group.outsider:
            decisions.append(_let_go(part, slots))
            continue
        drop_responses(members, slots)
        # Someone who was only overridden onto the arm goes back to their own, if they are in the holdout.
        held_out = members["group"][slots] == Group.holdout
        if held_out.any():
            decisions.append(_back_to_holdout(part, slots[held_out], time_s))
        slots = slots[~held_out]
        ppm = draws.even_ppm(len(slots), len(offered))
        draw = draws.REMOVAL_DRAW + len(part.lifecycle.offers) - len(offered)
        arms = offered[draws.draw_arms(members["seed"][slots], draw, ppm)]
        decisions.append(
            part.assign(slots, arms, part.by_id(ppm), np.full(len(slots), Reason.redrawn, np.uint8), time_s)
        )
    return decisions


def override(part: ExperimentPart, row: int, arm: str, time_s: float) -> list[Decisions]:
    members, rows, decisions = part.members, np.array([row]), []
    arms = np.array([part.lifecycle.arm_names.index(arm)], np.uint8)
    if members.slots_of(rows)[0] == NO_SLOT:
        attributes = [decoded_attributes(members.population.attributes.get(row, b""))]
        if _would_enter(part, row, attributes):
            decisions.append(part.enter(rows, lambda _: attributes))
        else:
            members.scatter(
                {"group": np.array(Group.outsider), "arm": np.array(part.lifecycle.default_arm)},
                members.extend(rows),
            )
            part.follow_attributes(rows)
            part.state.outsiders += 1
    slots = members.slots_of(rows)
    drop_responses(members, slots)
    return [*decisions, part.put(slots, arms, Reason.override, time_s)]


def _would_enter(part: ExperimentPart, row: int, attributes: list[Attributes]) -> bool:
    """With `enroll = "outcome"`, an override enters anyone whom an outcome would."""
    if part.experiment.enroll != "outcome" or part.lifecycle.is_off:
        return False
    population = part.members.population
    causes = part.gate.causes(np.zeros(1, np.intp), population["individual"][[row]], lambda _: attributes)
    return bool(causes[0] == INSIDE)


def clear_override(part: ExperimentPart, row: int, time_s: float) -> list[Decisions]:
    """Gives someone the arm that they would have had without their override, where there is one."""
    members, slots = part.members, part.members.slots_of(np.array([row]))
    if slots[0] == NO_SLOT or members["reason"][slots[0]] != Reason.override:
        return []
    if (group := members["group"][slots[0]]) == Group.outsider:
        return [_let_go(part, slots)]
    drop_responses(members, slots)
    if part.lifecycle.ended is not None:
        return [part.put(slots, _final_arms(part, slots), Reason.ended, time_s)]
    if group == Group.holdout:
        return [_back_to_holdout(part, slots, time_s)]
    return [part.put(slots, members["arm"][slots], Reason.released, time_s)]


def _let_go(part: ExperimentPart, outsiders: Ints) -> Decisions:
    """Gives these outsiders the default arm again, and frees the slots that held their overrides."""
    switched = (part.members["arm"][outsiders] != part.lifecycle.default_arm) & (not part.lifecycle.is_off)
    decisions = part.announce_default(outsiders, Reason.outside, switched)
    part.remove(outsiders)
    return decisions


def _back_to_holdout(part: ExperimentPart, slots: Ints, time_s: float) -> Decisions:
    """Puts them on their first arm, with equal probabilities for the arms on offer when they entered."""
    members, offers = part.members, part.lifecycle.offers
    offered = members["first_period"][slots, None] >= np.array([offer.first_period for offer in offers])
    if part.lifecycle.removed_arms:  # An arm is removed in mid-period, so the period is not enough.
        offered &= members["removed_arms"][slots, None] >> np.arange(len(offers)) & 1 == 0
    ppm = np.zeros(offered.shape, np.uint32)
    for ids in np.unique(offered, axis=0):
        ppm[np.ix_((offered == ids).all(axis=1), ids)] = draws.even_ppm(1, int(ids.sum()))
    reasons = np.full(len(slots), Reason.holdout, np.uint8)
    return part.assign(slots, members["first_arm"][slots], ppm, reasons, time_s)


def end(part: ExperimentPart, time_s: float) -> list[Decisions | History]:
    members, history = part.members, []
    if part.state.ended_in is None:
        # Lifetime totals stop here, for the overridden too. Their open response is still published later.
        part.state.ended_in = part.lifecycle.period
        history = list(part.settle(part.lifecycle.period, "ending", kept=True))
    slots = np.flatnonzero(members["reason"][: members.size] != Reason.override)
    drop_responses(members, slots)
    return [*history, part.put(slots, _final_arms(part, slots), Reason.ended, time_s)]


def _final_arms(part: ExperimentPart, slots: Ints) -> Ints:
    usual, offered = final_arm(part.lifecycle, part.state.favourite), part.lifecycle.offered
    if part.lifecycle.ended != BEST or usual is None:
        return np.full(len(slots), usual, np.uint8)
    merits = part.policy.merits(part.state.common, part.members.gather(part.policy.memory_fields, slots))
    best = np.array(offered, np.uint8)[merits.argmax(axis=1)]
    return np.where(merits[:, offered.index(usual)] >= merits.max(axis=1), np.uint8(usual), best)


def retire(part: ExperimentPart) -> History:
    """Copies a removed experiment's members for its report, and marks their records for rewriting."""
    members, slots = part.members, part.entered
    members.touch(members.everyone)
    columns = {"serial": members.serials(slots)} | members.gather(members.layout.names or (), slots)
    columns.pop(CODES, None)  # The history never expires, and an attribute may identify someone.
    return History.of_members(part.lifecycle.name, part.lifecycle.period, columns)
