"""The `relay` command, and its preview."""

from collections import Counter
from typing import TYPE_CHECKING, Annotated, Any

import typer

from stream_rita.cli.common import (
    DEFAULT_CONFIG,
    ConfigOption,
    HostOption,
    JsonOption,
    PortOption,
    counted,
    print_json,
    printable,
)

if TYPE_CHECKING:
    from stream_rita.core.mapping.source import Source

_USUAL_RECORDS = 20


def relay(
    config: ConfigOption = DEFAULT_CONFIG,
    preview: Annotated[
        bool, typer.Option("--preview", help="Show what the newest records would become, and write nothing.")
    ] = False,
    records: Annotated[
        int | None,
        typer.Option(min=1, max=10_000, show_default=str(_USUAL_RECORDS), help="How many to preview."),
    ] = None,
    skip_lost: Annotated[
        bool, typer.Option("--skip-lost", help="Go on although records aged out before they were read.")
    ] = False,
    port: PortOption = 9465,
    host: HostOption = "127.0.0.1",
    as_json: JsonOption = False,
) -> None:
    """Copy outcomes from the app's own topic. Serves /metrics, /healthz and /readyz."""
    from stream_rita.config import load_config
    from stream_rita.relay import preview as previews
    from stream_rita.relay.metrics import RelayMetrics
    from stream_rita.relay.service import Relay
    from stream_rita.relay.source import source_of
    from stream_rita.runtime.process import run_process

    if as_json and not preview:
        raise typer.BadParameter("--json goes with --preview")
    if records is not None and not preview:
        raise typer.BadParameter("--records goes with --preview")
    if skip_lost and preview:
        raise typer.BadParameter("--skip-lost does not apply to --preview; leave it out")
    loaded = load_config(config)
    if preview:
        rows = previews.preview(loaded, records or _USUAL_RECORDS)
        if as_json:
            print_json(rows)
        else:
            typer.echo(_describe(rows, source_of(loaded)))
        return
    service = Relay(loaded, skip_lost)
    run_process(service, RelayMetrics(service), loaded.name, host, port)


def _describe(rows: list[dict[str, Any]], source: "Source") -> str:
    import json

    from stream_rita.core.mapping.source import listed
    from stream_rita.core.words import counted_noun

    if not rows:
        return f"{source.topic} holds no committed records."
    lines = []
    for row in rows:
        what = json.dumps(row["outcome"], ensure_ascii=False) if "outcome" in row else row.get("detail", "")
        lines.append(f"{row['partition']:>3}:{row['offset']:<10} {row['fate']:8}  {printable(what)}".rstrip())
        lines += [
            f"{'':14} {'in part':8}  {printable(part['detail'])}" for part in row.get("also_rejected", ())
        ]
    fates = Counter(row["fate"] for row in rows)
    newest = counted_noun(len(rows), "event")
    lines.append(f"The newest {newest} of {source.topic}: {counted(fates)}. Nothing was written.")
    if fates["skipped"] == len(rows):
        lines.append("None matches a `where`. Check it, or look further back with --records.")
    outcomes = [row["outcome"] for row in rows if "outcome" in row]
    for name, paths in source.fields:
        if paths and outcomes and not any(name in outcome for outcome in outcomes):
            result = "none is copied" if name == "arm" else f"no outcome has `{name}`"
            lines.append(
                f"None has {printable(' or '.join(listed(paths)))}, so {result}. Check source.fields."
            )
    return "\n".join(lines)
