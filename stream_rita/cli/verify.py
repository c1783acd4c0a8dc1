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

_TELL_EVERY_S = 10  # Where there is no terminal to draw a bar on.
_NOT_COMPARED = {
    "absent": "it holds no checkpoint. A worker writes one",
    "moving": "its checkpoint kept changing, or a worker died writing it. Try again while a worker is quiet",
}


def verify(config: ConfigOption = DEFAULT_CONFIG, as_json: JsonOption = False) -> None:
    """Recompute the experiment, and compare it with what was published and stored. Writes nothing."""
    from stream_rita.admin.matching import Difference
    from stream_rita.admin.verify import Verifier
    from stream_rita.backends.inbox import read_control
    from stream_rita.core.events.timeline import first_settings
    from stream_rita.runtime.logs import set_up_logs

    connection = connect(config)
    log, experiment = connection.log, connection.timeline().experiment
    set_up_logs(experiment.name)
    verifier = Verifier(log, connection.stores, first_settings(read_control(log)) or experiment)
    total = sum(log.ends("outcomes", range(log.describe()["outcomes"].partitions)).values())
    try:
        with progress_bars() as bars:
            task, told_s = bars.add_task("Starting", total=total), time.monotonic()
            for doing in verifier.run():
                done = min(verifier.offsets_read, total)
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
        return
    typer.echo(
        f"No difference in {report.decisions:,} decisions, {report.summaries:,} summaries and "
        f"{report.redis_records:,} Redis records, recomputed from {report.records:,} input records."
    )
    for shard, compared in enumerate(report.redis):
        if compared != "equal":
            typer.echo(f"Redis was not compared for shard {shard}: {_NOT_COMPARED[compared]}.")
