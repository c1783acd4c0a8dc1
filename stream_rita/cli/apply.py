"""The `apply` command, which records a changed file and says what each change does."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

import typer

from stream_rita.cli.common import (
    DEFAULT_CONFIG,
    ConfigOption,
    JsonOption,
    connect,
    print_json,
    printable,
    progress_bars,
    spelled,
    table,
)

if TYPE_CHECKING:
    from stream_rita.admin.apply import Applied
    from stream_rita.core.events.commands import Change


_WHO_ENTERS = "decides who enters from now on; those who are in stay"
_EFFECTS = dict.fromkeys(("traffic", "eligible", "enroll"), _WHO_ENTERS)
_SECOND_EXPERIMENT = (
    "Decisions and summaries of several experiments now share their topics. "
    "Whatever reads them must filter on the field `experiment`."
)


def apply(
    config: ConfigOption = DEFAULT_CONFIG,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show the differences, and change nothing.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Show how the file differs from the recorded settings, and record it. Nothing has to restart."""
    from stream_rita.admin import apply as applying

    connection = connect(config)
    with progress_bars() as bars:
        task = bars.add_task("Applying", total=None)
        applied = applying.apply(connection, dry_run, lambda doing: bars.update(task, description=doing))
    if as_json:
        print_json(applied)
    elif applied.changes:
        typer.echo(_describe(applied, len(connection.config.settings.project.experiments)))
    else:
        typer.echo("Recorded." if applied.recorded else "The recorded settings are those of the file.")


def _describe(applied: "Applied", experiments_after: int) -> str:
    changes, waiting = applied.changes, applied.from_next_boundary
    lines = [table([row for change in changes for row in _rows(change, change.setting in waiting)])]
    whole = [each for each in changes if each.setting.startswith("experiments.") and _is_whole(each)]
    if experiments_after - sum(1 if each.new else -1 for each in whole) == 1 < experiments_after:
        lines.append(_SECOND_EXPERIMENT)
    if any(each.setting == "source.topic" and each.old is None for each in changes):
        lines.append("Closes wait for a relay. Start `stream-rita relay`, or restart `stream-rita run`.")
    return "\n".join([*lines, "Recorded." if applied.recorded else "Nothing was changed."])


def _is_whole(change: "Change") -> bool:
    """Whether a metric or an experiment comes or goes."""
    return isinstance(change.old or change.new, dict)


def _rows(change: "Change", waits: bool) -> Iterator[tuple[str, str]]:
    kind, _, key = [*change.setting.split("."), "", ""][:3]
    label, later = printable(change.setting), "from the next boundary"
    if _is_whole(change) and change.new:
        yield label, "added"
        yield from (("", f"  {name} = {spelled(value)}") for name, value in _stated(kind, change.new))
    elif _is_whole(change):
        freed = "  (its state is freed; its report still works, and its name cannot be used again)"
        yield label, "removed" + freed * (kind == "experiments")
    elif (kind, key) == ("experiments", "arms"):
        for arm in (arm for arm in change.new if arm not in change.old):
            yield label, f"add {spelled(arm)}  ({later}; learning is kept)"
        for arm in (arm for arm in change.old if arm not in change.new):
            yield label, f"remove {spelled(arm)}  (whoever is on it is drawn again at once)"
    else:
        effect = later if waits else _EFFECTS.get(key) if kind == "experiments" else None
        yield label, f"{spelled(change.old)} -> {spelled(change.new)}" + (f"  ({effect})" if effect else "")


def _stated(kind: str, settings: dict[str, Any]) -> list[tuple[str, Any]]:
    """The settings of a new metric or experiment that are not the defaults."""
    from stream_rita.config import MetricConfig
    from stream_rita.core.settings import Design

    model = Design if kind == "experiments" else MetricConfig
    return list(model.model_validate(settings).model_dump(mode="json", exclude_defaults=True).items())
