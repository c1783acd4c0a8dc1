"""What apps and operators send: outcomes and every command, some of it in transactions."""

import json

from stream_rita.backends.partitioning import shard_of
from stream_rita.core.events.commands import Settings
from tests.simulated.log import Transaction
from tests.support.streams import BAD_RECORDS, random_record


class Upstream:
    COMMANDS = 3, 9  # The fewest and the most, on average.

    def __init__(self, rng, broker, experiment, retention_days):
        self._rng, self._broker, self._experiment = rng, broker, experiment
        self._retention_days = retention_days
        # No name is part of another, or likely to be among other bytes.
        self.names = [f"person-{number:02}" for number in range(rng.choice([3, 8, 16]))]
        # How wrong the producers' clocks can be, while the topics keep their timestamps. None is never.
        self._clock_errors_ms = rng.choice([None, None, None, [0], [0, -3_000, 20_000]])
        self._dated = False
        self.punctual = len(self._clock_errors_ms or ()) < 2  # If so, timestamps say what preceded what.
        self._keyed = experiment.shards > 1 or rng.random() < 0.5
        self._homes, self._open = {}, []
        # Whether each individual kept to one partition. If not, the order of their records is the journal's.
        self.ordered = True

    def send(self):
        """Yields between records."""
        rng, broker = self._rng, self._broker
        self._command(Settings(experiment=self._experiment, retention_days=self._retention_days).encode())
        command_share = rng.choice([0.1, 0.2, 0.5])
        for _ in range(int(rng.randint(*self.COMMANDS) / command_share)):
            draw = rng.random()
            self._dated ^= bool(self._clock_errors_ms) and rng.random() < 0.2
            if draw < command_share:
                self._command(self._random_command(), self._transaction())
            elif draw > 0.98:
                broker.add_partitions("outcomes", self._experiment.shards)
            elif draw > 0.97:
                broker.add_partitions("decisions", 1)
            else:
                self._outcome()
            if self._open and rng.random() < 0.2:
                broker.end(self._open.pop(rng.randrange(len(self._open))), rng.random() < 0.7)
            yield
        self._command(b'{"type": "boundary"}')
        for transaction in self._open:
            yield
            broker.end(transaction, rng.random() < 0.7)

    def _transaction(self):
        if self._rng.random() < 0.06:
            self._open.append(Transaction())
        return self._rng.choice([None, *self._open])

    def _outcome(self):
        rng, broker = self._rng, self._broker
        name, count = rng.choice(self.names), len(broker.topics["outcomes"])
        partition = shard_of(name, count) if self._keyed else rng.randrange(count)
        value = self._event(name)
        if rng.random() < 0.05:
            value = json.dumps({"type": rng.choice(["forget", "enroll"]), "individual": name}).encode()
        if rng.random() < 0.04:
            value = rng.choice(BAD_RECORDS) or b""
        elif self._experiment.shards > 1 and rng.random() < 0.03:  # To the wrong shard.
            partition = (partition + 1) % count
        else:
            self.ordered &= self._homes.setdefault(name, partition) == partition
        broker.append("outcomes", partition, value, self._transaction(), self._date())

    def _event(self, name):
        return random_record(self._rng, name, self._broker.now_ms, self._experiment.arms, forget=True)

    def _date(self):
        return self._broker.now_ms + self._rng.choice(self._clock_errors_ms) if self._dated else None

    def _command(self, value, transaction=None):
        self._broker.append("control", 0, value, transaction, self._date())
        self._broker.now_ms += 1  # As senders do, so that no outcome can fall on either side.

    def _random_command(self):
        rng = self._rng
        name, arms = rng.choice(self.names), list(self._experiment.arms)
        changed = self._experiment.model_dump(mode="json") | rng.choice(
            [{"min_ranked": 1}, {"caliper": 0.1}, {"range": [0, 1]}, {"salt": "is fixed"}]
        )
        commands = [
            *[{"type": "boundary"}] * 6,
            {"type": "boundary", "period": rng.randint(1, 4)},
            {"type": "boundary", "discard": True},
            {"type": rng.choice(["pause", "resume"])},
            {"type": "override", "individual": name, "arm": rng.choice(arms)},
            {"type": "override", "individual": name, "arm": rng.choice([*arms, None, None])},
            {"type": "forget", "individual": name},
            {"type": "settings", "experiment": changed, "retention_days": self._retention_days},
            rng.choice([{"type": "end", "arm": rng.choice([*arms, "best"])}, {"type": "nonsense"}]),
        ]
        return json.dumps(rng.choice(commands)).encode()


class Sequel:
    """Sends what follows a frozen experiment, with the timestamps that it was frozen with."""

    def __init__(self, rng, broker, archive):
        self._rng, self._broker, self._records = rng, broker, archive.sequel

    def send(self):
        broker = self._broker
        for topic, partition, timestamp_ms, value in self._records:
            now_ms, broker.now_ms = broker.now_ms, timestamp_ms
            broker.append(topic, partition, value)
            broker.now_ms = max(now_ms, timestamp_ms)
            if self._rng.random() < 0.1:
                yield
