"""The options that say how to read a user's file, which `replay`, `simulate` and `report` share."""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from stream_rita.cli.common import counted, progress_bars, refuse_idle_options
from stream_rita.core.errors import RitaError

if TYPE_CHECKING:
    from stream_rita.core.events.commands import Settings
    from stream_rita.study.logfile import OutcomeLog

_COLUMN_OPTIONS = ("individual", "time", "value", "arm", "time_format", "where", "word")
LOG_OPTIONS = (*_COLUMN_OPTIONS, "period", "skip_missing", "dump")

IndividualOption = Annotated[str, typer.Option(metavar="COL", help="File: the column or path of ids.")]
TimeOption = Annotated[str, typer.Option(metavar="COL", help="File: the column or path of times.")]
ValueOption = Annotated[str, typer.Option(metavar="COL", help="File: the column or path of outcomes.")]
PeriodOption = Annotated[str, typer.Option(help="File: a period's length, in s, m, h, d or w.")]
TimeFormatOption = Annotated[str | None, typer.Option(help="File: such as %d/%m/%Y, if ambiguous.")]
WhereOption = Annotated[
    list[str] | None, typer.Option(metavar="COL=TEXT", help="File: use only such rows. It may be repeated.")
]
WordOption = Annotated[
    list[str] | None, typer.Option(metavar="WORD=NUMBER", help="File: a word's value. It may be repeated.")
]
SkipOption = Annotated[
    bool, typer.Option("--skip-missing", help="File: skip and count rows without a value.")
]
DumpOption = Annotated[
    bool, typer.Option("--dump", help="File: it holds the app's events, so read it as the relay would.")
]


def conditions(where: list[str] | None) -> dict[str, list[str]]:
    """The texts that each column may have."""
    wanted: dict[str, list[str]] = {}
    for given in where or ():
        name, equals, text = given.partition("=")
        if not (name and equals):
            raise typer.BadParameter("--where takes a column and its text, such as type=exercise_done")
        wanted.setdefault(name, []).append(text)
    return wanted


def _words(given: list[str] | None) -> dict[str, float]:
    try:
        words = {word: float(number) for word, number in (each.rsplit("=", 1) for each in given or ())}
        if all(map(math.isfinite, words.values())):
            return words
    except ValueError:
        pass
    raise typer.BadParameter("--word takes a word and its number, such as right=1")


def log_from(
    context: typer.Context, path: Path, settings: "Settings | None", metrics: set[str]
) -> "OutcomeLog":
    """Reads the log by the command's options. A dump is read for the one metric in `metrics`."""
    from stream_rita.study.dump import read_dump
    from stream_rita.study.logfile import read_log

    given = context.params
    shared = {"period": given["period"], "skip_missing": given["skip_missing"]}
    typer.echo(f"Reading {path}.", err=True)
    with progress_bars() as bars:
        bars.add_task("Reading", total=None)
        if given["dump"]:
            refuse_idle_options(context, [name for name in _COLUMN_OPTIONS if name in given], "--dump")
            if settings is None:
                raise RitaError("--dump reads the file with a config's [source]. Give --config.")
            if len(metrics) > 1:
                raise RitaError("A dump is read for one metric. Name experiments that share their metric.")
            log = read_dump(path, settings, min(metrics), **shared)
        else:
            names: dict[str, Any] = {name: given.get(name) for name in ("arm", "time_format")}
            names |= {name: given[name] for name in ("individual", "time", "value")}
            log = read_log(
                path, where=conditions(given["where"]), words=_words(given["word"]), **names, **shared
            )
    if log.skipped:
        typer.echo(f"Used {len(log.values):,}, and skipped {counted(log.skipped)}.", err=True)
    return log
