"""Compares all that an experiment has published and stored with a run that had no faults."""

import json
from collections import Counter

from msgspec.structs import replace

from stream_rita.backends.history import read_history
from stream_rita.core.formats.checkpoint import HEAD, TOMBSTONE_MARK
from stream_rita.core.records import Record, Records
from tests.faults.relaying import is_the_relays
from tests.support.driver import Driver, without_serials
from tests.support.live import PATIENCE_S


class FaultFreeRun(Driver):
    """The core on one shard, in this process, over an experiment's input topics as the brokers dated them."""

    def __init__(self, live):
        super().__init__(**live.settings | {"shards": 1})
        outcomes = sorted(records_of(live, "outcomes"), key=lambda r: (r.timestamp_ms, r.partition, r.offset))
        outcomes, taken = Records.of(outcomes), 0
        for command in records_of(live, "control"):
            cut = int(outcomes.timestamps_ms.searchsorted(command.timestamp_ms, "right"))
            self._publish(self.shards[0].take_outcomes(outcomes[taken:cut]))
            self._take_command(on_one_shard(command.value), command.timestamp_ms)
            taken = cut
        self._publish(self.shards[0].take_outcomes(outcomes[taken:]))
        self.checkpoint()


def records_of(live, topic):
    return [
        Record(m.partition(), m.offset(), m.timestamp()[1], m.value() or b"") for m in live.messages(topic)
    ]


def on_one_shard(value):
    command = json.loads(value)
    if command["type"] != "settings":
        return value
    for table in (project := command["project"], *project["experiments"].values()):
        table["shards"] = 1
    return json.dumps(command).encode()


def stored_records(live):
    stores = [
        {key: value for chunk in s.scan() for key, value in chunk.items()} for s in live.connection.stores
    ]
    merged = {key: value for store in stores for key, value in store.items()}
    assert len(merged) == sum(map(len, stores)), "an individual has state on two shards"
    return merged


def assert_fault_free(live, history_was_deleted=False):
    """Call it with no input on its way. Returns the run that it was compared with."""
    expected = FaultFreeRun(live)
    periods = sum(summary["experiment"] == live.name for summary in expected.summaries)
    headers = live.checkpointed(periods, expected.fates.total())

    decisions = (
        grouped(each, "experiment", "individual") for each in (live.read("decisions"), expected.decisions)
    )
    assert_same("decisions", *decisions)

    summaries = live.read("periods")
    for summary in summaries:
        summary["settings"]["shards"] = 1
    assert_same("periods", dict(enumerate(summaries)), dict(enumerate(expected.summaries)))

    rejected = [rejection for rejection in live.read("rejected") if not is_the_relays(rejection)]
    places = (grouped(each, "topic", "partition", "offset") for each in (rejected, expected.rejected))
    assert_same("rejected", *places)

    stored = stored_records(live)
    assert_same("Redis", without_serials(stored), without_serials(expected.stores[0]))

    history = rows_of(filter(None, read_history(live.connection.log)), stored)
    whole = rows_of(expected.history, expected.stores[0])
    assert history, "the history is empty"
    if history_was_deleted:
        # The forgotten share one name, so a row of theirs may have lost some of its count.
        whole = {
            row: min(whole[row], count) if row[1].startswith("(b'forgotten',") else whole[row]
            for row, count in history.items()
        }
    assert_same("history", history, whole)

    for name in expected.shards[0].experiments:
        fates = sum((Counter(header.state.fates(name)) for header in headers), Counter())
        assert fates == expected.fates_of(name), name
    assert all(store.look_up([])[0] for store in live.connection.stores), "a shard serves no lookups"
    return expected


def rows_of(blocks, records):
    """Counts the history's rows. Serial numbers differ between runs, so ids from `records` replace them."""
    start = HEAD.fields["serial"][1]
    ids = {
        int.from_bytes(value[start : start + 8], "little"): key
        for key, value in records.items()
        if key[:1] != TOMBSTONE_MARK
    }
    rows = Counter()
    for block in blocks:
        columns = {name: column.tolist() for name, column in sorted(block.columns.items())}
        whose = [ids.get(serial, b"forgotten") for serial in columns.pop("serial")]
        what = repr(replace(block, table={}))
        rows.update((what, repr(row)) for row in zip(whose, *columns.values(), strict=True))
    return rows


def grouped(records, *fields):
    """The records that agree on these fields, each group in the order published."""
    groups = {}
    for record in records:
        groups.setdefault(tuple(record[field] for field in fields), []).append(record)
    return groups


def assert_same(what, found, expected):
    """Names one difference, as a diff of everything would take minutes."""
    assert expected, f"the input caused nothing in {what}"
    differing = [key for key in found.keys() | expected.keys() if found.get(key) != expected.get(key)]
    if differing:
        key = min(differing)
        raise AssertionError(
            f"{what} differs at {len(differing)} of {len(expected)} keys. At {key!r} it has\n"
            f"{found.get(key)}\nand a run without faults has\n{expected.get(key)}"
        )


def assert_stops(worker, cause, remedy):
    assert worker.process.wait(PATIENCE_S) == 1, worker.log
    message = worker.log.partition("Error: ")[2]
    assert cause in message and remedy in message, worker.log
