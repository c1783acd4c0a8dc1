"""One experiment's part of a shard, and the one place where a member's current decision is set."""

from collections.abc import Collection, Iterator, Mapping

import numpy as np

from stream_rita.core import draws
from stream_rita.core.arrays import Floats, Ints, Mask, slices
from stream_rita.core.events.crediting import add_to_lifetime, empty_open_period, open_totals
from stream_rita.core.events.lifecycle import Lifecycle
from stream_rita.core.formats.history import History
from stream_rita.core.formats.outputs import Decisions, Responses
from stream_rita.core.policies import load_policy
from stream_rita.core.policies.base import Common
from stream_rita.core.policies.context import CODES, codes_of
from stream_rita.core.settings import Experiment, Metric
from stream_rita.core.state.counts import ShardState
from stream_rita.core.state.gate import AttributesOf, Gate, Learned, decoded_attributes
from stream_rita.core.state.members import NO_SLOT, Group, Members, Reason, guardrail_prefixes, member_layout
from stream_rita.core.state.population import Population

_CHUNK = 65_536


class ExperimentPart:
    """Holds an experiment's members on one shard, its counts there, and the lifecycle that they follow."""

    def __init__(self, lifecycle: Lifecycle, shard_state: ShardState, population: Population) -> None:
        self._shard_state, self.state = shard_state, shard_state.experiments[lifecycle.name]
        self.lifecycle, self.policy = lifecycle, load_policy(lifecycle.experiment)
        layout = member_layout(lifecycle, shard_state.timeline.metrics)
        self.members = Members(population, lifecycle.experiment.salt, layout)
        self._gate: tuple[Lifecycle, Common, Gate] | None = None

    @property
    def experiment(self) -> Experiment:
        return self.lifecycle.experiment

    @property
    def fates(self) -> dict[str, int]:
        return self._shard_state.fates(self.lifecycle.name)

    @property
    def gate(self) -> Gate:
        """A gate for this experiment alone, which is built again when the lifecycle changes.

        That is often enough, because it uses the favourite arm only after the end, when that is fixed.
        """
        lifecycle, common = self.lifecycle, self.state.common
        if self._gate is None or self._gate[0] is not lifecycle or self._gate[1] is not common:
            learned = {lifecycle.number: Learned(self.experiment.arms, common)}
            gate = Gate(self.members.population.salt, [lifecycle], [self.state.favourite], learned)
            self._gate = lifecycle, common, gate
        return self._gate[2]

    @property
    def entered(self) -> Ints:
        """The slots of everyone but the outsiders."""
        return np.flatnonzero(self.members["group"][: self.members.size] != Group.outsider)

    def lay_out(self, lifecycle: Lifecycle, metrics: Mapping[str, Metric]) -> None:
        """Follows a new lifecycle, with the columns that its arms, policy and guardrails need."""
        before, members = self.lifecycle, self.members
        self.lifecycle, old, new = lifecycle, before.experiment, lifecycle.experiment
        if old is new:
            return
        earlier_policy, self.policy = self.policy, load_policy(new)
        if all(getattr(old, key) == getattr(new, key) for key in ("arms", "policy", "context", "guardrails")):
            return
        layout, added = member_layout(lifecycle, metrics), len(lifecycle.offers) - len(before.offers)
        replaced = {"ppm": np.pad(members["ppm"][: members.size], ((0, 0), (0, added)))}
        if old.policy != new.policy:
            self.state.common = []
            replaced |= {name: np.zeros(members.size, layout[name]) for name in self.policy.memory_fields}
        elif old.arms != new.arms:
            sources = [old.arms.index(arm) if arm in old.arms else None for arm in new.arms]
            memory = members.gather(earlier_policy.memory_fields, members.everyone)
            self.state.common, memory = self.policy.rearranged(self.state.common, memory, sources)
            replaced |= memory
        if new.context and new.context != old.context:
            replaced[CODES] = self._codes(members["row"][: members.size])
        members.lay_out(layout, replaced)
        self.state.on_arm = self.state.on_arm + [0] * added

    def enter(self, rows: Ints, attributes_of: AttributesOf) -> Decisions:
        """Gives a slot and a first decision to these individuals, who are all new to the experiment."""
        members, individuals = self.members, self.members.population["individual"][rows]
        firsts = self.gate.firsts(np.zeros(len(rows), np.intp), individuals, attributes_of)
        slots = members.extend(rows, firsts.seeds)
        self.follow_attributes(rows)
        members.scatter({"group": firsts.held_out, "first_arm": firsts.arms, "arm": firsts.arms}, slots)
        members["first_period"][slots] = self.lifecycle.period
        if removed_arms := self.lifecycle.removed_arms:
            members["removed_arms"][slots] = removed_arms
        self._count_on_arms(firsts.arms, +1)
        return self.assign(slots, firsts.arms, firsts.ppm, firsts.reasons, time_s=0)

    def follow_attributes(self, rows: Collection[int] | Ints) -> None:
        """Brings the policy's codes up to date, for the members among these individuals."""
        if self.experiment.context and len(rows):
            slots = self.members.slots_of(np.fromiter(rows, np.int64))
            slots = slots[slots != NO_SLOT]
            self.members[CODES][slots] = self._codes(self.members["row"][slots])

    def remove(self, slots: Ints) -> None:
        outsiders = self.members["group"][slots] == Group.outsider
        self.state.outsiders -= int(np.count_nonzero(outsiders))
        self._count_on_arms(self.members["arm"][slots[~outsiders]], -1)
        self.members.remove(slots)

    def assign(
        self,
        slots: Ints,
        arms: Ints,
        ppm: Ints,
        reasons: Ints,
        time_s: float,
        previous: Responses | None = None,
    ) -> Decisions:
        """Makes these the current decisions, from the open period on, and dates any switch at `time_s`.

        The slots must be all outsiders' or none.
        """
        members, before = self.members, self.members["arm"][slots]
        switched = arms != before
        if self._have_entered(slots):
            self._count_on_arms(before[switched], -1)
            self._count_on_arms(arms[switched], +1)
        members["switched_at_s"][slots[switched]] = time_s
        members.scatter({"arm": arms, "previous_arm": before, "ppm": ppm, "reason": reasons}, slots)
        members["period"][slots] = self.lifecycle.period
        members["response"][slots] = np.nan if previous is None else previous.responses
        members["rank"][slots] = np.nan if previous is None else previous.ranks
        members.touch(slots)
        if self.lifecycle.is_off:  # They get it when the experiment is switched on again.
            return self.announce_default(slots, Reason.off, np.zeros(len(slots), bool))
        return self.announce(slots, arms, ppm, reasons, switched, previous)

    def put(self, slots: Ints, arms: Ints, reason: Reason, time_s: float) -> Decisions:
        """Assigns arms for which nothing was drawn."""
        ppm = draws.certain_ppm(arms, len(self.lifecycle.offers))
        return self.assign(slots, arms, ppm, np.full(len(slots), reason, np.uint8), time_s)

    def announce(
        self,
        slots: Ints,
        arms: Ints,
        ppm: Ints,
        reasons: Ints,
        switched: Mask,
        previous: Responses | None = None,
    ) -> Decisions:
        """Decisions to publish. It changes no member."""
        members = self.members
        self._shard_state.decisions += len(slots)
        who = members.individuals(slots), members.serials(slots), members["seed"].take(slots)
        return Decisions(
            self.lifecycle, slots, *who, arms, ppm, reasons, switched, previous, self._have_entered(slots)
        )

    def announce_default(self, slots: Ints, reason: Reason, switched: Mask) -> Decisions:
        arms = np.full(len(slots), self.lifecycle.default_arm, np.uint8)
        ppm = draws.certain_ppm(arms, len(self.lifecycle.offers))
        return self.announce(slots, arms, ppm, np.full(len(slots), reason, np.uint8), switched)

    def by_id(self, offered: Ints) -> Ints:
        """Turns probabilities with a column for each arm on offer into a column for each id."""
        ids = self.lifecycle.offered
        if ids == list(range(len(self.lifecycle.offers))):
            return offered
        ppm = np.zeros((len(offered), len(self.lifecycle.offers)), np.uint32)
        ppm[:, ids] = offered
        return ppm

    def settle(self, period: int, status: str, kept: bool, ranks: Floats | None = None) -> Iterator[History]:
        """Empties a period into the history, and into the lifetime totals if it is kept.

        `ranks` follow the slots that have a response. Without them, the period stays open for the overridden.
        """
        members = self.members
        for metric, prefix in {self.experiment.metric: "", **guardrail_prefixes(self.lifecycle)}.items():
            took_part, ranked = members.where(prefix + "last_period", period), 0
            for slots in (took_part[chunk] for chunk in slices(len(took_part), _CHUNK)):
                totals = open_totals(members, slots, prefix)
                if kept:
                    add_to_lifetime(members, slots, totals, prefix)
                if not prefix:
                    totals["rank"] = np.full(len(slots), np.nan)
                    if ranks is None:
                        slots = slots[members["reason"][slots] != Reason.override]
                    else:
                        responded = np.flatnonzero(totals["count"])
                        totals["rank"][responded] = ranks[ranked : (ranked := ranked + len(responded))]
                empty_open_period(members, slots, prefix)
                yield History.of_totals(self.lifecycle.name, period, metric, status, totals)

    def _codes(self, rows: Ints) -> Floats:
        """Decodes each different set of attributes once."""
        stored, places = self.members.population.attributes, dict[bytes, int]()
        at = [places.setdefault(stored.get(row, b""), len(places)) for row in rows.tolist()]
        return codes_of(self.experiment.context or (), map(decoded_attributes, places))[at]

    def _have_entered(self, slots: Ints) -> bool:
        return not len(slots) or bool(self.members["group"][slots[0]] != Group.outsider)

    def _count_on_arms(self, arms: Ints, change: int) -> None:
        counts = np.bincount(arms, minlength=len(self.state.on_arm))
        self.state.on_arm = (self.state.on_arm + change * counts).tolist()
