"""Reads what format 1 stored in Redis, where one experiment was the whole project."""

import struct

import msgspec
import numpy as np

from stream_rita.core import draws
from stream_rita.core.closing.summary import Summary
from stream_rita.core.errors import RitaError
from stream_rita.core.events.commands import Settings
from stream_rita.core.events.lifecycle import Lifecycle
from stream_rita.core.events.repeats import ENTRY
from stream_rita.core.events.timeline import Timeline
from stream_rita.core.formats.checkpoint import CUT_SHORT, restore_tombstones
from stream_rita.core.formats.directory import Directory, Notice
from stream_rita.core.formats.header import Header, Position
from stream_rita.core.formats.packing import OLDEST_FORMAT, check_version, unpack
from stream_rita.core.policies import load_policy
from stream_rita.core.project import Project
from stream_rita.core.settings import Experiment
from stream_rita.core.shard import Shard
from stream_rita.core.state.counts import RECORDS, ExperimentState, ShardState
from stream_rita.core.state.members import Layout

_CHECKPOINT = "The checkpoint in Redis"
_FRONT = struct.Struct("<BBBI")  # The version, arm, reason and period. The probabilities follow.


class _Timeline(msgspec.Struct):
    experiment: Experiment
    coming: Experiment | None
    period: int
    boundary_s: float | None
    paused: bool
    ended: str | None
    discarded: int
    commands: dict[str, int]


class _Standing(msgspec.Struct):
    timeline: _Timeline
    on_arm: list[int]
    common: list[float]
    favourite: int
    ended_in: int | None
    events: dict[str, int]
    events_before: dict[str, int]
    rejections: dict[str, int]
    summary: Summary | None


class _Header(msgspec.Struct):
    position: Position
    standing: _Standing
    keys: int
    time_s: float
    close_duration_s: float | None


class _Notice(msgspec.Struct):
    experiment: Experiment
    period: int
    final_arm: int | None


def unpack_header(packed: bytes) -> Header:
    """A checkpoint's header in any released format."""
    if packed[:1] != bytes([OLDEST_FORMAT]):
        return unpack(packed, Header, _CHECKPOINT)
    header: _Header = unpack(packed, _Header, _CHECKPOINT)
    standing, old = header.standing, header.standing.timeline
    timeline = _timeline(
        old.experiment,
        period=old.period,
        boundary_s=old.boundary_s,
        paused=old.paused,
        ended=old.ended,
        discarded=old.discarded,
    )
    timeline.recorded, timeline.commands = Settings(Project.of(old.coming or old.experiment)), old.commands
    own = ExperimentState(standing.on_arm, {}, standing.common, standing.favourite, standing.ended_in)
    own.events, own.events_before, own.summary = standing.events, standing.events_before, standing.summary
    shared = {RECORDS: sum(standing.events.values())}
    state = ShardState(timeline, {old.experiment.name: own}, shared, standing.rejections)
    return Header(header.position, state, header.keys, header.time_s, header.close_duration_s, rules=1)


def unpack_notice(packed: bytes) -> tuple[Directory, Notice]:
    """Format 1 had no directory, and its notice served as both."""
    notice: _Notice = unpack(packed, _Notice, _CHECKPOINT)
    ended = None if notice.final_arm is None else notice.experiment.arms[notice.final_arm]
    return Directory.of(_timeline(notice.experiment, period=notice.period, ended=ended)), Notice(
        favourites={0: notice.final_arm or 0}
    )


def _timeline(experiment: Experiment, **standing: object) -> Timeline:
    timeline = Timeline.at_start(Settings(Project.of(experiment)))
    lifecycle: Lifecycle = msgspec.structs.replace(timeline.of(None), **standing)
    timeline.lifecycles = {experiment.name: lifecycle}
    return timeline


def current_of(record: bytes) -> tuple[int, int, int, int, int]:
    """A record's current decision, as `checkpoint.CURRENT` has it."""
    _, arm, reason, period = _FRONT.unpack_from(record)
    (ppm,) = struct.unpack_from("<I", record, _FRONT.size + 4 * arm)
    return 0, arm, reason, period, ppm


def restore(shard: Shard, stored: dict[bytes, bytes], time_s: float) -> None:
    """Adds one chunk of a checkpoint. Its ids have no day, and get that of the checkpoint."""
    (part,), population = shard.experiments.values(), shard.population
    individuals, values = restore_tombstones(population, stored)
    layout, members = _layout(part.experiment), part.members
    for version in {value[0] for value in values}:
        check_version(version, "A record in Redis")
    if any(len(value) < layout.itemsize for value in values):
        raise RitaError(CUT_SHORT)
    records, rows = (
        np.frombuffer(b"".join([value[: layout.itemsize] for value in values]), layout),
        population.extend(individuals),
    )
    slots = members.extend(rows)
    members.scatter({name: records[name] for name in (layout.names or ())[1:]}, slots)
    seeds = members["seed"][slots]
    members["group"][slots] = draws.held_out(seeds, part.experiment.holdout)
    members["first_arm"][slots] = draws.first_arms(seeds, len(part.experiment.arms))
    day = np.array(time_s // 86_400, ENTRY["day"]).tobytes()
    for row, value in zip(rows.tolist(), values, strict=True):
        # The tail is a count of ids in one byte, their hashes, and the attributes.
        if tail := value[layout.itemsize :]:
            end = 1 + 8 * tail[0]
            population["ids"][row] = b"".join([tail[at : at + 8] + day for at in range(1, end, 8)])
            if tail[end:]:
                population.attributes[row] = tail[end:]


def _layout(experiment: Experiment) -> Layout:
    level = [("level", "<f8"), ("level_at_s", "<f8")] if experiment.measure == "level" else []
    decision = [
        ("version", "u1"),
        ("arm", "u1"),
        ("reason", "u1"),
        ("period", "<u4"),
        ("ppm", "<u4", len(experiment.arms)),
    ]
    cause = [("switched_at_s", "<f8"), ("previous_arm", "u1"), ("response", "<f8"), ("rank", "<f4")]
    totals = [
        (f"{kind}{name}", size)
        for kind in ("", "uncredited_", "lifetime_")
        for name, size in (("total", "<f8"), ("count", "<u4"))
    ]
    counts = [(name, "<u4") for name in ("lifetime_uncredited", "first_period", "last_period")]
    return np.dtype([*decision, *cause, *totals, *counts, *level, *load_policy(experiment).columns()])
