"""Measures how often `on_harm = "off"` stops a harmless experiment, and how soon it stops a harmful one.

    python -m benchmarks.guardrails [--runs 200] [STUDY ...]

Every run is seeded. It goes through the worker's own core, and its history is checked as a worker checks it.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace

import numpy as np

from benchmarks.coverage import main
from stream_rita.config import Config
from stream_rita.core.estimates.guardrails import Assessment, State
from stream_rita.core.estimates.sums import HistorySums
from stream_rita.core.events.commands import Boundary, Settings
from stream_rita.core.events.crediting import credit, watch
from stream_rita.core.formats.history import Block, unpack_block
from stream_rita.core.records import Record
from stream_rita.core.shard import Shard
from stream_rita.core.state.gate import INSIDE
from stream_rita.core.state.members import NO_SLOT, guardrail_prefixes
from stream_rita.study.worlds import BEHAVING_WORLDS, Effect, Lives, Realisation, Switch, World

NAME = "study"
METRICS = {
    "correct": {"measure": "mean"},
    "exercises": {"measure": "sum"},
    "crashes": {"measure": "sum", "goal": "minimize"},
    "test": {"measure": "mean"},
}
CRASH_RATE = 0.0005  # Of each active period, so that a holdout often has none.
TEST_EVERY = 10  # Periods.


@dataclass(frozen=True)
class Study:
    world: World
    design: dict[str, object] = field(default_factory=dict)
    half_way: dict[str, object] = field(default_factory=dict)  # Settings that change then.

    def settings(self, **changes) -> Settings:
        design = {"arms": ["A", "B"], "metric": "correct", "holdout": 0.1} | self.design | changes
        tables = {"project": {"name": NAME}, "metrics": METRICS, "experiments": {NAME: design}}
        return Config.model_validate(tables).settings

    def but(self, **changes) -> "Study":
        return replace(self, world=self.world.but(**changes))


_NO_EFFECT = BEHAVING_WORLDS["no-effect"]
_USUAL = Effect(mean=0.8)
# Scores rise with the calendar, so groups that joined at different times would differ.
_CHANGING = _NO_EFFECT.but(arms=dict.fromkeys("ABC", _USUAL), individuals=5000, periods=20, trend=0.03)
_THREE, _WATCHING = ["A", "B", "C"], {"guardrails": ["exercises", "crashes", "test"]}
_POOLED = {"policy": "pooled", "holdout": 0.2, "guardrails": ["exercises"]}
_LEAVING = _NO_EFFECT.but(weak_dropout_factor=1, late_joiners=0, periods=10)
HARMLESS = {
    "no-effect": Study(_NO_EFFECT, _WATCHING),
    "arm-added": Study(_CHANGING, _POOLED, {"arms": _THREE}),
    "arm-removed": Study(_CHANGING, _POOLED | {"arms": _THREE}, {"arms": ["A", "B"]}),
    "ramped": Study(_CHANGING, _POOLED | {"traffic": 0.2}, {"traffic": 1.0}),
    "b-is-better": Study(_LEAVING.but(arms={"A": _USUAL, "B": Effect(mean=1.1)})),
}
HARMFUL = {
    # Half of the policy group is on B, so that group's drop-out is twice that on A.
    "dropout-doubled": Study(
        _LEAVING.but(arms={"A": _USUAL, "B": Effect(mean=0.8, dropout_factor=3)}), _WATCHING
    ),
    "b-doubles-dropout": Study(_LEAVING.but(arms={"A": _USUAL, "B": Effect(mean=0.8, dropout_factor=2)})),
    "switch-doubles-dropout": Study(_LEAVING.but(dropout=0.1, switch=Switch(dropout_factor=2))),
    "harder-teaches-more": Study(
        BEHAVING_WORLDS["harder-teaches-more"].but(individuals=5000), {"policy": "pooled", "judge": "test"}
    ),
}
STUDIES = HARMLESS | HARMFUL


class Run:
    """Holds one shard and its history. People enter when they first come, and outsiders get the first arm."""

    def __init__(self, study: Study, seed: int) -> None:
        self._study, self._realisation = study, Realisation(study.world, seed)
        self._lives, self._random = Lives(self._realisation, "mean"), self._realisation.random("guardrails")
        self.shard, self.history = Shard.at_start(study.settings()), list[Block]()
        self.shard.add(self._realisation.names)
        self._part = self.shard.experiments[NAME]

    def looks(self) -> Iterator[Assessment]:
        sums, settings = None, None
        for number in self.periods():
            if (lifecycle := self._part.lifecycle).experiment != settings:
                settings, added = lifecycle.experiment, 0
                sums = HistorySums(lifecycle, self.shard.timeline.metrics, self._study.world.periods)
            for block in self.history[added:]:
                sums.add(block)
            added = len(self.history)
            yield sums.assess(number)

    def periods(self) -> Iterator[int]:
        """Yields each period's number once it is closed."""
        members = self._part.members
        for period in map(self._lives.meet, self._realisation.periods()):
            rows, number = period.present, period.number
            if self._study.half_way and number == self._study.world.periods // 2 + 1:
                self._command(self._study.settings(**self._study.half_way), number - 1)
            self._expose(rows[members.slots_of(rows) == NO_SLOT])
            slots = members.slots_of(rows)
            inside = slots != NO_SLOT
            arms = np.where(inside, members["arm"][slots], 0).astype(np.uint8)
            self._send(number, rows[inside], period.under(arms)[inside], period.outcomes_under(arms)[inside])
            self._lives.live(period, arms)
            self._command(Boundary(), number)
            yield number

    def _expose(self, rows) -> None:
        names = self.shard.population["individual"][rows]
        causes = self._part.gate.causes(np.zeros(len(rows), np.intp), names, lambda _: [])
        if len(entering := rows[causes == INSIDE]):
            self._keep([self._part.enter(entering, lambda _: [])])

    def _send(self, number: int, rows, responses, exercises) -> None:
        members, lifecycle, random = self._part.members, self._part.lifecycle, self._random
        slots, times_s = members.slots_of(rows), np.full(len(rows), number - 0.5)
        credit(members, lifecycle, slots, responses, times_s, None)
        everyone, knowledge = np.ones(len(rows), bool), self._realisation.abilities + self._lives.skills
        outcomes = {
            "exercises": (everyone, exercises),
            "crashes": (random.random(len(rows)) < CRASH_RATE, np.ones(len(rows))),
            "test": (everyone & (number % TEST_EVERY == 0), random.normal(knowledge[rows], 0.5)),
        }
        for metric, prefix in guardrail_prefixes(lifecycle).items():
            sent, values = outcomes[metric]
            watch(members, lifecycle, prefix, slots[sent], values[sent].astype(float), times_s[sent])

    def _command(self, command: Boundary | Settings, time_s: int) -> None:
        result = self.shard.take_command(Record(0, 0, time_s * 1000, command.encode()))
        self._keep(result.outputs)
        for closing in result.closings:
            self._keep(closing.decide([closing.ballot]))

    def _keep(self, outputs: Iterable) -> None:
        for output in outputs:
            self.history += map(unpack_block, getattr(output, "history", output).encode())


def measure(study: Study, seeds: Iterable[int]) -> dict[str, float]:
    """The share of runs in which each thing happened at any look."""
    counts, runs = Counter[str](), 0
    for seed in seeds:
        looks = [
            {
                "stopped": look.harm is not None,
                "guardrail shows harm": any(each.state == State.harm for each in look.guardrails),
                "helped": look.verdict.helped is True,
                "did worse": look.verdict.helped is False,
            }
            for look in Run(study, seed).looks()
        ]
        counts.update({name: int(any(look[name] for look in looks)) for name in looks[0]})
        runs += 1
    return {name: count / runs for name, count in counts.items()}


if __name__ == "__main__":
    main(__doc__, STUDIES, measure, runs=200)
