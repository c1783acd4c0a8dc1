"""Exports a live experiment: its closed periods from `.decisions`, and its individuals from Redis."""

from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

import msgspec
import numpy as np

from stream_rita.analysis import export_files
from stream_rita.analysis.export_files import INDIVIDUAL_COLUMNS, ROW_COLUMNS, SUFFIXES, Files, Manifest
from stream_rita.analysis.individuals import OnProgress, Snapshot, take_snapshot
from stream_rita.backends.connection import Connection
from stream_rita.backends.inbox import read_batches
from stream_rita.core import draws
from stream_rita.core.errors import RitaError
from stream_rita.core.formats.outputs import Previous
from stream_rita.core.settings import Experiment
from stream_rita.core.state.population import Population

_CHUNK = 20_000

Row = msgspec.defstruct("Row", list(ROW_COLUMNS), gc=False)
Individual = msgspec.defstruct("Individual", list(INDIVIDUAL_COLUMNS), gc=False)


class _Decision(msgspec.Struct, gc=False):
    """The part of a decision that an export needs."""

    individual: str
    period: int
    arm: str
    probability: float
    reason: str
    previous: Previous | None


def export(connection: Connection, out: Path, on_progress: OnProgress) -> Manifest:
    """Writes `out` and the two files beside it. A failure leaves any earlier export as it was."""
    if out.suffix.lower() not in SUFFIXES:
        raise RitaError(f"Cannot tell the format of {out}. End its name in {' or '.join(SUFFIXES)}.")
    with export_files.staging(*Files.of(out)) as directory:
        snapshot, log = take_snapshot(connection, on_progress), connection.log
        # Asked after the snapshot, so that they reach past every decision that it holds.
        partitions = range(log.describe(["decisions"])["decisions"].partitions)
        starts, ends = log.starts("decisions", partitions), log.ends("decisions", partitions)
        notes = []
        if snapshot.behind:
            notes.append(
                f"Periods left out because no worker has closed them in Redis yet: {snapshot.behind:,}."
            )

        def decisions() -> Iterator[list[bytes]]:
            done, total = 0, sum(ends.values()) - sum(starts.values())
            for records in read_batches(log, "decisions", starts, ends):
                done += len(records)
                on_progress("Decisions", done, total)
                yield records.values.tolist()

        return write_export(Files.of(directory / out.name), snapshot, decisions(), notes)


def write_export(
    files: Files, snapshot: Snapshot, decisions: Iterable[list[bytes]], notes: list[str]
) -> Manifest:
    """Takes the records of `.decisions` in batches, each individual's in order."""
    timeline, first_periods = snapshot.state.timeline, dict[str, int]()
    for population in snapshot.populations:
        columns = population.gather(("individual", "first_period"), population.everyone)
        first_periods.update(zip(*(column.tolist() for column in columns.values()), strict=True))
    individuals = (
        batch
        for population in snapshot.populations
        for batch in _individuals(population, timeline.experiment)
    )
    unseen = set(first_periods)
    rows = _rows(decisions, first_periods, timeline.period, unseen)
    row_count = export_files.write_table(files.rows, ROW_COLUMNS, rows)
    if unseen:
        notes = [
            *notes,
            f"The oldest decisions of {len(unseen):,} individuals have left Kafka, so their rows are "
            "missing. Totals are whole.",
        ]
    manifest = Manifest(
        experiment=timeline.experiment,
        periods=timeline.period - 1,
        ended_in=snapshot.state.ended_in,
        rows=row_count,
        individuals=export_files.write_table(files.individuals, INDIVIDUAL_COLUMNS, individuals),
        notes=notes,
    )
    export_files.write_manifest(files, manifest)
    return manifest


def _rows(
    batches: Iterable[list[bytes]], first_periods: dict[str, int], open_period: int, unseen: set[str]
) -> Iterator[list[object]]:
    """A row for each closed period in which an individual got a decision or gave a response.

    A decision's response arrives in the one after it, so only each individual's latest is held. Those
    whose enrolment is read leave `unseen`.
    """
    decode, standing = msgspec.json.Decoder(_Decision).decode, dict[str, _Decision]()
    for batch in batches:
        rows: list[object] = []
        try:
            decisions = list(map(decode, batch))
        except msgspec.DecodeError as error:
            raise RitaError(
                f"The decisions topic holds a record that no worker wrote ({error}). Let only workers write "
                "to it, and remove the record with kafka-delete-records.sh."
            ) from None
        for decision in decisions:
            name = decision.individual
            first = first_periods.get(name)
            # Whatever is older than their record belongs to a life that was forgotten.
            if first is None or not first <= decision.period <= open_period:
                continue
            held, past = standing.get(name), decision.previous
            if held and held.period < (past or decision).period:
                rows.append(_unanswered(held))
            if past is None:
                unseen.discard(name)
            elif past.period >= first:
                cause = (held.reason, held.period) if held else (None, None)
                answer = (past.response, past.rank, past.outcomes)
                rows.append(Row(name, past.period, past.arm, past.probability, *answer, *cause))
            standing[name] = decision
        yield rows
    remaining = (_unanswered(held) for held in standing.values() if held.period < open_period)
    while rows := list(islice(remaining, _CHUNK)):
        yield rows


def _unanswered(held: _Decision) -> object:
    return Row(
        held.individual, held.period, held.arm, held.probability, None, None, 0, held.reason, held.period
    )


def _individuals(population: Population, experiment: Experiment) -> Iterator[list[object]]:
    arms, everyone = np.array(experiment.arms, object), population.everyone
    for start in range(0, len(everyone), _CHUNK):
        rows = everyone[start : start + _CHUNK]
        seeds, last_periods = population["seed"][rows], population["last_period"][rows].tolist()
        yield list(
            map(
                Individual,
                population["individual"][rows].tolist(),
                np.where(draws.held_out(seeds, experiment.holdout), "holdout", "policy").tolist(),
                arms[draws.first_arms(seeds, len(arms))].tolist(),
                arms[population["arm"][rows]].tolist(),
                population["first_period"][rows].tolist(),
                [period or None for period in last_periods],
                population["lifetime_total"][rows].tolist(),
                population["lifetime_count"][rows].tolist(),
                population["lifetime_uncredited"][rows].tolist(),
                [population.attributes.get(row, b"{}").decode() for row in rows.tolist()],
            )
        )
