"""Upgrades live experiments that the released code made. The core, on the same input, says what is right."""

import csv
import io
import json
import random
import signal
import subprocess
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import patch

import pytest

from stream_rita import Client
from stream_rita.backends.history import read_history
from stream_rita.backends.individuals import look_for
from stream_rita.core.formats.packing import RULES_VERSION
from stream_rita.core.state.profile import profiles_of
from tests.support.driver import Driver
from tests.support.history import check_history
from tests.support.live import PATIENCE_S, changed_program, toml

RELEASE = "b53427d"
NAMES = [f"u{number}" for number in range(40)]
ENROLLED = NAMES[1:]  # The first is forgotten.

DIE = "import os, signal\ndef die(): os.kill(os.getpid(), signal.SIGKILL)"
# These two change the released code. They act once the file `armed` exists.
DIE_IN_A_FOLD = """
from stream_rita.backends.store import RedisStore
from stream_rita.core import checkpoint
checkpoint._CHUNK, run = 4, RedisStore._run
def dying(self, action, *rest):
    state = run(self, action, *rest)
    if (action, state) == ("fold", "more") and os.path.exists({armed!r}):
        die()
    return state
RedisStore._run = dying
"""
DIE_IN_A_CLOSE = """
from stream_rita.backends.kafka.producing import KafkaWriter
commit = KafkaWriter.commit
def dying(self, journal):
    offset = commit(self, journal)
    if journal[-1][2] == 2 and os.path.exists({armed!r}):  # The tag of a ballot.
        die()
    return offset
KafkaWriter.commit = dying
"""
DIE_BEFORE_THE_SNAPSHOT = """
from stream_rita.worker.snapshots import Snapshots
Snapshots.write = lambda *_: die()
"""
# Looks everyone up until its input ends, and then prints each distinct answer.
OLD_APP = """
import json, select
from stream_rita import Client, RitaError
client, answers, last = Client.from_config(sys.argv[1]), set(), False
while True:
    try:
        answers.add(json.dumps(client.arms(sys.argv[2:])))
    except RitaError as error:
        answers.add(json.dumps(str(error)))
    if last is False:
        print(flush=True)
    if last:
        break
    last = select.select([sys.stdin], [], [], 0.02)[0]
print("\\n".join(answers))
"""


@pytest.fixture(scope="module")
def released(tmp_path_factory):
    """Python that puts the released package first on the path."""
    root, folder = Path(__file__).parents[2], tmp_path_factory.mktemp("released")
    done = subprocess.run(["git", "archive", RELEASE, "stream_rita"], cwd=root, capture_output=True)
    if done.returncode:
        pytest.fail(f"This checkout lacks commit {RELEASE}. Run `git fetch --unshallow`.", pytrace=False)
    with tarfile.open(fileobj=io.BytesIO(done.stdout)) as archive:
        archive.extractall(folder, filter="data")
    return (
        f"import sys; sys.path.insert(0, {str(folder)!r}); sys.modules.update(starlette=None, uvicorn=None)"
    )


class Upgrade:
    """Holds an experiment that the released worker runs, and a `Driver` that is sent the same."""

    def __init__(self, experiment, released, fault=""):
        self.live, self.model, self._rng = experiment, Driver(**experiment.settings), random.Random(1)
        self._armed, self.sent = experiment.directory / "armed", []
        self.old_program = changed_program(released, DIE, fault.format(armed=str(self._armed)))
        self.old = experiment.worker(program=self.old_program).ready()
        with patch.object(experiment.connection, "prepare"):  # It would add this release's topics.
            self.send([{"type": "enroll", "individual": "u3", "attributes": {"grade": "4"}}])
        self.outcomes()
        self.command("boundary")
        self.command("forget", individual="u0")
        self.command("override", individual="u1", arm="B")
        self.outcomes()
        self.command("boundary")
        self.outcomes()
        self.checkpointed()

    def send(self, events):
        self.live.send(events)
        self.model.send(*events)
        self.sent += events

    def outcomes(self):
        values = ((name, self._rng.randrange(64) / 64) for name in NAMES * 2)
        self.send([{"individual": name, "value": x, "id": self._rng.getrandbits(40)} for name, x in values])

    def command(self, type, **fields):
        self.live.command(type, **fields)
        self.model.command(type, **fields)

    def checkpointed(self):
        return self.live.checkpointed(len(self.model.summaries), self.model.fates.total())

    def close_and_die(self):
        self._armed.touch()
        self.command("boundary")
        assert self.old.process.wait(PATIENCE_S) == -signal.SIGKILL

    def wait(self):
        connection = self.live.connection
        self.live.wait_until(
            lambda: all(each and each.rules == RULES_VERSION for each in connection.headers())
        )

    def check(self):
        """Nothing was lost, and it goes on as if today's release had run it all along."""
        live, repeats = self.live, self.model.fates["repeat"]
        self.wait()
        self.send([event for event in self.sent[:161] if "id" in event])
        self.outcomes()
        self.command("boundary")
        assert self.model.fates["repeat"] == repeats + 4 * len(ENROLLED)
        headers = self.checkpointed()
        assert live.decisions() == self.model.histories
        assert len(live.summaries(len(self.model.summaries))) == len(self.model.summaries)
        assert [each.state.fates(live.name) for each in headers] == [
            each.state.fates(live.name) for each in self.model.shards
        ]
        assert look_for(live.connection, "u0").status == "forgotten"
        for name in ENROLLED:
            known = look_for(live.connection, name)
            assert profiles_of(known.header.state, name, known.record)[live.name] == self.model.profile(name)
        records = {
            key: x for store in live.connection.stores for part in store.scan() for key, x in part.items()
        }
        blocks = filter(None, read_history(live.connection.log))
        check_history(blocks, self.model.histories, records, live.connection.headers()[0].state)


def exported(experiment, name, **options):
    experiment.run("export", "--out", path := experiment.directory / f"{name}.csv", **options)
    tables = (
        csv.DictReader(io.StringIO(each.read_text())) for each in sorted(path.parent.glob(f"{name}*.csv"))
    )
    return [sorted(table, key=lambda row: (row["individual"], row.get("period"))) for table in tables]


def retentions(experiment):
    found = experiment.connection.topics.settings()
    return {topic: found[topic]["retention.ms"].value for topic in ("outcomes", "decisions", "rejected")}


def grow(upgrade, client):
    """It becomes a project. The app sends what it sent before, and its client keeps the short form."""
    live, name = upgrade.live, upgrade.live.name
    own = {key: x for key, x in live.settings.items() if key not in ("name", "measure")}
    added = {"arms": ["short", "long"], "metric": "value", "enroll": "outcome"}
    tables = live.tables | {
        "project": {"name": name},
        "metrics": {"value": {"measure": "mean"}, "lessons": {"measure": "sum"}},
        "experiments": {name: own | {"metric": "value", "enroll": "outcome"}, "length": added},
    }
    (path := live.directory / "project.toml").write_text(
        "".join(f"{key} = {toml(x)}\n" for key, x in tables.items())
    )
    changes = live.json("apply", config=path)["changes"]
    assert [change["setting"] for change in changes] == ["metrics.lessons", "experiments.length"]
    upgrade.outcomes()
    upgrade.command("boundary")
    upgrade.checkpointed()
    assert live.decisions() == upgrade.model.histories
    assert sorted(
        each["individual"] for each in live.read("decisions") if each.get("experiment") == "length"
    ) == sorted(ENROLLED)
    assert client.arms(ENROLLED) == {individual: upgrade.model.arm(individual) for individual in ENROLLED}


def test_after_a_clean_stop_nothing_is_lost_or_shortened_and_no_lookup_is_wrong(live, released):
    experiment = live(holdout=0.2, min_ranked=2)
    upgrade = Upgrade(experiment, released)
    rows, kept = exported(experiment, "old", program=upgrade.old_program), retentions(experiment)
    assert upgrade.old.stop() == 0

    arms, lookups = (
        {name: upgrade.model.arm(name) for name in ENROLLED},
        Client.from_config(experiment.path, lookup_timeout_s=30),
    )
    command = [sys.executable, "-c", f"{released}\n{OLD_APP}", experiment.path, *ENROLLED]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as app:
        app.stdout.readline()
        experiment.worker()
        with ThreadPoolExecutor(1) as pool:
            upgraded = pool.submit(upgrade.wait)
            while not upgraded.done():
                assert lookups.arms(ENROLLED) == arms
        answers = list(map(json.loads, app.communicate()[0].splitlines()))
    assert [answer for answer in answers if isinstance(answer, dict)] == [arms]
    assert all("upgrade" in answer for answer in answers if answer != arms) and len(answers) > 1

    assert retentions(experiment) == kept and kept["outcomes"] == "-1"
    for before, after in zip(rows, exported(experiment, "new"), strict=True):
        assert len(before) >= len(ENROLLED)
        assert [{column: row[column] for column in before[0]} for row in after] == before
    upgrade.check()
    grow(upgrade, lookups)
    experiment.run("verify")


def test_after_a_kill_half_way_through_a_fold(live, released):
    experiment = live(min_ranked=2, tables={"topics": {"retention_days": 400}})
    upgrade = Upgrade(experiment, released, DIE_IN_A_FOLD)
    upgrade.close_and_die()
    kept = retentions(experiment)
    assert any(key.endswith(b"staged") for key in experiment.redis_bytes())
    experiment.worker()
    upgrade.check()
    assert retentions(experiment) == kept and kept["outcomes"] == str(400 * 86_400_000)


def test_after_a_kill_half_way_through_a_close_that_brings_new_settings(live, released):
    experiment = live(shards=2, min_ranked=2)
    upgrade = Upgrade(experiment, released, DIE_IN_A_CLOSE)
    changes = {"bounds": [0.3, 0.7]}
    upgrade.command("settings", experiment=experiment.settings | changes)
    upgrade.outcomes()
    upgrade.checkpointed()
    upgrade.close_and_die()
    experiment.worker(config=experiment.config_file(**changes))
    upgrade.wait()
    assert all(
        each.state.timeline.of(None).experiment.bounds == (0.3, 0.7)
        for each in experiment.connection.headers()
    )
    upgrade.check()


def test_with_redis_empty_and_interrupted_half_way(live, released):
    experiment = live(shards=2, min_ranked=2)
    upgrade = Upgrade(experiment, released)
    upgrade.old.kill()
    experiment.empty_redis()
    interrupted = experiment.worker(program=changed_program(DIE, DIE_BEFORE_THE_SNAPSHOT))
    assert interrupted.process.wait(PATIENCE_S) == -signal.SIGKILL
    assert experiment.messages("history", isolation="read_uncommitted")
    experiment.worker()
    upgrade.check()


def test_input_that_the_new_rules_read_differently_is_refused_and_the_remedy_works(live, released):
    source = {"topic": "events", "fields": {"individual": "user", "value": "score"}}
    experiment = live(shards=2, min_ranked=2, tables={"source": source})
    upgrade = Upgrade(experiment, released)
    # The release remembered 64 ids, and so counted this retried upload twice. `u5` is on shard 1.
    upload = [{"individual": "u5", "value": 1, "id": f"e{number}"} for number in range(70)]
    assert experiment.connection.stores[1].inspect(["u5"])[1][0]
    experiment.send(upload * 2)
    experiment.boundary()
    experiment.checkpointed(3)
    upgrade.old.stop()
    experiment.empty_redis()
    published = experiment.decisions()
    assert published["u5"][-1]["previous"]["outcomes"] == 142

    refused = experiment.worker()
    assert refused.process.wait(PATIENCE_S) == 1
    assert "Run the previous release" in refused.log and not experiment.redis_bytes()

    old = experiment.worker(program=upgrade.old_program).ready()
    experiment.checkpointed(3)
    assert old.stop() == 0
    experiment.worker()
    upgrade.wait()
    known = look_for(experiment.connection, "u5")
    assert profiles_of(known.header.state, "u5", known.record)[experiment.name].lifetime.outcomes == 146
    assert experiment.decisions() == published and not experiment.read("rejected")
    experiment.wait_until(lambda: experiment.connection.recorded().source)  # Only now is the file recorded.
