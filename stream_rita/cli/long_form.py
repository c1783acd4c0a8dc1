"""Rewrites a config's `[experiment]` table in the long form, and keeps every comment and every other line."""

import re
import tomllib
from collections.abc import Iterator

from stream_rita.core.errors import RitaError

_HEADER = re.compile(r"""(\s*\[\s*)(?:experiment|"experiment"|'experiment')(?=\s*[].])""")
_SETTING = re.compile(r"""\s*(?:# ?)?["']?(\w+)["']?\s*=""")  # Also one that is commented out.
_MOVES = {"project": ("name", "shards", "salt"), "metric": ("measure", "goal", "range")}


def in_long_form(text: str, name: str) -> str:
    """The same project, whose one experiment is called `name`. The text must be valid TOML."""
    statements = list(_statements(text))
    headers = [at for at, each in enumerate(statements) if each.lstrip().startswith("[")]
    own = (at for at in headers if tomllib.loads(statements[at]) == {"experiment": {}})
    if (start := next(own, None)) is None:
        raise RitaError("The file has no [experiment] line. Write its settings under one, and try again.")
    end = next((at for at in headers if at > start), len(statements))
    statements = [
        _HEADER.sub(rf"\1experiments.{name}", each) if _HEADER.match(each) else each for each in statements
    ]

    moved, kept, comments = dict.fromkeys(_MOVES, ""), "", ""
    for statement in statements[start + 1 : end]:
        setting = _SETTING.match(statement)
        if not setting and statement.lstrip().startswith("#"):
            comments += statement  # They go with the setting that follows.
            continue
        key = setting[1] if setting else None
        if table := next((table for table, keys in _MOVES.items() if key in keys), None):
            moved[table] += comments + statement
        else:
            kept += comments + statement
        if key == "salt" and not statement.lstrip().startswith("#"):
            kept += statement  # In the short form, one salt serves both the project and the experiment.
        comments = ""
    stated = tomllib.loads(text)["experiment"]
    implied = {
        "metric": 'metric = "value"\n',
        "enroll": 'enroll = "outcome"   # Any outcome enters an individual, as in the short form.\n',
    }
    own_table = "".join(line for key, line in implied.items() if key not in stated) + kept + comments
    return "".join(
        [
            *statements[:start],
            f"[project]\n{moved['project']}\n",
            f"[metrics.{stated.get('metric', 'value')}]\n{moved['metric']}\n",
            statements[start],
            re.sub(r"\n{3,}", "\n\n", own_table),
            *statements[end:],
        ]
    )


def _statements(text: str) -> Iterator[str]:
    """Splits TOML into lines, but keeps together those of one value."""
    statement = ""
    for line in text.removesuffix("\n").split("\n"):
        statement += f"{line}\n"
        try:
            tomllib.loads(statement)
        except tomllib.TOMLDecodeError:
            continue
        yield statement
        statement = ""
