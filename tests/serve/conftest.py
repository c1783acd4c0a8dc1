from contextlib import closing

import pytest

from tests.support.live import Live
from tests.support.lookups import KNOWN, TOKEN


@pytest.fixture(scope="module")
def running(servers, tmp_path_factory):
    """An experiment of two shards, in its second period, and a `serve` that wants a token."""
    with closing(Live(servers, tmp_path_factory.mktemp("lookup"), shards=2, holdout=0.2)) as experiment:
        experiment.send([{"individual": name, "value": n} for n, name in enumerate(KNOWN)])
        experiment.command("override", individual="u0", arm="B")
        experiment.boundary()
        server = experiment.start("serve", env={"STREAM_RITA_SERVE__TOKEN": TOKEN + "\n"})
        experiment.worker()
        experiment.checkpointed(period=1)
        yield experiment, server.ready()
