"""`stream-rita verify` on real servers."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import redis

from stream_rita.backends.connection import Connection
from stream_rita.backends.redis.store import keys_of
from stream_rita.core.formats.checkpoint import CURRENT, HEAD


def send_period(live, period):
    live.send({"individual": f"u{number}", "value": number * period % 7} for number in range(200))
    live.boundary()


def everything_written(live):
    log, client = live.connection.log, redis.Redis.from_url(live.servers.redis_url)
    ends = {topic: log.ends(topic, range(info.partitions)) for topic, info in log.describe().items()}
    return ends, {key: client.dump(key) for shard in range(2) for key in keys_of(live.name, shard)}


def test_verify_passes_a_clean_experiment_and_names_what_is_planted(live):
    live = live(shards=2)
    worker, stop = live.worker(), threading.Event()

    def load():
        period = 0
        while period < 3 or not stop.is_set():
            send_period(live, period := period + 1)
            live.summaries(period)
        return period

    with ThreadPoolExecutor(1) as pool:
        worker.ready()
        loading = pool.submit(load)
        try:
            live.summaries(1)
            beside = live.json("verify")
        finally:
            stop.set()
    periods = loading.result()
    assert beside["difference"] is None and beside["equal"]["decisions"] >= 400

    live.checkpointed(periods)
    worker.stop()
    before = everything_written(live)
    assert live.json("verify")["equal"] == {
        "records": 200 * periods,
        "decisions": 200 * (periods + 1),
        "summaries": periods,
        "redis_records": 200,
        "redis": ["equal", "equal"],
        "histories": 200,
        "from_period": 1,
        "to_period": periods + 1,
        "from_snapshot_s": None,
    }
    assert everything_written(live) == before

    client, key = redis.Redis.from_url(live.servers.redis_url), keys_of(live.name, 1)[1]
    individual, record = min(client.hgetall(key).items())
    at = HEAD.itemsize + CURRENT.fields["arm"][1]
    client.hset(key, individual, record[:at] + bytes([1 - record[at]]) + record[at + 1 :])
    done = live.run("verify", check=False)
    assert done.returncode == 1
    assert f"shard 1: the record of '{individual.decode()}' is changed: 'arm' is" in done.stderr

    live.empty_redis()
    done = live.run("verify", check=False)
    assert done.returncode == 1 and "Redis was not compared for shard 0" in done.stderr
    live.send([json.loads(live.messages("decisions")[0].value()) | {"individual": "u7"}], topic="decisions")
    done = live.run("verify", "--json", check=False)
    assert done.returncode == 1
    assert "the decision of 'u7' for period 1, is extra" in json.loads(done.stdout)["difference"]


def test_verify_names_a_changed_or_missing_decision(live):
    live = live()
    worker = live.worker()
    for period in (1, 2):
        send_period(live, period)
    live.checkpointed(2)
    worker.stop()
    log, published = live.connection.log, live.messages("decisions")

    def verify_with(replace):
        """Kafka cannot edit a record, so the topic is made again, with one decision replaced."""
        name = f"{live.name}.decisions"
        log.admin.delete_topics([name])[name].result()
        live.wait_until(lambda: "decisions" not in log.describe())
        connection = Connection(live.connection.config)
        connection.prepare()
        for message in published:
            decision, values = json.loads(message.value()), [message.value()]
            if (decision["individual"], decision["period"]) == ("u7", 2):
                values = replace(decision)
            connection.sender.send("decisions", [message.key()] * len(values), values)
        connection.sender.flush()
        done = live.run("verify", check=False)
        assert done.returncode == 1
        return done.stderr

    changed = verify_with(lambda decision: [json.dumps(decision | {"arm": "C"}).encode()])
    assert "the decision of 'u7' for period 2, is changed: 'arm' is 'C' and should be" in changed
    assert "is missing the decision of 'u7' for period 2" in verify_with(lambda _: [])
