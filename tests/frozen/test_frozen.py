"""If one of these fails, users' stored experiments would break. Migrate them; never freeze a format again."""

import json
from typing import get_args
from unittest.mock import patch

import msgspec
import pytest
from msgspec.structs import replace

from stream_rita.admin.restore import restore
from stream_rita.admin.verify import Verifier
from stream_rita.backends.history import read_history
from stream_rita.backends.kafka.relay_position import Bookmark
from stream_rita.backends.partitioning import shard_of
from stream_rita.backends.snapshots import latest_trailer
from stream_rita.core.formats.directory import Notice
from stream_rita.core.formats.format1 import unpack_notice
from stream_rita.core.formats.history import Block
from stream_rita.core.formats.packing import unpack
from stream_rita.core.state.lookup import ArmReader
from stream_rita.core.state.members import Reason
from stream_rita.worker.snapshots import Snapshots
from tests.frozen.archive import FOLDER, OUTPUTS, Archive, Stack, answers_of, copy_topics
from tests.frozen.story import NAMES
from tests.support.history import check_history
from tests.support.published import assert_same

LAST_REASON = {1: Reason.ended, 2: Reason.outside}  # By released format.
PATHS = sorted(FOLDER.glob("format-*/*.msgpack.gz"))


FORMAT_1 = [path for path in PATHS if path.parent.name == "format-1"]


def fixture_of(paths):
    @pytest.fixture(params=paths, ids=lambda path: f"{path.parent.name}/{path.name.split('.')[0]}")
    def read(request):
        return Archive.read(request.param)

    return read


archive, experiment = fixture_of(PATHS), fixture_of(FORMAT_1)
project = fixture_of([path for path in PATHS if path not in FORMAT_1])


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
    # Format 1 is verified from the snapshot of its upgrade, so no later one may be written.
    before = 0 if "snapshots" in archive.topics else len(stack.published()["decisions"])
    stack.send(archive.sequel)
    with patch.object(Snapshots, "is_due", return_value=False):
        stack.work()
    verifier = Verifier(stack.log, stack.stores, stack.first_settings, sleep=lambda _: None)
    for _ in verifier.run():
        pass
    assert verifier.report.decisions == len(stack.published()["decisions"]) - before > 100
    assert set(verifier.report.redis) == {"equal"}


def test_lookups_read_format_1_before_any_worker_has(experiment):
    stack = Stack.of(experiment, experiment.redis)
    current = {each["individual"]: each for each in map(json.loads, stack.published()["decisions"])}
    found = {}
    for name in current:
        notice, *_, records = stack.stores[shard_of(name, len(stack.stores))].look_up([name])
        if records[0]:  # Else forgotten.
            (found[name],) = ArmReader(*unpack_notice(notice)).arms([name], records, [0], [None])
    assert len(found) > 15
    for name, arm in found.items():
        assert (arm, arm.probability, arm.period) == tuple(
            map(current[name].get, ("arm", "probability", "period"))
        )


def test_lookups_give_the_same_answers_before_any_worker_has_read_it(project):
    stores = Stack.of(project, project.redis).stores
    assert answers_of(stores, NAMES) == project.answers
    reasons = {reason for each in project.answers.values() for *_, reason in each.values()}
    assert reasons >= {"enrolled", "policy", "holdout", "override", "ineligible", "traffic", "off"}
    assert unpack(stores[0].look_up([]).notice, Notice, "The notice").learned


def test_its_snapshots_are_enough_once_the_outcomes_before_them_have_aged_out(project):
    stack = Stack.of(project, {})
    for shard in range(len(stack.stores)):
        for number, offset in latest_trailer(stack.log, shard).header.position.outcomes.items():
            partition = stack.broker.topics["outcomes"][number]
            partition.start = offset
            assert 0 < offset < len(partition.entries)
    stack.send(project.sequel)
    stack.work()
    assert_same("decisions", stack.published()["decisions"], project.published["decisions"])


def test_its_history_holds_what_was_published(project):
    stack = Stack.of(project, project.redis)
    blocks, published = list(filter(None, read_history(stack.log))), {}
    assert set(map(type, blocks)) == set(get_args(Block))
    for decision in map(json.loads, stack.published()["decisions"]):
        published.setdefault(decision["individual"], []).append(decision)
    for store in stack.stores:
        records = {key: value for chunk in store.scan() for key, value in chunk.items()}
        check_history(blocks, published, records, store.inspect([])[0].state)


def test_the_relay_finds_its_position(project):
    bookmarks = [msgspec.json.decode(each, type=Bookmark) for each in project.bookmarks]
    counts = sum((each.counts for each in bookmarks[1:]), bookmarks[0].counts)
    assert sum(counts.fates.values()) == sum(each.offset for each in bookmarks) > 500


def test_its_backup_restores_and_continues_with_the_same_decisions(project, live, tmp_path):
    tables = project.settings.copy()
    connection = live(**tables.pop("project"), tables=tables).connection
    (path := tmp_path / "backup").write_bytes(project.backup)
    restore(connection, path, on_progress=lambda *_: None)

    # The sequel keeps its timestamps only in memory. The restore's one command has to be dated before them.
    topics = copy_topics(connection.log)
    topics["control"] = [[(project.topics["control"][0][-1][0], *row[1:]) for row in topics["control"][0]]]
    topic_ids = {topic: info.id for topic, info in connection.log.describe().items()}
    stack = Stack.of(replace(project, topics=topics, topic_ids=topic_ids), {})
    stack.send(project.sequel)
    stack.work()
    decisions = Stack.of(project, {}).published()["decisions"] + stack.published()["decisions"]
    assert_same("decisions", decisions, project.published["decisions"])
    assert_same("periods", stack.published()["periods"], project.published["periods"])
