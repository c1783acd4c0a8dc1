"""Paths into a record's key and headers."""

import json

from confluent_kafka import Message

from stream_rita.config import config_from
from stream_rita.core.mapping.mapper import Mapper
from stream_rita.relay.formats import Format
from tests.support.batches import copied_in


def relayed(records, **source):
    experiment = {"name": "x", "arms": ["A", "B"], "measure": "mean"}
    config = config_from({"experiment": experiment, "source": {"topic": "events"} | source})
    messages = [
        Message(key=key, headers=headers, value=json.dumps(value).encode()) for key, headers, value in records
    ]
    mapped = Format(config).map(Mapper(config.vocabulary, config.settings.source), messages)
    return list(copied_in(mapped).values()), {n: problem.reason for n, problem in mapped.problems.items()}


def test_the_key_and_the_headers_hold_for_each_event_of_their_record():
    done = [("type", b"old"), ("type", b"done"), ("trace", b"\xff"), ("ce_id", b"e")]
    records = [(b"u1", done, {"v": 1}), (b"u2", done, [{"v": 0}, {"v": 1}]), (b"u3", None, {"v": 1})]
    records += [(None, done, {"v": 1}), ((7).to_bytes(8), done, {"v": 1})]
    fields = {"individual": "$key", "value": "v", "id": "$headers.ce_id"}
    outcomes, problems = relayed(records, fields=fields, where={"$headers.type": "done"})
    assert [tuple(each.values()) for each in outcomes] == [("u1", 1, "e"), ("u2", 0, "e"), ("u2", 1, "e#1")]
    assert problems == {4: "missing_field", 5: "invalid_json"}


def test_a_path_goes_into_a_key_of_json():
    found = relayed(
        [(b'{"user": {"id": 7}}', None, {"v": 1})], fields={"individual": "$key.user.id", "value": "v"}
    )
    assert found == ([{"individual": 7, "value": 1}], {})
