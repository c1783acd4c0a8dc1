"""Backup and restore on real servers."""

import re
import shlex
import threading
import time
from collections import Counter
from contextlib import closing, contextmanager
from itertools import count
from pathlib import Path

import duckdb
import pytest
from msgspec.structs import replace

from stream_rita.admin import restore as restoring
from stream_rita.admin.backup import back_up
from stream_rita.admin.restore import restore
from stream_rita.analysis.export import export, write_export
from stream_rita.analysis.export_files import Files
from stream_rita.analysis.individuals import roster_of
from stream_rita.backends.connection import Connection
from stream_rita.backends.history import read_history
from stream_rita.backends.kafka.relay_position import delete_bookmarks, delete_relay_group
from stream_rita.config import load_config
from stream_rita.core.errors import RitaError
from stream_rita.core.events.commands import Settings
from stream_rita.local import local_servers
from tests.relay.app import App, done
from tests.support.changing import drive, first_tables, play
from tests.support.driver import Driver
from tests.support.live import toml

PAGE = Path(__file__).resolve().parents[2] / "docs" / "backup.md"


def quietly(*_):
    pass


def tables(path):
    return [
        duckdb.execute("FROM read_parquet(?) ORDER BY 1, 2", [str(each)]).fetchall()
        for each in Files.of(path)[:2]
    ]


def exported(experiment):
    path = experiment.directory / "out.parquet"
    assert export(experiment.connection, path, quietly).notes == []
    return tables(path)


def reconfigure(experiment, **settings):
    experiment.settings |= settings
    experiment.path = experiment.config_file()
    experiment.connection = Connection(load_config(experiment.path))
    experiment.reconnect()


def destroy(experiment):
    log = experiment.connection.log
    experiment.wait_until(lambda: not log.workers() and delete_relay_group(log))
    experiment.empty_redis()
    names = delete_bookmarks(log) + experiment.connection.topics.delete()
    reconfigure(experiment)
    experiment.wait_until(lambda: not Connection(experiment.connection.config).log.describe_named(names))


def test_resharding_under_load_changes_no_decision(live, tmp_path):
    with closing(App(live, holdout=0.2)) as app:
        experiment, numbers, path = app.experiment, count(), tmp_path / "hints.backup"
        twin = Driver(**experiment.settings)
        steps = re.findall(r"^stream-rita (.*)", PAGE.read_text().split("## Changing")[1], re.MULTILINE)

        def run(step):
            words = [experiment.name if word == "hints" else word for word in shlex.split(step)]
            return experiment.run(*words, cwd=tmp_path).stdout

        def send(chosen):
            events = [
                done(n, userId=f"u{n % (50 + n // 100)}", result={"correct": n * n % 7}) for n in chosen
            ]
            app.send(events)
            twin.send(
                *({"individual": e["userId"], "value": e["result"]["correct"], "id": e["n"]} for e in events)
            )

        def send_more(size):
            send([next(numbers) for _ in range(size)])

        @contextmanager
        def load():
            def keep_sending():
                while not stopped.wait(0.02):
                    send_more(5)

            stopped, thread = threading.Event(), threading.Thread(target=keep_sending)
            thread.start()
            try:
                yield
            finally:
                stopped.set()
                thread.join()

        def command(kind, **fields):
            experiment.checkpointed(records=twin.fates.total())
            experiment.command(kind, **fields)
            decisions = twin.command(kind, **fields)
            headers = experiment.checkpointed(period=len(twin.summaries))
            assert (
                sum((Counter(header.state.fates(experiment.name)) for header in headers), Counter())
                == twin.fates
            )
            return decisions

        def close():
            decided, published, expected = command("boundary"), experiment.decisions(), twin.histories
            assert [published[name][-1] for name in decided] == [expected[name][-1] for name in decided]
            assert len(decided) > 40

        worker = experiment.worker().ready()
        with app.relaying():
            send_more(200)
            close()
            command("forget", individual="u7")
            command("override", individual="u8", arm="B")

        with load():  # The documented steps.
            worker.stop()
            assert "1 experiment" in run(steps[0])
            run(steps[1])
            reconfigure(experiment, shards=4)
            assert "into 4 shards" in run(steps[2])
        worker = experiment.worker().ready()
        with app.relaying():
            send_more(200)
            close()
            with load():  # A backup beside a busy worker and relay.
                time.sleep(0.3)
                back_up(experiment.connection, path, quietly)
                time.sleep(0.3)
        worker.stop()
        destroy(experiment)
        reconfigure(experiment, shards=2)
        assert restore(experiment.connection, path, quietly).relay_resumes
        worker = experiment.worker().ready()
        with app.relaying():
            send([0, 1])  # Their ids are remembered from before both restores.
            send_more(200)
            close()

        assert twin.fates["repeat"] == 2 and twin.fates["forgotten"] > 0
        write_export(
            Files.of(tmp_path / "twin.parquet"), roster_of(twin.shards, twin.name, list), twin.history, []
        )
        assert exported(experiment) == tables(tmp_path / "twin.parquet")
        assert [without(each) for each in experiment.read("periods")] == [
            without(each) for each in twin.summaries
        ]
        assert experiment.json("verify")["equal"]["redis"] == ["equal", "equal"]
        assert "settings that were replaced" not in worker.log and "Recording the settings" not in worker.log


def without(summary):
    return {key: value for key, value in summary.items() if key not in ("time", "settings")}


@pytest.fixture
def unread(live):
    """Makes an experiment with some periods of input, which no worker has read."""

    def make(**options):
        experiment, names = live(**options), [f"u{number}" for number in range(40)]
        experiment.send([{"type": "enroll", "individual": "u1", "attributes": {"grade": 4}}])
        experiment.connection.command(
            Settings(experiment.connection.config.settings.project, retention_days=3.0)
        )
        for period in range(3):
            # If these were sent again after a restore, they would be older than the boundary, and so late.
            now_s = time.time()
            experiment.send({"individual": n, "value": int(n[1:]) % 9 * period, "time": now_s} for n in names)
            experiment.send([b"not json", {"type": "forget", "individual": f"u2{period}"}])
            experiment.command("override", individual=f"u1{period}", arm="A")
            experiment.boundary()
        experiment.send([{"individual": "u1", "value": 5}])
        return experiment

    return make


def test_a_move_to_other_servers_carries_the_unread_input(unread, live, tmp_path):
    old, path = unread(shards=2, policy="pooled", measure="level"), tmp_path / "move.backup"
    facts = old.json("backup", path)
    assert (facts["individuals"], facts["experiments"], path.stat().st_mode & 0o777) == (37, 1, 0o600)
    with local_servers() as servers:
        new = live(servers, **old.settings | {"shards": 4})
        assert new.json("restore", path)["notes"] == []
        assert new.connection.topics.settings()["outcomes"]["retention.ms"].value == str(3 * 86_400_000)
        for experiment in (old, new):
            experiment.worker()
            experiment.send({"individual": f"u{number}", "value": number % 5} for number in range(45))
            experiment.boundary()
        for experiment in (old, new):
            experiment.checkpointed(period=4)
        assert new.decisions() == old.decisions()
        assert list(map(without, new.read("periods"))) == list(map(without, old.read("periods")))
        assert len(new.read("rejected")) == len(old.read("rejected")) == 3
        rows, individuals = exported(new)
        assert [rows, individuals] == exported(old)
        assert len(individuals) == 42 and not {"u20", "u21", "u22"} & {row[0] for row in individuals}
        new.close()


class Interrupted(Exception):
    pass


def test_a_restore_refuses_what_is_wrong_and_can_be_run_again(unread, tmp_path, monkeypatch):
    experiment, path = unread(), tmp_path / "a.backup"
    back_up(experiment.connection, path, quietly)
    with pytest.raises(RitaError, match="already holds data"):
        restore(experiment.connection, path, quietly)
    worker = experiment.worker()
    experiment.checkpointed(period=3, records=128)
    back_up(experiment.connection, path, quietly)
    expected = exported(experiment)
    blocks = len(list(filter(None, read_history(experiment.connection.log))))
    with pytest.raises(RitaError, match="Workers are running"):
        restore(experiment.connection, path, quietly)
    worker.stop()
    with pytest.raises(RitaError, match="Redis already holds data"):
        restore(experiment.connection, path, quietly)
    destroy(experiment)

    whole, bad = path.read_bytes(), tmp_path / "bad.backup"
    places = [*range(0, len(whole), len(whole) // 40), 19, 20, len(whole) - 33, len(whole) - 1]
    flipped = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in places]
    for content in [*(whole[:at] for at in places), *flipped, whole + b"\n"]:
        bad.write_bytes(content)
        with pytest.raises(RitaError, match=r"cut off or damaged|is not a backup"):
            restore(experiment.connection, bad, quietly)
    with pytest.raises(RitaError, match=r"holdout is 0\.5"):
        restore(Connection(load_config(experiment.config_file(holdout=0.5))), path, quietly)
    assert experiment.connection.log.describe() == {}

    def interrupt(stage, after):
        def on_progress(doing, *_):
            if doing == stage and next(seen) == after:
                raise Interrupted

        seen = count()
        with pytest.raises(Interrupted):
            restore(experiment.connection, path, on_progress)

    def fail(_):
        raise Interrupted

    reconfigure(experiment, shards=2)
    monkeypatch.setattr(restoring, "COMMIT_BYTES", 1)
    interrupt("Restoring", 3)
    monkeypatch.undo()
    interrupt("Writing the snapshots", 1)  # Shard 0's is written, and shard 1's is not.
    with monkeypatch.context() as patch:
        patch.setattr(experiment.connection, "command", fail)
        interrupt("No stage", 0)
    restore(experiment.connection, path, quietly)
    assert exported(experiment) == expected
    assert [each["period"] for each in experiment.read("periods")] == [1, 2, 3]
    assert 0 < len(list(filter(None, read_history(experiment.connection.log)))) <= blocks
    with pytest.raises(RitaError, match="already holds data"):
        restore(experiment.connection, path, quietly)

    destroy(experiment)
    interrupt("Writing the snapshots", 1)
    worker = experiment.worker()
    assert worker.process.wait(90) == 1 and "Live." not in worker.log
    assert experiment.connection.headers() == [None, None]
    experiment.wait_until(lambda: not experiment.connection.log.workers())
    restore(experiment.connection, path, quietly)
    experiment.worker()
    experiment.checkpointed(period=3, records=128)
    assert exported(experiment) == expected


@pytest.mark.parametrize(
    ("name", "message"),
    [("rita.toml", "is not a backup"), (".", "is not a backup"), ("no/b", "No such file")],
)
def test_a_bad_destination_is_refused_before_any_server_is_asked(tmp_path, name, message):
    (tmp_path / "rita.toml").write_text("kept")
    with pytest.raises(RitaError, match=message):
        back_up(None, tmp_path / name, quietly)
    assert [each.read_text() for each in tmp_path.iterdir()] == ["kept"]


def test_a_changing_project_goes_on_as_its_undisturbed_twin(live, tmp_path):
    project, path = live(tables={"topics": {"partitions": 6}}), tmp_path / "app.backup"
    own, twins = first_tables(project.name, shards=3), first_tables(project.name)
    twin = Driver(twins)
    twin.apply(twins)

    def configure(tables):
        project.path.write_text(
            "".join(f"{key} = {toml(table)}\n" for key, table in (tables | project.tables).items())
        )
        project.connection = Connection(load_config(project.path))
        return project.connection

    def apply(tables):
        project.send([configure(tables).config.settings.encode()], topic="control")

    def both(periods):
        play(own, project.send, project.command, apply, periods)
        drive(twin, twins, periods)

    apply(own)
    worker = project.worker().ready()
    both(range(1, 3))
    project.summaries(len(twin.summaries))
    worker.stop()
    both(range(3, 7))  # No worker reads these.
    back_up(project.connection, path, quietly)
    before = project.connection.timeline().lifecycles
    project.run("destroy", "--confirm", project.name)
    own["project"]["shards"] = 2
    restore(configure(own), path, quietly)
    for name, lifecycle in project.connection.timeline().lifecycles.items():
        assert replace(lifecycle, experiment=None) == replace(before[name], experiment=None)

    project.reconnect()
    project.worker().ready()
    both(range(7, 9))
    assert list(map(without, project.summaries(len(twin.summaries)))) == list(map(without, twin.summaries))
    for name in ("hints", "length", "colour"):
        project.run("export", "--experiment", name, "--out", tmp_path / "ours.parquet")
        roster = roster_of(twin.shards, name, lambda: twin.history)
        write_export(Files.of(tmp_path / "twin.parquet"), roster, twin.history, [])
        assert tables(tmp_path / "ours.parquet") == tables(tmp_path / "twin.parquet")
    assert project.json("report", "--experiment", "length")["ended_in"] == 3
    assert project.json("verify")["difference"] is None
