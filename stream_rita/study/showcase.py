"""The demo's project, with three experiments that go on playing so that the console has something to show."""

import json
import time
from contextlib import ExitStack, closing

from stream_rita.backends.connection import Connection
from stream_rita.study.replay import Feed
from stream_rita.study.replay_world import replay_world
from stream_rita.study.worlds import PAPER_WORLDS, Realisation
from stream_rita.study.worlds.world import Effect, World

PERIODS = 500
# Each pause is this much longer than the last, so verdicts come soon and a demo left running uses little CPU.
_SLOWING_S = 0.25

WORLDS = {
    "hints": PAPER_WORLDS[4],  # Each arm suits some people, so the policy beats both.
    "button-colour": World(arms={"A": Effect(mean=0.7), "B": Effect(mean=0.7)}, ability_sd=0.1, noise_sd=0.3),
    "lesson-length": PAPER_WORLDS[1],  # One arm is better for everyone, so trying the other only costs.
}

_PROJECT = """\
kafka = {{ "bootstrap.servers" = {bootstrap} }}
redis = {{ url = {redis_url} }}
project = {{ name = "demo" }}
metrics.value = {{ measure = "mean" }}
experiments.demo = {{ arms = ["A", "B"], metric = "value", holdout = 0.1, enroll = "outcome" }}
"""
_SHOWN = """\
metrics.progress = { measure = "mean" }
metrics.practice = { measure = "mean" }
metrics.recall = { measure = "mean" }
experiments.hints = { arms = ["plain", "visual"], metric = "progress", holdout = 0.2 }
experiments.button-colour = { arms = ["green", "blue"], metric = "practice", holdout = 0.2, traffic = 0.5 }
experiments.lesson-length = { arms = ["standard", "short"], metric = "recall", holdout = 0.2 }
"""


def project_text(bootstrap: str, redis_url: str, with_showcase: bool) -> str:
    text = _PROJECT.format(bootstrap=json.dumps(bootstrap), redis_url=json.dumps(redis_url))
    return text + _SHOWN * with_showcase


def play(connection: Connection, population: Realisation, periods: int = PERIODS) -> None:
    """Plays each experiment's world on the individuals of `population`."""
    with ExitStack() as stack:
        plays = []
        for name, world in WORLDS.items():
            feed = stack.enter_context(closing(Feed(connection, rate=None, append=True, experiments=[name])))
            realisation = Realisation(
                world.but(individuals=population.size, periods=periods), population.seed
            )
            plays.append(replay_world(feed, realisation, outcomes_each=1))
        for closed, _ in enumerate(zip(*plays, strict=True)):
            time.sleep(closed * _SLOWING_S)
