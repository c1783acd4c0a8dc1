"""The `report` command."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from stream_rita.cli import files
from stream_rita.cli.common import (
    DEFAULT_CONFIG,
    ConfigOption,
    ExperimentOption,
    JsonOption,
    chosen,
    connect,
    print_json,
    printable,
    refuse_idle_options,
    stages,
    study_extra,
)
from stream_rita.core.errors import RitaError

if TYPE_CHECKING:
    from stream_rita.analysis.report.findings import Findings
    from stream_rita.backends.connection import Connection

DEFAULT_OUT = Path("report.html")
_COLUMNS = ("individual", "period", "arm", "probability", "response")


def report(
    context: typer.Context,
    file: Annotated[
        Path | None,
        typer.Argument(
            help="An export, or a trial with the columns individual, period, arm, probability and response. "
            "Without it, the live experiment."
        ),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The page. Unless --json is given, report.html.")
    ] = None,
    reference: Annotated[
        str | None,
        typer.Option(metavar="ARM", help="The arm to compare the others with; by default the first."),
    ] = None,
    individual: files.IndividualOption = "individual",
    period: Annotated[str, typer.Option(metavar="COL", help="File: the column of periods.")] = "period",
    arm: Annotated[str, typer.Option(metavar="COL", help="File: the column of arms.")] = "arm",
    probability: Annotated[
        str, typer.Option(metavar="COL", help="File: the column of the arm's probability.")
    ] = "probability",
    response: Annotated[str, typer.Option(metavar="COL", help="File: the column of responses.")] = "response",
    where: files.WhereOption = None,
    experiment: ExperimentOption = None,
    config: ConfigOption = DEFAULT_CONFIG,
    as_json: JsonOption = False,
) -> None:
    """Say whether the policy helped, in one self-contained page."""
    if out is not None and out.suffix.lower() not in (".html", ".htm"):  # So that it never replaces data.
        raise RitaError(f"The report is a web page, and {out} is not named like one. End its name in .html.")
    if file and experiment:
        raise typer.BadParameter("--experiment does not apply to a file; leave it out")
    if file is None:
        refuse_idle_options(context, (*_COLUMNS, "where"), "the live experiment")
    names = {role: name for role in _COLUMNS if (name := context.params[role]) != role}
    out = out or (None if as_json else DEFAULT_OUT)
    findings = make_report(
        file or connect(config), out, reference, experiment, names, files.conditions(where)
    )
    from stream_rita.analysis.report.wording import verdict_of

    if as_json:
        print_json({"verdict": verdict_of(findings)} | vars(findings))
    else:
        typer.echo(f"{describe_report(findings)}\nWrote {out}.")


def make_report(
    source: "Path | Connection",
    out: Path | None,
    reference: str | None = None,
    experiment: str | None = None,
    names: dict[str, str] | None = None,
    where: dict[str, list[str]] | None = None,
) -> "Findings":
    with study_extra("A report"):
        from stream_rita.analysis.report.findings import find
        from stream_rita.analysis.report.page import write_page
        from stream_rita.analysis.report.sources import open_evidence, open_live_evidence

    with stages() as on_progress:
        if isinstance(source, Path):
            on_progress("Reading the file", 0, 0)
            opening = open_evidence(source, names, where)
        else:
            name = chosen(source.timeline(), experiment, removed_too=True).name
            opening = open_live_evidence(source, name, on_progress)
        with opening as evidence:
            on_progress("Estimating", 0, 0)
            findings = find(evidence, reference)
        if out is not None:
            write_page(findings, out)
    return findings


def describe_report(findings: "Findings") -> str:
    from stream_rita.analysis.report.wording import verdict_of

    verdict = verdict_of(findings)
    lines = [
        verdict.sentence,
        verdict.outlook,
        verdict.participation,
        verdict.guardrails,
        verdict.arms,
        *verdict.caveats,
    ]
    return "\n".join(printable(line) for line in [*lines, *findings.notes] if line)
