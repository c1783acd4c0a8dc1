"""The console's long work: findings for its pages, and exports to download. Both run in a child process."""

import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self

import structlog

from stream_rita.analysis.console.past import index_rows
from stream_rita.analysis.console.trend import Point, trend_of
from stream_rita.analysis.export import export, write_export
from stream_rita.analysis.export_files import Files
from stream_rita.analysis.individuals import remove_forgotten, roster_of
from stream_rita.analysis.report.evidence import open_evidence
from stream_rita.analysis.report.findings import Findings, find
from stream_rita.analysis.report.wording import Verdict, verdict_of
from stream_rita.backends.connection import Connection
from stream_rita.backends.history import read_history
from stream_rita.config import Config
from stream_rita.core.errors import RitaError
from stream_rita.core.events.lifecycle import Lifecycle
from stream_rita.core.formats.history import Block, unpack_block
from stream_rita.core.formats.packing import pack
from stream_rita.core.shard import Shard
from stream_rita.replica.together import recover_together
from stream_rita.runtime.logs import set_up_logs

_LENGTH_BYTES = 4


class Version(NamedTuple):
    """How far an experiment has come. Its findings can change only when this grows."""

    period: int
    changed_s: float

    @classmethod
    def of(cls, lifecycle: Lifecycle) -> Self:
        changed_s = max((entry.time_s for entry in lifecycle.log), default=0)
        return cls(lifecycle.period, changed_s)


@dataclass(frozen=True)
class Study:
    """One experiment's findings at one version, and the file with its individuals' rows."""

    version: Version
    findings: Findings
    verdict: Verdict
    trend: list[Point]
    rows: Path


def study(config: Config, names: list[str], folder: Path) -> Iterator[tuple[str, Study | str]]:
    """Yields each experiment's study, or why it failed. Kafka is read once for all of them."""
    set_up_logs(config.name)
    connection = Connection(config)
    recovered = recover_together(connection, _no_progress, skip_lost=True)
    remove_forgotten(connection.log, recovered, _no_progress)
    shards = [shard for shard, _ in recovered]
    with tempfile.TemporaryDirectory() as scratch:
        spools = {name: Path(scratch, str(number)) for number, name in enumerate(names)}
        _spool(read_history(connection.log), spools)
        for name in names:
            try:
                yield name, _study_one(shards, name, spools[name], folder)
            except RitaError as error:
                yield name, str(error)
            except Exception:  # One experiment must not cost the others their findings.
                structlog.get_logger().exception("The analysis failed.", experiment=name)
                yield name, "The analysis failed. See the console's log."


def _study_one(shards: list[Shard], name: str, spool: Path, folder: Path) -> Study:
    history = partial(_unspooled, spool)
    roster = roster_of(shards, name, history)
    # Serial numbers stand in for ids, so the files that the console keeps name nobody.
    roster = replace(roster, columns=roster.columns | {"individual": roster.columns["serial"]})
    rows = folder / f"{roster.lifecycle.number}.parquet"
    with tempfile.TemporaryDirectory() as scratch:
        files = Files.of(Path(scratch, "export.parquet"))
        write_export(files, roster, history(), [])
        with open_evidence(files.rows) as evidence:
            findings = find(evidence)
        index_rows(files.rows, rows)
    trend = trend_of(roster.lifecycle, roster.guardrails, history(), findings.holdout)
    return Study(Version.of(roster.lifecycle), findings, verdict_of(findings), trend, rows)


def _spool(history: Iterable[Block | None], spools: dict[str, Path]) -> None:
    """Sorts the history into a folder for each experiment, with a file for each period."""
    for spool in spools.values():
        spool.mkdir()
    for block in history:
        if block and block.experiment in spools:
            with (spools[block.experiment] / str(block.period)).open("ab") as file:
                packed = pack(block)
                file.write(len(packed).to_bytes(_LENGTH_BYTES) + packed)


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
