"""The console's long work: findings for its pages, and exports to download. Both run in a child process."""

import shutil
import tempfile
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self

import structlog

from stream_rita.analysis.console.trend import Point, earlier_points, with_latest
from stream_rita.analysis.export import export
from stream_rita.analysis.export_files import Files
from stream_rita.analysis.individuals import recover_shards, roster_of
from stream_rita.analysis.report.findings import Findings, find
from stream_rita.analysis.report.sources import live_evidence
from stream_rita.analysis.report.wording import Verdict, verdict_of
from stream_rita.analysis.row_files import RowFiles
from stream_rita.backends.connection import Connection
from stream_rita.backends.history import Cursor, read_new
from stream_rita.config import Config
from stream_rita.core.errors import RitaError
from stream_rita.core.estimates.sums import can_extend
from stream_rita.core.events.lifecycle import Lifecycle
from stream_rita.core.formats.history import Block, unpack_block
from stream_rita.core.formats.packing import pack
from stream_rita.core.shard import Shard
from stream_rita.runtime.logs import set_up_logs
from stream_rita.runtime.scratch import writing_in

_LENGTH_BYTES = 4


class Version(NamedTuple):
    """How far an experiment has come. Its findings can change only when this grows."""

    period: int
    changed_s: float

    @classmethod
    def of(cls, lifecycle: Lifecycle) -> Self:
        changed_s = max((entry.time_s for entry in lifecycle.log), default=0)
        return cls(lifecycle.period, changed_s)


@dataclass
class Progress:
    """What the console has taken from one experiment's history. The next study goes on from here."""

    rows: RowFiles
    cursor: Cursor = field(default_factory=Cursor)
    trend: list[Point] = field(default_factory=list)


@dataclass(frozen=True)
class Study:
    """One experiment's findings at one version."""

    lifecycle: Lifecycle
    findings: Findings
    verdict: Verdict
    progress: Progress

    @property
    def version(self) -> Version:
        return Version.of(self.lifecycle)

    def leads_to(self, later: Lifecycle) -> bool:
        """Whether a later study can go on from this one.

        A removed experiment is read from the start, because its members are in its history.
        """
        same_judge = later.experiment.judge == self.lifecycle.experiment.judge
        return can_extend(self.lifecycle, later) and same_judge and not later.removed


def study(
    config: Config, earlier: Mapping[str, Study | None], folder: Path
) -> Iterator[tuple[str, Study | str]]:
    """Yields each experiment's next study, or why it failed. Kafka is read once for all of them."""
    set_up_logs(config.name)
    connection = Connection(config)
    shards = recover_shards(connection, _no_progress)
    progress, periods = {}, {}
    for name, last in earlier.items():
        lifecycle = shards[0].timeline.of(name, removed_too=True)
        fresh = Progress(RowFiles(folder / str(lifecycle.number)))
        progress[name] = last.progress if last and last.leads_to(lifecycle) else fresh
        periods[name] = lifecycle.period - (not lifecycle.removed)
    with tempfile.TemporaryDirectory() as scratch:
        spools = {name: Path(scratch, str(number)) for number, name in enumerate(earlier)}
        cursors = {name: each.cursor for name, each in progress.items()}
        _spool(read_new(connection.log, cursors, periods), spools)
        for name, spool in spools.items():
            try:
                yield name, _study_one(shards, name, spool, progress[name])
            except RitaError as error:
                yield name, str(error)
            except Exception:  # One experiment must not cost the others their findings.
                structlog.get_logger().exception("The analysis failed.", experiment=name)
                yield name, "The analysis failed. See the console's log."
            shutil.rmtree(spool)


def _study_one(shards: list[Shard], name: str, spool: Path, progress: Progress) -> Study:
    history, is_first = partial(_unspooled, spool), progress.rows.open_period == 1
    roster = roster_of(shards, name, history)
    findings = find(live_evidence(roster, progress.rows, history(), []))
    if (holdout := findings.holdout) and holdout.versus:
        if is_first:
            progress.trend = earlier_points(roster.lifecycle, roster.guardrails, history(), holdout.period)
        progress.trend = with_latest(progress.trend, holdout)
    return Study(roster.lifecycle, findings, verdict_of(findings), progress)


def _spool(history: Iterable[Block], spools: dict[str, Path]) -> None:
    """Sorts the history into a folder for each experiment, with a file for each period."""
    with writing_in(tempfile.gettempdir()):
        for spool in spools.values():
            spool.mkdir()
        for block in history:
            with (spools[block.experiment] / str(block.period)).open("ab") as file:
                packed = pack(block)
                file.writelines([len(packed).to_bytes(_LENGTH_BYTES), packed])


def _unspooled(spool: Path) -> Iterator[Block]:
    """In order of period, which keeps each individual's blocks in order too."""
    for path in sorted(spool.iterdir(), key=lambda path: int(path.name)):
        with path.open("rb") as file:
            while length := int.from_bytes(file.read(_LENGTH_BYTES)):
                yield unpack_block(file.read(length))


def zipped_export(config: Config, name: str, suffix: str, out: Path) -> Iterator[Path]:
    """What `stream-rita export` writes, in one file.

    It is made afresh, so it has nobody who was forgotten.
    """
    with tempfile.TemporaryDirectory() as scratch:
        files = Files.of(Path(scratch, f"{name}.{suffix}"))
        export(Connection(config), files.rows, _no_progress, name)
        with zipfile.ZipFile(out, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            for file in files:
                archive.write(file, file.name)
    yield out


def _no_progress(*_: object) -> None:
    pass
