"""The project is not on PyPI, so nothing may ask an installer for it by name."""

import re
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
EXTRAS = PROJECT["optional-dependencies"]
NAME = r"stream[-_.]rita"


def test_no_extra_names_the_project_and_the_test_extra_repeats_those_that_it_needs():
    assert [each for extra in EXTRAS.values() for each in extra if re.match(NAME, each, re.IGNORECASE)] == []
    assert {*EXTRAS["study"], *EXTRAS["avro"]} <= set(EXTRAS["test"])


def test_every_dependency_states_a_lowest_version():
    assert [each for each in PROJECT["dependencies"] + EXTRAS["study"] if ">=" not in each] == []
