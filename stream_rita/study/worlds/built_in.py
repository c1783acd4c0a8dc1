"""The worlds that `--world` knows by name."""

from stream_rita.study.worlds.world import Attribute, Effect, Rating, Switch, World

_FAVOURS_GROUP_1 = Effect(mean=0.7, sd=0.35, by_group=(1, 1 + 1 / 3.5))
PAPER_WORLDS = {
    1: World(arms={"A": Effect(mean=0.8), "B": Effect(mean=0.6)}),
    2: World(arms={"A": Effect(mean=0.8, sd=0.4), "B": Effect(mean=0.6, sd=0.3)}),
    # The paper's caption gives B as N(0.6, 0.3), but only N(0.5, 0.25) yields the means in its text.
    3: World(arms={"A": _FAVOURS_GROUP_1, "B": Effect(mean=0.5, sd=0.25, by_group=(1 + 1 / 2.5, 1))}),
    4: World(arms={"A": _FAVOURS_GROUP_1, "B": Effect(mean=0.7, sd=0.35, by_group=(1 + 1 / 3.5, 1))}),
}

# Learners who answer about ten questions on each day that they come, and get two in three right.
_LEARNERS = World(
    arms={"A": Effect(mean=0.8), "B": Effect(mean=0.8)},
    individuals=20_000,
    periods=30,
    answers=1,
    ability_sd=0.7,
    noise_sd=0.3,
    presence=0.5,
    practice=10,
    practice_sd=0.5,
)
_HARDER_TEACHES_MORE = _LEARNERS.but(
    arms={"A": Effect(mean=0.8, teaches=0.008), "B": Effect(mean=0.65, teaches=0.024)}, periods=60
)

# Half of them leave within three active days.
_SHORT_LIVES = _LEARNERS.but(
    arms={"A": Effect(mean=0.8, sd=0.6), "B": Effect(mean=0.8, sd=0.6)}, dropout=0.21, late_joiners=0.9
)

# Worlds in which a policy or a report is easily misled.
BEHAVING_WORLDS = {
    "no-effect": _LEARNERS.but(dropout=0.05, weak_dropout_factor=2, late_joiners=0.5),
    "short-lives": _SHORT_LIVES,
    "courses-differ": _SHORT_LIVES.but(attributes={"course": Attribute(values=6, explains=0.25)}),
    "switch-loses-weak": _LEARNERS.but(
        arms={"A": Effect(mean=0.1), "B": Effect(mean=0.1)},
        answers=None,
        noise_sd=1,
        switch=Switch(loses_weak=0.3),
    ),
    # An outcome of 1 is an error here, so it is meant for the measure `sum` and the goal `minimize`.
    "switch-doubles-dropout": _LEARNERS.but(
        arms={"A": Effect(mean=-0.8), "B": Effect(mean=-0.8)},
        dropout=0.1,
        late_joiners=0.9,
        switch=Switch(dropout_factor=2),
    ),
    "switch-adds-practice": _LEARNERS.but(
        arms={"A": Effect(mean=0.8), "B": Effect(mean=0.5)}, switch=Switch(practice_factor=1.6)
    ),
    "more-but-worse": _LEARNERS.but(
        arms={"A": Effect(mean=0.8), "B": Effect(mean=0.32, practice_factor=1.6)}
    ),
    "harder-teaches-more": _HARDER_TEACHES_MORE,
    "adaptive-difficulty": _HARDER_TEACHES_MORE.but(
        arms={"A": Effect(mean=0.8, teaches=0.008), "B": Effect(mean=0.8, teaches=0.024)}, rating=Rating()
    ),
}
