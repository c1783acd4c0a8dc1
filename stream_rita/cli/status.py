"""The `status` command."""

import time
from typing import TYPE_CHECKING, Annotated, Any

import typer

from stream_rita.cli.common import (
    DEFAULT_CONFIG,
    ConfigOption,
    JsonOption,
    aligned,
    chosen,
    connect,
    counted,
    describe_period,
    listed,
    print_json,
    printable,
    shares,
    spelled,
    table,
)
from stream_rita.core.errors import Unavailable
from stream_rita.core.words import counted_noun

if TYPE_CHECKING:
    from stream_rita.backends.status import ExperimentStatus, RelayStatus, ShardStatus, Status

WATCH_EVERY_S = 1.0


def status(
    config: ConfigOption = DEFAULT_CONFIG,
    experiment: Annotated[str | None, typer.Option(metavar="NAME", help="This experiment, in full.")] = None,
    watch: Annotated[bool, typer.Option("--watch", help="Refresh every second, until Ctrl-C.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Show where each experiment stands, and what became of every event."""
    from rich.console import Console

    from stream_rita.backends.status import read_status

    connection = connect(config)
    while True:
        try:
            current = read_status(connection, experiment)
            if experiment is not None and experiment not in current.experiments:
                chosen(connection.timeline(), experiment)
                continue  # It was added just now.
        except Unavailable as error:
            if not watch:
                raise
            typer.echo(f"{error} Trying again.", err=True)
        else:
            if as_json:
                print_json(_plain(current, experiment))
            else:
                if watch:
                    Console().clear()
                typer.echo(_describe(current, experiment))
        if not watch:
            return
        time.sleep(WATCH_EVERY_S)


def _plain(current: "Status", name: str | None) -> dict[str, Any]:
    """The top level also has the keys of the experiment that was named, or that has the project's name."""
    from msgspec.structs import asdict

    plain, one = asdict(current), current.experiments.get(name or current.project)
    if name:
        del plain["experiments"]
    return plain | (asdict(one) if one else {})


def _describe(current: "Status", name: str | None) -> str:
    if name or list(current.experiments) == [current.project]:
        shown = [current.experiments[name or current.project]]
        parts = [aligned(_rows(current, shown[0]))]
    else:
        shown = list(current.experiments.values())
        parts = [aligned(_rows(current, None)), table([_HEADINGS, *map(_line, shown)])]
    return "\n\n".join([*parts, *(_warning(each) for each in shown if each.misexposed)])


def _rows(current: "Status", one: "ExperimentStatus | None") -> dict[str, str]:
    """The project's rows, with those of one experiment among them."""
    if one:
        rows = {"Experiment": f"{one.experiment}, {_state(one)}, period {one.period} open"}
    else:
        rows = {"Project": f"{current.project}, {counted_noun(len(current.experiments), 'experiment')}"}
    rows["Workers"] = str(current.workers or "none; start `stream-rita worker`")
    rows |= _experiment_rows(one) if one else {"Events": f"{current.records:,}"}
    rows |= {"Not yet counted": counted_noun(current.lag, "record"), "Commands": counted(current.commands)}
    if current.rejections:
        rows["Rejected as"] = f"{counted(current.rejections)}; see {current.project}.rejected"
    if current.relay:
        rows |= _describe_relay(current.relay, current.project)
    if one and one.last_period:
        rows[f"Period {one.last_period.period}"] = describe_period(one.last_period)
    others = tuple(f"experiments.{name}." for name in current.experiments if one and name != one.experiment)
    if changes := [each for each in current.coming_changes if not each.setting.startswith(others)]:
        rows["From next boundary"] = listed([f"{each.setting} = {spelled(each.new)}" for each in changes])
    if days := current.retention_days:
        rows["Retention"] = days if isinstance(days, str) else f"{days:g} day{'s' * (days != 1)}"
    return rows | {f"Shard {shard.shard}": _describe_shard(shard) for shard in current.shards}


def _experiment_rows(one: "ExperimentStatus") -> dict[str, str]:
    rows, settings = {}, one.settings
    if settings.traffic < 1 or settings.layer:
        rows["Traffic"] = _traffic(one)
    if settings.eligible:
        rules = (f"{key} is {' or '.join(values)}" for key, values in settings.eligible.items())
        rows["Eligible"] = printable("; ".join(rules))
    rows["Enrolled"] = f"{one.enrolled:,} ({shares(one.arms)})"
    rows["Events"] = f"{one.records:,}: {counted(one.events)}"
    return rows | ({"Events outside": _outside(one)} if one.outside else {})


_HEADINGS = ("Experiment", "State", "Period", "Traffic", "Enrolled", "Arms", "Events outside")


def _line(one: "ExperimentStatus") -> tuple[str, ...]:
    return (
        one.experiment,
        _state(one),
        str(one.period),
        _traffic(one),
        f"{one.enrolled:,}",
        shares(one.arms),
        _outside(one),
    )


def _state(one: "ExperimentStatus") -> str:
    if one.off:
        return "off"
    if one.ended is not None:
        return f"ended on {printable(one.ended)}"
    return "paused" if one.paused else "running"


def _traffic(one: "ExperimentStatus") -> str:
    layer = one.settings.layer
    return f"{one.settings.traffic * 100:g}%" + (f" of {layer}" if layer else "")


def _outside(one: "ExperimentStatus") -> str:
    from stream_rita.core.state.explaining import OUTSIDE_CAUSES

    return counted({words: one.outside.get(cause, 0) for cause, words in OUTSIDE_CAUSES.items()})


def _warning(one: "ExperimentStatus") -> str:
    return (
        f"Warning: {counted_noun(one.misexposed, 'event')} from outside {one.experiment} named an arm "
        f"other than its default, {printable(one.settings.default_arm)}. Those individuals got that arm, "
        "and are in no figure. Check that the app delivers what lookups answer, and gives events the same "
        "attributes."
    )


def _describe_relay(relay: "RelayStatus", project: str) -> dict[str, str]:
    rows = {
        "Relay": relay.problem or f"{counted_noun(relay.lag or 0, 'offset')} of {relay.topic} not yet relayed"
    }
    if total := sum(relay.events.values()):
        rows["Relay's events"] = f"{total:,}: {counted(relay.events)}"
    if relay.rejections:
        rows["Relay rejected as"] = f"{counted(relay.rejections)}; see {project}.rejected"
    return rows


def _describe_shard(shard: "ShardStatus") -> str:
    owner = f"on {shard.owner}" if shard.owner else "no owner"
    if shard.checkpoint_age_s is None:
        return f"{owner}, no checkpoint in Redis, so its counts are missing"
    period = f", in period {shard.period}" if shard.period else ""
    return f"{owner}{period}, checkpoint written {shard.checkpoint_age_s:.0f} s ago"
