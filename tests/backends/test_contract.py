"""What a shard assumes of its log and store. The real ones and the simulation's must both pass."""

import random
import uuid
from contextlib import ExitStack, closing

import pytest
import redis

from stream_rita.backends.inbox import WAIT_S, read_batches
from stream_rita.backends.ports import Listing, Moved, RolledBack, Stamp, Stored, Superseded
from stream_rita.backends.redis.store import RedisStore
from stream_rita.core.errors import Unavailable
from tests.simulated.log import Broker, MemoryLog
from tests.simulated.store import Client, Server
from tests.support.servers import redis_cluster, wait_until


@pytest.fixture(params=["memory", "kafka"])
def log(request):
    if request.param == "kafka":
        connection = request.getfixturevalue("live")(
            shards=2, tables={"topics": {"partitions": 2}}
        ).connection
        connection.prepare()
        connection.log.patience_s = 30
        return connection.log
    broker = Broker(random.Random(0), partitions=2, shards=2)
    return MemoryLog(broker, lambda _: broker.ending and broker.write_marker())


@pytest.fixture
def keep(log):
    with ExitStack() as stack:
        yield lambda resource: stack.enter_context(closing(resource))


def committed(log, topic, partition=0):
    batches = read_batches(log, topic, {partition: 0}, log.ends(topic, [partition]))
    return [(record.offset, record.value) for batch in batches for record in batch.rows()]


def leave_open(log, writer):
    """Returns once `.periods` has records of the writer's open transaction."""
    before = log.ends("periods", [0])

    def appended():
        writer.publish("periods", (["key"], [b"open"]))
        return log.ends("periods", [0]) != before

    wait_until(appended, "the records are appended", 60)


def read_until(reader, positions):
    values = []

    def reached():
        values.extend(value for records in reader.read(WAIT_S).values() for value in records.values)
        return all(reader.positions()[partition] >= end for partition, end in positions.items())

    wait_until(reached, "the reader got there", 60)
    return values


def test_a_commit_publishes_with_its_journal_and_its_marker_takes_an_offset(log, keep):
    assert log.describe()["journal"].partitions == 2
    writer = keep(log.writer(1))
    writer.publish("periods", (["key", "key"], [b"one", b"two"]))
    assert writer.commit([b"a", b"b"]) == 3
    assert writer.commit([b"c"]) == 5
    assert committed(log, "periods") == [(0, b"one"), (1, b"two")]
    assert committed(log, "journal", 1) == [(0, b"a"), (1, b"b"), (3, b"c")]
    assert (log.starts("journal", [0, 1]), log.ends("journal", [0, 1])) == ({0: 0, 1: 0}, {0: 0, 1: 5})

    reader = keep(log.reader("journal"))
    reader.follow(1, 1)
    assert reader.positions() == {1: 1}
    reader.pause(1, True)
    assert not any(reader.read(WAIT_S) for _ in range(20))
    reader.pause(1, False)
    assert read_until(reader, {1: 5}) == [b"b", b"c"]

    reader.follow(0, 99)
    with pytest.raises(Unavailable):
        read_until(reader, {0: 100})


def test_an_open_transaction_holds_readers_back_until_a_new_writer_fences_it(log, keep):
    zombie, other = keep(log.writer(0)), keep(log.writer(1))
    leave_open(log, zombie)
    other.publish("periods", (["key"], [b"behind"]))
    other.commit([b"entry"])
    reader = keep(log.reader("periods"))
    reader.follow(0, 0)
    assert not any(reader.read(WAIT_S) for _ in range(30))
    assert reader.positions() == {0: 0}
    assert log.ends("periods", [0])[0] >= 2

    successor = keep(log.writer(0))
    assert read_until(reader, log.ends("periods", [0])) == [b"behind"]
    with pytest.raises(Unavailable):
        zombie.commit([b"late"])
    successor.commit([b"opened"])
    assert [value for _, value in committed(log, "journal")] == [b"opened"]
    assert [value for _, value in committed(log, "periods")] == [b"behind"]


@pytest.fixture(scope="module")
def cluster():
    with redis_cluster() as started:
        yield started


@pytest.fixture(params=["memory", "redis", "cluster"])
def store(request):
    if request.param == "memory":
        yield RedisStore(Client(Server()), "contract", 0)
        return
    if request.param == "cluster":
        client = redis.RedisCluster.from_url(request.getfixturevalue("cluster").nodes[0].url)
    else:
        client = redis.Redis.from_url(request.getfixturevalue("servers").redis_url)
    with client:
        store = RedisStore(client, f"t{uuid.uuid4().hex}", 0)
        yield store
        store.delete()


FIRST, SECOND, SUCCESSOR = Stamp("journal", 2, 1), Stamp("journal", 2, 2), Stamp("journal", 9, 1)
RECORDS = {b"u%d" % number: b"\0\xff" * (1 + 50 * number) for number in range(7)}


def write(store, stamp, base, records, then=lambda: None):
    """A chunk a record. `then` runs after the first is staged."""

    def chunks():
        for number, (key, value) in enumerate(records.items()):
            yield [key], [value]
            if number == 0:
                then()

    store.direct(Listing("control", 1, b"directory"))
    store.write(stamp, base, chunks(), b"header", b"notice")


def held(store):
    return {key: value for chunk in store.scan(store.head().stamp) for key, value in chunk.items()}


def test_a_write_changes_its_base_or_replaces_everything(store):
    assert store.head() is None
    write(store, FIRST, None, RECORDS)
    assert (store.head(), held(store)) == (Stored(FIRST, b"header"), RECORDS)
    for _ in range(2):  # The reply to the first may be lost.
        write(store, SECOND, FIRST, {b"u0": b"", b"u1": b"new"})
    assert held(store) == {key: value for key, value in RECORDS.items() if key != b"u0"} | {b"u1": b"new"}
    assert store.is_ready(SECOND, 6) and not store.is_ready(SECOND, 7) and not store.is_ready(FIRST, 6)
    write(store, SUCCESSOR, None, {b"only": b"one"})
    assert store.look_up(["only", "u1"])._replace(tag=None) == (b"notice", None, b"directory", [b"one", None])


def test_a_notice_is_not_sent_again_to_a_caller_who_knows_its_start(store):
    write(store, FIRST, None, RECORDS)
    assert store.look_up(["u1"], b"", b"not")[::3] == (b"not", [RECORDS[b"u1"]])
    assert store.look_up([], b"", b"other").notice == b"notice"


def test_the_directory_of_the_later_offset_stands_and_is_sent_only_when_it_changes(store):
    write(store, FIRST, None, RECORDS)
    tag = store.look_up([]).tag
    assert store.look_up([], tag).directory is None
    for listing, expected in [
        (Listing("control", 5, b"later"), b"later"),
        (Listing("control", 4, b"earlier"), b"later"),
        (Listing("recreated", 1, b"anew"), b"anew"),
    ]:
        store.direct(listing)
        assert store.look_up([], tag).directory == expected


def test_a_scan_goes_on_past_its_first_page(store):
    records = {
        b"u%d" % number: b"value" for number in range(300 if isinstance(store._client, Client) else 3000)
    }
    halves = [(list(records)[half::2], list(records.values())[half::2]) for half in (0, 1)]
    store.write(FIRST, None, halves, b"header", b"notice")
    assert held(store) == records and len(list(store.scan(FIRST))) > 1


def test_a_write_cut_short_changes_nothing(store):
    write(store, FIRST, None, RECORDS)
    with pytest.raises(ZeroDivisionError):
        write(store, SECOND, FIRST, {b"u0": b"", b"u1": b"new"}, then=lambda: 1 / 0)
    store.settle()
    assert store.is_ready(FIRST, 7) and held(store) == RECORDS


def test_a_successor_stops_a_write_in_hand_and_all_later_ones(store):
    with pytest.raises(Unavailable):
        write(store, FIRST, None, RECORDS, then=lambda: write(store, SUCCESSOR, None, {b"a": b"b"}))
    with pytest.raises(Superseded):
        write(store, SECOND, None, RECORDS)
    assert held(store) == {b"a": b"b"}


def test_a_lost_checkpoint_is_noticed(store):
    write(store, FIRST, None, RECORDS)
    with pytest.raises(Unavailable):
        write(store, SECOND, FIRST, RECORDS, then=store.delete)
    with pytest.raises(RolledBack):
        write(store, SECOND, FIRST, RECORDS)
    assert not store.is_ready(FIRST, 7) and store.look_up(["u1"]) == (None, None, None, [])


def test_withdrawing_stops_lookups_until_the_next_write(store):
    write(store, FIRST, None, RECORDS)
    store.withdraw()
    assert store.look_up(["u1"]) == (None, None, None, []) and held(store) == RECORDS
    write(store, SECOND, FIRST, {})
    assert store.is_ready(SECOND, 7)


def test_a_checkpoint_being_folded_in_is_not_taken_for_none_and_anyone_can_finish_it(store, monkeypatch):
    write(store, FIRST, None, RECORDS)
    with monkeypatch.context() as patched:
        patched.setattr(store, "settle", lambda: None)
        write(store, SECOND, FIRST, {b"u1": b"new"})
    with pytest.raises(Moved):
        store.head()
    with pytest.raises(Moved):
        next(store.scan(FIRST))
    store.settle()
    assert held(store) == RECORDS | {b"u1": b"new"}
    with pytest.raises(Moved):
        next(store.scan(FIRST))
