import csv
import json
from unittest.mock import Mock

import duckdb
import pytest

from stream_rita.analysis import export_files
from stream_rita.analysis.export import export
from stream_rita.analysis.export_files import Files, database, open_export
from stream_rita.backends.ports import Moved
from stream_rita.backends.redis.client import connect_redis
from stream_rita.backends.redis.store import RedisStore, keys_of
from stream_rita.core.errors import RitaError
from stream_rita.core.settings import Experiment
from stream_rita.study.simulation import Simulator
from stream_rita.study.worlds import PAPER_WORLDS
from tests.support.exported import export_shard, simulate


def table(path):
    found = duckdb.connect().execute("FROM read_parquet(?) ORDER BY 1, 2", [str(path)])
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
    with pytest.raises(RitaError, match=r"Redis is not ready.*stream-rita worker"):
        export(experiment.connection, out, quietly)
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
    assert (
        experiment.json("report")["holdout"]["groups"][0]["total"] == (16 + 7 + 12) / 3
    )  # One was overridden.

    # With no worker, Redis knows nothing of these three.
    worker.stop()
    experiment.wait_until(lambda: not experiment.connection.log.workers())
    experiment.command("forget", individual="ann")
    experiment.send([{"type": "forget", "individual": "bob"}])
    experiment.boundary()
    assert "no worker has closed them" in export(experiment.connection, out, quietly).notes[0]
    assert {row["individual"] for row in table(out)} == {"back", "moved"}

    before, client = Files.of(out).digests(), connect_redis(experiment.connection.config)
    for shard in range(2):
        client.hdel(keys_of(experiment.name, shard)[1], "moved")
    with pytest.raises(RitaError, match="has lost records"):
        export(experiment.connection, out, quietly)
    assert Files.of(out).digests() == before
    assert not list(tmp_path.glob(".stream-rita-*"))


def test_a_period_that_closes_during_the_read_is_never_mixed_in(live, tmp_path, monkeypatch):
    experiment, names, scan = live(), [f"u{number}" for number in range(3000)], RedisStore.scan
    experiment.worker()

    def play(period):
        experiment.send(outcomes(**dict.fromkeys(names, 1)))
        experiment.boundary()
        experiment.checkpointed(period=period)

    def interrupted(store):
        monkeypatch.undo()
        chunks = scan(store)
        yield next(chunks)
        play(2)
        yield from chunks

    play(1)
    monkeypatch.setattr(RedisStore, "scan", interrupted)
    manifest = export(experiment.connection, tmp_path / "out.parquet", quietly)
    assert (manifest.periods, manifest.rows) == (2, 6000)
    assert {person["total"] for person in table(tmp_path / "out.individuals.parquet")} == {2}

    # Nor does a checkpoint that is still being folded in make it fail.
    head, store = RedisStore.head, experiment.connection.stores[0]
    monkeypatch.setattr(store, "head", Mock(side_effect=[Moved("Folding."), head(store), head(store)]))
    assert export(experiment.connection, tmp_path / "out.parquet", quietly).notes == []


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
    enrolled = simulator.shard.enroll(GUARDED + UNTOUCHED)
    simulator.close()
    folder = tmp_path / "it's [a]=b*"
    folder.mkdir()
    out = export_shard(folder / "out.csv", simulator.shard, [values for _, values in enrolled.encode()])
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


def test_rows_whose_decision_aged_out_have_no_reason(tmp_path):
    shard, batches = simulate(PAPER_WORLDS[2].but(individuals=10, periods=3))
    rows = table(export_shard(tmp_path / "out.parquet", shard, batches[2:]))
    assert {(row["period"], row["reason"]) for row in rows} == {(2, None), (3, "policy")}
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
