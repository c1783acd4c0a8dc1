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
    from stream_rita.config import Config


def relay(
    config: ConfigOption = DEFAULT_CONFIG,
    preview: Annotated[
        bool, typer.Option("--preview", help="Show what the newest records would become, and write nothing.")
    ] = False,
    records: Annotated[int, typer.Option(min=1, max=10_000, help="How many to preview.")] = 20,
    skip_lost: Annotated[
        bool, typer.Option("--skip-lost", help="Go on although records aged out before they were read.")
    ] = False,
    port: PortOption = 9465,
    host: HostOption = "127.0.0.1",
    as_json: JsonOption = False,
) -> None:
    """Copy outcomes from the app's own topic. Serves /metrics, /healthz and /readyz."""
    from stream_rita.config import load_config
    from stream_rita.relay.service import Relay
    from stream_rita.runtime.process import run_process

    if as_json and not preview:
        raise typer.BadParameter("--json goes with --preview")
    loaded = load_config(config)
    if preview:
        rows = _preview(loaded, records)
        if as_json:
            print_json(rows)
        else:
            typer.echo(_describe(rows, loaded))
        return
    service = Relay(loaded, skip_lost)
    run_process(service, service, loaded.experiment.name, host, port)


def _preview(config: "Config", count: int) -> list[dict[str, Any]]:
    import msgspec

    from stream_rita.backends.kafka import KafkaLog
    from stream_rita.relay.service import Translator, source_of
    from stream_rita.relay.source import Source

    translator = Translator(config)
    messages = Source(KafkaLog(config), source_of(config).topic).newest(count)
    mapped = translator.map(messages, as_worker=True)
    rows: list[dict[str, Any]] = [
        {"partition": message.partition(), "offset": message.offset(), "fate": "skipped"}
        for message in messages
    ]
    for position, outcome in zip(mapped.positions, mapped.outcomes, strict=True):
        rows[position] |= {"fate": "copied", "outcome": msgspec.json.decode(outcome)}
    for position, problem in mapped.problems.items():
        rows[position] |= {"fate": "rejected", **problem._asdict()}
    return rows


def _describe(rows: list[dict[str, Any]], config: "Config") -> str:
    import json

    from stream_rita.relay.service import source_of

    source = source_of(config)
    if not rows:
        return f"{source.topic} holds no records yet."
    lines = []
    for row in rows:
        what = json.dumps(row["outcome"], ensure_ascii=False) if "outcome" in row else row.get("detail", "")
        lines.append(f"{row['partition']:>3}:{row['offset']:<10} {row['fate']:8}  {printable(what)}".rstrip())
    fates = Counter(row["fate"] for row in rows)
    lines.append(f"The newest {len(rows)} of {source.topic}: {counted(fates)}. Nothing was written.")
    if fates["skipped"] == len(rows):
        lines.append("None matches source.where. Check it, or look further back with --records.")
    outcomes = [row["outcome"] for row in rows if "outcome" in row]
    for name, path in source.fields.paths.items():
        if outcomes and not any(name in outcome for outcome in outcomes):
            lines.append(f"None has {printable(path)}, so no outcome has `{name}`. Check source.fields.")
    return "\n".join(lines)
