"""The report as one page that loads nothing and runs nothing, and the parts of it that the console shows."""

from base64 import b64encode
from pathlib import Path

import jinja2
from markupsafe import Markup

from stream_rita.analysis.export_files import staging
from stream_rita.analysis.report import wording
from stream_rita.analysis.report.figures import draw_figures
from stream_rita.analysis.report.findings import Findings
from stream_rita.core.estimates.guardrails import figure_name
from stream_rita.core.estimates.intervals import FEWEST


def templates_in(package: str, folder: str) -> jinja2.Environment:
    """Jinja escapes every value, so users' text stays text."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(package, folder),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters |= {"number": wording.number, "span": wording.span, "formatted": format}
    environment.globals["figure_name"] = figure_name
    return environment


_templates = templates_in("stream_rita.analysis.report", ".")


def parts_of(findings: Findings, figures: dict[str, str]) -> dict[str, Markup]:
    """The `opening` and the `tables`. Each figure is an SVG in Base64."""
    values = vars(findings) | {"verdict": wording.verdict_of(findings), "figures": figures, "fewest": FEWEST}
    return {
        part: Markup(_templates.get_template(f"{part}.html").render(values)) for part in ("opening", "tables")
    }


def render(findings: Findings) -> str:
    figures = {name: b64encode(svg).decode() for name, svg in draw_figures(findings).items()}
    return _templates.get_template("page.html").render(parts_of(findings, figures), title=findings.title)


def write_page(findings: Findings, out: Path) -> None:
    with staging(out) as directory:
        # A file's name, which is the title, need not be UTF-8.
        (directory / out.name).write_text(render(findings), "utf-8", errors="replace")
