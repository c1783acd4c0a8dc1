"""The operator's commands and the holdout, through real servers and the loss of Redis."""

from collections import Counter
from unittest.mock import Mock

import pytest
from redis import Redis
from typer.testing import CliRunner

from stream_rita import Client, RitaError, Unavailable
from stream_rita.backends import status, watching
from stream_rita.backends.kafka import KafkaLog
from stream_rita.backends.redis.store import keys_of
from stream_rita.cli import app

PEOPLE = [f"u{n}" for n in range(200)]


def command(experiment, *arguments, **options):
    """In this process, which saves a second each."""
    return CliRunner().invoke(app, [*arguments, "--config", str(experiment.path)], **options)


def operate(experiment, *arguments):
    done = command(experiment, *arguments, catch_exceptions=False)
    assert done.exit_code == 0, done.output


def latest(experiment):
    return {
        name: (each[-1]["arm"], each[-1]["period"], each[-1]["probability"], each[-1]["reason"])
        for name, each in experiment.decisions().items()
    }


def looked_up(experiment, names):
    arms = Client.from_config(experiment.path, lookup_timeout_s=30).arms(names)
    return {name: (str(arm), arm.period, arm.probability, arm.reason) for name, arm in arms.items()}


def stored_keys(experiment):
    with Redis.from_url(experiment.servers.redis_url) as redis:
        return {key for shard in range(2) for key in redis.hkeys(keys_of(experiment.name, shard)[1])}


def test_every_control_is_published_and_survives_a_recovery(live):
    experiment = live(shards=2, holdout=0.25)
    worker = experiment.worker().ready()

    def period(*options):
        experiment.send([{"individual": name, "value": n} for n, name in enumerate(PEOPLE)])
        operate(experiment, "close", *options)
        return {name: each[-1] for name, each in experiment.decisions().items()}

    ranked = period()
    holdout = {name: decision["arm"] for name, decision in ranked.items() if decision["reason"] == "holdout"}
    others = [name for name in PEOPLE if name not in holdout]
    assert 20 < len(holdout) < 80
    assert set(holdout.values()) == {"A", "B"}
    assert experiment.summaries(1)[0]["ranked"] == len(others)
    for name in holdout:
        assert ranked[name]["previous"]["response"] == PEOPLE.index(name)
        assert (ranked[name]["probability"], ranked[name]["previous"]["rank"]) == (0.5, None)

    operate(experiment, "pause")
    paused = period()
    operate(experiment, "resume")
    discarded = period("--discard")
    for name in others:
        for decision, reason, response in (
            (paused[name], "paused", PEOPLE.index(name)),
            (discarded[name], "discarded", None),
        ):
            assert (decision["arm"], decision["probability"]) == (ranked[name]["arm"], 1)
            assert (decision["reason"], decision["previous"]["response"]) == (reason, response)

    pinned, released, by_command, by_event, *rest = others
    experiment.send([{"individual": pinned, "value": 1e6}])
    operate(experiment, "override", pinned, "A")
    operate(experiment, "override", released, "A")
    operate(experiment, "override", released, "--clear")
    experiment.wait_until(lambda: latest(experiment)[released] == ("A", 4, 1, "released"))
    experiment.wait_until(lambda: latest(experiment)[pinned] == ("A", 4, 1, "override"))
    operate(experiment, "forget", by_command)
    experiment.send([{"type": "forget", "individual": by_event}])
    resumed = period()
    assert (resumed[pinned]["reason"], resumed[pinned]["previous"]["response"]) == (
        "override",
        PEOPLE.index(pinned),
    )
    assert {resumed[name]["reason"] for name in (released, *rest)} == {"policy"}
    assert {name: resumed[name]["arm"] for name in holdout} == holdout
    assert (resumed[by_command], resumed[by_event]) == (discarded[by_command], discarded[by_event])
    assert experiment.summaries(4)[3]["events"]["forgotten"] == 2

    operate(experiment, "end", "--arm", "B")
    final = dict.fromkeys([*holdout, released, *rest], ("B", 5, 1, "ended")) | {
        pinned: ("A", 5, 1, "override")
    }
    experiment.wait_until(lambda: final.items() <= latest(experiment).items())
    published = experiment.decisions()

    worker.kill()
    experiment.empty_redis()
    experiment.worker()
    experiment.checkpointed(period=4)
    final["newcomer"] = ("B", 5, 1, "ended")
    experiment.wait_until(lambda: looked_up(experiment, final) == final)
    assert not {by_command.encode(), by_event.encode()} & stored_keys(experiment)
    assert pinned.encode() in stored_keys(experiment)
    experiment.send([{"individual": name, "value": 1} for name in (by_command, by_event, "newcomer")])
    experiment.checkpointed(records=4 * len(PEOPLE) + 5)
    after = experiment.decisions()
    assert [decision["reason"] for decision in after.pop("newcomer")] == ["ended"]
    assert after == published


def test_ending_on_best_gives_each_the_arm_that_suited_them(live):
    experiment = live()
    experiment.worker()
    experiment.wait_until(lambda: all(experiment.connection.headers()))
    first = {name: arm[0] for name, arm in looked_up(experiment, PEOPLE).items()}
    experiment.send([{"individual": name, "value": n} for n, name in enumerate(PEOPLE)])
    experiment.boundary()
    operate(experiment, "end", "--arm", "best")

    experiment.wait_until(lambda: Counter(each[3] for each in latest(experiment).values())["ended"] == 200)
    final = latest(experiment)
    kept = [final[name][0] == first[name] for name in PEOPLE]
    assert not any(kept[:99])
    assert all(kept[101:])


def test_a_command_that_the_worker_would_reject_is_not_sent(live):
    experiment = live()
    experiment.connection.prepare()
    for arguments in (["override", "u", "C"], ["end", "--arm", "C"]):
        error = command(experiment, *arguments).exception
        assert isinstance(error, RitaError)
        assert "Nothing was sent" in str(error)
    for arguments in (["override", "u"], ["override", "u", "A", "--clear"], ["forget", ""]):
        assert command(experiment, *arguments).exit_code == 2
    assert experiment.read("control") == []


def test_destroy_takes_the_name_and_removes_nothing_else(live):
    experiment = live()
    neighbour = live(name=f"{experiment.name}-2")
    neighbour.connection.prepare()
    with Redis.from_url(experiment.servers.redis_url) as redis:
        redis.hset(keys_of(neighbour.name, 0)[0], "stamp", "theirs")

        def remains(of):
            return len(of.connection.log.describe()), redis.exists(*keys_of(of.name, 0))

        experiment.send([{"individual": "u", "value": 1}])
        worker = experiment.worker()
        experiment.checkpointed(records=1)
        typed = f"{experiment.name}\n"
        assert "Stop them first" in str(command(experiment, "destroy", input=typed).exception)
        worker.stop()
        assert "nothing was deleted" in str(command(experiment, "destroy", input="yes\n").exception)
        assert command(experiment, "destroy", input="").exit_code == 1
        assert remains(experiment) == (8, 2)

        assert "Deleted 8 topics and 2 Redis keys" in command(experiment, "destroy", input=typed).output
        experiment.wait_until(lambda: remains(experiment) == (0, 0))
        assert remains(neighbour) == (8, 1)


def test_an_ended_experiment_cannot_be_paused_or_resumed(live):
    experiment = live()
    experiment.connection.prepare()
    operate(experiment, "end", "--arm", "A")
    for name in ("pause", "resume"):
        assert "has ended" in str(command(experiment, name).exception)
    assert [sent["type"] for sent in experiment.read("control")] == ["end"]


def test_status_counts_an_override_of_someone_forgotten_as_rejected(live):
    experiment = live()
    experiment.worker().ready()
    operate(experiment, "forget", "u")
    experiment.command("override", individual="u", arm="A")  # The command line would refuse it.
    operate(experiment, "close")
    assert "3 applied, 1 rejected" in command(experiment, "status").output


@pytest.mark.parametrize(
    "answers",
    [[[("host", [0])], [], []], [Unavailable("Kafka is away.")]],
    ids=["the worker dies", "Kafka goes"],
)
def test_a_close_that_loses_its_answer_says_that_it_was_sent(answers, live, monkeypatch):
    experiment = live()
    monkeypatch.setattr(KafkaLog, "workers", Mock(side_effect=answers))
    monkeypatch.setattr(watching, "NO_WORKER_S", 0)
    done = command(experiment, "close")
    assert done.exit_code == 0
    assert "Sent the boundary of period 1. It closes once a worker reads it." in done.output


def test_a_world_sends_nothing_without_a_worker(live, monkeypatch):
    experiment = live()
    monkeypatch.setattr(watching, "NO_WORKER_S", 0)
    assert "No worker" in str(command(experiment, "replay", "--world", "4").exception)
    assert experiment.read("outcomes") == []


def test_replay_refuses_an_option_that_it_would_ignore(live):
    experiment = live()
    for arguments in (["--world", "4", "--period", "10"], ["log.csv", "--periods", "10"]):
        assert f"{arguments[-2]} does not apply" in command(experiment, "replay", *arguments).output


def test_a_watch_outlasts_an_outage(live, monkeypatch):
    experiment = live()
    experiment.connection.prepare()
    answers = [Unavailable("Redis is away."), status.read_status(experiment.connection), KeyboardInterrupt]
    monkeypatch.setattr(status, "read_status", Mock(side_effect=answers))
    monkeypatch.setattr("stream_rita.cli.status.WATCH_EVERY_S", 0)
    output = command(experiment, "status", "--watch").output
    assert output.index("Redis is away. Trying again.") < output.index("period 1 open")
