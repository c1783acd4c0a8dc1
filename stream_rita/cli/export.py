"""The `export` command."""

from pathlib import Path
from typing import Annotated

import typer

from stream_rita.cli.common import (
    DEFAULT_CONFIG,
    ConfigOption,
    ExperimentOption,
    JsonOption,
    chosen,
    connect,
    print_json,
    stages,
)
from stream_rita.core.words import counted_noun


def export(
    out: Annotated[
        Path, typer.Option(metavar="FILE", help="A .parquet or .csv file. Two more go beside it.")
    ],
    experiment: ExperimentOption = None,
    config: ConfigOption = DEFAULT_CONFIG,
    as_json: JsonOption = False,
) -> None:
    """Write a row for each individual and period, and a table of individuals."""
    import msgspec

    from stream_rita.analysis import export as exporting
    from stream_rita.analysis.export_files import Files

    connection = connect(config)
    with stages() as on_progress:
        name = chosen(connection.timeline(), experiment, removed_too=True).name
        manifest = exporting.export(connection, out, on_progress, name)
    files = Files.of(out)
    if as_json:
        print_json({"files": list(map(str, files))} | msgspec.structs.asdict(manifest))
        return
    typer.echo(
        f"Wrote {counted_noun(manifest.rows, 'row')} of {counted_noun(manifest.periods, 'closed period')} to "
        f"{files.rows}, {counted_noun(manifest.individuals, 'individual')} to {files.individuals}, "
        f"and the settings to {files.manifest}."
    )
    for note in manifest.notes:
        typer.echo(note)
