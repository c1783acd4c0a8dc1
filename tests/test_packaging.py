"""The project is not on PyPI, so nothing may ask an installer for it by name."""

import re
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
NAME = r"stream[-_.]rita"


def test_no_message_or_page_installs_the_project_by_name():
    by_name = re.compile(
        rf"{NAME}\[|\b(?:pip3?|pipx|uv|uv tool|poetry) (?:install|add) (?:-\S+ )*\W{{0,2}}{NAME}"
    )
    patterns = ["*.md", "docs/**/*.md", "deploy/**/*", ".ci/*", "benchmarks/**/*.py"]
    patterns += [f"stream_rita/**/*.{suffix}" for suffix in ("py", "toml", "html")]
    files = [path for pattern in patterns for path in ROOT.glob(pattern) if path.is_file()]
    assert [path for path in files if by_name.search(path.read_text())] == []


def test_no_extra_names_the_project_and_the_test_extra_repeats_those_that_it_needs():
    assert [each for extra in EXTRAS.values() for each in extra if re.match(NAME, each, re.IGNORECASE)] == []
    assert {each for name in EXTRAS.keys() - {"bench", "lint"} for each in EXTRAS[name]} <= set(
        EXTRAS["test"]
    )


def test_every_dependency_states_a_lowest_version():
    assert [each for each in PROJECT["dependencies"] + EXTRAS["study"] if ">=" not in each] == []
