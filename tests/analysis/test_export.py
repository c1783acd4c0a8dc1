import csv
import json
import random

import duckdb
import pytest

from stream_rita.analysis import export_files
from stream_rita.analysis.export import export, write_export
from stream_rita.analysis.export_files import Files, database, open_export
from stream_rita.analysis.individuals import roster_of
from stream_rita.backends.history import read_history
from stream_rita.backends.snapshots import latest_trailer
from stream_rita.core.errors import RitaError
from stream_rita.core.formats.format1_history import HistoryBuilder
from stream_rita.core.settings import Experiment
from stream_rita.local import free_port
from stream_rita.replica.loading import load
from stream_rita.replica.together import finish
from stream_rita.study.simulation import Simulator, steps
from stream_rita.study.worlds import PAPER_WORLDS, Realisation
from tests.frozen.archive import FOLDER, Archive, Stack
from tests.support.changing import drive, first_tables
from tests.support.driver import Driver, first_settings
from tests.support.exported import export_shard, history_of, simulate
from tests.support.streams import random_settings


def table(path):
    return records(duckdb.connect().execute("FROM read_parquet(?) ORDER BY 1, 2", [str(path)]))


def records(found):
    return [
        dict(zip([column[0] for column in found.description], row, strict=True)) for row in found.fetchall()
    ]


def outcomes(**values):
    return [{"individual": name, "value": value} for name, value in values.items()]


def quietly(*_):
    pass


def test_a_live_export_follows_absence_overrides_and_forgets(live, tmp_path):
    experiment, out = live(shards=2), tmp_path / "out.parquet"
    experiment.send([{"type": "enroll", "individual": "ann", "attributes": {"grade": 4}}])
    assert export(experiment.connection, out, quietly).individuals == 0  # No worker has read it.
    worker = experiment.worker()
    experiment.send(outcomes(ann=1, bob=2, gone=3, back=4, moved=5))
    experiment.boundary()
    experiment.send([*outcomes(ann=6), {"type": "forget", "individual": "back"}])
    experiment.command("forget", individual="gone")
    experiment.command("override", individual="moved", arm="A")
    experiment.command("override", individual="moved", arm="B")
    experiment.send([{"type": "enroll", "individual": "back"}, *outcomes(back=7, moved=8)])
    experiment.send([{"individual": "moved", "value": 100, "arm": "A"}])
    experiment.boundary()
    experiment.send(outcomes(ann=9, bob=10))
    experiment.boundary()
    experiment.send(outcomes(ann=1000, newcomer=1000))
    experiment.checkpointed(period=3, records=15)

    printed = experiment.json("export", "--out", out)
    rows, decisions = table(out), experiment.decisions()
    assert [(r["individual"], r["period"], r["response"], r["reason"], r["decided_in"]) for r in rows] == [
        ("ann", 1, 1, "enrolled", 1),
        ("ann", 2, 6, "policy", 2),
        ("ann", 3, 9, "policy", 3),
        ("back", 2, 7, "enrolled", 2),
        ("back", 3, None, "policy", 3),
        ("bob", 1, 2, "enrolled", 1),
        ("bob", 2, None, "policy", 2),
        ("bob", 3, 10, "policy", 2),
        ("moved", 1, 5, "enrolled", 1),
        ("moved", 2, 8, "override", 2),
        ("moved", 3, None, "override", 3),
    ]
    for row in rows:
        last = [d for d in decisions[row["individual"]] if d["period"] == row["decided_in"]][-1]
        assert (row["arm"], row["probability"]) == (last["arm"], last["probability"])
    assert [row["rank"] for row in rows[:3]] == [0.2, 0.5, 0.5]
    people = table(Files.of(out).individuals)
    assert [
        (p["individual"], p["first_period"], p["total"], p["uncredited"], p["attributes"]) for p in people
    ] == [
        ("ann", 1, 16, 0, '{"grade":4}'),
        ("back", 2, 7, 0, "{}"),
        ("bob", 1, 12, 0, "{}"),
        ("moved", 1, 113, 1, "{}"),
        ("newcomer", 4, 0, 0, "{}"),
    ]
    assert all(p["first_arm"] == decisions[p["individual"]][0]["arm"] for p in people)
    assert (printed["periods"], printed["rows"], printed["individuals"], printed["notes"]) == (3, 11, 5, [])
    # One was overridden.
    assert experiment.json("report")["holdout"]["groups"][0]["total"] == (16 + 7 + 12) / 3

    # No worker reads these three.
    worker.stop()
    experiment.wait_until(lambda: not experiment.connection.log.workers())
    experiment.command("forget", individual="ann")
    experiment.send([{"type": "forget", "individual": "bob"}])
    experiment.boundary()
    assert "no worker has closed them" in export(experiment.connection, out, quietly).notes[0]
    assert {row["individual"] for row in table(out)} == {"back", "moved"}

    # It needs neither Redis nor what the snapshots cover, and a failure leaves the last export.
    before, log = table(out), experiment.connection.log
    experiment.worker().ready().stop()
    experiment.tables["redis"] = {"url": f"redis://127.0.0.1:{free_port()}"}
    for shard in range(2):
        position = latest_trailer(log, shard).header.position
        for partition, offset in position.outcomes.items():
            log.trim("outcomes", partition, offset)
    for partition, end in log.ends("decisions", range(4)).items():
        log.trim("decisions", partition, end)
    experiment.run("export", "--out", out, config=experiment.config_file())
    assert [row for row in table(out) if row["period"] < 4] == before

    digests = Files.of(out).digests()
    experiment.send([b"not a block"], topic="history")
    with pytest.raises(RitaError, match="something else is writing there"):
        export(experiment.connection, out, quietly)
    assert Files.of(out).digests() == digests
    assert not list(tmp_path.glob(".stream-rita-*"))


def test_a_period_that_closes_during_the_read_is_never_mixed_in(live, tmp_path):
    experiment, names = live(shards=2), [f"u{number}" for number in range(3000)]
    experiment.worker()
    closed, stages = [], set()

    def play():
        experiment.send(outcomes(**dict.fromkeys(names, 1)))
        experiment.boundary()
        closed[:] = experiment.summaries(len(closed) + 1)

    def play_at_each_stage(stage, *_):
        if stage not in stages:
            stages.add(stage)
            play()

    play()
    manifest = export(experiment.connection, tmp_path / "out.parquet", play_at_each_stage)
    assert 1 <= manifest.periods < len(closed)
    assert (manifest.rows, manifest.notes) == (3000 * manifest.periods, [])
    assert {person["total"] for person in table(tmp_path / "out.individuals.parquet")} == {manifest.periods}


def rows_from(decisions, roster):
    """What the export must hold, worked out from the published decisions one at a time."""
    lifecycle, columns = roster.lifecycle, roster.columns
    firsts = dict(zip(columns["individual"].tolist(), columns["first_period"].tolist(), strict=True))
    rows, latest = {}, {}
    for decision in decisions:
        name, period, past = decision["individual"], decision["period"], decision["previous"]
        if period < firsts.get(name, period + 1):
            continue
        if past and past["period"] >= firsts[name]:
            rows[name, past["period"]] = {"individual": name} | past | latest[name]
        latest[name] = {"reason": decision["reason"], "decided_in": period}
        own = {key: decision[key] for key in ("individual", "period", "arm", "probability")}
        rows[name, period] = own | {"response": None, "rank": None, "outcomes": 0} | latest[name]
    return [rows[key] for key in sorted(rows) if key[1] < lifecycle.period]


@pytest.mark.parametrize("seed", range(6))
def test_the_rows_say_what_the_published_decisions_say(tmp_path, seed):
    driver, rng = Driver(**random_settings(seed, shards=1 + seed % 3)), random.Random(seed)
    names = [f"u{number}" for number in range(25)]
    for period in range(1, 13):
        for _ in range(4):
            driver.send(*outcomes(**{name: rng.random() for name in rng.sample(names, 6)}))
            driver.command("override", individual=rng.choice(names), arm=rng.choice(["A", "B", None, None]))
        driver.command("forget", individual=rng.choice(names))
        driver.send({"type": "enroll", "individual": rng.choice(names)})
        if command := {5: ("pause", {}), 6: ("resume", {}), 10: ("end", {"arm": "best"})}.get(period):
            driver.command(command[0], **command[1])
        driver.close(discard=period in (3, 11))
    roster = roster_of(driver.shards, driver.name, list)
    write_export(Files.of(tmp_path / "out.parquet"), roster, driver.history, [])
    expected = rows_from(driver.decisions, roster)
    assert table(tmp_path / "out.parquet") == expected and len(expected) > 100


@pytest.mark.parametrize("path", sorted(FOLDER.glob("format-1/*.gz")), ids=lambda path: path.name)
def test_an_upgrade_loses_no_row(tmp_path, path):
    archive = Archive.read(path)
    stack = Stack.of(archive, archive.redis)
    stack.work()
    stack.send(archive.sequel)
    stack.work()
    numbers = range(stack.experiment.shards)
    shards = [
        finish(load(stack.log, stack.stores[n], first_settings(stack.experiment), n)).shard for n in numbers
    ]
    roster = roster_of(shards, stack.experiment.name, list)
    write_export(Files.of(tmp_path / "out.parquet"), roster, filter(None, read_history(stack.log)), [])
    expected = rows_from(map(json.loads, archive.published["decisions"]), roster)
    assert table(tmp_path / "out.parquet") == expected and len(expected) > 100


GUARDED = [
    "=1+1",
    "+x",
    "-x",
    "@x",
    "\t=1",
    " x",
    "'x",
    "042",
    "1.50",
    "1e5",
    "123456789012",
    "1-2",
    "3/4/25",
]
GUARDED += ["MAR1", "true", "12:30", "5%", "$5", "#N/A"]
UNTOUCHED = ["42", "0", "u123", "x ", 'a,"b"\r\nc', "NULL", "学生", "3f2a9c1e-0000-4000-8000-000000000000"]


def test_csv_keeps_text_as_text_and_reads_back_exactly(tmp_path):
    simulator = Simulator(Experiment(name="x", arms=("=A", "-B"), measure="mean"))
    enrolled = simulator.enroll(GUARDED + UNTOUCHED)
    simulator.close()
    folder = tmp_path / "it's [a]=b*"
    folder.mkdir()
    out = export_shard(folder / "out.csv", simulator.shard, history_of(enrolled))
    for path in Files.of(out)[:2]:
        with path.open(newline="", encoding="utf-8") as file:
            rows = list(csv.DictReader(file))
        assert {row["individual"] for row in rows} == {*UNTOUCHED, *(f"'{name}" for name in GUARDED)}
        assert {row["arm"] for row in rows} == {"'=A", "'-B"}
    with database() as db:
        open_export(db, Files.of(out))
        for name in ("exported_rows", "individuals"):
            assert {row[0] for row in db.execute(f"FROM {name}").fetchall()} == {*GUARDED, *UNTOUCHED}


def test_rows_go_out_in_parts_and_add_up_to_the_lifetime_totals(tmp_path, monkeypatch):
    monkeypatch.setattr(export_files, "_PART_ROWS", 500)
    world = PAPER_WORLDS[2].but(individuals=200, periods=12, presence=0.6, late_joiners=0.3)
    shard, batches = simulate(world, holdout=0.3)
    parts_written = []

    def watched():
        yield from batches
        parts_written.extend(tmp_path.glob("*/*.parquet"))

    rows = table(export_shard(tmp_path / "out.parquet", shard, watched()))
    assert len(parts_written) >= 2
    assert len({(row["individual"], row["period"]) for row in rows}) == len(rows)
    for person in table(tmp_path / "out.individuals.parquet"):
        own = [row for row in rows if row["individual"] == person["individual"]]
        assert sum(row["response"] or 0 for row in own) == pytest.approx(person["total"], abs=1e-7)
        assert {row["reason"] == "holdout" for row in own} == {person["group"] == "holdout"}


def test_rows_whose_decision_aged_out_before_an_upgrade_have_no_reason(tmp_path):
    made = list(
        steps(
            Realisation(PAPER_WORLDS[2].but(individuals=10, periods=3), seed=1),
            Experiment(name="x", arms=("A", "B"), measure="mean"),
        )
    )
    kept = [value for step in made[1:] for _, values in step.closed.decisions[0].encode() for value in values]
    history = history_of(*HistoryBuilder(made[-1].shard).add(kept))
    rows = table(export_shard(tmp_path / "out.parquet", made[-1].shard, history))
    assert {(row["period"], row["reason"], row["decided_in"]) for row in rows} == {
        (2, None, None),
        (3, "policy", 3),
    }
    assert (
        "decisions of 10 individuals have left Kafka"
        in Files.of(tmp_path / "out.parquet").manifest.read_text()
    )


def test_files_of_different_exports_are_not_read_as_one(tmp_path):
    for name, periods in (("a", 2), ("b", 3)):
        export_shard(
            tmp_path / f"{name}.csv", *simulate(PAPER_WORLDS[2].but(individuals=10, periods=periods))
        )
    (tmp_path / "b.individuals.csv").replace(tmp_path / "a.individuals.csv")
    for name, message in (("a", "has changed since the export"), ("b", "b.individuals.csv: No such file")):
        with database() as db, pytest.raises(RitaError, match=message):
            open_export(db, Files.of(tmp_path / f"{name}.csv"))
    assert json.loads((tmp_path / "a.csv.manifest.json").read_text())["periods"] == 2


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("out.xlsx", "End its name in .parquet or .csv"),
        ("nowhere/out.csv", "No such file"),
        ("d.csv", "regular"),
    ],
)
def test_a_bad_destination_is_refused_before_any_server_is_asked(tmp_path, name, message):
    (tmp_path / "d.csv").mkdir()
    with pytest.raises(RitaError, match=message):
        export(None, tmp_path / name, quietly)


@pytest.mark.parametrize("suffix", [".parquet", ".csv"])
def test_each_experiment_of_a_changing_project_has_its_own_export(tmp_path, suffix):
    tables = first_tables(shards=2)
    driver = Driver(tables)

    def exported(name):
        roster, files = (
            roster_of(driver.shards, name, lambda: driver.history),
            Files.of(tmp_path / f"out{suffix}"),
        )
        write_export(files, roster, driver.history, [])
        with database() as db:
            manifest = open_export(db, files)
            rows, people = (
                records(db.execute(f"FROM {each} ORDER BY 1, 2")) for each in ("exported_rows", "individuals")
            )
        assert rows == rows_from([each for each in driver.decisions if each["experiment"] == name], roster)
        assert len(rows) > 20 and manifest.notes == []
        return manifest, {person["individual"]: person for person in people}

    drive(driver, tables, range(1, 5))
    _, before = exported("length")
    drive(driver, tables, range(5, 9))
    driver.command("forget", individual=(gone := min(before)))
    manifest, after = exported("length")  # It has been removed.
    kept = [name for name in before if name in after]
    assert manifest.ended_in == 3 and gone not in after and len(kept) >= len(before) - 5
    assert [after[name]["total"] for name in kept] == [before[name]["total"] for name in kept]
    assert manifest.log[-1].what == "remove"

    assert exported("colour")[0].periods == 7
    manifest, people = exported("hints")
    offers = json.loads((tmp_path / f"out{suffix}.manifest.json").read_text())["offers"]
    assert offers[2:] == [
        {"name": "C", "first_period": 1, "removed_in": 4},
        {"name": "D", "first_period": 3, "removed_in": None},
    ]
    assert manifest.guardrails["lessons"].measure == "sum"
    assert {person["group"] for person in people.values()} == {"policy", "holdout", "former_holdout"}
    assert {person["first_arm"] for person in people.values()} == set("ABCD")
    assert not [name for name in people if name.startswith("outsider")]

    driver.send(
        {"individual": "new", "values": {"lessons": 4}, "arms": {"hints": "A"}},
        {"individual": "new", "values": {"lessons": 3}},
    )
    driver.close(experiment="hints")
    new = exported("hints")[1]["new"]
    assert (new["lessons_total"], new["lessons_outcomes"], new["outcomes"]) == (7, 2, 0)
