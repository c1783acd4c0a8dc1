"""`serve` and the client's lookups, over a real worker and Redis."""

import http.client
import json
import pickle
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import numpy as np
import pytest

from stream_rita import Client, RitaError, Unavailable
from stream_rita.backends.partitioning import shard_of
from stream_rita.backends.redis.lookups import Lookups, Question
from stream_rita.local import RedisServer, Servers
from tests.support.console import console_of, get
from tests.support.lookups import BEARER, KNOWN, TOKEN, asking, facts, facts_of_flag, post, told
from tests.support.servers import redis_cluster


def test_requests_that_share_a_read_each_get_their_own_answer(running):
    experiment, server = running
    with ThreadPoolExecutor(16) as pool:
        answers = list(pool.map(lambda name: post(server, f"/{experiment.name}", asking(name))[1], KNOWN))
    decisions = experiment.decisions()
    assert [facts_of_flag(each) for each in answers] == [facts(decisions[name][-1]) for name in KNOWN]


def test_one_read_answers_questions_about_different_flags(running):
    experiment, name = running[0], running[0].name
    first, second, third = [each for each in KNOWN if shard_of(each, 2) == 0][:3]
    asked = [(first, (name,)), (second, ("another",)), (third, None), (second, (name,)), (first, ())]
    answers = Lookups(experiment.connection.config, 30).answer_on(0, [Question(*each) for each in asked])
    assert "no experiment 'another'" in str(answers.pop(1)) and answers.pop() == {}
    decisions = experiment.decisions()
    assert [told(each[name]) for each in answers] == [facts(decisions[n][-1]) for n in (first, third, second)]


def test_redis_sends_only_the_start_of_a_long_record(running):
    experiment, attributes = running[0], {"biography": "x" * 600}
    store = experiment.connection.stores[shard_of("u5", 2)]
    experiment.send([{"type": "enroll", "individual": "u5", "attributes": attributes}])
    experiment.wait_until(lambda: b"biography" in store.inspect(["u5"])[1][0])
    assert store.look_up(["u5"]).records[0].endswith(b'xxx"}')
    arm = Client.from_config(experiment.path, lookup_timeout_s=30).arm("u5")
    assert told(arm) == facts(experiment.decisions()["u5"][-1])


def test_the_bulk_endpoint_and_its_etag(running):
    experiment, server = running
    status, body, headers = post(server, "", asking("u1"))
    assert (status, body) == (200, {"flags": [post(server, f"/{experiment.name}", asking("u1"))[1]]})
    cached = BEARER | {"If-None-Match": headers["ETag"]}
    assert post(server, "", asking("u1"), cached)[:2] == (304, None)
    assert post(server, "", asking("u0"), cached)[0] == 200
    assert set(post(server, "", "{}")[1]) == {"errorCode", "errorDetails"}


@pytest.mark.parametrize(
    ("body", "status", "code"),
    [
        ("", 400, "TARGETING_KEY_MISSING"),
        ("{", 400, "PARSE_ERROR"),
        pytest.param('{"a": ' + "[" * 50_000, 400, "PARSE_ERROR", id="deep"),
        (b'{"context": {"targetingKey": "\xff"}}', 400, "PARSE_ERROR"),
        ('{"context": []}', 400, "INVALID_CONTEXT"),
        (asking(True), 400, "INVALID_CONTEXT"),
        (asking(1.5), 400, "INVALID_CONTEXT"),
        pytest.param(asking("u" * 70_000), 413, "INVALID_CONTEXT", id="large"),
    ],
)
def test_a_bad_request_gets_the_protocols_error(running, body, status, code):
    experiment, server = running
    got, answer, _ = post(server, f"/{experiment.name}", body)
    assert (got, answer["key"], answer["errorCode"]) == (status, experiment.name, code)


def test_half_an_emoji_matters_only_in_the_individual(running):
    experiment, server = running
    context = {"targetingKey": "u0", "nickname": "Ada \ud83d", "\ude00": ["\ud83d"]}
    assert post(server, f"/{experiment.name}", json.dumps({"context": context}))[1]["value"] == "B"
    assert post(server, f"/{experiment.name}", asking("u0\ud83d"))[1]["errorCode"] == "INVALID_CONTEXT"


def test_a_huge_head_is_cut_off(running):
    connection = http.client.HTTPConnection("127.0.0.1", running[1].port, timeout=30)
    with closing(connection), suppress(ConnectionError):  # It may hang up before we have sent it all.
        connection.request("GET", "/healthz", headers={"Cookie": "x" * 2_000_000})
        assert connection.getresponse().status == 400


@pytest.mark.parametrize("header", [None, "Bearer", "Bearer wrong", "Bearer é", f"Basic {TOKEN}", TOKEN])
def test_the_token_is_required_before_anything_is_revealed(running, header):
    experiment, server = running
    for path in ("", f"/{experiment.name}", "/another"):
        status, _, headers = post(server, path, asking("u1"), {"Authorization": header} if header else {})
        assert (status, headers["WWW-Authenticate"]) == (401, "Bearer")
    assert TOKEN not in server.log


def test_the_client_tells_strangers_the_arm_that_they_are_then_enrolled_on(running):
    experiment, _ = running
    client, strangers = Client.from_config(experiment.path, lookup_timeout_s=30), list(range(5000))
    arms = client.arms([*KNOWN, *strangers])
    experiment.send([{"type": "enroll", "individual": name} for name in strangers])
    experiment.wait_until(lambda: len(experiment.decisions()) == len(arms))
    decisions = experiment.decisions()
    assert {str(name): told(arm) for name, arm in arms.items()} == {
        name: facts(published[-1]) for name, published in decisions.items()
    }
    assert {arms[name].reason for name in strangers} == {"enrolled", "holdout"}
    assert told(client.arm(np.int64(42))) == told(client.arm("42")) == told(arms[42])
    assert client.arm("u0") == "B"
    assert told(pickle.loads(pickle.dumps(arms["u1"]))) == told(arms["u1"])
    assert client.arms([]) == {}


@pytest.mark.parametrize("change", [{"salt": "other"}, {"holdout": 0.5}, {"shards": 1}, {"shards": 4}])
def test_a_config_with_other_fixed_settings_gets_no_arm(running, change):
    client = Client.from_config(running[0].config_file(**change), lookup_timeout_s=30)
    for name in KNOWN[:12]:
        with pytest.raises(RitaError, match="fixed setting has changed"):
            client.arm(name)


def test_it_answers_503_and_recovers_while_redis_is_away_empty_or_hung(servers, live):
    with closing(RedisServer()) as redis:
        experiment = live(Servers(servers.bootstrap, redis.url))
        server, client = experiment.start("serve"), Client.from_config(experiment.path)
        other = experiment.start("serve", config=experiment.config_file(salt="other"))

        def status(of=server):
            return post(of, f"/{experiment.name}", asking("u"))[0]

        def refuses(words):
            assert (status(), server.get("/readyz")[0], server.get("/healthz")[0]) == (503, 503, 200)
            with pytest.raises(Unavailable, match=words):
                client.arm("u")

        experiment.wait_until(lambda: server.get("/healthz")[0] and other.get("/healthz")[0])
        refuses("server is up")
        redis.start()
        refuses("Start `stream-rita worker`")
        experiment.worker()
        experiment.wait_until(lambda: status() == 200 and status(other) == 500)
        assert other.get("/readyz")[0] == 503

        redis.process.send_signal(signal.SIGSTOP)
        refuses("Timeout")
        redis.kill()
        redis.start()
        experiment.wait_until(lambda: status() == 200)
        assert Client.from_config(experiment.path, lookup_timeout_s=30).arm("u") in ("A", "B")
        assert server.stop() == 0
        assert "Traceback" not in server.log


def test_it_stays_ready_while_any_shard_can_be_looked_up(live):
    experiment = live(shards=2)
    server, worker = experiment.start("serve"), experiment.worker()
    experiment.checkpointed()
    worker.kill()
    server.ready()
    first, second = experiment.connection.stores

    first.delete()
    assert server.get("/readyz")[0] == 200
    statuses = {(shard_of(name, 2), post(server, "", asking(name))[0]) for name in KNOWN[:20]}
    assert statuses == {(0, 503), (1, 200)}
    assert "Redis does not hold shard 0" in server.log
    second.delete()
    assert server.get("/readyz")[0] == 503


def test_lookups_follow_shards_across_a_redis_cluster(servers, live):
    with redis_cluster() as cluster:
        experiment = live(Servers(servers.bootstrap, cluster.url), shards=2)
        experiment.send([{"individual": name, "value": n} for n, name in enumerate(KNOWN)])
        experiment.boundary()
        experiment.worker()
        experiment.checkpointed(period=1)
        arms = Client.from_config(experiment.path, lookup_timeout_s=30).arms(KNOWN)
    assert {name: told(arm) for name, arm in arms.items()} == {
        name: facts(published[-1]) for name, published in experiment.decisions().items()
    }


def test_a_newcomers_arm_follows_their_attributes_and_each_close(live):
    experiment = live(policy="pooled", context=["course"])
    client, courses = Client.from_config(experiment.path, lookup_timeout_s=30), {"fr": "A", "es": "B"}
    experiment.worker()
    experiment.checkpointed()
    for period in (1, 2, 3):
        people = {f"{period}-{n}": {"course": list(courses)[n % 2]} for n in range(200)}
        arms = client.arms(people, attributes=people)
        assert client.arms(people, attributes=people) == arms  # Redis does not send the notice this time.
        suits = {name: arms[name] == courses[own["course"]] for name, own in people.items()}
        assert np.mean(list(suits.values())) == pytest.approx(0.5 if period == 1 else 0.95, abs=0.12)
        experiment.send(
            [
                {"individual": name, "values": {"value": suits[name] + n / 400}, "attributes": own}
                for n, (name, own) in enumerate(people.items())
            ]
        )
        experiment.boundary()
        experiment.checkpointed(period=period)
        decisions = experiment.decisions()
        assert [told(arms[name]) for name in people] == [facts(decisions[name][0]) for name in people]
    assert "from their attributes" in experiment.run("show", "3-0").stdout
    with console_of(experiment.path) as address:
        experiment.wait_until(lambda: "from their attributes" in get(f"{address}/individual?id=3-0")[1])
