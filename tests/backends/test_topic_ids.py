"""An upgrade of the brokers can give real ids to topics that had none, as Redpanda's does."""

from stream_rita.backends.ports import Listing
from stream_rita.backends.topic_ids import UNKNOWN_ID
from tests.support.live import changed_program

WITHOUT_IDS = """
import os
from stream_rita.backends.kafka import log
real = log.TopicInfo
log.TopicInfo = lambda id, partitions: real(id if os.path.exists({upgraded!r}) else {unknown!r}, partitions)
"""


def test_a_project_goes_on_when_its_topics_get_their_first_ids(live, tmp_path):
    experiment, upgraded = live(), tmp_path / "upgraded"
    prelude = WITHOUT_IDS.format(upgraded=str(upgraded), unknown=UNKNOWN_ID)

    def close(period):
        experiment.send([{"individual": f"u{number}", "value": number} for number in range(4)])
        experiment.boundary()
        return experiment.checkpointed(period)[0]

    worker = experiment.worker(program=changed_program(prelude)).ready()
    assert set(close(1).position.topic_ids.values()) == {UNKNOWN_ID}
    upgraded.touch()
    close(2)
    assert worker.stop() == 0
    successor = experiment.worker().ready()
    close(3)
    assert "Recovering from Kafka." not in successor.log  # It trusted the checkpoint.
    assert [summary["ranked"] for summary in experiment.summaries(3)] == [4, 4, 4]
    assert experiment.connection.timeline().of(None).period == 4


def test_a_shard_that_knows_no_id_cannot_undo_a_later_command_for_lookups(live):
    [store] = live().connection.stores
    store.direct(Listing("real", 5, b"off"))
    store.direct(Listing(UNKNOWN_ID, 4, b"on"))
    assert store.directed_to() == ("real", 5)
    store.direct(Listing("recreated", 1, b"on"))
    assert store.directed_to() == ("recreated", 1)
