"""Changing the settings of a live experiment, on purpose and by accident."""

import json
import random

from typer.testing import CliRunner

from stream_rita.backends.connection import Connection
from stream_rita.backends.kafka.topic_definitions import DAY_MS, EXPIRING
from stream_rita.backends.kafka.topics import retention_ms
from stream_rita.cli import app
from stream_rita.core.errors import RitaError
from stream_rita.core.formats.snapshot import pack_trailer
from stream_rita.replica.loading import load_from_kafka
from stream_rita.replica.together import finish


def run(config, *arguments):
    """What the command prints, or its error. It runs in this process, which is quicker."""
    done = CliRunner().invoke(app, [*arguments, "--config", str(config)])
    assert done.exception is None or isinstance(done.exception, RitaError), repr(done.exception)
    return f"Error: {done.exception}" if done.exception else done.stdout


def days(experiment):
    found = experiment.connection.topics.settings()
    return [(limit := retention_ms(found[topic])) and limit / DAY_MS for topic in EXPIRING]


def test_only_apply_goes_back_to_an_earlier_file(live):
    experiment = live(caliper=0.1)
    earlier, later, recorded = (
        experiment.path,
        experiment.config_file(caliper=0.2),
        experiment.connection.recorded,
    )
    owner = experiment.worker().ready()
    shown = run(later, "apply", "--dry-run")
    assert "0.1 -> 0.2  (from the next boundary)" in shown and "Nothing was changed." in shown
    assert recorded().project.only_experiment().caliper == 0.1
    assert "Recorded." in run(later, "apply")
    assert run(later, "apply") == "The recorded settings are those of the file.\n"
    assert "Error: A fixed setting has changed" in run(experiment.config_file(salt="other"), "apply")

    commands = len(experiment.read("control"))
    standby = experiment.worker(config=earlier).ready()
    assert owner.stop() == 0
    for worker in (standby, experiment.worker(config=earlier).ready()):
        assert "This file has settings that were replaced" in worker.log
    assert len(experiment.read("control")) == commands == 2
    experiment.boundary()
    assert experiment.checkpointed(1)[0].state.timeline.of(None).experiment.caliper == 0.2

    changes = json.loads(run(earlier, "apply", "--json"))["changes"]
    assert changes == [{"setting": f"experiments.{experiment.name}.caliper", "old": 0.2, "new": 0.1}]
    experiment.boundary()
    assert experiment.checkpointed(2)[0].state.timeline.of(None).experiment.caliper == 0.1


def test_apply_changes_the_retention_but_deletes_nothing_that_no_snapshot_covers(live):
    experiment = live()
    experiment.send([{"individual": "u1", "value": 1}])

    def apply(wanted, *options):
        return run(experiment.config_file({"topics": {"retention_days": wanted}}), "apply", *options)

    for wanted, expected in [(90, [90, 90, 7]), ("unlimited", [None, None, 7]), (2.5, [2.5] * 3)]:
        assert "Recorded." in apply(wanted)
        experiment.wait_until(lambda expected=expected: days(experiment) == expected)
    assert "2.5 -> 1.0" in apply(1, "--dry-run")
    assert "are those of the file" in run(experiment.path, "apply")  # A file that names none keeps it.
    assert "outcomes that no snapshot covers" in apply(1e-8)
    assert days(experiment) == [2.5] * 3


def test_commands_tell_an_unknown_id_from_a_forgotten_one(live):
    experiment = live(tables={"topics": {"retention_days": "unlimited"}})
    experiment.worker()
    experiment.send([{"individual": name, "value": 1} for name in ("here", "gone")])
    experiment.send([{"type": "forget", "individual": "gone"}])
    experiment.checkpointed(records=3)
    for arguments, expected in [
        (["show", "gone"], "Error: gone is not enrolled: they were forgotten."),
        (["show", "typo"], "Error: typo is not enrolled: they have sent nothing"),
        (["override", "gone", "B"], "Error: Nothing was sent: gone was forgotten."),
        (["override", "typo", "--clear"], "typo is not enrolled, so there is no override to clear."),
        (["override", "new", "B"], "new is kept on B. They were not enrolled, and now are."),
        (["override", "here", "B"], "here is kept on B.\n"),
        (["forget", "gone"], "gone was already forgotten."),
        (["forget", "typo"], "typo is not enrolled, so check the id's spelling."),
        (["forget", "here"], "Forgetting here. Kafka keeps their records for good."),
    ]:
        assert run(experiment.path, *arguments).startswith(expected)


def test_init_suggests_the_config_that_it_wrote(tmp_path):
    path = tmp_path / "my file.toml"
    assert f"`stream-rita worker --config '{path}'`" in run(path, "init", "--measure", "mean")


def test_an_apply_that_another_overtakes_says_so(live, monkeypatch):
    experiment = live(policy="pooled", arms=["A", "B", "C"])
    run(experiment.path, "apply")
    theirs, ours = experiment.config_file(arms=["A", "B"]), experiment.config_file(caliper=0.2)
    send = Connection.command

    def send_second(connection, command):
        monkeypatch.undo()
        assert "Recorded." in run(theirs, "apply")
        send(connection, command)

    monkeypatch.setattr(Connection, "command", send_second)
    assert "Error: Someone else changed the project" in run(ours, "apply")
    assert experiment.connection.recorded().project.only_experiment().caliper is None


def test_a_snapshot_holds_more_settings_than_fit_one_kafka_record(live):
    experiment, rng = live(), random.Random(0)
    for _ in range(3):
        schools = [rng.randbytes(16).hex() for _ in range(10_000)]
        file = experiment.config_file(eligible={"school": schools})
        assert "Recorded." in run(file, "apply")
    worker = experiment.worker(config=file).ready()
    experiment.boundary()
    experiment.checkpointed(1)
    assert worker.stop() == 0
    log = experiment.connection.log
    loaded = finish(load_from_kafka(log, experiment.connection.config.settings, 0))
    assert sum(map(len, pack_trailer(loaded.trailer))) > 2**20
    assert loaded.shard.timeline.of(None).experiment.eligible == {"school": tuple(schools)}
