"""Judges a finished run from the log and the store's history. It uses the core, and none of the worker."""

import json
from collections import defaultdict
from functools import lru_cache, partial
from itertools import chain, takewhile

from msgspec.structs import replace

from stream_rita.backends.partitioning import ownership
from stream_rita.backends.redis.store import keys_of
from stream_rita.core.draws import tombstone_of
from stream_rita.core.events.repeats import ENTRY
from stream_rita.core.events.timeline import timeline_of
from stream_rita.core.formats import journal, snapshot
from stream_rita.core.formats.checkpoint import TOMBSTONE_MARK, take_changes
from stream_rita.core.formats.directory import Directory, Notice
from stream_rita.core.formats.format1 import unpack_header
from stream_rita.core.formats.history import History, unpack_block
from stream_rita.core.formats.packing import pack, unpack
from stream_rita.core.records import Records
from stream_rita.core.shard import Shard
from stream_rita.core.state.lookup import ArmReader
from stream_rita.core.state.profile import shard_of_one
from tests.support.driver import first_settings, without_serials
from tests.support.history import check_history
from tests.support.published import assert_same, streams


@lru_cache(1000)
def header_of(packed):
    return unpack_header(packed)


def stored(state, experiment, shard):
    """A shard's head and records in one state of the store."""
    return [state.get(key.encode(), {}) for key in keys_of(experiment.name, shard)[:2]]


def records_of(shard):
    chunks = take_changes(shard, everything=True).chunks()
    return {key: value for chunk in chunks for key, value in zip(*chunk, strict=True) if value}


class Model:
    """A run without faults. A plan lists a shard's steps: (next journal offset, outcomes, commands, cap)."""

    def __init__(self, experiment, plans, offsets_wanted):
        self.published = defaultdict(list)
        self.states = [{} for _ in plans]  # Standing and records, by journal offset. The last is at None.
        shards = [
            Shard.at_start(first_settings(experiment), number, ownership(number, len(plans)))
            for number in range(len(plans))
        ]
        runs = list(map(self._run, shards, plans, offsets_wanted))
        while any(closings := [next(run, None) for run in runs]):
            assert all(closings), "The shards closed different periods."
            ballots = [closing.ballot for closing in closings]
            self._publish(output for closing in closings for output in closing.decide(ballots))
            self._publish([closings[0].summarise([closing.tally for closing in closings])])

    def _run(self, shard, plan, offsets_wanted):
        for offset, outcomes, commands, latest_ms in plan:
            if parts := list(map(Records.of, outcomes)):
                parts = [part.capped(latest_ms) for part in parts] if latest_ms else parts
                self._publish(shard.take_outcomes(Records.merge(parts)))
            for command in commands:
                outputs, closings = shard.take_command(command, latest_ms)
                self._publish(outputs)
                yield from closings
            if offset in offsets_wanted:
                self._keep(shard, offset)
        self._keep(shard, None)

    def _keep(self, shard, offset):
        state = unpack(pack(shard.state), type(shard.state), "A copy")
        self.states[shard.number][offset] = state, records_of(shard)

    def _publish(self, outputs):
        for output in (output for output in outputs if not isinstance(output, History)):
            for _, values in output.encode():
                self.published[output.topic] += values


def journal_plan(broker, shard):
    """The steps that the shard committed."""
    read_to, control, plan = defaultdict(int), 0, []
    for record in broker.topics["journal"][shard].committed():
        entry, outcomes, commands = journal.unpack_entry(record.value), [], []
        if isinstance(entry, journal.Step):
            for number, end in sorted(entry.outcomes.items()):
                assert end > read_to[number], "A step went backwards."
                outcomes.append(broker.topics["outcomes"][number].committed(read_to[number], end))
                read_to[number] = end
            commands, control = broker.topics["control"][0].committed(control, entry.control), entry.control
        plan.append(
            (record.offset + 2, list(filter(None, outcomes)), commands, getattr(entry, "latest_ms", None))
        )
    return plan


def contract_plan(broker, shard, shards):
    """The steps that the contract asks for: each command follows the outcomes dated up to it."""
    left, plan = [partition.committed() for partition in broker.topics["outcomes"][shard::shards]], []
    for command in broker.topics["control"][0].committed():
        due = [
            list(takewhile(lambda each, c=command: each.timestamp_ms <= c.timestamp_ms, part))
            for part in left
        ]
        left = [part[len(taken) :] for part, taken in zip(left, due, strict=True)]
        plan.append((0, list(filter(None, due)), [command], None))
    return [*plan, (0, list(filter(None, left)), [], None)]


def cuts(plan):
    """Each command's offset, with the outcomes applied since the command before."""
    found, since = [], []
    for _, outcomes, commands, _ in plan:
        since += [record[:2] for part in outcomes for record in part]
        for command in commands:
            found.append((command.offset, sorted(since)))
            since = []
    return [*found, sorted(since)]


def inputs_of(plan):
    outcomes = sorted(record[:2] for _, parts, _, _ in plan for part in parts for record in part)
    return outcomes, [command.offset for _, _, commands, _ in plan for command in commands]


def check_published(broker, model, against):
    for topic in ("decisions", "periods", "rejected"):
        partitions = [[record.value for record in each.committed()] for each in broker.topics[topic]]
        same = sorted(chain(*partitions)) == sorted(model.published[topic])
        assert same, f".{topic} differs from {against}."
        # An added partition splits an individual's records, and Kafka keeps no order between partitions.
        expected = streams(topic, model.published[topic])
        for key, values in chain.from_iterable(streams(topic, each).items() for each in partitions):
            remaining = defaultdict(partial(iter, expected[key]))  # No order holds between experiments.
            in_order = all(value in remaining[json.loads(value).get("experiment")] for value in values)
            assert in_order, f".{topic} is not in the order of {against}."


def check_store_history(history, experiment, shard, states):
    for state in history:
        head, records = stored(state, experiment, shard)
        headers = [header_of(head[field]) for field in (b"header", b"sealed_header") if field in head]
        assert all(header.position.journal in states for header in headers), "A checkpoint is not committed."
        wholes = [states[header.position.journal] for header in headers]
        if b"stamp" in head and b"sealed_header" not in head:
            assert (headers[0].state, records) == wholes[0], "A loadable checkpoint is no committed state."
        if b"notice" in head:
            for key in wholes[0][1].keys() | records.keys():
                allowed = [whole.get(key) for _, whole in wholes]
                assert records.get(key) in allowed, "A ready shard has a missing or wrong record."


def directory_at(broker, experiment, offset):
    commands = broker.topics["control"][0].committed(0, offset)
    return Directory.of(timeline_of(commands, first_settings(experiment)))


def check_lookups(broker, history, experiment, shard, model):
    """A ready shard's directory is never behind its records, and together they give only published arms."""
    published, seen = defaultdict(set), set()
    for each in map(json.loads, model.published["decisions"]):
        published[each["individual"], each["experiment"]].add(
            (each["period"], each["arm"], each["probability"])
        )
    directory_of = lru_cache(lambda offset: directory_at(broker, experiment, offset))
    for head, records in (stored(state, experiment, shard) for state in history):
        if b"notice" not in head or b"directory" not in head:
            continue
        offset, header = int(head[b"control_offset"]), head.get(b"sealed_header") or head[b"header"]
        if seen == (seen := seen | {(offset, header)}):
            continue
        directory = unpack(head[b"directory"], Directory, "The directory")
        assert directory == directory_of(offset), "The directory is not what the commands give."
        assert directory == directory_of(max(offset, header_of(header).position.control)), (
            "The directory is behind the records."
        )
        reader = ArmReader(directory, unpack(head[b"notice"], Notice, "The notice"))
        names = [key.decode() for key in records if not key.startswith(TOMBSTONE_MARK)]
        values = [records[name.encode()] for name in names]
        for row, lifecycle in enumerate(directory.lifecycles):
            for name, arm in zip(names, reader.arms(names, values, [row], [None] * len(names)), strict=True):
                assert arm in lifecycle.experiment.arms, "A lookup gave an arm that is not on offer."
                if lifecycle.is_off or arm.probability is None:
                    assert (arm, arm.probability) == (lifecycle.experiment.default_arm, None)
                elif arm.reason in ("policy", "caliper"):  # The others need not be published yet, or at all.
                    assert (arm.period, arm, arm.probability) in published[name, lifecycle.name]


def snapshots_in(partition, start=0, end=None):
    """Each committed snapshot's trailer, with the offset of its first record and its pieces."""
    offsets, pieces = [], []
    for record in partition.committed(start, end):
        offsets.append(record.offset)
        pieces.append(item := snapshot.unpack_record(record.value))
        if isinstance(item, snapshot.TrailerPiece) and item.last:
            cut = -1 - item.earlier
            yield snapshot.join_trailer(pieces[cut:]), offsets[0], pieces[:cut]
            offsets, pieces = [], []
    assert not pieces, "A snapshot was committed without its trailer."


def every_snapshot(broker, shard):
    topics = [*broker.deleted["snapshots"], broker.topics["snapshots"]]
    return [each for partitions in topics for each in snapshots_in(partitions[shard])]


def check_snapshots(broker, shard, states):
    for trailer, first, pieces in every_snapshot(broker, shard):
        header = trailer.header
        loaded, chunk = Shard(shard, header.state, lambda _: True), []
        for piece in pieces:
            chunk.append(piece)
            if piece.last:
                snapshot.add_chunk(loaded, snapshot.join_pieces(chunk))
                chunk = []
        found = header.state, records_of(loaded)
        assert found == states.get(header.position.journal), "A snapshot is no committed state."
        assert trailer.start <= first, "A snapshot lies before the offset that its trailer gives."


def check_trims(broker):
    for topic, partition, offset, stable_end in broker.trims:
        if topic == "snapshots":
            firsts = [first for _, first, _ in snapshots_in(partition, 0, stable_end)]
            assert firsts and firsts[-1] >= offset, "A trim left readers no whole snapshot."


def final_records(history, experiment):
    shards = (stored(history[-1], experiment, shard)[1] for shard in range(experiment.shards))
    return {key: value for records in shards for key, value in records.items()}


def check_history_topic(broker, history, experiment, model):
    """What a deleted `.history` held is lost to users, but must not be missing or repeated in the next."""
    blocks = [
        unpack_block(record.value)
        for partitions in (*broker.deleted["history"], broker.topics["history"])
        for partition in partitions
        for record in partition.committed(partition.start)
    ]
    published = defaultdict(list)
    for decision in map(json.loads, model.published["decisions"]):  # Already found equal to the topic.
        published[decision["individual"]].append(decision)
    check_history(
        blocks,
        published,
        final_records(history, experiment),
        header_of(stored(history[-1], experiment, 0)[0][b"header"]).state,
    )


def check_erasure(broker, keys, experiment, names):
    """Promise 10. Returns how many of these individuals are forgotten."""
    records = final_records([keys], experiment)
    forgotten = [name for name in names if TOMBSTONE_MARK + tombstone_of(experiment.salt, name) in records]
    for name in forgotten:
        assert name not in repr(keys), "Redis still holds a forgotten id."
        for topic, partitions in broker.topics.items():
            values = (entry.value or b"" for each in partitions for entry in each.entries[each.start :])
            assert not any(name.encode() in value for value in values), (
                f".{topic} still holds a forgotten id."
            )
    return len(forgotten)


def check_upgrade(broker, history, experiment, archive):
    """The outputs must be those of the release that froze it, and the state that of today's rules."""
    plans = [journal_plan(broker, shard) for shard in range(experiment.shards)]
    model = Model(experiment, plans, [()] * len(plans))
    for topic, values in archive.published.items():
        published = [record.value for partition in broker.topics[topic] for record in partition.committed()]
        assert_same(topic, published, values)
    assert_same("decisions", model.published["decisions"], archive.published["decisions"])

    def comparable(records, state):
        """Format 1 had no serial numbers, and no days for its ids."""
        found = {}
        for key, value in without_serials(records).items():
            ids = (
                b""
                if key.startswith(TOMBSTONE_MARK)
                else shard_of_one(state, key.decode(), records[key]).population["ids"][0]
            )
            found[key] = (
                value[: len(value) - len(ids)],
                [ids[at : at + 8] for at in range(0, len(ids), ENTRY.itemsize)],
            )
        return found

    def lasting(state):
        """Format 1 kept no log of commands, and counted all of its fates in one place."""
        (lifecycle,), (own,) = state.timeline.live, state.experiments.values()
        timeline = replace(state.timeline, lifecycles=replace(lifecycle, log=(), began_s=None))
        summary = own.summary and replace(own.summary, experiment="")
        return (
            timeline,
            replace(own, events={}, summary=summary),
            state.fates(lifecycle.name),
            state.rejections,
        )

    for shard, states in enumerate(model.states):
        head, records = stored(history[-1], experiment, shard)
        state, expected = states[None]
        assert comparable(records, state) == comparable(expected, state), "The upgrade changed a record."
        assert lasting(header_of(head[b"header"]).state) == lasting(state), (
            "The upgrade changed a shard's state."
        )
    check_history_topic(broker, history, experiment, model)
    check_trims(broker)


def check(broker, history, experiment, upstream):
    shards = range(experiment.shards)
    plans = [journal_plan(broker, shard) for shard in shards]
    asked = [contract_plan(broker, shard, len(shards)) for shard in shards]
    if upstream.punctual:
        assert list(map(cuts, plans)) == list(map(cuts, asked)), (
            "An outcome is on the wrong side of a command."
        )
    assert list(map(inputs_of, plans)) == list(map(inputs_of, asked)), "An input was lost or repeated."

    heads = [[stored(state, experiment, shard)[0] for state in history] for shard in shards]
    wanted = [
        {header_of(head[name]).position.journal for head in each for name in head if name.endswith(b"header")}
        for each in heads
    ]
    for shard in shards:
        wanted[shard] |= {trailer.header.position.journal for trailer, _, _ in every_snapshot(broker, shard)}
    models = {"its journal": Model(experiment, plans, wanted)}
    if upstream.ordered and upstream.punctual:
        models["a run without faults"] = Model(experiment, asked, [()] * len(shards))
    for against, model in models.items():
        check_published(broker, model, against)
        for shard in shards:
            head, records = stored(history[-1], experiment, shard)
            final = header_of(head[b"header"]).state, records
            expected = model.states[shard][None]
            if against != "its journal":  # Serial numbers follow the order of the steps.
                final, expected = ((state, without_serials(each)) for state, each in (final, expected))
            assert final == expected, f"The final store differs from {against}."
    for shard in shards:
        check_store_history(history, experiment, shard, models["its journal"].states[shard])
        check_lookups(broker, history, experiment, shard, models["its journal"])
        check_snapshots(broker, shard, models["its journal"].states[shard])
    check_history_topic(broker, history, experiment, models["its journal"])
    check_trims(broker)
