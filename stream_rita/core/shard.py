"""One shard's state, as a pure function of the records that it is given."""

from collections import Counter
from typing import NamedTuple, Self

import numpy as np

from stream_rita.core.arrays import Ints
from stream_rita.core.closing.close import Closing
from stream_rita.core.events.admission import Owns, admit
from stream_rita.core.events.chunks import DecodedRecords, decode_in_chunks
from stream_rita.core.events.commands import End, Forget, Override, Settings
from stream_rita.core.events.decoding import REPEAT, VALID, Events, vocabulary_of
from stream_rita.core.events.fields import Problem
from stream_rita.core.events.repeats import find_repeats
from stream_rita.core.events.timeline import Timeline
from stream_rita.core.experiment import controls
from stream_rita.core.experiment.intake import SortedEvents, take_events
from stream_rita.core.experiment.part import ExperimentPart
from stream_rita.core.formats.history import History
from stream_rita.core.formats.outputs import Decisions, Rejections
from stream_rita.core.project import Project
from stream_rita.core.records import Record, Records
from stream_rita.core.state.counts import RECORDS, ExperimentState, ShardState, plus
from stream_rita.core.state.index import NO_ROW
from stream_rita.core.state.members import NO_SLOT
from stream_rita.core.state.population import Population
from stream_rita.core.state.serials import serials_from

_FORGOTTEN = Problem("forgotten", "this individual was forgotten; enrol them again first")

Output = Decisions | Rejections | History


class Commanded(NamedTuple):
    outputs: list[Output]
    closings: list[Closing]  # They must all be decided before anything else is applied.


class Shard:
    """Holds one shard's `population`, a part for each of its `experiments`, and its `state`.

    Its methods apply input records to them, and return what there is to publish. It starts without
    individuals, which a checkpoint or a snapshot can then fill in.
    """

    def __init__(self, number: int, state: ShardState, owns: Owns) -> None:
        self.number, self.state, self.timeline, self._owns = number, state, state.timeline, owns
        self.population = Population(self.project.salt)
        self.experiments: dict[str, ExperimentPart] = {}
        self._follow_timeline(time_s=0)

    @classmethod
    def at_start(cls, first_settings: Settings, number: int = 0, owns: Owns = lambda _: True) -> Self:
        return cls(number, ShardState(Timeline.at_start(first_settings)), owns)

    @property
    def project(self) -> Project:
        return self.timeline.project

    @property
    def keys(self) -> int:
        """How many individuals and tombstones it has."""
        return len(self.population) + len(self.population.tombstones)

    def take_outcomes(self, records: Records) -> list[Output]:
        """Applies `.outcomes` records in order. How they are split into calls changes nothing."""
        return [
            output
            for chunk in decode_in_chunks(records, self.vocabulary)
            for output in self._take_outcomes(chunk)
        ]

    def take_command(self, record: Record, latest_ms: int | None = None) -> Commanded:
        """If its producer dated the record, and not the broker, it takes effect no later than `latest_ms`."""
        lifecycles, metrics = self.timeline.lifecycles, self.timeline.metrics
        effect = self.timeline.accept(record)
        if not record.stamped and latest_ms is not None and record.timestamp_ms > latest_ms:
            record = record._replace(timestamp_ms=latest_ms)
            if isinstance(effect, list):
                effect = [close._replace(time_s=min(close.time_s, latest_ms / 1000)) for close in effect]
        time_s, outputs = record.timestamp_ms / 1000, list[Output]()
        if self.timeline.lifecycles is not lifecycles or self.timeline.metrics is not metrics:
            outputs += self._follow_timeline(time_s)
        match effect:
            case list():
                return Commanded(
                    outputs, [Closing(self.experiments[close.experiment], close) for close in effect]
                )
            case Problem() if self.number == 0:
                outputs.append(self._reject_command(record, effect))
            case Override(str(individual), arm, str(experiment)) if self._owns(individual):
                outputs += self._override(record, individual, None if arm is None else str(arm), experiment)
            case Forget(str(individual)) if self._owns(individual):
                self.population.bury(individual, record.timestamp_ms)
                self.remove([row for row in self.population.find([individual]).tolist() if row != NO_ROW])
            case End(experiment=str(experiment)):
                outputs += controls.end(self.experiments[experiment], time_s)
        return Commanded(outputs, [])

    def reserve(self, keys: int) -> None:
        """Makes room for a checkpoint or a snapshot, so that no column is copied while it is loaded."""
        self.population.reserve(keys)
        for part in self.experiments.values():
            part.members.reserve(sum(part.state.on_arm) + part.state.outsiders)

    def add(self, individuals: list[str]) -> Ints:
        """Gives the next rows and serial numbers to individuals who are all new."""
        rows = self.population.extend(individuals)
        self.number_serially(rows)
        return rows

    def number_serially(self, rows: Ints) -> None:
        self.population["serial"][rows] = serials_from(self.state.serials, len(rows), self.number)
        self.population["changed"][rows] = True
        self.state.serials += len(rows)

    def remove(self, rows: list[int]) -> None:
        """Takes these individuals out of every experiment, and frees their rows."""
        if not rows:
            return
        for part in self.experiments.values():
            slots = part.members.slots_of(np.array(rows))
            if (slots != NO_SLOT).any():
                part.remove(slots[slots != NO_SLOT])
        moves = self.population.remove(rows)
        for part in self.experiments.values():
            part.members.follow(*moves)

    def _follow_timeline(self, time_s: float) -> list[Output]:
        """Adds, changes and removes the experiments' parts, as the timeline now has them."""
        state, timeline, outputs = self.state, self.timeline, list[Output]()
        for name, lifecycle in timeline.lifecycles.items():
            part = self.experiments.get(name)
            if part and lifecycle.removed:
                outputs.append(controls.retire(self.experiments.pop(name)))
                state.experiments = {
                    other: each for other, each in state.experiments.items() if other != name
                }
            elif part and part.lifecycle is not lifecycle:
                part.members.before_change()
                outputs += controls.follow(part, lifecycle, timeline.metrics, time_s)
            elif not part and not lifecycle.removed:
                if name not in state.experiments:
                    added = ExperimentState(
                        [0] * len(lifecycle.offers), state.shared, favourite=lifecycle.default_arm
                    )
                    state.experiments = state.experiments | {name: added}
                self.experiments[name] = ExperimentPart(lifecycle, state, self.population)
        self.vocabulary = vocabulary_of(timeline)
        return outputs

    def _take_outcomes(self, chunk: DecodedRecords) -> list[Output]:
        events, outputs = chunk.events, list[Output]()
        admission = admit(self.population, events, self._owns if self.project.shards > 1 else None)
        if admission.newcomers:
            self.add(admission.newcomers)
        self.population["changed"][admission.rows[admission.rows != NO_ROW]] = True
        self._mark_repeats(events, admission.rows)
        in_order = SortedEvents(events, admission)
        for part in self.experiments.values():
            outputs += take_events(part, in_order)
        self.remove(admission.leavers)

        forgets = len(events.forgets - events.problems.keys())
        shared = {
            RECORDS: len(events.individuals),
            "rejected": len(events.problems),
            "forgotten": admission.dropped,
            "applied": forgets,
        }
        self.state.shared = plus(self.state.shared, shared)
        bad_entries = (entry for entry in events.bad_entries if admission.rows[entry[0]] != NO_ROW)
        if problems := [*events.problems.items(), *bad_entries]:
            positions, ordered = zip(*sorted(problems), strict=True)
            outputs.append(
                self._reject(*chunk.origins(np.array(positions), self.project.name), list(ordered))
            )
        return outputs

    def _mark_repeats(self, events: Events, rows: Ints) -> None:
        if events.ids is None:
            return
        valid = {name: (each.statuses == VALID) & (rows != NO_ROW) for name, each in events.values.items()}
        repeats = find_repeats(
            self.population["ids"], rows, events.ids, events.timestamps_ms, valid, len(self.timeline.metrics)
        )
        for name, positions in repeats.items():
            events.values[name].statuses[positions] = REPEAT

    def _reject_command(self, record: Record, problem: Problem) -> Rejections:
        return self._reject([f"{self.project.name}.control"], Records.of([record]), [problem])

    def _reject(self, topics: list[str], records: Records, problems: list[Problem]) -> Rejections:
        self.state.rejections = plus(self.state.rejections, Counter(problem.reason for problem in problems))
        return Rejections(topics, records, problems)

    def _override(self, record: Record, individual: str, arm: str | None, experiment: str) -> list[Output]:
        part, time_s = self.experiments[experiment], record.timestamp_ms / 1000
        (row,) = self.population.find([individual]).tolist()
        part.members.before_change(part.members.slots_of(np.array([row])))
        if arm is None:
            return [*controls.clear_override(part, row, time_s)]
        if row == NO_ROW:
            if not self.population.may_enter(individual, None):
                return [self._reject_command(record._replace(value=b""), _FORGOTTEN)]
            (row,) = self.add([individual]).tolist()
        return [*controls.override(part, row, arm, time_s)]
