"""The `verify` command."""

import time

import typer

from stream_rita.cli.common import (
    DEFAULT_CONFIG,
    ConfigOption,
    JsonOption,
    connect,
    print_json,
    progress_bars,
)
from stream_rita.core.errors import RitaError
from stream_rita.core.words import counted_noun

_TELL_EVERY_S = 10  # How often progress is printed when there is no terminal to draw a bar on.
_NOT_COMPARED = {
    "absent": "it holds no checkpoint. Start a worker, which writes one",
    "moving": (
        "its checkpoint kept changing or is behind, or a worker died writing it. Try again "
        "while a worker runs and few events arrive"
    ),
}


def verify(config: ConfigOption = DEFAULT_CONFIG, as_json: JsonOption = False) -> None:
    """Recompute the project, and compare it with what was published and stored. Writes nothing."""
    from stream_rita.admin.matching import Difference
    from stream_rita.admin.verify import Verifier
    from stream_rita.core.events.fields import iso_time
    from stream_rita.runtime.logs import set_up_logs

    connection = connect(config)
    log, timeline = connection.log, connection.timeline()
    set_up_logs(connection.config.name)
    verifier = Verifier(log, connection.stores, timeline.first_settings)
    total = sum(log.ends("outcomes", range(log.describe()["outcomes"].partitions)).values())
    try:
        with progress_bars() as bars:
            task, told_s = bars.add_task("Starting", total=total), time.monotonic()
            doing = "Starting"
            for stage in verifier.run():
                doing, done = stage or doing, min(verifier.offsets_read, total)
                bars.update(task, description=doing, completed=done)
                if bars.disable and time.monotonic() > told_s + _TELL_EVERY_S:
                    told_s = time.monotonic()
                    typer.echo(f"{doing}: {done:,} of {total:,} records", err=True)
    except Difference as difference:
        if as_json:
            print_json({"difference": str(difference), "equal": None})
        raise
    report = verifier.report
    if as_json:
        print_json({"difference": None, "equal": report})
    else:
        since = (
            "the start"
            if report.from_snapshot_s is None
            else f"the snapshot of {iso_time(report.from_snapshot_s)}"
        )
        typer.echo(
            f"No difference in {counted_noun(report.decisions, 'decision')}, "
            f"{counted_noun(report.summaries, 'summary', 'summaries')} and "
            f"{counted_noun(report.redis_records, 'Redis record')}, recomputed from "
            f"{counted_noun(report.records, 'event')}.\n"
            f"That covers period {report.from_period} to the open period {report.to_period}, from {since}. "
            f"The history agrees with {counted_noun(report.histories, 'current decision')}."
        )
    for shard, compared in enumerate(report.redis):
        if compared != "equal":
            raise RitaError(f"Redis was not compared for shard {shard}: {_NOT_COMPARED[compared]}.")
