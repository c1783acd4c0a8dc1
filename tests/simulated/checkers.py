"""Judges a finished run from the log and the store's history. It uses the core, and none of the worker."""

import json
from collections import defaultdict
from functools import lru_cache
from itertools import chain

from stream_rita.backends.partitioning import ownership
from stream_rita.backends.redis.store import keys_of
from stream_rita.core.closing.close import Closing
from stream_rita.core.formats import journal
from stream_rita.core.formats.checkpoint import take_changes
from stream_rita.core.formats.header import Header
from stream_rita.core.formats.history import History
from stream_rita.core.formats.packing import pack, unpack
from stream_rita.core.records import Records
from stream_rita.core.shard import Shard
from tests.support.driver import without_serials


@lru_cache(1000)
def header_of(packed):
    return unpack(packed, Header, "A checkpoint")


def stored(state, experiment, shard):
    """A shard's head and records in one state of the store."""
    return [state.get(key.encode(), {}) for key in keys_of(experiment.name, shard)[:2]]


class Model:
    """A run without faults. A plan lists a shard's steps: (next journal offset, outcomes, commands)."""

    def __init__(self, experiment, plans, offsets_wanted):
        self.published = defaultdict(list)
        self.states = [{} for _ in plans]  # Standing and records, by journal offset. The last is at None.
        shards = [
            Shard.at_start(experiment, number, ownership(number, len(plans))) for number in range(len(plans))
        ]
        runs = list(map(self._run, shards, plans, offsets_wanted))
        while any(closings := [next(run, None) for run in runs]):
            assert all(closings), "The shards closed different periods."
            results = [closing.decide([each.ballot for each in closings]) for closing in closings]
            self._publish(output for decisions, _ in results for output in decisions)
            self._publish([closings[0].summarise([tally for _, tally in results])])

    def _run(self, shard, plan, offsets_wanted):
        for offset, outcomes, commands in plan:
            if outcomes:
                self._publish(shard.take_outcomes(Records.merge(list(map(Records.of, outcomes)))))
            for command in commands:
                result = shard.take_command(command)
                if isinstance(result, Closing):
                    yield result
                else:
                    self._publish(result)
            if offset in offsets_wanted:
                self._keep(shard, offset)
        self._keep(shard, None)

    def _keep(self, shard, offset):
        chunks = take_changes(shard.population, everything=True).chunks()
        records = {key: value for chunk in chunks for key, value in zip(*chunk, strict=True) if value}
        state = unpack(pack(shard.state), type(shard.state), "A copy")
        self.states[shard.number][offset] = state, records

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
        plan.append((record.offset + 2, list(filter(None, outcomes)), commands))
    return plan


def contract_plan(broker, shard, shards):
    """The steps that the contract asks for: each command follows the outcomes dated up to it."""
    left, plan = [partition.committed() for partition in broker.topics["outcomes"][shard::shards]], []
    for command in broker.topics["control"][0].committed():
        due = [[record for record in part if record.timestamp_ms <= command.timestamp_ms] for part in left]
        left = [part[len(taken) :] for part, taken in zip(left, due, strict=True)]
        plan.append((0, list(filter(None, due)), [command]))
    return [*plan, (0, list(filter(None, left)), [])]


def cuts(plan):
    """Each command's offset, with the outcomes applied since the command before."""
    found, since = [], []
    for _, outcomes, commands in plan:
        since += [record[:2] for part in outcomes for record in part]
        for command in commands:
            found.append((command.offset, sorted(since)))
            since = []
    return [*found, sorted(since)]


def streams(topic, values):
    """Splits a topic into the sequences whose order is promised."""
    found = defaultdict(list)
    for value in values:
        record = json.loads(value)
        found[record.get("individual"), record.get("topic"), record.get("partition")].append(value)
    if topic == "rejected":  # Every shard rejects some commands, in no order between them.
        return {key: sorted(each) if key[1].endswith("control") else each for key, each in found.items()}
    return found


def check_published(broker, model, against):
    for topic in ("decisions", "periods", "rejected"):
        partitions = [[record.value for record in each.committed()] for each in broker.topics[topic]]
        same = sorted(chain(*partitions)) == sorted(model.published[topic])
        assert same, f".{topic} differs from {against}."
        # An added partition splits an individual's records, and Kafka keeps no order between partitions.
        expected = streams(topic, model.published[topic])
        for key, values in chain.from_iterable(streams(topic, each).items() for each in partitions):
            remaining = iter(expected[key])
            assert all(value in remaining for value in values), f".{topic} is not in the order of {against}."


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


def check(broker, history, experiment, ordered):
    shards = range(experiment.shards)
    plans = [journal_plan(broker, shard) for shard in shards]
    asked = [contract_plan(broker, shard, len(shards)) for shard in shards]
    assert list(map(cuts, plans)) == list(map(cuts, asked)), "An outcome is on the wrong side of a command."

    heads = [[stored(state, experiment, shard)[0] for state in history] for shard in shards]
    wanted = [
        {header_of(head[name]).position.journal for head in each for name in head if name.endswith(b"header")}
        for each in heads
    ]
    models = {"its journal": Model(experiment, plans, wanted)}
    if ordered:
        models["a run without faults"] = Model(experiment, asked, [()] * len(shards))
    for against, model in models.items():
        check_published(broker, model, against)
        for shard in shards:
            head, records = stored(history[-1], experiment, shard)
            final = header_of(head[b"header"]).state, records
            expected = model.states[shard][None]
            if against != "its journal":  # Serial numbers follow the order of the steps.
                final, expected = (
                    (state, without_serials(each, experiment)) for state, each in (final, expected)
                )
            assert final == expected, f"The final store differs from {against}."
    for shard in shards:
        check_store_history(history, experiment, shard, models["its journal"].states[shard])
