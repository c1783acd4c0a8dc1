import time
from datetime import datetime
from itertools import islice, pairwise

import pytest
from structlog.testing import capture_logs

from stream_rita.core.events.commands import Settings
from stream_rita.core.events.ticks import ticks_after
from stream_rita.core.settings import Schedule
from stream_rita.worker.schedule import Scheduler

AMSTERDAM = "Europe/Amsterdam"


def seconds(text):
    return datetime.fromisoformat(text).timestamp()


@pytest.mark.parametrize("prefix", ["", "0 "], ids=["five fields", "six fields"])
@pytest.mark.parametrize(
    ("cron", "zone", "start", "ticks"),
    [
        # 02:30 does not exist in spring, and comes twice in autumn.
        ("30 2 * * *", AMSTERDAM, "03-27T02:30+01", ["03-28T03:00+02", "03-29T02:30+02"]),
        ("30 2 * * *", AMSTERDAM, "10-30T02:30+02", ["10-31T02:30+02", "11-01T02:30+01"]),
        # The skipped 02:00 and the real 03:00 are one moment.
        ("0 2,3 * * *", AMSTERDAM, "03-28T00:00+01", ["03-28T03:00+02", "03-29T02:00+02"]),
        ("0 * * * *", AMSTERDAM, "03-28T00:30+01", ["03-28T01:00+01", "03-28T03:00+02", "03-28T04:00+02"]),
        ("0 * * * *", AMSTERDAM, "10-31T01:30+02", ["10-31T02:00+02", "10-31T02:00+01", "10-31T03:00+01"]),
        # Havana changes at midnight, and Lord Howe by half an hour.
        ("0 0 * * *", "America/Havana", "03-13T00:00-05", ["03-14T01:00-04", "03-15T00:00-04"]),
        ("0 0 * * *", "America/Havana", "11-06T00:00-04", ["11-07T00:00-04", "11-08T00:00-05"]),
        ("15 2 * * *", "Australia/Lord_Howe", "10-02T12:00+10:30", ["10-03T02:30+11", "10-04T02:15+11"]),
    ],
)
def test_daylight_saving_neither_doubles_nor_drops_a_tick(prefix, cron, zone, start, ticks):
    schedule = Schedule(cron=prefix + cron, timezone=zone)
    moments = [seconds(f"2027-{text}") for text in (start, *ticks)]
    assert list(islice(ticks_after(schedule, moments[0]), len(ticks))) == moments[1:]
    # A worker may start at any moment, also inside a repeated hour.
    for before, tick in pairwise(moments):
        for now in (*range(int(before), int(tick), 900), before + 0.5, tick - 0.5):
            assert next(ticks_after(schedule, now)) == tick


def test_a_sixth_field_comes_first_and_gives_seconds():
    ticks = ticks_after(Schedule(cron="*/20 * * * * *"), 6020.5)
    assert list(islice(ticks, 3)) == [6040, 6060, 6080]


def test_a_tick_is_served_once_whoever_looks_and_an_outage_ends_in_one_close(live):
    experiment = live()
    connection, schedule = experiment.connection, Schedule(cron="*/10 * * * * *")
    connection.prepare()
    connection.command(Settings(connection.config.settings.project, schedule=schedule))
    began_s = experiment.messages("control")[0].timestamp()[1] / 1000
    ticks = list(islice(ticks_after(schedule, began_s), 7))
    first, second = Scheduler(connection), Scheduler(connection)

    def periods_after(now_s, *schedulers):
        for scheduler in (*schedulers, Scheduler(connection)):  # The last has just restarted.
            scheduler.tend(now_s)
        return [command["periods"][experiment.name] for command in experiment.read("control")[1:]]

    assert periods_after(began_s, first, second) == []
    assert periods_after(ticks[0], first, second) == [1]
    assert periods_after(ticks[1] + 1, second, first) == [1, 2]
    with capture_logs() as logs:
        assert periods_after(ticks[5] + 3, first, second) == [1, 2, 3]
    assert [log["ticks"] for log in logs] == [4]
    assert periods_after(ticks[6], second, first) == [1, 2, 3, 4]


def test_two_workers_close_once_a_tick_through_a_handover_and_an_outage(live):
    experiment = live(tables={"schedule": {"cron": "* * * * * *"}})
    workers = [experiment.worker(), experiment.worker()]
    for worker in workers:
        worker.ready()
    experiment.summaries(2)
    workers.sort(key=lambda worker: worker.metric("rita_shard_live"))
    workers[1].kill()
    experiment.summaries(experiment.connection.timeline().of(None).period + 1)
    assert workers[0].stop() == 0

    before, stopped_s = experiment.connection.timeline().of(None).period, time.time()
    experiment.wait_until(lambda: time.time() > stopped_s + 2)  # Two ticks with no worker.
    last = experiment.worker()
    summaries = experiment.summaries(before + 1)
    assert "They end in one close" in last.log
    assert [summary["period"] for summary in summaries] == list(range(1, len(summaries) + 1))
    ticks = [int(seconds(summary["time"])) for summary in summaries]
    assert ticks == sorted(set(ticks))
    assert ticks[before - 1] - ticks[before - 2] >= 2
