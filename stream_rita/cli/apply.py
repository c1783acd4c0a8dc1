import json
from typing import TYPE_CHECKING, Annotated, Any

import typer

from stream_rita.cli.common import (
    DEFAULT_CONFIG,
    ConfigOption,
    JsonOption,
    aligned,
    connect,
    print_json,
    printable,
    progress_bars,
)

if TYPE_CHECKING:
    from stream_rita.admin.apply import Applied


def apply(
    config: ConfigOption = DEFAULT_CONFIG,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show the differences, and change nothing.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Show how the file differs from the recorded settings, and record it. Nothing has to restart."""
    from stream_rita.admin import apply as applying

    with progress_bars() as bars:
        task = bars.add_task("Applying", total=None)
        applied = applying.apply(connect(config), dry_run, lambda doing: bars.update(task, description=doing))
    if as_json:
        print_json(applied)
    elif not applied.changes:
        typer.echo("The recorded settings are those of the file.")
    else:
        typer.echo(_describe(applied))


def _describe(applied: "Applied") -> str:
    def shown(value: Any) -> str:
        return "not set" if value is None else printable(json.dumps(value, ensure_ascii=False))

    rows = {
        printable(change.setting): f"{shown(change.old)} -> {shown(change.new)}"
        + "  (from the next boundary)" * (change.setting in applied.from_next_boundary)
        for change in applied.changes
    }
    return f"{aligned(rows)}\n{'Recorded.' if applied.recorded else 'Nothing was changed.'}"
