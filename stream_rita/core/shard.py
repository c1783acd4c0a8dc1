"""One shard's state, as a pure function of the records that it is given."""

from collections import Counter
from typing import Self

import numpy as np

from stream_rita.core import draws
from stream_rita.core.arrays import Ints
from stream_rita.core.closing.close import Closing
from stream_rita.core.events.admission import Owns, admit
from stream_rita.core.events.commands import End, Forget, Override
from stream_rita.core.events.crediting import (
    add_to_lifetime,
    credit,
    drop_responses,
    empty_open_period,
    open_totals,
)
from stream_rita.core.events.decoding import decode_events
from stream_rita.core.events.fields import Problem
from stream_rita.core.events.repeats import find_repeats
from stream_rita.core.events.timeline import Close
from stream_rita.core.formats.history import History
from stream_rita.core.formats.outputs import Decisions, Rejections
from stream_rita.core.policies import load_policy
from stream_rita.core.records import Record, Records, Topic
from stream_rita.core.settings import BEST, Experiment
from stream_rita.core.state.assignment import ShardState, assign, count_on_arms, give_serials, opening
from stream_rita.core.state.index import NO_ROW
from stream_rita.core.state.population import Population, Reason

_CHUNK = 8_192  # Records decoded at a time, so that their objects stay in cache.

Output = Decisions | Rejections | History


class Shard:
    """Holds one shard's `population` (a row for each individual) and `state` (everything else).

    Its methods apply input records to them, and return what there is to publish.
    """

    def __init__(self, number: int, state: ShardState, population: Population, owns: Owns) -> None:
        self.number, self.state, self.population, self._owns = number, state, population, owns
        self.timeline = state.timeline

    @classmethod
    def at_start(cls, experiment: Experiment, number: int = 0, owns: Owns = lambda _: True) -> Self:
        return cls(number, ShardState.at_start(experiment), Population(experiment), owns)

    @property
    def experiment(self) -> Experiment:
        return self.timeline.experiment

    def take_outcomes(self, records: Records) -> list[Output]:
        """Applies `.outcomes` records in order. How they are split into calls changes nothing."""
        parts = (records[start : start + _CHUNK] for start in range(0, len(records), _CHUNK))
        return [output for part in parts for output in self._take_outcomes(part)]

    def take_command(self, record: Record, latest_ms: int | None = None) -> list[Output] | Closing:
        """Applies a `.control` record. A closing must be decided before anything else is applied.

        If its producer dated the record, and not the broker, it takes effect no later than `latest_ms`.
        """
        effect = self.timeline.accept(record)
        if not record.stamped and latest_ms is not None and record.timestamp_ms > latest_ms:
            record = record._replace(timestamp_ms=latest_ms)
            if isinstance(effect, Close):
                effect = effect._replace(time_s=min(effect.time_s, latest_ms / 1000))
        match effect:
            case Close():
                return Closing(self.population, self.state, effect)
            case Problem() if self.number == 0:
                return [self._reject("control", Records.of([record]), {0: effect})]
            case Override(str(individual), arm) if self._owns(individual):
                return self._override(record, individual, None if arm is None else str(arm))
            case Forget(str(individual)) if self._owns(individual):
                self.population.bury(individual, record.timestamp_ms)
                self._remove([row for row in self.population.find([individual]).tolist() if row != NO_ROW])
            case End():
                return self._end(record.timestamp_ms / 1000)
        return []

    def enroll(self, individuals: list[str]) -> Decisions:
        """Enrols individuals who are all new, in the next rows."""
        population, rows = self.population, self.population.extend(individuals)
        arms, ppm, reasons = opening(self.experiment, self.state.final_arm, population["seed"][rows])
        population["arm"][rows], population["first_period"][rows] = arms, self.timeline.period
        count_on_arms(self.state, arms, +1)
        give_serials(population, self.state, self.number, rows)
        return assign(population, self.state, rows, arms, ppm, reasons, time_s=0)

    def _take_outcomes(self, records: Records) -> list[Output]:
        population, outputs = self.population, list[Output]()
        events = decode_events(records.values.tolist(), records.timestamps_ms, self.experiment)
        admission = admit(
            population, events, records.timestamps_ms, self._owns if self.experiment.shards > 1 else None
        )
        if admission.newcomers:
            outputs.append(self.enroll(admission.newcomers))
        population["changed"][admission.described] = True

        repeats = (
            []
            if events.ids is None
            else find_repeats(population["ids"], admission.rows, events.ids, records.timestamps_ms)
        )
        admission.rows[repeats] = NO_ROW
        valid = admission.rows != NO_ROW
        keep = slice(None) if valid.all() else np.flatnonzero(valid)
        arms = None if events.arms is None else events.arms[keep]
        wrong_arm, late = credit(
            population, self.timeline, admission.rows[keep], events.values[keep], events.times_s[keep], arms
        )
        self._remove(admission.leavers)

        fates = Counter(wrong_arm=wrong_arm, late=late, repeat=len(repeats), forgotten=admission.dropped)
        fates["rejected"] = len(events.problems)
        fates["applied"] = len(records) - fates.total()
        self.state.events = dict(Counter(self.state.events) + fates)
        if events.problems:
            outputs.append(self._reject("outcomes", records, events.problems))
        return outputs

    def _remove(self, rows: list[int]) -> None:
        if rows:
            count_on_arms(self.state, self.population["arm"][rows], -1)
            self.population.remove(rows)

    def _reject(self, topic: Topic, records: Records, problems: dict[int, Problem]) -> Rejections:
        positions = sorted(problems)
        ordered = [problems[position] for position in positions]
        reasons = Counter(problem.reason for problem in ordered)
        self.state.rejections = dict(Counter(self.state.rejections) + reasons)
        return Rejections(f"{self.experiment.name}.{topic}", records[np.array(positions)], ordered)

    def _override(self, record: Record, individual: str, arm: str | None) -> list[Output]:
        population, outputs = self.population, list[Output]()
        (row,) = population.find([individual])
        if arm is None and (row == NO_ROW or population["reason"][row] != Reason.override):
            return []
        if row == NO_ROW:
            if not population.may_enter(individual, None):
                problem = Problem("forgotten", "this individual was forgotten; enrol them again first")
                return [self._reject("control", Records.of([record._replace(value=b"")]), {0: problem})]
            outputs.append(self.enroll([individual]))
        rows, time_s = population.find([individual]), record.timestamp_ms / 1000
        drop_responses(population, rows)
        if arm is not None:
            arms = np.array([self.experiment.arms.index(arm)])
            return [*outputs, self._put(rows, arms, Reason.override, time_s)]
        return [self._release(rows, time_s)]

    def _release(self, rows: Ints, time_s: float) -> Decisions:
        """Hands someone back to whatever would have held without their override."""
        if self.timeline.ended is not None:
            return self._put(rows, self._final_arms(rows), Reason.ended, time_s)
        arms, ppm, reasons = opening(self.experiment, None, self.population["seed"][rows])
        if reasons[0] == Reason.holdout:
            return assign(self.population, self.state, rows, arms, ppm, reasons, time_s)
        return self._put(rows, self.population["arm"][rows], Reason.released, time_s)

    def _end(self, time_s: float) -> list[Output]:
        population, outputs = self.population, list[Output]()
        rows = np.flatnonzero(population["reason"][: population.size] != Reason.override)
        if self.state.ended_in is None:
            # Lifetime totals stop here, for the overridden too. Their open response is still published later.
            self.state.ended_in = period = self.timeline.period
            took_part = population.where("last_period", period)
            totals = open_totals(population, took_part) | {"rank": np.full(len(took_part), np.nan)}
            add_to_lifetime(population, took_part, totals)
            empty_open_period(population, rows)
            outputs.append(History.of_totals(self.experiment.name, period, "ending", totals))
        drop_responses(population, rows)
        return [*outputs, self._put(rows, self._final_arms(rows), Reason.ended, time_s)]

    def _final_arms(self, rows: Ints) -> Ints:
        usual = self.state.final_arm
        if self.timeline.ended != BEST:
            return np.full(len(rows), usual, np.uint8)
        memory = self.population.gather(self.population.memory_fields, rows)
        merits = load_policy(self.experiment).merits(self.state.common, memory)
        return np.where(merits[:, usual] >= merits.max(axis=1), np.array(usual), merits.argmax(axis=1))

    def _put(self, rows: Ints, arms: Ints, reason: Reason, time_s: float) -> Decisions:
        ppm = draws.certain_ppm(arms, len(self.experiment.arms))
        reasons = np.full(len(rows), reason, np.uint8)
        return assign(self.population, self.state, rows, arms, ppm, reasons, time_s)
