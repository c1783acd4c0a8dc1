"""The report as one page that loads nothing and runs nothing."""

from base64 import b64encode
from importlib.resources import files
from pathlib import Path

import jinja2

from stream_rita.analysis.export_files import staging
from stream_rita.analysis.report import wording
from stream_rita.analysis.report.figures import draw_figures
from stream_rita.analysis.report.findings import Findings
from stream_rita.core.estimates.intervals import FEWEST


def render(findings: Findings) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"number": wording.number, "span": wording.span, "formatted": format}
    environment.globals["optimised_name"] = wording.optimised_name
    template = environment.from_string(files(__package__).joinpath("page.html").read_text("utf-8"))
    figures = {name: b64encode(svg).decode() for name, svg in draw_figures(findings).items()}
    return template.render(
        vars(findings), verdict=wording.verdict_of(findings), figures=figures, fewest=FEWEST
    )


def write_page(findings: Findings, out: Path) -> None:
    with staging(out) as directory:
        # A file's name, which is the title, need not be UTF-8.
        (directory / out.name).write_text(render(findings), "utf-8", errors="replace")
