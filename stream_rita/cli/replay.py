"""The `replay` command, which sends experiments a simulated world or a log file."""

from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from stream_rita.cli import files
from stream_rita.cli.common import (
    DEFAULT_CONFIG,
    ConfigOption,
    JsonOption,
    aligned,
    chosen,
    connect,
    counted,
    print_json,
    progress_bars,
    refuse_idle_options,
    shares,
)
from stream_rita.core.words import counted_noun

if TYPE_CHECKING:
    from stream_rita.study.logfile import OutcomeLog
    from stream_rita.study.replay import Feed, Progress
    from stream_rita.study.worlds import Realisation

NO_BENEFIT = (
    "The log's outcomes did not come from the arms drawn here, so this replay tests the system and estimates "
    "no benefit. `stream-rita simulate --log` makes a forecast."
)
_WORLD_OPTIONS = ("individuals", "periods", "events_per_period", "seed")


def replay(
    context: typer.Context,
    file: Annotated[Path | None, typer.Argument(help="A log as CSV, TSV, JSON Lines or Parquet.")] = None,
    world: Annotated[int | None, typer.Option(min=1, max=4, help="One of the paper's worlds.")] = None,
    individuals: Annotated[int, typer.Option(min=2, max=10_000_000, help="World: its size.")] = 1000,
    periods: Annotated[int, typer.Option(min=1, max=100_000, help="World: its length.")] = 60,
    events_per_period: Annotated[int, typer.Option(min=1, help="World: outcomes per individual.")] = 1,
    seed: Annotated[int, typer.Option(min=0, max=2**63, help="World: fixes its individuals and noise.")] = 0,
    individual: files.IndividualOption = "individual",
    time: files.TimeOption = "time",
    value: files.ValueOption = "value",
    arm: Annotated[str | None, typer.Option(metavar="COL", help="File: the column of arms.")] = None,
    period: files.PeriodOption = "1d",
    time_format: files.TimeFormatOption = None,
    where: files.WhereOption = None,
    word: files.WordOption = None,
    skip_missing: files.SkipOption = False,
    dump: files.DumpOption = False,
    rate: Annotated[float | None, typer.Option(min=0.01, help="The most outcomes to send a second.")] = None,
    append: Annotated[bool, typer.Option("--append", help="Add to a project with outcomes.")] = False,
    experiment: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="An experiment to feed. It may be repeated.")
    ] = None,
    every: Annotated[bool, typer.Option("--all", help="Feed every experiment.")] = False,
    config: ConfigOption = DEFAULT_CONFIG,
    as_json: JsonOption = False,
) -> None:
    """Feed experiments a simulated world, or a real log."""
    if (file is None) == (world is None):
        raise typer.BadParameter("give either a FILE or --world")
    if every and experiment:
        raise typer.BadParameter("give either --experiment or --all")
    refuse_idle_options(
        context, files.LOG_OPTIONS if world else _WORLD_OPTIONS, "--world" if world else "a FILE"
    )
    from stream_rita.backends.watching import wait_for_worker
    from stream_rita.study.replay import Feed
    from stream_rita.study.worlds import PAPER_WORLDS, Realisation

    connection = connect(config)
    timeline = connection.prepare()
    wanted = dict.fromkeys(timeline.project.experiments if every else experiment or ())
    names = [chosen(timeline, name).name for name in wanted] or [chosen(timeline, None).name]
    if world is not None:
        realisation = Realisation(PAPER_WORLDS[world].but(individuals=individuals, periods=periods), seed)
        # Wait before sending, or a second try would find that the experiment already has outcomes.
        wait_for_worker(connection)
        with closing(Feed(connection, rate, append, names)) as feed:
            result = play_world(feed, realisation, events_per_period)
    elif file is not None:
        metrics = {timeline.project.experiments[name].metric for name in names}
        log = files.log_from(context, file, connection.config.settings, metrics)
        with closing(Feed(connection, rate, append, names)) as feed:
            result = _play_log(feed, log)
    if as_json:
        print_json(vars(result) | {"note": None if world else NO_BENEFIT})
    else:
        typer.echo(describe_result(result))


def play_world(feed: "Feed", realisation: "Realisation", outcomes_each: int) -> "Progress":
    from stream_rita.study.replay_world import replay_world

    periods = realisation.world.periods
    with progress_bars() as bars:
        sent = bars.add_task("Outcomes", total=periods * realisation.size * outcomes_each)
        closed = bars.add_task("Waiting for the worker", total=periods)
        feed.on_sent = lambda count: bars.update(sent, completed=count)
        for progress in replay_world(feed, realisation, outcomes_each):
            bars.update(closed, completed=progress.periods, description=_figures(progress))
            if progress.periods % max(periods // 10, 1) == 0:
                bars.console.print(f"Period {progress.periods:>3}: {_figures(progress)}", markup=False)
    return progress


def _figures(progress: "Progress") -> str:
    summary = progress.summary
    assert summary is not None
    if progress.experiments > 1:
        return f"{progress.experiments} experiments, mean gain {progress.gain:+.2f}"
    on_arms = shares({name: arm.enrolled for name, arm in summary.arms.items()})
    return f"{on_arms}, switch rate {summary.switch_rate or 0:.3f}, gain {progress.gain:+.2f}"


def _play_log(feed: "Feed", log: "OutcomeLog") -> "Progress":
    from stream_rita.study.replay_log import replay_log

    with progress_bars() as bars:
        sent = bars.add_task("Outcomes sent", total=len(log.values))
        closed = bars.add_task("Periods closed", total=len(log.boundary_times_ms) * len(feed.lifecycles))
        feed.on_sent = lambda count: bars.update(sent, completed=count)
        return replay_log(feed, log, lambda _: bars.advance(closed))


def describe_result(result: "Progress") -> str:
    over_all = f", counted in each of {result.experiments} experiments" * (result.experiments > 1)
    lines = [
        f"Sent {counted_noun(result.outcomes, 'outcome')} and closed "
        f"{counted_noun(result.periods, 'period')} in {result.seconds:.1f} s: "
        f"{result.outcomes_per_second:,.0f} outcomes a second ({result.sent_per_second:,.0f} while sending).",
        f"Events{over_all}: {counted(result.events)}."
        if result.events
        else "Run `stream-rita status` to follow the worker.",
        NO_BENEFIT
        if result.gain is None
        else f"Gain over the RCT baseline: {result.gain:+.2f} per individual.",
    ]
    if result.gains and len(result.gains) > 1:
        lines.append(aligned({f"  {name}": f"{gain:+.2f}" for name, gain in result.gains.items()}))
    return "\n".join(lines)
