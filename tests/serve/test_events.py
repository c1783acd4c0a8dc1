"""`POST /v1/events`, on a real Kafka."""

import asyncio
import json
import tomllib
from contextlib import closing

import pytest
from aiohttp.test_utils import TestClient, TestServer
from confluent_kafka import murmur2
from confluent_kafka.admin import AlterConfigOpType, ConfigEntry, ConfigResource

from stream_rita import Client, Unavailable
from stream_rita.config import config_from
from stream_rita.local import free_port
from stream_rita.serve import events, service
from tests.support.commands import LiveProject, design
from tests.support.lookups import BEARER, TOKEN, asking

GOOD = {"individual": "u1", "values": {"correct": 1}}
SERVE = {"serve": {"events_token": TOKEN}}


@pytest.fixture(scope="module")
def project(servers, tmp_path_factory):
    with closing(LiveProject(servers, tmp_path_factory.mktemp("events"), {"hints": design()})) as made:
        worker = made.worker().ready()
        made.caught_up()
        worker.kill()
        yield made


def serving(project, tables, talk):
    """Runs the service in this process, with some tables replaced, while `talk` sends it requests."""

    async def run():
        app = service.make_app(config_from(tomllib.loads(project.path.read_text()) | tables))
        async with TestClient(TestServer(app)) as http:

            async def post(body, path=events.PATH, headers=BEARER):
                data = body if isinstance(body, str | bytes) else json.dumps(body)
                async with http.post(path, data=data, headers=headers) as answer:
                    return answer.status, await answer.json()

            return await talk(post)

    return asyncio.run(run())


@pytest.fixture
def patient(monkeypatch):
    monkeypatch.setattr(events, "SEND_TIMEOUT_S", 60)
    monkeypatch.setattr(service, "REDIS_TIMEOUT_S", 30)


def test_kafka_holds_the_good_events_when_the_answer_names_the_others(project, patient):
    mixed = [
        {"individual": 7, "values": {"correct": 0.5}, "arms": {"hints": "A"}, "id": "e1"},
        {"individual": "u2", "values": {"correct": 2}},
        {"values": {"correct": 1}},
        "text",
        {"individual": "u3", "values": {"correct": "many", "lessons": 1}},
        {"type": "forget", "individual": "u4"},
    ]

    async def talk(post):
        return [await post(body) for body in (GOOD, [], mixed, mixed[1:4])]

    one, empty, some, none = serving(project, SERVE, talk)
    assert one == (200, {"accepted": 1, "refused": [], "bad_entries": []})
    assert (empty[0], empty[1]["accepted"], none[0], none[1]["accepted"]) == (200, 0, 422, 0)
    assert (some[0], some[1]["accepted"]) == (207, 3)
    assert [(each["index"], each["reason"]) for each in some[1]["refused"] + some[1]["bad_entries"]] == [
        *((1, "out_of_range"), (2, "missing_field"), (3, "invalid_json")),
        (4, "invalid_field"),
    ]
    messages = project.messages("outcomes")
    assert {message.key().decode(): json.loads(message.value()) for message in messages} == {
        str(event["individual"]): event for event in (GOOD, mixed[0], *mixed[4:])
    }
    assert [message.partition() for message in messages] == [murmur2(each.key(), 4) for each in messages]


def test_it_is_off_without_its_own_token_and_refuses_what_is_past_a_limit(project):
    before = len(project.messages("outcomes"))
    assert serving(project, {"serve": {"token": TOKEN}}, lambda post: post(GOOD))[0] == 404

    async def talk(post):
        bodies = ("", "{", json.dumps(GOOD) * 2, "[" * 50_000, [GOOD] * 1001, " " * 200_001)
        wrong = [await post(GOOD, headers=headers) for headers in ({}, {"Authorization": "Bearer other"})]
        return [status for status, _ in (*wrong, *[await post(body) for body in bodies])]

    assert serving(project, SERVE, talk) == [401, 401, 400, 400, 400, 400, 413, 413]
    assert len(project.messages("outcomes")) == before


def test_lookups_go_on_and_events_are_refused_while_kafka_is_away(project, patient, monkeypatch):
    monkeypatch.setattr(events, "SEND_TIMEOUT_S", 2)
    monkeypatch.setattr(events, "MOST_WAITING_EVENTS", 3)

    async def talk(post):
        sending = [asyncio.create_task(post([GOOD, GOOD])) for _ in range(2)]
        (first,), (waiting,) = await asyncio.wait(sending, return_when=asyncio.FIRST_COMPLETED)
        looked_up = await post(asking("u1"), "/ofrep/v1/evaluate/flags/hints")
        return first.result(), looked_up, await waiting

    away = SERVE | {"kafka": {"bootstrap.servers": f"127.0.0.1:{free_port()}"}}
    too_many, looked_up, unanswered = serving(project, away, talk)
    assert (too_many[0], looked_up[0], unanswered[0]) == (429, 200, 503)
    assert "give events an `id`" in unanswered[1]["errorDetails"]


def test_events_are_checked_against_the_recorded_settings_and_not_an_earlier_file(project, patient):
    earlier = {"metrics": {"correct": {"measure": "mean"}, "gone": {"measure": "sum"}}}
    bodies = [{"individual": "u1", "values": values} for values in ({"correct": 2}, {"gone": 1})]
    status, answer = serving(project, SERVE | earlier, lambda post: post(bodies))
    assert (status, [each["reason"] for each in answer["refused"]]) == (
        422,
        ["out_of_range", "missing_field"],
    )


@pytest.fixture
def fragile(project):
    """Tables under which a record of over 2,000 bytes is a fatal error of the producer."""

    def limit(size):
        entry = ConfigEntry("max.message.bytes", str(size), incremental_operation=AlterConfigOpType.SET)
        topic = ConfigResource("topic", f"{project.name}.outcomes", incremental_configs=[entry])
        admin.incremental_alter_configs([topic])[topic].result()
        project.wait_until(
            lambda: admin.describe_configs([topic])[topic].result()["max.message.bytes"].value == str(size)
        )

    admin, kafka = project.connection.log.admin, tomllib.loads(project.path.read_text())["kafka"]
    limit(2000)
    yield {"kafka": kafka | {"enable.gapless.guarantee": "true", "compression.type": "none"}}
    limit(1_000_000)


def test_events_are_taken_again_after_a_fatal_error_of_the_producer(project, patient, fragile):
    async def talk(post):
        failed = await post(GOOD | {"padding": "x" * 3000})
        async with asyncio.timeout(60):
            while (await post(GOOD | {"id": "after"}))[0] != 200:
                await asyncio.sleep(0.05)
        return failed[0]

    assert serving(project, SERVE | fragile, talk) == 503
    assert GOOD | {"id": "after"} in project.read("outcomes")


@pytest.mark.parametrize("sends_meanwhile", [False, True])
def test_the_client_raises_what_a_fatal_error_lost_and_goes_on(project, fragile, sends_meanwhile):
    with Client(config_from(tomllib.loads(project.path.read_text()) | fragile), 30, 60) as client:
        client.enroll("u1", {"note": "x" * 1000, "more": "x" * 1000}, wait=False)
        if sends_meanwhile:
            with pytest.raises(Unavailable):
                client.enroll("u1")
            client.enroll("u2")
        with pytest.raises(Unavailable, match="Kafka failed"):
            client.flush()
        client.enroll(f"after-{sends_meanwhile}")
    assert {"individual": f"after-{sends_meanwhile}", "type": "enroll"} in project.read("outcomes")
