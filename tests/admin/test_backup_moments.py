"""Exports and backups start from shards that are recovered together, whenever they are asked for."""

from contextlib import ExitStack, closing
from types import SimpleNamespace

from stream_rita.backends.partitioning import shard_of
from stream_rita.core.events.commands import Boundary, Override
from stream_rita.core.events.timeline import Timeline
from stream_rita.replica.together import recover_together
from stream_rita.worker import runner
from tests.frozen.archive import Stack
from tests.support.changing import first_tables
from tests.support.driver import settings_of


def test_no_moment_is_inside_a_close(monkeypatch):
    monkeypatch.setattr(runner, "LONGEST_TRANSACTION_S", 0)  # Each experiment's phase commits on its own.
    settings = settings_of(first_tables(shards=2))
    stack = Stack(settings, partitions=2)
    broker, log, names = stack.broker, stack.log, [f"u{number}" for number in range(20)]
    log.workers = list
    connection = SimpleNamespace(log=log, timeline=lambda: Timeline.at_start(settings))
    broker.append("control", 0, settings.encode())
    for _ in range(3):
        broker.now_ms += 10
        for name in names:
            event = f'{{"individual": "{name}", "values": {{"correct": 1}}, "arms": {{"hints": "A"}}}}'
            broker.append("outcomes", shard_of(name, 2), event.encode())
        broker.append("control", 0, Override("u1", "B", "hints").encode())
        broker.append("control", 0, Boundary(experiment="*").encode())

    seen = set()
    with ExitStack() as resources:
        runners = [
            runner.Runner(log, store, settings, number, stack, lambda: broker.now_ms / 1000)
            for number, store in enumerate(stack.stores)
        ]
        runs = [resources.enter_context(closing(each.run())) for each in runners]
        for turn in range(400):
            broker.now_ms += 20
            next(runs[turn % 3 == 0])  # One shard is slower.
            while broker.ending:
                broker.write_marker()
            shards = [shard for shard, _ in recover_together(connection, lambda *_: None)]
            closed = shards[0].timeline.of("hints").period - 1
            for part in (part for shard in shards for part in shard.experiments.values()):
                assert part.lifecycle.period - 1 == closed
            for members in (shard.experiments["hints"].members for shard in shards):
                assert (members["lifetime_count"][: len(members)] == closed).all()
            summaries = [part.state.summary for part in shards[0].experiments.values()]
            assert [summary.period if summary else 0 for summary in summaries] == [closed, closed]
            seen.add(closed)
            if closed == 3:
                break
    assert seen == {0, 1, 2, 3}
