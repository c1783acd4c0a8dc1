"""Drives the core as the worker does, with lists for topics and dicts for Redis."""

import json
from collections import Counter, defaultdict
from itertools import count, groupby

from stream_rita.backends.partitioning import ownership, shard_of
from stream_rita.core.closing.close import Closing
from stream_rita.core.closing.ranking import Ballot
from stream_rita.core.formats import checkpoint
from stream_rita.core.formats.history import History, unpack_block
from stream_rita.core.formats.packing import pack, unpack
from stream_rita.core.records import Record, Records
from stream_rita.core.settings import Experiment
from stream_rita.core.shard import Shard
from stream_rita.core.state.assignment import ShardState
from stream_rita.core.state.population import Population, record_layout
from stream_rita.core.state.profile import profile_of
from tests.support.reference import Change, Event
from tests.support.streams import START_MS

BASIC_SETTINGS = {"name": "hints", "arms": ["A", "B"], "measure": "mean"}


class Driver:
    """One experiment. `play` takes a whole log; the other verbs write a second after the last record."""

    def __init__(self, **settings):
        self.settings = BASIC_SETTINGS | settings
        experiment = Experiment(**self.settings)
        self.shards = [
            Shard.at_start(experiment, number, ownership(number, experiment.shards))
            for number in range(experiment.shards)
        ]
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
            for keys, values in checkpoint.take_changes(shard.population, everything).chunks():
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
            population = Population(state.timeline.experiment)
            checkpoint.restore(population, dict(sorted(store.items())))  # Redis keeps no order.
            self.shards[number] = Shard(number, state, population, ownership(number, len(self.shards)))

    def profile(self, individual):
        """What a lookup sees after a checkpoint, or None."""
        self.checkpoint()
        number = shard_of(individual, len(self.shards))
        value = self.stores[number].get(individual.encode())
        return value and profile_of(self.shards[number].state, individual, value)

    @property
    def fates(self):
        return sum((Counter(shard.state.events) for shard in self.shards), Counter())

    @property
    def histories(self):
        """Each individual's decisions in order, which is all the order that `.decisions` promises."""
        histories = defaultdict(list)
        for decision in self.decisions:
            histories[decision["individual"]].append(decision)
        return dict(histories)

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
        if not isinstance(results[0], Closing):
            self._publish(output for outputs in results for output in outputs)
            return
        ballots = [_stored(closing.ballot, Ballot) for closing in results]
        decided, tallies = zip(*(closing.decide(ballots) for closing in results), strict=True)
        self._publish(closing.history for closing in results)
        self._publish(decisions for outputs in decided for decisions in outputs)
        self._publish([results[0].summarise(list(tallies))])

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


def without_serials(records, experiment):
    """Redis's values without the one field that depends on the shards, and on the order of enrolments."""
    start = record_layout(experiment).fields["serial"][1]
    return {key: value[:start] + value[start + 8 :] for key, value in records.items()}


def _stored(struct, kind):
    return unpack(pack(struct), kind, kind.__name__)


def _encoded(record):
    return json.dumps(record).encode() if isinstance(record, dict) else record


def _key_of(record):
    return str(record.get("individual")).encode(errors="replace") if isinstance(record, dict) else None
