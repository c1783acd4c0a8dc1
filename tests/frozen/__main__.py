"""Freezes the current format: `python -m tests.frozen`. It never overwrites an archive."""

import json
import random
import sys
from itertools import count

from stream_rita.backends.partitioning import shard_of
from stream_rita.core.events.commands import Settings
from stream_rita.core.formats.packing import FORMAT_VERSION
from stream_rita.core.settings import Experiment
from tests.frozen.archive import FOLDER, Archive, Stack
from tests.support.streams import BAD_RECORDS, DAY_MS, START_MS, random_record

PARTITIONS, NAMES = 4, [*(f"u{number}" for number in range(22)), "42", "zoë"]
EXPERIMENTS = {
    "rita-level": {"arms": ["A", "B"], "measure": "level", "shards": 2, "holdout": 0.2, "caliper": 0.05},
    "rita-sum": {
        "arms": ["A", "B"],
        "measure": "sum",
        "goal": "minimize",
        "salt": "pepper",
        "range": [-1, 2],
    },
    "pooled-mean": {
        "arms": ["A", "B", "C"],
        "measure": "mean",
        "policy": "pooled",
        "shards": 2,
        "holdout": 0.2,
    },
}


def chapters(settings):
    """The input up to the older backup, up to the freeze, and after it. Each ends in an open period."""
    rng, experiment, days = random.Random(settings["name"]), Experiment(**settings), count(1)
    changed = Settings(
        experiment=Experiment(**settings | {"bounds": [0.1, 0.8], "caliper": 0.1, "min_ranked": 3})
    )

    def period(*commands, outcomes=90, **boundary):
        """Closes the period before, and fills one."""
        clock = count(START_MS + next(days) * DAY_MS)
        for command in ({"type": "boundary", **boundary}, *commands):
            yield (
                "control",
                0,
                next(clock),
                command if type(command) is bytes else json.dumps(command).encode(),
            )
        for name, now_ms in zip(rng.choices(NAMES, k=outcomes), clock, strict=False):
            value = random_record(rng, name, now_ms + DAY_MS // 2, experiment.arms, forget=True)
            yield "outcomes", shard_of(name, PARTITIONS), now_ms + DAY_MS // 2, value

    def on(individual, type, **fields):
        return {"type": type, "individual": individual, **fields}

    yield [
        ("control", 0, START_MS, Settings(experiment=experiment).encode()),
        *(("outcomes", 0, START_MS + 1, value or b"") for value in BAD_RECORDS),
        *period(),
        *period(on("u1", "override", arm="B"), on("u2", "override", arm="A"), on("u3", "forget")),
        *period({"type": "boundary", "period": 1}, {"type": "nonsense"}),
        *period({"type": "pause"}, period=4),
    ]
    yield [
        *period({"type": "resume"}),
        *period(on("u1", "override", arm=None), discard=True),
        *period(),
        *period(changed.encode()),
    ]
    yield [
        *period(),
        *period(on("u2", "override", arm=None)),
        *period(outcomes=2),
        *period(on("u4", "override", arm="A")),
        *period({"type": "end", "arm": "best"}),
        *period(),
    ]


def freeze(settings):
    stack, (first, second, sequel) = Stack(settings, PARTITIONS), chapters(settings)
    stack.send(first)
    stack.work()
    older_redis = stack.redis()
    stack.send(second)
    stack.work()
    topics, redis = stack.topics(), stack.redis()
    stack.send(sequel)
    stack.work()
    return Archive(settings, topics, redis, older_redis, sequel, stack.published())


folder = FOLDER / f"format-{FORMAT_VERSION}"
if folder.exists():
    sys.exit(f"Format {FORMAT_VERSION} is frozen already. Raise FORMAT_VERSION to change what is stored.")
folder.mkdir()
for name, settings in EXPERIMENTS.items():
    freeze({"name": name, **settings}).write(folder / f"{name}.msgpack.gz")
