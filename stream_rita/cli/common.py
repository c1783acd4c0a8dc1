"""The options and the output that commands share."""

import difflib
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from stream_rita.core.errors import RitaError

if TYPE_CHECKING:
    from rich.progress import Progress

    from stream_rita.backends.connection import Connection
    from stream_rita.core.closing.summary import Summary
    from stream_rita.core.events.lifecycle import Lifecycle
    from stream_rita.core.events.timeline import Timeline
    from stream_rita.replica.together import OnProgress

DEFAULT_CONFIG = Path("rita.toml")
ConfigOption = Annotated[Path, typer.Option("--config", metavar="FILE", help="The project's TOML file.")]
ExperimentOption = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="The experiment; by default the one with the project's name."),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
HostOption = Annotated[str, typer.Option(help="The address to listen on.")]
PortOption = Annotated[int, typer.Option(min=0, max=65535, help="The port to listen on; 0 takes a free one.")]


def connect(config: Path) -> "Connection":
    from stream_rita.backends.connection import Connection
    from stream_rita.config import load_config

    return Connection(load_config(config))


def chosen(timeline: "Timeline", name: str | None, removed_too: bool = False) -> "Lifecycle":
    """The experiment that --experiment names. Without it, the one with the project's name."""
    project = timeline.project.name
    lifecycle = timeline.lifecycles.get(project if name is None else name)
    if lifecycle and (removed_too or not lifecycle.removed):
        return lifecycle
    known = list(timeline.lifecycles if removed_too else timeline.project.experiments)
    if not known:
        raise RitaError(f"{project} has no experiments. Add one to its file, and run `stream-rita apply`.")
    if name is None:
        raise RitaError(f"Say which experiment of {project} with --experiment: {listed(known)}.")
    if lifecycle:
        raise RitaError(f"{name} was removed from {project}. Only its report and export are left.")
    nearest = difflib.get_close_matches(name[:100], known, 1, cutoff=0)[0]
    raise RitaError(
        f"{project} has no experiment {name[:100]!r}; the nearest is {nearest}. "
        "If it is new in the file, run `stream-rita apply` first."
    )


def command_for(command: str, experiment: str | None) -> str:
    """A command for a message to suggest. Without its --experiment, it would act on another one, or none."""
    option = "" if experiment is None else f" --experiment {experiment}"
    return f"`stream-rita {command}{option}`"


def checked_individual(individual: str) -> str:
    from stream_rita.core.events.fields import Refused, individual_of

    try:
        return individual_of(individual)
    except Refused as refused:
        raise typer.BadParameter(refused.problem.detail) from None


def refuse_idle_options(context: typer.Context, idle: Iterable[str], mode: str) -> None:
    """Refuses any of these options that was given, as it would be ignored."""
    for name in idle:
        if getattr(context.get_parameter_source(name), "name", "") != "DEFAULT":
            raise typer.BadParameter(f"--{name.replace('_', '-')} does not apply to {mode}; leave it out")


@contextmanager
def study_extra(needed_by: str) -> Iterator[None]:
    """Turns a failed import into an error that says how to install the `study` extra."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise RitaError(
            f'{needed_by} needs {error.name}. In your checkout of stream-rita, run: pip install ".[study]"'
        ) from None


def print_json(result: Any) -> None:
    import msgspec

    from stream_rita.core.settings import to_plain

    typer.echo(msgspec.json.encode(result, enc_hook=to_plain))


def printable(text: str) -> str:
    """Escapes any control characters in users' text, so that a terminal does not obey them."""
    return text if text.isprintable() else repr(text)


def spelled(setting: Any) -> str:
    """A setting's value, much as the file has it."""
    return "not set" if setting is None else printable(json.dumps(setting, ensure_ascii=False))


def aligned(rows: dict[str, str]) -> str:
    return table(list(rows.items()))


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def listed(texts: Sequence[str], most: int = 10) -> str:
    rest = f" and {len(texts) - most:,} more" if len(texts) > most else ""
    return ", ".join(map(printable, texts[:most])) + rest


def shares(counts: dict[str, int]) -> str:
    total = max(sum(counts.values()), 1)
    return ", ".join(f"{printable(name)} {count / total:.1%}" for name, count in counts.items())


def counted(counts: dict[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.items() if count) or "none"


def describe_period(summary: "Summary") -> str:
    if summary.switch_rate is None:
        return f"{summary.responded:,} responded. {summary.detail}"
    on_arms = shares({name: arm.count for name, arm in summary.arms.items()})
    return f"{summary.ranked:,} ranked ({on_arms}), {summary.switched:,} switched ({summary.switch_rate:.1%})"


@contextmanager
def progress_bars() -> Iterator["Progress"]:
    """Draws on standard error, so that results can be piped."""
    from rich import progress
    from rich.console import Console

    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
    )
    console = Console(stderr=True)
    with progress.Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal
    ) as bars:
        yield bars


@contextmanager
def stages() -> Iterator["OnProgress"]:
    """Shows one progress bar, for whichever stage of the work was reported last."""
    with progress_bars() as bars:
        task = bars.add_task("Reading", total=None)

        def show(stage: str, done: int, total: int) -> None:
            # rich stops the clock of a bar that fills, so this one never quite does.
            bars.update(task, description=stage, completed=min(done, max(total - 1, 0)), total=total or None)

        yield show
