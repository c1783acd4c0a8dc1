"""Drives the core as the worker does, with lists for topics and dicts for Redis."""

import json
from collections import Counter, defaultdict
from itertools import count, groupby

from stream_rita.backends.partitioning import ownership, shard_of
from stream_rita.config import Config
from stream_rita.core.closing.ranking import Ballot
from stream_rita.core.events.commands import Settings
from stream_rita.core.formats import checkpoint, snapshot
from stream_rita.core.formats.directory import Directory, Notice
from stream_rita.core.formats.history import History, unpack_block
from stream_rita.core.formats.packing import pack, unpack
from stream_rita.core.project import Project
from stream_rita.core.records import Record, Records
from stream_rita.core.shard import Shard
from stream_rita.core.state.counts import ShardState
from stream_rita.core.state.lookup import ArmReader
from stream_rita.core.state.profile import profiles_of
from tests.support.published import histories_in
from tests.support.reference import Change, Event
from tests.support.streams import START_MS

BASIC_SETTINGS = {"name": "hints", "arms": ["A", "B"], "measure": "mean"}


class Driver:
    """One experiment. `play` takes a whole log; the other verbs write a second after the last record."""

    def __init__(self, tables=None, **settings):
        """`settings` are the short form's `[experiment]`. `tables` is a whole config in the long form."""
        self.settings = BASIC_SETTINGS | settings
        first = settings_of(tables or {"experiment": self.settings})
        self.name, shards = first.project.name, first.project.shards
        self.shards = [Shard.at_start(first, number, ownership(number, shards)) for number in range(shards)]
        self.stores = [{} for _ in self.shards]
        self.decisions, self.summaries, self.rejected, self.history = [], [], [], []
        self.now_ms = START_MS
        self._offsets = defaultdict(count)

    def play(self, log, batch=10**9):
        for are_events, entries in groupby(log, lambda entry: isinstance(entry, Event)):
            entries = list(entries)
            if are_events:
                for start in range(0, len(entries), batch):
                    self._take_events(entries[start : start + batch])
            else:
                for entry in entries:
                    self._take_command(self._value_of(entry), entry.timestamp_ms)
            self.now_ms = entries[-1].timestamp_ms
        return self

    def send(self, *records):
        """One batch of dicts or bytes. Returns the count of each fate in it."""
        before = self.fates
        self.play([Event(_encoded(record), self.now_ms + 1000, _key_of(record)) for record in records])
        return dict(self.fates - before)

    def outcome(self, individual, value, **fields):
        """Returns its fate."""
        (fate,) = self.send({"individual": individual, "value": value, **fields})
        return fate

    def command(self, command, **fields):
        """A command by its type, or any bytes. Returns the decisions that it caused, by individual."""
        self.now_ms += 1000
        start = len(self.decisions)
        value = command if isinstance(command, bytes) else _encoded({"type": command, **fields})
        self._take_command(value, self.now_ms)
        return {decision["individual"]: decision for decision in self.decisions[start:]}

    def close(self, responses=None, **fields):
        """Sends an outcome for each of `responses`, and then a boundary."""
        if responses:
            self.send(*({"individual": name, "value": value} for name, value in responses.items()))
        return self.command("boundary", **fields)

    def checkpoint(self, everything=False):
        for shard, store in zip(self.shards, self.stores, strict=True):
            if everything:
                store.clear()
            for keys, values in checkpoint.take_changes(shard, everything).chunks():
                for key, value in zip(keys, values, strict=True):
                    if value:
                        store[key] = value
                    else:
                        store.pop(key, None)

    def restart(self, everything=False):
        """Checkpoints, and carries on from nothing but what was stored."""
        self.checkpoint(everything)
        for number, store in enumerate(self.stores):
            state = _stored(self.shards[number].state, ShardState)
            self.shards[number] = Shard(number, state, ownership(number, len(self.shards)))
            checkpoint.restore(self.shards[number], dict(sorted(store.items())))  # Redis keeps no order.

    def reload(self):
        """Carries on from nothing but a snapshot."""
        for number, old in enumerate(self.shards):
            new = Shard(number, _stored(old.state, ShardState), ownership(number, len(self.shards)))
            for chunk in snapshot.chunks_of(old):
                pieces = map(snapshot.unpack_record, snapshot.packed_pieces(chunk))
                snapshot.add_chunk(new, snapshot.join_pieces(list(pieces)))
            self.shards[number] = new
        self.checkpoint(everything=True)

    def apply(self, tables):
        """Records these settings. Returns the decisions that it caused, by individual."""
        return self.command(settings_of(tables).encode())

    def profile(self, individual, experiment=None):
        """What `show` sees after a checkpoint, or None."""
        self.checkpoint()
        number = shard_of(individual, len(self.shards))
        value = self.stores[number].get(individual.encode())
        return value and profiles_of(self.shards[number].state, individual, value).get(
            experiment or self.name
        )

    def look_up(self, individual, **context):
        """What lookups answer after a checkpoint, by experiment."""
        self.checkpoint()
        number = shard_of(individual, len(self.shards))
        state, record = self.shards[number].state, self.stores[number].get(individual.encode())
        reader = ArmReader(_stored(Directory.of(state.timeline), Directory), Notice.of(state))
        arms = reader.arms([individual], [record], range(len(reader.experiments)), [context])
        return dict(zip(reader.experiments, arms, strict=True))

    @property
    def part(self):
        """The first shard's part of the experiment with the project's name."""
        return self.part_of(self.name)

    def part_of(self, experiment):
        return self.shards[0].experiments[experiment]

    @property
    def fates(self):
        return self.fates_of(self.name)

    def fates_of(self, experiment):
        counts = (
            Counter(each.state.fates(experiment)) for each in self.shards if experiment in each.experiments
        )
        return sum(counts, Counter())

    @property
    def histories(self):
        return histories_in(self.decisions, self.name)

    def arm(self, individual):
        return next(d["arm"] for d in reversed(self.decisions) if d["individual"] == individual)

    def _value_of(self, entry):
        if not isinstance(entry, Change):
            return entry.value
        self.settings = self.settings | entry.settings
        return _encoded({"type": "settings", "experiment": self.settings})

    def _take_events(self, events):
        batches = defaultdict(list)
        for event in events:
            number = shard_of(event.key.decode(), len(self.shards)) if event.key else 0
            offset = next(self._offsets[number])
            batches[number].append(Record(number, offset, event.timestamp_ms, event.value or b""))
        for number, records in batches.items():
            self._publish(self.shards[number].take_outcomes(Records.of(records)))

    def _take_command(self, value, timestamp_ms):
        record = Record(0, next(self._offsets["control"]), timestamp_ms, value)
        results = [shard.take_command(record) for shard in self.shards]
        self._publish(output for result in results for output in result.outputs)
        for closings in zip(*(result.closings for result in results), strict=True):
            ballots = [_stored(closing.ballot, Ballot) for closing in closings]
            self._publish(output for closing in closings for output in closing.decide(ballots))
            self._publish([closings[0].summarise([closing.tally for closing in closings])])

    def _publish(self, outputs):
        topics = {"decisions": self.decisions, "periods": self.summaries, "rejected": self.rejected}
        for output in outputs:
            if isinstance(history := getattr(output, "history", output), History):
                self.history += map(unpack_block, history.encode())
            for keys, values in () if isinstance(output, History) else output.encode():
                records = list(map(json.loads, values))
                if output.topic == "decisions":
                    assert list(keys) == [record["individual"] for record in records]
                topics[output.topic].extend(records)


def settings_of(tables):
    return Config.model_validate(tables).settings


def first_settings(experiment):
    return Settings(Project.of(experiment))


def without_serials(records):
    """Redis's values without the one field that depends on the shards, and on the order of enrolments."""
    start = checkpoint.HEAD.fields["serial"][1]
    return {
        key: value if key[:1] == checkpoint.TOMBSTONE_MARK else value[:start] + value[start + 8 :]
        for key, value in records.items()
    }


def _stored(struct, kind):
    return unpack(pack(struct), kind, kind.__name__)


def _encoded(record):
    return json.dumps(record).encode() if isinstance(record, dict) else record


def _key_of(record):
    return str(record.get("individual")).encode(errors="replace") if isinstance(record, dict) else None
