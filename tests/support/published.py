"""Compares output topics in the order that is promised."""

import json
from collections import defaultdict


def streams(topic, values, by_experiment=False):
    """Splits a topic into the sequences whose order is promised."""
    found = defaultdict(list)
    for value in values:
        record = json.loads(value)
        experiment = record.get("experiment") if by_experiment else None
        found[*map(record.get, ("individual", "topic", "partition")), experiment].append(value)
    if topic == "rejected":  # Every shard rejects some commands, in no order between them.
        return {key: sorted(each) if key[1].endswith("control") else each for key, each in found.items()}
    return found


def assert_same(topic, found, frozen):
    """Everything that the release published is there, in order. Later releases may add fields."""
    by_experiment = topic != "rejected" and any("experiment" in json.loads(value) for value in frozen[:1])
    found, frozen = streams(topic, found, by_experiment), streams(topic, frozen, by_experiment)
    assert found.keys() == frozen.keys()
    for key, values in frozen.items():
        expected = list(map(json.loads, values))
        assert list(map(as_far_as, map(json.loads, found[key]), expected)) == expected and len(
            found[key]
        ) == len(values)


def as_far_as(record, known):
    if not (isinstance(record, dict) and isinstance(known, dict)):
        return record
    return {key: as_far_as(record[key], value) for key, value in known.items()}


def histories_in(decisions, experiment):
    """Each individual's decisions in one experiment, in order, and without the experiment's name."""
    histories = defaultdict(list)
    for decision in map(dict, decisions):
        if decision.pop("experiment", experiment) == experiment:
            histories[decision["individual"]].append(decision)
    return dict(histories)
