import json
import time
from typing import TYPE_CHECKING, Annotated

import typer

from stream_rita.cli.common import (
    DEFAULT_CONFIG,
    ConfigOption,
    JsonOption,
    aligned,
    connect,
    counted,
    describe_period,
    print_json,
    printable,
    shares,
)
from stream_rita.core.errors import Unavailable
from stream_rita.core.words import counted_noun

if TYPE_CHECKING:
    from stream_rita.admin.status import RelayStatus, ShardStatus, Status

WATCH_EVERY_S = 1.0


def status(
    config: ConfigOption = DEFAULT_CONFIG,
    watch: Annotated[bool, typer.Option("--watch", help="Refresh every second, until Ctrl-C.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Show where the experiment stands, and what became of every record."""
    from rich.console import Console

    from stream_rita.admin.status import read_status

    connection = connect(config)
    while True:
        try:
            current = read_status(connection)
        except Unavailable as error:
            if not watch:
                raise
            typer.echo(f"{error} Trying again.", err=True)
        else:
            if as_json:
                print_json(current)
            else:
                if watch:
                    Console().clear()
                typer.echo(_describe(current))
        if not watch:
            return
        time.sleep(WATCH_EVERY_S)


def _describe(current: "Status") -> str:
    state = "paused" if current.paused else "running"
    if current.ended is not None:
        state = f"ended on {printable(current.ended)}"
    rows = {
        "Experiment": f"{current.experiment}, {state}, period {current.period} open",
        "Workers": str(current.workers or "none; start `stream-rita worker`"),
        "Enrolled": f"{current.enrolled:,} ({shares(current.arms)})",
        "Records": f"{current.records:,}: {counted(current.events)}",
        "Not yet counted": f"{current.lag:,}",
        "Commands": counted(current.commands),
    }
    if current.rejections:
        rows["Rejected as"] = f"{counted(current.rejections)}; see {current.experiment}.rejected"
    if current.relay:
        rows |= _describe_relay(current.relay, current.experiment)
    if current.last_period:
        rows[f"Period {current.last_period.period}"] = describe_period(current.last_period)
    if current.coming_changes:
        changes = (
            f"{each.setting} = {json.dumps(each.new, ensure_ascii=False)}" for each in current.coming_changes
        )
        rows["From next boundary"] = printable(", ".join(changes))
    if days := current.retention_days:
        rows["Retention"] = days if isinstance(days, str) else f"{days:g} day{'s' * (days != 1)}"
    return aligned(rows | {f"Shard {shard.shard}": _describe_shard(shard) for shard in current.shards})


def _describe_relay(relay: "RelayStatus", experiment: str) -> dict[str, str]:
    rows = {
        "Relay": relay.problem or f"{counted_noun(relay.lag or 0, 'offset')} of {relay.topic} not yet relayed"
    }
    if total := sum(relay.events.values()):
        rows["Relay's events"] = f"{total:,}: {counted(relay.events)}"
    if relay.rejections:
        rows["Relay rejected as"] = f"{counted(relay.rejections)}; see {experiment}.rejected"
    return rows


def _describe_shard(shard: "ShardStatus") -> str:
    owner = f"on {shard.owner}" if shard.owner else "no owner"
    if shard.period is None:
        return f"{owner}, no checkpoint in Redis, so its counts are missing above"
    return f"{owner}, in period {shard.period}, checkpoint written {shard.checkpoint_age_s:.0f} s ago"
