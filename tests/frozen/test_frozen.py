"""If one of these fails, users' stored experiments would break. Migrate them; never freeze a format again."""

import json
from unittest.mock import patch

import pytest

from stream_rita.admin.verify import Verifier
from stream_rita.backends.partitioning import shard_of
from stream_rita.core.formats.format1 import unpack_notice
from stream_rita.core.state.lookup import ArmReader
from stream_rita.core.state.members import Reason
from stream_rita.worker.snapshots import Snapshots
from tests.frozen.archive import FOLDER, OUTPUTS, Archive, Stack
from tests.support.driver import first_settings
from tests.support.published import assert_same

LAST_REASON = {1: Reason.ended}  # By released format.
PATHS = sorted(FOLDER.glob("format-*/*.msgpack.gz"))


@pytest.fixture(params=PATHS, ids=lambda path: f"{path.parent.name}/{path.name.split('.')[0]}")
def archive(request):
    return Archive.read(request.param)


@pytest.mark.parametrize("released", LAST_REASON)
def test_each_released_format_is_frozen_with_every_reason(released):
    current = [Archive.read(path) for path in PATHS if path.parent.name == f"format-{released}"]
    reasons = {json.loads(value)["reason"] for each in current for value in each.published["decisions"]}
    assert reasons == {reason.name for reason in Reason if reason <= LAST_REASON[released]}


@pytest.mark.parametrize("redis", ["redis", "older_redis", "lost"])
def test_it_continues_with_the_same_decisions(archive, redis):
    stack = Stack.of(archive, getattr(archive, redis, {}))
    stack.send(archive.sequel)
    stack.work()
    for topic in OUTPUTS:
        assert_same(topic, stack.published()[topic], archive.published[topic])


def test_its_checkpoint_is_enough_once_the_outcomes_have_aged_out(archive):
    stack = Stack.of(archive, archive.redis)
    for partition in stack.broker.topics["outcomes"]:
        partition.entries = [entry._replace(value=b"gone") for entry in partition.entries]
    stack.send(archive.sequel)
    stack.work()
    assert_same("decisions", stack.published()["decisions"], archive.published["decisions"])


def test_it_verifies(archive):
    stack = Stack.of(archive, archive.redis)
    stack.work()
    before = len(stack.published()["decisions"])
    stack.send(archive.sequel)
    with patch.object(Snapshots, "is_due", return_value=False):  # It starts from the upgrade's snapshot.
        stack.work()
    verifier = Verifier(stack.log, stack.stores, first_settings(stack.experiment), sleep=lambda _: None)
    for _ in verifier.run():
        pass
    assert verifier.report.decisions == len(stack.published()["decisions"]) - before > 100
    assert set(verifier.report.redis) == {"equal"}


def test_lookups_read_it_before_any_worker_has(archive):
    stack = Stack.of(archive, archive.redis)
    standing = {each["individual"]: each for each in map(json.loads, stack.published()["decisions"])}
    found = {}
    for name in standing:
        notice, *_, records = stack.stores[shard_of(name, len(stack.stores))].look_up([name])
        if records[0]:  # Else forgotten.
            (found[name],) = ArmReader(*unpack_notice(notice)).arms([name], records, [0], [None])
    assert len(found) > 15
    for name, arm in found.items():
        assert (arm, arm.probability, arm.period) == tuple(
            map(standing[name].get, ("arm", "probability", "period"))
        )
