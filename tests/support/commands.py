"""A project in the long form on real servers, and its commands run in this process, which is quicker."""

import json

from typer.testing import CliRunner

from stream_rita.backends.connection import Connection
from stream_rita.cli import app
from stream_rita.config import load_config
from stream_rita.core.errors import RitaError
from tests.support.live import Live, toml

METRICS = {"correct": {"measure": "mean", "range": [0, 1]}, "lessons": {"measure": "sum"}}


def printed(config, *arguments):
    """What the command prints, or its error."""
    done = CliRunner().invoke(app, [*map(str, arguments), "--config", str(config)])
    assert isinstance(done.exception, RitaError | SystemExit | None), repr(done.exception)
    if isinstance(done.exception, RitaError):
        return f"Error: {done.exception}"
    return done.output if done.exit_code else done.stdout


def design(**settings):
    return {"arms": ["A", "B"], "metric": "correct"} | settings


class LiveProject(Live):
    """Change `metrics` or `experiments`, and then call `save` or `apply`."""

    def __init__(self, servers, directory, experiments, metrics=METRICS, shards=1, tables=None):
        super().__init__(servers, directory, tables)
        self.experiments, self.metrics, self.shards = dict(experiments), dict(metrics), shards
        self.connection = Connection(load_config(self.save()))

    def save(self):
        tables = {"project": {"name": self.name, "shards": self.shards}, **self.tables}
        tables |= {"metrics": self.metrics, "experiments": self.experiments}
        self.path.write_text("".join(f"{name} = {toml(table)}\n" for name, table in tables.items()))
        return self.path

    def apply(self, *options):
        return printed(self.save(), "apply", *options)

    def printed(self, *arguments):
        return printed(self.path, *arguments)

    def parsed(self, *arguments):
        return json.loads(self.printed(*arguments, "--json"))

    def caught_up(self):
        """Waits until Redis holds everything that was sent."""

        def reached():
            end = self.connection.log.ends("control", [0])[0]
            headers = self.connection.headers()
            read = all(header and header.position.control == end for header in headers)
            return read and self.parsed("status")["lag"] == 0

        self.wait_until(reached)
